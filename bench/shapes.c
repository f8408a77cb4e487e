/* Prepacked weights over many shapes and many formats, where only the worst case has a target. */
#include "peers.h"
#include "product.h"

#include <stdio.h>

enum { ROUNDS = 7, RANDOM_FORMATS = 20, SIDE = 4096, PRODUCTS_A_TURN = 1 << 26 };

/* Small products are timed many at a time. */
typedef struct repeated {
    product_entry ours;
    const blas *library;
    fpjit_tensor weights, c;
    int64_t count;
} repeated;

static void repeat_ours(void *argument)
{
    repeated *r = argument;
    for (int64_t i = 0; i < r->count; i++)
        product_run(&r->ours);
}

static void repeat_theirs(void *argument)
{
    const repeated *r = argument;
    for (int64_t i = 0; i < r->count; i++)
        blas_multiply(r->library, &r->ours.work->inputs[0], &r->weights, &r->c);
}

static void race_shape(fpjit_context *context, const blas *library, const char *schedule,
                       product_size size, const char *label, int threads)
{
    double rest = threads > 1 ? 0.015 : 0;
    product plain = product_create(context, &(product_kind){"f32", "mxfp4.T"}, size);
    product prepacked = product_prepack(&plain, false);
    repeated r = {product_prepare(&prepacked, schedule), library,
                  random_tensor(context, "f32", size.n, size.k),
                  blank_tensor("f32", size.m, size.n),
                  divide_up(PRODUCTS_A_TURN, (size.m + 4) * size.n * size.k)};
    r.weights.transposed = true;
    contender pair[] = {{repeat_ours, &r, rest}, {repeat_theirs, &r, rest}};
    race(pair, 2, ROUNDS);
    product_check(&plain, &prepacked.c, label);
    print_ratio(label, threads, pair[0].median_seconds / (double)r.count,
                pair[1].median_seconds / (double)r.count, 0.95);
    fpjit_kernel_free(r.ours.kernel);
    fpjit_tensor_free(&r.weights);
    fpjit_tensor_free(&r.c);
    product_free_prepacked(&prepacked);
    product_free(&plain);
}

void bench_shapes(const peers *others, const char *schedule, int threads)
{
    static const extent weights[] = {{576, 576}, {1536, 576}, {960, 2560}, {SIDE, SIDE}};
    static const int heights[] = {1, 2, 4, 8, 16, 32, 128, 512};
    const blas *library = &others->blas[others->blas_count - 1];
    library->set_threads(threads);
    fpjit_context *context = must_create_context(NULL, threads);
    print_heading("f32 x prepacked mxfp4, beside f32 weights", library->name, true);
    for (const extent *w = weights; w < weights + COUNT_OF(weights); w++) {
        for (size_t i = 0; i < COUNT_OF(heights); i++) {
            char label[100];
            snprintf(label, sizeof label, "shape %dx%dx%d", heights[i], (int)w->rows,
                     (int)w->columns);
            if (is_selected(label))
                race_shape(context, library, schedule,
                           (product_size){heights[i], w->rows, w->columns}, label, threads);
        }
    }
    fpjit_context_free(context);
}

static spec_text roll_weights(dice *d)
{
    static const char *const blocks[] = {"16", "32", "64", "128", "row"};
    static const char *const scales[] = {"e8m0", "f16", "bf16", "f32", "e4m3,tensor_scale=yes",
                                         "ue5m3"};
    int bits = roll(d, 2, 8), kind = roll(d, 0, 3), exponent = roll(d, 1, (int)min64(bits - 1, 4));
    const char *block = blocks[roll(d, 0, COUNT_OF(blocks) - 1)],
               *scale = scales[roll(d, 0, COUNT_OF(scales) - 1)];
    spec_text made;
    if (kind == 0)
        snprintf(made.text, sizeof made.text, "uint%d:block=%s,scale=f16,rule=minmax.T", bits,
                 block);
    else if (kind == 1)
        snprintf(made.text, sizeof made.text, "int%d:block=%s,scale=%s.T", bits, block, scale);
    else
        snprintf(made.text, sizeof made.text, "e%dm%d:block=%s,scale=%s.T", exponent,
                 bits - 1 - exponent, block, scale);
    return made;
}

void bench_random_formats(int threads)
{
    fpjit_context *context = must_create_context(NULL, threads);
    dice d = {2026};
    print_heading("M = 1, f32 as int8:block=32 x random prepacked formats", "reading ms", true);
    for (int i = 0; i < RANDOM_FORMATS; i++) {
        spec_text b = roll_weights(&d);
        char label[100];
        snprintf(label, sizeof label, "random %.80s", b.text);
        if (!is_selected(label))
            continue;
        product plain = product_create(context, &(product_kind){"f32", b.text, "int8:block=32"},
                                       (product_size){1, SIDE, SIDE});
        product prepacked = product_prepack(&plain, true);
        product_entry ours = product_prepare(&prepacked, NULL);
        double rest = threads > 1 ? 0.003 : 0;
        reading readers[READING_VARIANTS];
        contender all[1 + READING_VARIANTS] = {{product_run, &ours, rest}};
        for (int k = 0; k < READING_VARIANTS; k++) {
            readers[k] = (reading){prepacked.b.tensors, prepacked.b.count, threads, 1 << k};
            all[1 + k] = (contender){reading_run, &readers[k], rest};
        }
        race(all, 1 + READING_VARIANTS, ROUNDS);
        product_check(&plain, &prepacked.c, label);
        print_ratio(label, threads, all[0].median_seconds / prepacked.b.count,
                    fastest_of(all + 1, READING_VARIANTS) / prepacked.b.count, 0.8 * 0.85);
        fpjit_kernel_free(ours.kernel);
        product_free_prepacked(&prepacked);
        product_free(&plain);
    }
    fpjit_context_free(context);
}
