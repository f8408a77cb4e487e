/* A decoder for Llama-family models. README.md explains it. */
#include "decoder.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* What --export wrote, if it is linked in. */
#ifdef KERNELS_HEADER
#include KERNELS_HEADER
#else
#define kernels_bundle NULL
#define kernels_bundle_bytes 0
#endif

static const char usage[] =
    "usage: example-decoder MODEL TOKEN... [--generate N] [--logits FILE.npy] [--singly]\n"
    "    [--weights SPEC] [--head SPEC] [--activations SPEC] [--cache SPEC] [--export TARGETS]";

_Thread_local fpjit_error error;

void fail(const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    flockfile(stderr);
    vfprintf(stderr, pattern, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _Exit(1);
}

const fpjit_spec *spec_named(const char *text)
{
    fpjit_spec *spec = NULL;
    CHECK(fpjit_spec_parse(text, &spec, &error));
    return spec;
}

fpjit_tensor allocate(const fpjit_spec *spec, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    CHECK(fpjit_tensor_allocate(&t, sizeof t, spec, rows, columns, &error));
    return t;
}

static int32_t number(const char *word)
{
    char *end = NULL;
    long value = strtol(word, &end, 10);
    if (end == word || *end || value < 0 || value > INT32_MAX / 2)
        fail("'%s' is no token's number, and no count\n%s", word, usage);
    return (int32_t)value;
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int32_t likeliest(const fpjit_tensor *logits)
{
    const float *row = (const float *)logits->codes.data + (logits->rows - 1) * logits->columns;
    int32_t best = 0;
    float most = row[0];
    for (int32_t i = 1; i < logits->columns; i++)
        if (row[i] > most)
            most = row[best = i];
    return best;
}

static void export_kernels(fpjit_context *context, fpjit_export_kind kind, const char *path)
{
    char *data = NULL;
    size_t length = 0;
    CHECK(fpjit_export(context, "kernels", kind, &data, &length, &error));
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, length, file) != length || fclose(file) != 0)
        fail("cannot write %s", path);
    fpjit_free(data);
}

int main(int argc, char **argv)
{
    enum { GENERATE, LOGITS, SINGLY, WEIGHTS, HEAD_SPEC, ACTIVATIONS, CACHE, EXPORT, OPTIONS };
    static const struct option options[OPTIONS + 1] = {
        {"generate", 1}, {"logits", 1},      {"singly", 0}, {"weights", 1},
        {"head", 1},     {"activations", 1}, {"cache", 1},  {"export", 1}};
    const char *given[OPTIONS] = {"32", [ACTIVATIONS] = "f32", [CACHE] = "f32"};
    int which = 0, found = 0;
    while ((found = getopt_long(argc, argv, "", options, &which)) == 0)
        given[which] = optarg ? optarg : "";
    if (found != -1 || argc < optind + 2)
        fail("%s", usage);
    int32_t count = argc - optind - 1, wanted = number(given[GENERATE]), prompt[count];
    for (int i = 0; i < count; i++)
        prompt[i] = number(argv[optind + 1 + i]);

    double start = seconds();
    model m = {.layer_spec = given[WEIGHTS] ? spec_named(given[WEIGHTS]) : NULL,
               .head_spec = given[HEAD_SPEC] ? spec_named(given[HEAD_SPEC]) : NULL};
    fpjit_context_options settings = {sizeof settings, .bundle = kernels_bundle,
                                      .bundle_bytes = kernels_bundle_bytes,
                                      .export_targets = given[EXPORT]};
    CHECK(fpjit_context_create(&settings, &m.context, &error));
    model_load(&m, argv[optind]);
    if (count + wanted > m.longest_context)
        fail("this decoder has no sliding window, so it takes %d tokens at most",
             (int)m.longest_context);
    decoder *d = decoder_create(&m, spec_named(given[ACTIVATIONS]), spec_named(given[CACHE]),
                                count + wanted);
    fpjit_tensor logits = allocate(spec_named("f32"), given[LOGITS] ? count : 1,
                                   m.weights[0][HEAD].rows),
                 row;

    double ready = seconds();
    for (int i = 0; i < count && given[SINGLY]; i++) {
        CHECK(fpjit_tensor_slice(&logits, given[LOGITS] ? i : 0, 1, 0, logits.columns, &row,
                                 sizeof row, &error));
        decoder_feed(d, prompt + i, 1, &row);
    }
    if (!given[SINGLY])
        decoder_feed(d, prompt, count, &logits);
    double prompted = seconds();
    fpjit_file_entry entry = {sizeof entry, "logits", 2, (int64_t[]){count, logits.columns},
                              "F32",        &logits};
    if (given[LOGITS])
        CHECK(fpjit_file_save(given[LOGITS], &entry, 1, NULL, &error));

    double resumed = seconds();
    for (int32_t i = 0; i < wanted; i++) {
        int32_t token = likeliest(&logits);
        printf("%d%c", token, i + 1 < wanted ? ' ' : '\n');
        fflush(stdout);
        logits.rows = 1;
        if (i + 1 < wanted)
            decoder_feed(d, &token, 1, &logits);
    }
    fprintf(stderr, "ready in %.3f s; tokens a second: %.1f read, %.1f generated\n", ready - start,
            count / (prompted - ready), wanted > 1 ? (wanted - 1) / (seconds() - resumed) : 0);
    if (given[EXPORT]) {
        export_kernels(m.context, FPJIT_EXPORT_OBJECT, "kernels.o");
        export_kernels(m.context, FPJIT_EXPORT_HEADER, "kernels.h");
    }
    return 0;
}
