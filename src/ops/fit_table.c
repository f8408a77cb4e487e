/* fpjit_fit_table. A kernel gives each value over its scale, and what an error there would cost.
 * The table that suits their histogram best is then found exactly, by dynamic programming. */
#include "ops/scratch.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

#include <math.h>
#include <stdlib.h>

/* A bin holds the f32s that agree in their top bits. Searched scales follow the table, and the
 * table follows them, so those take several rounds. */
enum { BIN_BITS = 18, BINS = 1 << BIN_BITS, SEARCH_ROUNDS = 3 };

typedef struct bin {
    double weight, sum;
} bin;

typedef struct fitting {
    fpjit_context *context;
    const fpjit_tensor *tensors, *importances;
    size_t count;
    fpjit_cast_options options;
    spec type;
    bin bins[BINS + 1];
    double costs[2][BINS + 1];
} fitting;

/* ---- The histogram ---- */

static size_t bin_of(float value)
{
    uint32_t bits = bits_of_float(value + 0.0F);
    return (bits >> 31 ? ~bits : bits | UINT32_C(1) << 31) >> (32 - BIN_BITS);
}

/* The top half of `found` gets the quotients, and the bottom half the roots of their weights. */
static fpjit_status weigh_quotients(const fitting *f, const fpjit_tensor *x,
                                    const fpjit_tensor *importance, const fpjit_tensor *found,
                                    fpjit_error *error)
{
    call c;
    call_begin(&c, f->options.seed, f->options.stream);
    fpjit_graph *g = c.graph;
    fpjit_value source = call_input(&c, x, "x"), one = graph_number(g, 1);
    fpjit_value given = importance ? call_input(&c, importance, "importance") : 0;
    node cast = {f->type, .op = OP_CAST, .operands = {source}};
    cast.operands[CAST_IMPORTANCE] = spec_compares_errors(&f->type) ? given : 0;
    fpjit_value q = graph_add_with_parts(g, cast, NULL);
    fpjit_value root =
        graph_cast(g, APPLY(g, OP_SELECT, one, given ? given : one, source), &spec_f32);
    if (f->type.rotation)
        root = graph_reduce(g, OP_BLOCK_SUM, root, spec_rotated_run(&f->type));
    root = graph_spread_like(g, APPLY(g, OP_SQRT, root), source);
    for (part which = PART_SCALES; q && (int)which < BUILT_IN_PARTS; which++)
        if (which != PART_ZEROS && spec_has_part(&f->type, which))
            root = APPLY(g, OP_MUL, root, g->nodes[q].operands[which]);

    extent shape = tensor_shape(x);
    fpjit_tensor top = sheet_window(*found, (extent){0}, shape),
                 bottom = sheet_window(*found, (extent){shape.rows, 0}, shape);
    call_output(&c, &top, "quotients",
                graph_add(g, (node){spec_f32, .op = OP_QUOTIENT, .operands = {q}}, NULL));
    call_output(&c, &bottom, "roots", root);
    return call_finish(&c, f->context, error);
}

static fpjit_status count_in(fitting *f, scratch *s, const fpjit_tensor *x,
                             const fpjit_tensor *importance, fpjit_error *error)
{
    extent shape = tensor_shape(x);
    fpjit_tensor found;
    TRY(scratch_sheet(s, spec_f32.element, (extent){2 * shape.rows, shape.columns}, &found, error));
    TRY(weigh_quotients(f, x, importance, &found, error));
    float *copy = s->device.kind == FPJIT_CPU ? NULL : malloc(found.codes.bytes + 1);
    if (s->device.kind != FPJIT_CPU && !copy)
        return FAIL_MEMORY(error);
    fpjit_status status = copy ? fpjit_memory_copy(the_host, copy, s->device, found.codes.data,
                                                   found.codes.bytes, s->stream, error)
                               : FPJIT_OK;
    const float *quotients = copy ? copy : found.codes.data;
    int64_t count = status == FPJIT_OK ? shape.rows * shape.columns : 0;
    for (int64_t i = 0; i < count; i++) {
        double weight = (double)quotients[count + i] * quotients[count + i];
        if (isfinite(weight * quotients[i])) {
            bin *b = &f->bins[bin_of(quotients[i])];
            *b = (bin){b->weight + weight, b->sum + weight * quotients[i]};
        }
    }
    free(copy);
    return status;
}

static fpjit_status count_all(fitting *f, fpjit_error *error)
{
    memset(f->bins, 0, sizeof f->bins);
    for (size_t i = 0; i < f->count; i++) {
        fpjit_tensor x, importance;
        TRY(tensors_read(f->tensors, i, &x, error));
        if (f->importances)
            TRY(tensors_read(f->importances, i, &importance, error));
        x.size = importance.size = sizeof x;
        scratch *s = scratch_create(f->context, &x, f->options.stream);
        if (!s)
            return FAIL_MEMORY(error);
        fpjit_status status = count_in(f, s, &x, f->importances ? &importance : NULL, error);
        status = scratch_finish(s, status, error);
        if (status != FPJIT_OK) {
            error_prefix(error, "tensor %zu", i);
            return status;
        }
    }
    return FPJIT_OK;
}

/* ---- The table ---- */

/* Turns the bins that are not empty into running totals, from a first of 0. Returns how many. A
 * heavy weight at 0 holds one of the table's values there. */
static int accumulate(bin *bins)
{
    double all = 0;
    for (int i = 0; i < BINS; i++)
        all += bins[i].weight;
    bins[bin_of(0)].weight += 1024 * all;
    int count = 0;
    bin total = {0};
    for (int i = 0; i < BINS; i++) {
        bin next = {total.weight + bins[i].weight, total.sum + bins[i].sum};
        if (next.weight > total.weight) {
            bins[count++] = total;
            total = next;
        }
    }
    bins[count] = total;
    return count;
}

/* The best ways to cut the first bins into one more run than `before` has. */
typedef struct cutting {
    const bin *totals;
    const double *before;
    double *costs;
    int *starts; /* Of the last run. */
} cutting;

/* A run costs its squared error about its mean, less a sum that no cut changes. The best start
 * never moves back as the end moves on, so each half of the ends needs only half of the starts. */
static void cut(const cutting *c, int first_end, int last_end, int first_start, int last_start)
{
    if (first_end > last_end)
        return;
    int end = (first_end + last_end) / 2, best = first_start;
    c->costs[end] = INFINITY;
    for (int start = first_start; start <= last_start && start < end; start++) {
        double sum = c->totals[end].sum - c->totals[start].sum;
        double cost =
            c->before[start] - sum * sum / (c->totals[end].weight - c->totals[start].weight);
        best = cost < c->costs[end] ? start : best;
        c->costs[end] = fmin(c->costs[end], cost);
    }
    c->starts[end] = best;
    cut(c, first_end, end - 1, first_start, best);
    cut(c, end + 1, last_end, best, last_start);
}

/* In rising order. With fewer bins than values, the last repeats. */
static fpjit_status find_means(fitting *f, int size, double *means, fpjit_error *error)
{
    int count = accumulate(f->bins), runs = (int)min64(size, count);
    if (count < 2)
        return FAIL_ARGUMENT(error, "there is nothing to fit a table to: every value is 0, is not "
                                    "finite, or has no importance");
    int *starts = malloc((size_t)runs * (size_t)(count + 1) * sizeof *starts);
    if (!starts)
        return FAIL_MEMORY(error);
    for (int end = 0; end <= count; end++)
        f->costs[0][end] = end ? INFINITY : 0;
    for (int run = 0; run < runs; run++)
        cut(&(cutting){f->bins, f->costs[run % 2], f->costs[1 - run % 2],
                       starts + (ptrdiff_t)run * (count + 1)},
            run + 1, count, run, count - 1);
    for (int run = runs - 1, end = count; run >= 0; run--) {
        int start = starts[run * (count + 1) + end];
        means[run] =
            (f->bins[end].sum - f->bins[start].sum) / (f->bins[end].weight - f->bins[start].weight);
        end = start;
    }
    for (int i = runs; i < size; i++)
        means[i] = means[runs - 1];
    free(starts);
    return FPJIT_OK;
}

/* Values are rounded to multiples of one unit, so that products can sum them by integers: of 8 bits
 * for up to 16 values under a scale, and otherwise of 16. */
static fpjit_status replace_table(fitting *f, fpjit_error *error)
{
    format *element = &f->type.element, made;
    int size = 1 << element->bits, nearest_zero = 0;
    double means[LARGEST_TABLE] = {0};
    float values[LARGEST_TABLE];
    TRY(find_means(f, size, means, error));
    double reach = fmax(-means[0], means[size - 1]);
    double unit = exp2(ceil(log2(reach / (size <= 16 && f->type.scaled ? INT8_MAX : INT16_MAX))));
    for (int i = 0; i < size; i++) {
        values[i] = (float)(nearbyint(means[i] / unit) * unit) + 0.0F;
        nearest_zero = fabs(means[i]) < fabs(means[nearest_zero]) ? i : nearest_zero;
    }
    values[nearest_zero] = 0;
    TRY(format_of_table(values, size, &made, error));
    made.round = element->round == format_default_rounding(element) ? ROUND_EVEN : element->round;
    made.random_bits = element->random_bits;
    made.overflow = format_default_overflow(&made, f->type.scaled);
    /* The scales stay those that the table was fitted under. */
    if (f->type.scaled && !f->type.peak_count)
        f->type.peaks[f->type.peak_count++] = (float)format_largest(element);
    spec_drop(&f->type);
    *element = made;
    return table_check(made.table, error);
}

static fpjit_status fit(fitting *f, fpjit_spec **fitted, fpjit_error *error)
{
    for (int round = 0; round < (spec_compares_errors(&f->type) ? SEARCH_ROUNDS : 1); round++) {
        TRY(count_all(f, error));
        TRY(replace_table(f, error));
    }
    /* Through its text, which drops a peak that is the table's largest value. */
    return fpjit_spec_parse(spec_spell(&f->type).text, fitted, error);
}

fpjit_status fpjit_fit_table(fpjit_context *context, const fpjit_tensor *tensors,
                             const fpjit_tensor *importances, size_t count, const fpjit_spec *like,
                             const fpjit_cast_options *options, fpjit_spec **fitted,
                             fpjit_error *error)
{
    REQUIRE(fitted, error);
    *fitted = NULL;
    REQUIRE(context, error);
    REQUIRE(tensors, error);
    REQUIRE(like, error);
    fpjit_cast_options o;
    TRY(read_plain_options(options, &o, error));
    const spec *type = &like->value;
    if (type->written || type->has_zeros || 1 << min64(type->element.bits, 9) > LARGEST_TABLE ||
        type->rule == RULE_EVEN)
        return FAIL(error, FPJIT_ERROR_SPEC,
                    "a table cannot take the place of the elements of %.200s: it needs a built-in "
                    "spec of up to 8 bits, with no zero points and not rule=even",
                    fpjit_spec_name(like));
    fitting *f = calloc(1, sizeof *f);
    if (!f)
        return FAIL_MEMORY(error);
    f->context = context;
    f->tensors = tensors;
    f->importances = importances;
    f->count = count;
    f->options = o;
    f->type = *type;
    spec_hold(type);
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = fit(f, fitted, error);
    library_float_mode_leave(&host);
    spec_drop(&f->type);
    free(f);
    return status;
}
