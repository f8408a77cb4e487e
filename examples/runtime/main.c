/* A small runtime: it loads quantized weights, prepares once, and runs on its own threads.
 *
 * usage: example-runtime [WEIGHTS.safetensors]
 *
 * With no file it makes seeded weights, and holds the result against the same MLP in f32. */
#include "model.h"
#include "team.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROWS = 16, WIDTH = 512, HIDDEN = 2048, STEPS = 100 };

static void fill(const fpjit_tensor *t, unsigned short seed)
{
    unsigned short state[3] = {0, 0, seed};
    for (int64_t i = 0; i < t->rows * t->columns; i++)
        ((float *)t->codes.data)[i] = (float)(2 * erand48(state) - 1);
}

static bool save_weights(fpjit_context *context, const char *path, const char *spec,
                         fpjit_error *error)
{
    static const int64_t shapes[2][2] = {{HIDDEN, WIDTH}, {WIDTH, HIDDEN}};
    fpjit_spec *f32 = NULL, *stored = NULL;
    fpjit_tensor plain[2] = {{0}}, q[2] = {{0}};
    bool failed = fpjit_spec_parse("f32", &f32, error) || fpjit_spec_parse(spec, &stored, error);
    for (int i = 0; i < 2 && !failed; i++) {
        failed =
            fpjit_tensor_allocate(&plain[i], sizeof *q, f32, shapes[i][0], shapes[i][1], error) ||
            fpjit_tensor_allocate(&q[i], sizeof *q, stored, shapes[i][0], shapes[i][1], error);
        if (!failed)
            fill(&plain[i], (unsigned short)(i + 1));
        failed = failed || fpjit_quantize(context, &plain[i], &q[i], NULL, error);
    }
    fpjit_file_entry entries[] = {{sizeof *entries, "up", 2, shapes[0], NULL, &q[0]},
                                  {sizeof *entries, "down", 2, shapes[1], NULL, &q[1]}};
    failed = failed || fpjit_file_save(path, entries, 2, NULL, error);
    for (int i = 0; i < 2; i++) {
        fpjit_tensor_free(&plain[i]);
        fpjit_tensor_free(&q[i]);
    }
    fpjit_spec_free(f32);
    fpjit_spec_free(stored);
    return !failed;
}

static bool load_and_run(model *m, fpjit_context *context, const char *path, fpjit_error *error)
{
    if (model_load(m, context, path, ROWS, error))
        return false;
    for (int step = 0; step < STEPS; step++) {
        fill(&m->inputs[X], (unsigned short)(step + 3));
        if (model_run(m, error))
            return false;
    }
    printf("%s weights: ran %d steps of %d rows\n", fpjit_spec_text(m->inputs[UP].spec), STEPS,
           ROWS);
    return true;
}

static double relative_error(const fpjit_tensor *found, const fpjit_tensor *expected)
{
    const float *a = found->codes.data, *b = expected->codes.data;
    double noise = 0, signal = 0;
    for (int64_t i = 0; i < found->rows * found->columns; i++) {
        noise += pow((double)a[i] - (double)b[i], 2);
        signal += pow((double)b[i], 2);
    }
    return sqrt(noise / signal);
}

static bool compare_with_f32(fpjit_context *context, model models[2], fpjit_error *error)
{
    static const char *const specs[2] = {"e2m3:block=32,scale=e8m0", "f32"};
    char path[] = "/tmp/fpjit-weights-XXXXXX";
    int descriptor = mkstemp(path);
    if (descriptor < 0) {
        snprintf(error->message, sizeof error->message, "cannot create %s", path);
        return false;
    }
    close(descriptor);
    bool done = true;
    for (int i = 0; i < 2 && done; i++)
        done = save_weights(context, path, specs[i], error) &&
               load_and_run(&models[i], context, path, error);
    unlink(path);
    if (done)
        printf("relative error: %.2f\n", relative_error(&models[0].output, &models[1].output));
    return done;
}

int main(int argc, char **argv)
{
    team threads;
    team_start(&threads);
    fpjit_context_options options = {sizeof options, .threads = TEAM_SIZE, .parallel_for = team_run,
                                     .user = &threads};
    fpjit_context *context = NULL;
    model models[2] = {{0}};
    fpjit_error error;
    bool done = fpjit_context_create(&options, &context, &error) == FPJIT_OK &&
                (argc > 1 ? load_and_run(models, context, argv[1], &error)
                          : compare_with_f32(context, models, &error));
    if (done)
        printf("tasks on our own threads: %ld\n", threads.tasks_run);
    else
        fprintf(stderr, "%s\n", error.message);
    model_free(&models[0]);
    model_free(&models[1]);
    fpjit_context_free(context);
    team_stop(&threads);
    return !done;
}
