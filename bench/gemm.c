/* Products with their decoding, beside each BLAS on the decoded operands, and beside ggml, oneDNN
 * and the speed of reading. */
#include "gemm_rows.h"
#include "peers.h"

#include <math.h>
#include <stdio.h>

enum { ROUNDS = 7, REFERENCE_ROWS = 4 };
static const double rest_seconds = 0.03; /* Until a library's idle threads sleep. */

typedef struct decoded {
    fpjit_tensor a;
    copies b;
} decoded;

typedef struct blas_entry {
    const blas *library;
    const decoded *operands;
    fpjit_tensor c;
} blas_entry;

/* Ours runs first, then each BLAS, then ggml if it can, then the yardsticks that the row asks for,
 * then ours on prepacked weights. */
typedef struct contest {
    const char *label;
    product work, prepacked;
    product_entry ours, ours_prepacked;
    int contender_count;
    decoded operands;
    blas_entry blas[MOST_BLAS];
    int blas_count;
    ggml_product *ggml;
    onednn_product *onednn;
    reading readers[READING_VARIANTS];
    const contender *limits;
    int limit_count;
    contender contenders[MOST_BLAS + 3 + READING_VARIANTS];
} contest;

static void blas_run(void *argument)
{
    const blas_entry *e = argument;
    for (int i = 0; i < e->operands->b.count; i++)
        blas_multiply(e->library, &e->operands->a, &e->operands->b.tensors[i], &e->c);
}

/* Stored the same way. */
static fpjit_tensor decode(fpjit_context *context, fpjit_tensor q, const char *through,
                           const char *type)
{
    fpjit_tensor y = blank_tensor(type, q.rows, q.columns);
    y.transposed = q.transposed;
    fpjit_error error;
    insist_ok(fpjit_simulate(context, &q, spec_named(through ? through : type), &y, NULL, &error),
              &error);
    return y;
}

static verdict compare_results(const fpjit_tensor *actual, const fpjit_tensor *expected,
                               double most_error)
{
    const float *x = actual->codes.data, *y = expected->codes.data;
    double signal = 0, noise = 0;
    for (int64_t i = 0; i < expected->rows * expected->columns; i++) {
        double right = expected->spec->value.element.bits == 64
                           ? ((const double *)expected->codes.data)[i]
                           : y[i];
        signal += right * right;
        noise += (x[i] - right) * (x[i] - right);
    }
    return sqrt(noise / signal) < most_error
               ? NULL
               : failure("the relative RMS error is %g", sqrt(noise / signal));
}

/* The first rows, bit for bit, by the reference. */
static verdict check_accumulator(const product *p)
{
    placed parts[] = {{p->inputs[0]}, {p->inputs[1]}, {p->c}};
    parts[0].tensor.rows = parts[2].tensor.rows = REFERENCE_ROWS;
    matrix values[] = {
        [1] = placed_read(&parts[0]), placed_read(&parts[1]), placed_read(&parts[2])};
    /* Nodes 1 and 2 are the inputs, and 3 is their product. */
    verdict result = check_modelled_product(&p->graph->nodes[3], values, &values[3], product_seed);
    for (size_t i = 0; i < COUNT_OF(values); i++)
        matrix_free(&values[i]);
    return result;
}

static void check_results(const contest *c, const product_kind *kind)
{
    if (kind->keys) {
        insist(check_accumulator(&c->work), c->label);
        return;
    }
    if (c->ours_prepacked.kernel &&
        memcmp(c->work.c.codes.data, c->prepacked.c.codes.data, c->work.c.codes.bytes) != 0)
        insist("prepacking changed the result", c->label);
    for (int i = 0; i < c->blas_count; i++)
        insist(compare_results(&c->work.c, &c->blas[i].c, 1e-5), c->label);
    if (!c->ggml)
        return;
    /* It rounds the activations to 8 bits. */
    ggml_product_read(c->ggml, &c->work.c);
    insist(compare_results(&c->work.c, &c->blas[0].c, 1e-2), ggml_product_name(c->ggml));
}

static void print_ratios(const contest *c, const gemm_row *row, const char *label, int threads,
                         double ours, double fastest_blas)
{
    bool repacks = c->ggml && strstr(ggml_product_name(c->ggml), "CPU_REPACK");
    print_ratio(label, threads, ours, fastest_blas,
                repacks && row->ggml_target > 0 ? 0 : row->target);
    if (!c->ggml)
        return;
    char beside[100];
    snprintf(beside, sizeof beside, "        beside %s", ggml_product_name(c->ggml));
    print_ratio(beside, threads, ours,
                c->contenders[1 + c->blas_count].median_seconds / c->work.b.count,
                repacks ? row->ggml_target : 0);
}

static void print_results(const contest *c, const gemm_row *row, int threads)
{
    double seconds[MOST_BLAS], fastest = INFINITY;
    for (int i = 0; i < c->blas_count; i++) {
        seconds[i] = c->contenders[1 + i].median_seconds / c->operands.b.count;
        fastest = fmin(fastest, seconds[i]);
    }
    print_ratios(c, row, c->label, threads, c->contenders[0].median_seconds / c->work.b.count,
                 fastest);
    if (c->ours_prepacked.kernel)
        print_ratios(c, row, "    prepacked", threads,
                     c->contenders[c->contender_count - 1].median_seconds / c->prepacked.b.count,
                     fastest);
    if (c->onednn)
        print_ratio("    beside oneDNN's int8", threads, c->contenders[0].median_seconds,
                    c->limits->median_seconds, row->onednn_target);
    else if (c->limit_count)
        print_ratio("    prepacked, beside reading", threads,
                    c->contenders[c->contender_count - 1].median_seconds / c->prepacked.b.count,
                    fastest_of(c->limits, c->limit_count) / c->prepacked.b.count,
                    row->reading_target);
    for (int i = 0; i < c->blas_count; i++)
        printf("%s%s %.3f ms", i ? ", " : "    ", c->blas[i].library->name, 1e3 * seconds[i]);
    printf("; %s\n", fpjit_kernel_schedule(c->ours.kernel, 0));
}

static void hold_contest(contest *c, const peers *others, const gemm_row *row, product_size size,
                         int threads)
{
    fpjit_context *context = c->work.context;
    double rest = threads > 1 ? rest_seconds : 0;
    /* Only f64 holds their sums exactly. */
    const char *type =
        strcmp(row->kind.a, "f64") == 0 || strcmp(row->kind.a, "int16") == 0 ? "f64" : "f32";
    c->operands =
        (decoded){decode(context, c->work.inputs[0], row->kind.quantized_a, type),
                  copies_create(decode(context, c->work.inputs[1], NULL, type), size.is_cold)};
    int count = 0;
    c->contenders[count++] = (contender){product_run, &c->ours, rest};
    c->blas_count = others->blas_count;
    for (int i = 0; i < c->blas_count; i++) {
        others->blas[i].set_threads(threads);
        c->blas[i] =
            (blas_entry){&others->blas[i], &c->operands, blank_tensor(type, size.m, size.n)};
        c->contenders[count++] = (contender){blas_run, &c->blas[i], rest};
    }
    c->ggml = size.is_cold ? ggml_product_create(&c->operands.a, &c->work.inputs[1],
                                                 c->work.b.count, threads)
                           : NULL;
    if (c->ggml)
        c->contenders[count++] = (contender){ggml_product_run, c->ggml, rest};
    c->limits = c->contenders + count;
    if (row->onednn_target > 0)
        c->onednn = onednn_product_create(context, size.m, size.n, size.k,
                                          c->work.inputs[1].transposed, threads);
    if (c->onednn)
        c->contenders[count++] = (contender){onednn_product_run, c->onednn, rest};
    for (int i = 0; row->reading_target > 0 && i < READING_VARIANTS; i++) {
        c->readers[i] = (reading){c->prepacked.b.tensors, c->prepacked.b.count, threads, 1 << i};
        c->contenders[count++] = (contender){reading_run, &c->readers[i], rest};
    }
    c->limit_count = (int)(c->contenders + count - c->limits);
    if (c->ours_prepacked.kernel)
        c->contenders[count++] = (contender){product_run, &c->ours_prepacked, rest};
    c->contender_count = count;
    race(c->contenders, count, ROUNDS);
    check_results(c, &row->kind);
    print_results(c, row, threads);
}

static void contest_free(contest *c)
{
    ggml_product_free(c->ggml);
    onednn_product_free(c->onednn);
    for (int i = 0; i < c->blas_count; i++)
        fpjit_tensor_free(&c->blas[i].c);
    fpjit_tensor_free(&c->operands.a);
    copies_free(&c->operands.b);
    fpjit_kernel_free(c->ours.kernel);
    fpjit_kernel_free(c->ours_prepacked.kernel);
    product_free_prepacked(&c->prepacked);
    product_free(&c->work);
}

void bench_gemm(const peers *others, const char *schedule, int threads)
{
    fpjit_context *context = must_create_context(NULL, threads);
    for (const gemm_table *table = gemm_tables; table->title; table++) {
        print_heading(table->title, table->size.m == 1 ? "sgemv ms" : "sgemm ms", true);
        for (const gemm_row *row = table->rows; row->kind.a; row++) {
            const product_kind *kind = &row->kind;
            char label[200];
            snprintf(label, sizeof label, "%s %s%s%s x %s%s%s", table->prefix, kind->a,
                     kind->quantized_a ? " as " : "", kind->quantized_a ? kind->quantized_a : "",
                     kind->b, kind->keys ? ", " : "", kind->keys ? kind->keys : "");
            if (!is_selected(label))
                continue;
            contest c = {label, product_create(context, kind, table->size)};
            c.ours = product_prepare(&c.work, schedule);
            if (table->size.is_cold) {
                c.prepacked = product_prepack(&c.work, true);
                c.ours_prepacked = product_prepare(&c.prepacked, schedule);
            }
            hold_contest(&c, others, row, table->size, threads);
            contest_free(&c);
        }
    }
    fpjit_context_free(context);
}
