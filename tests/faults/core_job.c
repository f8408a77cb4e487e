/* Casts, a product, graphs, a bundle, tuning tables and a scaling state. */
#include "jobs.h"

#include <string.h>

typedef struct job {
    fpjit_context *context, *exporting, *bundled;
    fpjit_spec *f32, *mxfp4, *e4m3, *fitted;
    fpjit_tensor q, cast;
    fpjit_prepacked *prepacked;
    fpjit_graph *graph, *shipped;
    fpjit_kernel *kernel;
    fpjit_scaling *state, *restored;
    char *emitted;
    char *texts[4], *exported[3];
    float product;
    fpjit_loss loss;
} job;

static bool do_job(job *j, fpjit_error *e)
{
    static const char program[] = "%a = input f32\n%b = input mxfp4\n%c = gemm %a, %b.T\noutput %c";
    static const char table[] =
        "fpjit-tuning 1\ntarget=x86-64-v3 model=m threads=1 a=f32 a_along=k "
        "b=e4m3 b_along=k acc=default promote=0 shape=1x1x1 schedule=narrow\n";
    static const float values[] = {1, 2, 3, 5};
    fpjit_context_options options = {sizeof options, .threads = 1, .cache_directory = "cache"};
    if (fpjit_context_create(&options, &j->context, e) || fpjit_spec_parse("f32", &j->f32, e) ||
        fpjit_spec_parse("mxfp4", &j->mxfp4, e) ||
        fpjit_spec_parse("e4m3:block=tensor", &j->e4m3, e))
        return false;
    fpjit_tensor x = {sizeof x, j->f32, 1, 4, {(void *)values, sizeof values}}, b;
    fpjit_tensor y = {sizeof y, j->f32, 1, 1, {&j->product, sizeof j->product}};
    if (fpjit_tensor_allocate(&j->q, sizeof j->q, j->mxfp4, 1, 4, e) ||
        fpjit_quantize(j->context, &x, &j->q, NULL, e))
        return false;
    static const float shares[16] = {0};
    fpjit_tensor factor = {sizeof factor, j->f32, 4, 4, {(void *)shares, sizeof shares}};
    fpjit_feedback feedback = {sizeof feedback, (const int64_t[]){3, 2, 1, 0}, &factor};
    if (fpjit_quantize_with_feedback(j->context, &x, &j->q, &feedback, NULL, e) ||
        fpjit_fit_table(j->context, &x, NULL, 1, j->mxfp4, NULL, &j->fitted, e))
        return false;
    j->q.transposed = true;
    j->loss.size = sizeof j->loss;
    size_t length = 0;
    return !(fpjit_prepack(j->context, &j->q, NULL, &j->prepacked, e) ||
             fpjit_prepacked_tensor(j->prepacked, &b, sizeof b, e) ||
             fpjit_matmul(j->context, &x, &b, &y, NULL, e) ||
             fpjit_measure(j->context, &x, &(const fpjit_spec *){j->mxfp4}, 1, NULL, &j->loss, e) ||
             fpjit_graph_parse(program, sizeof program - 1, &j->graph, e) ||
             fpjit_graph_print(j->graph, &j->texts[0], e) ||
             fpjit_emit(j->context, j->graph, NULL, &j->emitted, &length, e) ||
             fpjit_schedules(j->context, j->graph, NULL, 0, &j->texts[1], e) ||
             fpjit_tuning_import(j->context, table, sizeof table - 1, NULL, e) ||
             fpjit_tuning_export(j->context, &j->texts[2], e) ||
             fpjit_tensor_allocate(&j->cast, sizeof j->cast, j->e4m3, 1, 4, e) ||
             fpjit_scaling_create(j->e4m3, NULL, &j->state, e) ||
             fpjit_scaling_quantize(j->context, j->state, &x, &j->cast, NULL, e) ||
             fpjit_scaling_save(j->state, &j->texts[3], e) ||
             fpjit_scaling_restore(j->texts[3], strlen(j->texts[3]), &j->restored, e));
}

static bool ship(job *j, fpjit_error *e)
{
    static const char program[] = "%x = input f32\n%y = %x + %x\noutput %y";
    fpjit_context_info info = {sizeof info};
    size_t length = 0;
    if (fpjit_context_describe(j->context, &info, e))
        return false;
    fpjit_context_options from = {sizeof from, 1, .cache_directory = "cache",
                                  .export_targets = info.cpu};
    return !(fpjit_context_create(&from, &j->exporting, e) ||
             fpjit_export_program(j->exporting, "twice", program, sizeof program - 1, NULL, e) ||
             fpjit_export(j->exporting, "made", FPJIT_EXPORT_HEADER, &j->exported[0], &length, e) ||
             fpjit_export(j->exporting, "made", FPJIT_EXPORT_OBJECT, &j->exported[1], &length, e) ||
             fpjit_export(j->exporting, "made", FPJIT_EXPORT_BUNDLE, &j->exported[2], &length, e) ||
             fpjit_context_create(&(fpjit_context_options){sizeof from, 1, .bundle = j->exported[2],
                                                           .bundle_bytes = length},
                                  &j->bundled, e) ||
             fpjit_graph_parse(program, sizeof program - 1, &j->shipped, e) ||
             fpjit_prepare(j->bundled, j->shipped, NULL, &j->kernel, e));
}

static void free_job(job *j)
{
    fpjit_kernel_free(j->kernel);
    fpjit_graph_free(j->shipped);
    fpjit_context_free(j->bundled);
    fpjit_context_free(j->exporting);
    for (int i = 0; i < 3; i++)
        fpjit_free(j->exported[i]);
    for (int i = 0; i < 4; i++)
        fpjit_free(j->texts[i]);
    fpjit_free(j->emitted);
    fpjit_scaling_free(j->state);
    fpjit_scaling_free(j->restored);
    fpjit_graph_free(j->graph);
    fpjit_prepacked_free(j->prepacked);
    fpjit_tensor_free(&j->q);
    fpjit_tensor_free(&j->cast);
    fpjit_spec_free(j->f32);
    fpjit_spec_free(j->mxfp4);
    fpjit_spec_free(j->e4m3);
    fpjit_spec_free(j->fitted);
    fpjit_context_free(j->context);
}

bool core_job(fpjit_error *error)
{
    job j = {0};
    bool done = do_job(&j, error) && ship(&j, error);
    if (done && (j.product != 34 || j.loss.noise != 1)) {
        *error = (fpjit_error){.message = "the product or the loss is wrong"};
        done = false;
    }
    for (int i = 0; i < 4; i++)
        note_text(j.texts[i]);
    note_text(j.emitted);
    note_text(j.exported[0]);
    free_job(&j);
    return done;
}
