/* The main job from end to end: quantizes weights to several formats, multiplies by them, and
 * prints size, error, compile time and speed.
 *
 *     fpjit-demo [FILE] */
#include "cli/cli.h"
#include "explore/loss.h"
#include "weights.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { TOKENS = 256, LARGEST_PRODUCT = 1 << 22 };

typedef struct candidate {
    const char *name, *spec_text;
    fpjit_spec *spec;
    fpjit_loss weight_error, product_error;
    double compile_seconds, quantize_seconds, multiply_seconds;
} candidate;

#define NOVEL_SPEC "e3m1:bias=5,nan=fnuz,block=16,scale=ue5m3"

static candidate candidates[] = {
    {.name = "bf16", .spec_text = "bf16"},
    {.name = "e4m3 by row", .spec_text = "e4m3:block=row"},
    {.name = "int8 by row", .spec_text = "int8:block=row"},
    {.name = "mxfp8", .spec_text = "mxfp8"},
    {.name = "mxfp6", .spec_text = "mxfp6"},
    {.name = "novel", .spec_text = NOVEL_SPEC},
    {.name = "uint4 minmax", .spec_text = "uint4:block=64,rule=minmax,scale=f16"},
    {.name = "nf4", .spec_text = "nf4"},
    {.name = "if4", .spec_text = "if4"},
    {.name = "nvfp4", .spec_text = "nvfp4"},
    {.name = "mxfp4", .spec_text = "mxfp4"},
};
enum { CANDIDATES = sizeof candidates / sizeof *candidates };

typedef struct demo {
    fpjit_context *context;
    fpjit_spec *f32;
    weights weights;
    fpjit_tensor activations, exact, product, quantized;
    double values, operations;
    fpjit_error error;
} demo;

typedef struct stopwatch {
    double seconds, compile_seconds;
} stopwatch;

static fpjit_context_info context_info(const demo *d)
{
    fpjit_context_info info = {.size = sizeof info};
    fpjit_context_describe(d->context, &info, NULL);
    return info;
}

static stopwatch stopwatch_read(const demo *d)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (stopwatch){(double)now.tv_sec + 1e-9 * (double)now.tv_nsec,
                       context_info(d).compile_seconds};
}

/* Books the time since `start`: compiling to the candidate, and the rest to `work`. */
static void stopwatch_book(const demo *d, stopwatch start, candidate *c, double *work)
{
    stopwatch end = stopwatch_read(d);
    double compiling = end.compile_seconds - start.compile_seconds;
    c->compile_seconds += compiling;
    *work += end.seconds - start.seconds - compiling;
}

/* The pages are touched now, so that the kernels are not timed on page faults. */
static bool renew(demo *d, fpjit_tensor *t, const fpjit_spec *spec, int64_t rows, int64_t columns)
{
    fpjit_tensor_free(t);
    if (fpjit_tensor_allocate(t, sizeof *t, spec, rows, columns, &d->error) != FPJIT_OK)
        return false;
    for (part p = 0; p < PART_COUNT; p++)
        if (part_plane(t, p)->data)
            memset(part_plane(t, p)->data, 1, part_plane(t, p)->bytes);
    return true;
}

/* As in a linear layer: activations times the transposed weights. */
static bool multiply(demo *d, const fpjit_tensor *matrix, const fpjit_tensor *product)
{
    fpjit_tensor transposed = *matrix;
    transposed.transposed = true;
    return fpjit_matmul(d->context, &d->activations, &transposed, product, NULL, &d->error) ==
           FPJIT_OK;
}

static bool add_loss(demo *d, const fpjit_tensor *x, const fpjit_tensor *y, fpjit_loss *total)
{
    fpjit_loss loss = {sizeof loss};
    fpjit_status status = fpjit_compare(d->context, x, y, NULL, &loss, &d->error);
    loss_add(total, &loss);
    return status == FPJIT_OK;
}

static bool try_candidate(demo *d, const fpjit_tensor *matrix, candidate *c)
{
    if (!renew(d, &d->quantized, c->spec, matrix->rows, matrix->columns))
        return false;

    stopwatch start = stopwatch_read(d);
    if (fpjit_quantize(d->context, matrix, &d->quantized, NULL, &d->error) != FPJIT_OK)
        return false;
    stopwatch_book(d, start, c, &c->quantize_seconds);

    start = stopwatch_read(d);
    if (!multiply(d, &d->quantized, &d->product))
        return false;
    stopwatch_book(d, start, c, &c->multiply_seconds);

    return add_loss(d, matrix, &d->quantized, &c->weight_error) &&
           add_loss(d, &d->exact, &d->product, &c->product_error);
}

static bool try_matrix(demo *d, const fpjit_tensor *matrix)
{
    /* A vocabulary's worth of outputs for every token would be most of the demo's memory. */
    int64_t tokens =
        matrix->rows * TOKENS <= LARGEST_PRODUCT ? TOKENS : LARGEST_PRODUCT / matrix->rows + 1;
    if (!renew(d, &d->activations, d->f32, tokens, matrix->columns) ||
        !renew(d, &d->exact, d->f32, tokens, matrix->rows) ||
        !renew(d, &d->product, d->f32, tokens, matrix->rows))
        return false;
    fill_seeded(&d->activations, 1, 99);
    bool done = multiply(d, matrix, &d->exact);
    for (int i = 0; done && i < CANDIDATES; i++)
        done = try_candidate(d, matrix, &candidates[i]);

    d->values += (double)(matrix->rows * matrix->columns);
    d->operations += 2 * (double)(tokens * matrix->rows * matrix->columns);
    tensor_file_release(&d->weights.file, matrix);
    return done;
}

static void print_table(const demo *d)
{
    printf("%-12s %10s %12s %13s %10s %18s %15s\n", "format", "bits/value", "weight SQNR",
           "product error", "compile", "quantize", "multiply");
    for (const candidate *c = candidates; c < candidates + CANDIDATES; c++)
        printf("%-12s %10.2f %9.1f dB %12.2f%% %7.0f ms %8.2f Gvalues/s %7.0f GFLOP/s\n", c->name,
               8 * (double)c->weight_error.bytes / d->values, loss_sqnr(&c->weight_error),
               100 * sqrt(c->product_error.noise / c->product_error.signal),
               1e3 * c->compile_seconds, 1e-9 * d->values / c->quantize_seconds,
               1e-9 * d->operations / c->multiply_seconds);

    fpjit_context_info info = context_info(d);
    printf("\n\"novel\" is " NOVEL_SPEC ", which no hardware has.\n"
           "if4 is a written format, whose definition `fpjit info if4 --source` prints.\n"
           "The product error is the relative RMS against the unquantized weights, on up to %d "
           "tokens.\n",
           TOKENS);
    if (candidates[0].weight_error.not_finite)
        printf("The errors leave out %" PRIu64
               " weights that are NaN or infinite, and all that they reach.\n",
               candidates[0].weight_error.not_finite);
    printf("Kernels compiled: %" PRIu64 ". Loaded from the disk cache: %" PRIu64 ".\n",
           info.compiles, info.disk_hits);
}

static bool run_demo(demo *d, const char *path)
{
    if (fpjit_context_create(NULL, &d->context, &d->error) != FPJIT_OK ||
        fpjit_spec_parse("f32", &d->f32, &d->error) != FPJIT_OK ||
        !weights_open(&d->weights, path, d->f32, &d->error))
        return false;
    for (candidate *c = candidates; c < candidates + CANDIDATES; c++)
        if (fpjit_spec_parse(c->spec_text, &c->spec, &d->error) != FPJIT_OK)
            return false;

    fpjit_context_info info = context_info(d);
    printf("%zu %s matrices, on %d threads of %s code\n\n", d->weights.count,
           path ? "weight" : "seeded", info.threads, info.cpu);
    fflush(stdout);
    for (size_t i = 0; i < d->weights.count; i++) {
        show_progress("demo", i, d->weights.count);
        if (!try_matrix(d, &d->weights.matrices[i]))
            return false;
    }
    show_progress("demo", 0, 0);
    print_table(d);
    return true;
}

int main(int argc, char **argv)
{
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        fprintf(stderr, "usage: fpjit-demo [FILE.safetensors | FILE.npy]\n");
        return 2;
    }
    demo d = {0};
    bool done = run_demo(&d, argc == 2 ? argv[1] : NULL);
    if (!done)
        print_note("%s", d.error.message);

    fpjit_tensor *tensors[] = {&d.activations, &d.exact, &d.product, &d.quantized};
    for (size_t i = 0; i < 4; i++)
        fpjit_tensor_free(tensors[i]);
    for (int i = 0; i < CANDIDATES; i++)
        fpjit_spec_free(candidates[i].spec);
    weights_close(&d.weights);
    fpjit_spec_free(d.f32);
    fpjit_context_free(d.context);
    return done ? 0 : 1;
}
