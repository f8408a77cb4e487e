/* What casts lose: one kernel for each spec, which casts, decodes and keeps only five numbers. */
#include "ops/one_line.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/definition.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { NOISE, ERROR_SUM, LARGEST_ERROR, CLIPPED, FLUSHED, FIGURES };
enum { SIGNAL, NOT_FINITE };
enum { ERRORS_NOT_FINITE = LARGEST_ERROR + 1 };

typedef struct trial {
    const fpjit_spec *spec; /* NULL for the first trial, which looks at x alone, and for y's. */
    fpjit_kernel *kernel;
    call call;
    fpjit_error error;
} trial;

typedef struct measurement {
    fpjit_context *context;
    fpjit_tensor x;
    const fpjit_tensor *y; /* If set, the one trial is of its values and not of a cast. */
    fpjit_cast_options options;
    fpjit_spec figure_spec;
    trial *trials;
    size_t count;
    double (*here)[FIGURES], (*there)[FIGURES]; /* For each trial. `there` is on x's device. */
    void (*work)(struct measurement *m, size_t index);
    atomic_size_t next;
} measurement;

static void add_figure(measurement *m, size_t index, graph_op op, fpjit_value value)
{
    call *c = &m->trials[index].call;
    fpjit_tensor place = {sizeof place,
                          &m->figure_spec,
                          1,
                          1,
                          {m->there[index] + c->arguments.output_count, sizeof(double)},
                          .device = m->x.device};
    const char name[] = {(char)('a' + c->arguments.output_count), '\0'};
    call_output(c, &place, name,
                graph_reduce(c->graph, op, value, (extent){FPJIT_WHOLE, FPJIT_WHOLE}));
}

/* What a decode gives. */
static fpjit_value decoded(call *c, fpjit_value value, const fpjit_tensor *like)
{
    return call_cast(c, value, format_is_wide(&like->spec->value.element) ? spec_f64 : spec_f32);
}

static fpjit_value squared(fpjit_graph *g, fpjit_value x)
{
    x = graph_cast(g, x, &spec_f64);
    return APPLY(g, OP_MUL, x, x);
}

static fpjit_value is_finite(fpjit_graph *g, fpjit_value x)
{
    return graph_apply_with(g, OP_LESS, APPLY(g, OP_ABS, x), INFINITY);
}

static fpjit_value where_finite(fpjit_graph *g, fpjit_value x)
{
    return APPLY(g, OP_SELECT, is_finite(g, x), x, graph_number(g, 0));
}

static fpjit_value count_not_finite(fpjit_graph *g, fpjit_value x)
{
    return graph_apply_with(g, OP_EQUAL, is_finite(g, x), 0);
}

static fpjit_value seen_as(fpjit_graph *g, graph_op op, fpjit_value x, bool is_wide)
{
    return graph_add(g, (node){is_wide ? spec_f64 : spec_f32, .op = op, .operands = {x}}, NULL);
}

/* Half a step past the lowest value, or past the largest. */
static double edge_of(const format *f, bool is_top)
{
    double end = is_top ? format_largest(f) : format_lowest(f), step;
    if (f->table)
        step = fabs(end - table_ranked(f->table, is_top ? f->table->ranks - 2 : 1));
    else if (is_top || f->is_signed)
        step = format_magnitude(f, format_largest_code(f) + 1) - format_largest(f);
    else
        step = format_magnitude(f, 1) - end;
    return is_top ? end + step / 2 : end - step / 2;
}

static fpjit_value count_clipped(fpjit_graph *g, fpjit_value q, const spec *type, bool is_wide)
{
    const format *f = type->written ? &type->written->form.found.element : &type->element;
    is_wide = is_wide || format_is_wide(f);
    float_mode host = float_mode_enter();
    double top = edge_of(f, true), bottom = edge_of(f, false);
    float_mode_leave(host);
    fpjit_value quotient = seen_as(g, OP_QUOTIENT, q, is_wide);
    return APPLY(
        g, OP_ADD,
        APPLY(g, OP_LESS, graph_number(g, is_wide ? top : double_narrowed(top)), quotient),
        graph_apply_with(g, OP_LESS, quotient, is_wide ? bottom : double_narrowed(bottom)));
}

/* Under a rotation, it is the rotated values that are lost. */
static fpjit_value count_flushed(fpjit_graph *g, fpjit_value x, fpjit_value q, const spec *type)
{
    if (type->rotation) {
        x = rotated_for(g, x, type);
        q = seen_as(g, OP_AS_STORED, q, false);
    }
    return APPLY(g, OP_SELECT, q, graph_number(g, 0), graph_apply_with(g, OP_NOT_EQUAL, x, 0));
}

static void prepare_trial(measurement *m, size_t index)
{
    trial *t = &m->trials[index];
    call *c = &t->call;
    call_begin(c, m->options.seed, m->options.stream);
    fpjit_graph *g = c->graph;
    fpjit_value x = call_input(c, &m->x, "x");
    if (index == 0) {
        add_figure(m, index, OP_TOTAL, squared(g, where_finite(g, x)));
        add_figure(m, index, OP_TOTAL, count_not_finite(g, x));
    } else {
        fpjit_value q = m->y ? call_input(c, m->y, "y") : call_cast(c, x, t->spec->value);
        fpjit_value y = decoded(c, q, m->y ? m->y : &m->x);
        /* Two tensors may be far apart, and f32 might not hold the difference. */
        if (m->y)
            y = call_cast(c, y, spec_f64);
        fpjit_value error = APPLY(g, OP_SUB, m->y ? decoded(c, x, &m->x) : x, y);
        fpjit_value size = APPLY(g, OP_ABS, m->y ? where_finite(g, error) : error);
        add_figure(m, index, OP_TOTAL, squared(g, size));
        add_figure(m, index, OP_TOTAL, size);
        add_figure(m, index, OP_BLOCK_AMAX, size);
        add_figure(
            m, index, OP_TOTAL,
            m->y ? count_not_finite(g, error)
                 : count_clipped(g, q, &t->spec->value, format_is_wide(&m->x.spec->value.element)));
        if (!m->y)
            add_figure(m, index, OP_TOTAL, count_flushed(g, x, q, &t->spec->value));
    }
    call_prepare(c, m->context, &t->kernel, &t->error);
}

static void run_trial(measurement *m, size_t index)
{
    trial *t = &m->trials[index];
    fpjit_call(m->context, t->kernel, &t->call.arguments, &t->error);
}

static void take_trials(void *argument, int thread)
{
    (void)thread;
    measurement *m = argument;
    for (size_t index = m->next++; index < m->count; index = m->next++)
        m->work(m, index);
}

static fpjit_status work_on_all(measurement *m, void (*work)(measurement *, size_t), int threads,
                                fpjit_error *error)
{
    m->work = work;
    m->next = 0;
    pool_run_nesting(m->context->threads, threads, take_trials, m);
    for (const trial *t = m->trials; t < m->trials + m->count; t++) {
        if (t->error.status == FPJIT_OK)
            continue;
        error_write(error, t->error.status, "%s", t->error.message);
        if (t->spec)
            error_prefix(error, "%.150s", fpjit_spec_name(t->spec));
        return t->error.status;
    }
    return FPJIT_OK;
}

/* With enough specs, a thread takes whole ones. Small tensors then use every core too. */
static fpjit_status run_trials(measurement *m, fpjit_error *error)
{
    const pool *threads = m->context->threads;
    int all = (int)min64(pool_threads(threads), (int64_t)m->count);
    bool shares_specs =
        m->x.device.kind == FPJIT_CPU && m->count > 2 * (size_t)pool_threads(threads);
    TRY(work_on_all(m, prepare_trial, all, error));
    TRY(work_on_all(m, run_trial, shares_specs ? all : 1, error));
    return fpjit_memory_copy(the_host, m->here, m->x.device, m->there, m->count * sizeof *m->here,
                             m->options.stream, error);
}

static fpjit_loss loss_of(const measurement *m, const double *found)
{
    float_mode mode = float_mode_enter();
    const double *own = m->here[0];
    fpjit_loss loss = {.not_finite = (uint64_t)own[NOT_FINITE], .signal = own[SIGNAL]};
    if (m->y) {
        loss.became_not_finite = (uint64_t)found[ERRORS_NOT_FINITE] - loss.not_finite;
    } else if (!loss.not_finite) {
        loss.clipped = (uint64_t)found[CLIPPED];
        loss.flushed = (uint64_t)found[FLUSHED];
    }
    if (m->y || !loss.not_finite) {
        bool has_figures = isfinite(found[LARGEST_ERROR]) && !loss.became_not_finite;
        loss.noise = has_figures ? found[NOISE] : INFINITY;
        loss.error_sum = has_figures ? found[ERROR_SUM] : INFINITY;
        loss.largest_error = has_figures ? found[LARGEST_ERROR] : INFINITY;
    }
    float_mode_leave(mode);
    return loss;
}

static fpjit_status write_losses(const measurement *m, fpjit_loss *losses, fpjit_error *error)
{
    extent shape = tensor_shape(&m->x);
    for (size_t i = 1; i < m->count; i++) {
        fpjit_tensor q = m->y ? *m->y : (fpjit_tensor){0};
        if (!m->y)
            TRY(fpjit_tensor_describe(&q, sizeof q, m->trials[i].spec, shape.rows, shape.columns,
                                      error));
        fpjit_loss loss = loss_of(m, m->here[i]);
        loss.values = (uint64_t)(shape.rows * shape.columns);
        for (part which = PART_CODES; (int)which < PARTS; which++)
            loss.bytes += tensor_plane(&q, which)->bytes;
        char *theirs = (char *)losses + (i - 1) * losses->size;
        memmove(theirs, &losses->size, sizeof losses->size);
        TRY(sized_write(theirs, &loss, sizeof loss, "fpjit_loss", error));
    }
    return FPJIT_OK;
}

static fpjit_status measure_all(measurement *m, const fpjit_spec *const *specs, fpjit_error *error)
{
    m->trials = calloc(m->count, sizeof *m->trials);
    m->here = calloc(m->count, sizeof *m->here);
    if (!m->trials || !m->here)
        return FAIL_MEMORY(error);
    for (size_t i = 1; specs && i < m->count; i++) {
        if (!specs[i - 1])
            return FAIL_ARGUMENT(error, "spec %zu is NULL", i - 1);
        m->trials[i].spec = specs[i - 1];
    }
    void *there = NULL;
    size_t bytes = m->count * sizeof *m->here;
    TRY(fpjit_memory_allocate(m->x.device, bytes, &there, error));
    m->there = there;
    TRY(fpjit_memory_copy(m->x.device, there, the_host, m->here, bytes, m->options.stream, error));
    return run_trials(m, error);
}

static fpjit_status measure(measurement *m, const fpjit_spec *const *specs, fpjit_loss *losses,
                            fpjit_error *error)
{
    /* One trip to the GPU serves every spec. */
    fpjit_tensor given = m->x;
    bool travels = given.device.kind == FPJIT_CPU && m->context->device.kind != FPJIT_CPU;
    if (travels)
        TRY(fpjit_tensor_clone(m->context->device, &m->x, sizeof m->x, &given, m->options.stream,
                               error));

    fpjit_status status = measure_all(m, specs, error);
    if (status == FPJIT_OK)
        status = write_losses(m, losses, error);
    for (size_t i = 0; m->trials && i < m->count; i++)
        fpjit_kernel_free(m->trials[i].kernel);
    fpjit_memory_free(m->x.device, m->there);
    if (travels)
        fpjit_tensor_free(&m->x);
    free(m->trials);
    free(m->here);
    return status;
}

fpjit_status fpjit_measure(fpjit_context *context, const fpjit_tensor *x,
                           const fpjit_spec *const *specs, size_t count,
                           const fpjit_cast_options *options, fpjit_loss *losses,
                           fpjit_error *error)
{
    REQUIRE(context, error);
    measurement m = {context, .figure_spec.value = spec_f64, .count = count + 1};
    TRY(read_plain_options(options, &m.options, error));
    TRY(tensor_read_named(x, "x", &m.x, error));
    if (count == 0)
        return FPJIT_OK;
    REQUIRE(specs, error);
    REQUIRE(losses, error);
    if (count > 1 && losses->size == count * sizeof *losses)
        return FAIL_ARGUMENT(
            error,
            "the first loss's size is that of the whole array; set it to sizeof(fpjit_loss)");
    return measure(&m, specs, losses, error);
}

fpjit_status fpjit_compare(fpjit_context *context, const fpjit_tensor *x, const fpjit_tensor *y,
                           const fpjit_cast_options *options, fpjit_loss *loss, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(loss, error);
    fpjit_tensor other;
    measurement m = {context, .y = &other, .figure_spec.value = spec_f64, .count = 2};
    TRY(read_plain_options(options, &m.options, error));
    TRY(tensor_read_named(x, "x", &m.x, error));
    TRY(tensor_read_named(y, "y", &other, error));
    return measure(&m, NULL, loss, error);
}

fpjit_status fpjit_prescale(fpjit_context *context, const fpjit_tensor *x, const fpjit_spec *type,
                            const fpjit_tensor *y, const fpjit_cast_options *options,
                            fpjit_error *error)
{
    if (!type)
        return FAIL_ARGUMENT(error, "spec is NULL");
    fpjit_cast_options o;
    TRY(read_plain_options(options, &o, error));
    call c;
    call_begin(&c, o.seed, o.stream);
    fpjit_value q = call_cast(&c, call_input(&c, x, "x"), type->value);
    call_output(&c, y, "y", seen_as(c.graph, OP_QUOTIENT, q, format_is_wide(&type->value.element)));
    return call_finish(&c, context, error);
}
