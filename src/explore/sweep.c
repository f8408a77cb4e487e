/* A sweep's life: its creation, and the measuring of its losses. */
#include "explore/sweep.h"

#include "files/storage.h"

#include <errno.h>
#include <stdlib.h>

/* A round's kernels fit a context's memory cache even for three types of tensor. A step is about a
 * second's work. */
enum { ROUND_CANDIDATES = 128, FEWEST_STEP_CANDIDATES = 16, STEP_VALUES = 1 << 30 };

static bool read_seed(fpjit_sweep *s, const uint64_t *seed, fpjit_error *error)
{
    s->has_seed = seed != NULL;
    s->seed = seed ? *seed : 0;
    for (size_t i = 0; i < s->candidate_count && !seed; i++)
        if (spec_info(s->candidates[i]).is_stochastic)
            return REFUSE(error, "%.200s rounds stochastically, and so needs a seed",
                          fpjit_spec_name(s->candidates[i]));
    return true;
}

fpjit_status fpjit_sweep_create(const fpjit_sweep_options *options, fpjit_sweep **sweep,
                                fpjit_error *error)
{
    REQUIRE(sweep, error);
    *sweep = NULL;
    fpjit_sweep_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_sweep_options", error));
    fpjit_sweep *s = calloc(1, sizeof *s);
    if (!s)
        return FAIL_MEMORY(error);
    fpjit_error cause;
    bool listed = sweep_list_candidates(s, &o, &cause) && read_seed(s, o.seed, &cause) &&
                  sweep_list_tensors(s, &o, &cause);
    if (json_had_memory(listed, &cause)) {
        s->unmeasured = s->tensor_count * s->candidate_count;
        *sweep = s;
        return FPJIT_OK;
    }
    int number = errno;
    fpjit_sweep_free(s);
    errno = number;
    return error_hand_over(&cause, error);
}

void fpjit_sweep_free(fpjit_sweep *sweep)
{
    if (!sweep)
        return;
    for (size_t i = 0; i < sweep->tensor_count; i++) {
        free(sweep->tensors[i].name);
        free(sweep->tensors[i].losses);
    }
    for (size_t i = 0; i < sweep->omission_count; i++) {
        free(sweep->omissions[i].name);
        free(sweep->omissions[i].reason);
    }
    for (size_t i = 0; i < sweep->candidate_count; i++)
        fpjit_spec_free(sweep->candidates[i]);
    tensor_file_close(&sweep->file);
    fpjit_tensor_free(&sweep->samples);
    fpjit_spec_free(sweep->sample_spec);
    free(sweep->tensors);
    free(sweep->omissions);
    free((void *)sweep->candidates);
    free(sweep->source);
    free(sweep);
}

fpjit_status fpjit_sweep_describe(const fpjit_sweep *sweep, fpjit_sweep_info *info,
                                  fpjit_error *error)
{
    REQUIRE(sweep, error);
    fpjit_sweep_info ours = {.tensor_count = sweep->tensor_count,
                             .candidate_count = sweep->candidate_count};
    return sized_write(info, &ours, sizeof ours, "fpjit_sweep_info", error);
}

const fpjit_spec *fpjit_sweep_candidate(const fpjit_sweep *sweep, size_t candidate)
{
    return sweep && candidate < sweep->candidate_count ? sweep->candidates[candidate] : NULL;
}

static uint64_t values_of(const swept_tensor *t)
{
    return (uint64_t)(t->rows * t->columns);
}

const char *fpjit_sweep_tensor(const fpjit_sweep *sweep, size_t tensor, uint64_t *values)
{
    if (!sweep || tensor >= sweep->tensor_count)
        return NULL;
    if (values)
        *values = values_of(&sweep->tensors[tensor]);
    return sweep->tensors[tensor].name;
}

fpjit_layer fpjit_sweep_layer(const fpjit_sweep *sweep, size_t tensor)
{
    return sweep && tensor < sweep->tensor_count ? sweep->tensors[tensor].layer
                                                 : FPJIT_LAYER_UNKNOWN;
}

bool candidate_fits(const fpjit_sweep *s, size_t candidate, const swept_tensor *t)
{
    fpjit_error unused;
    return check_rotation_fits(s->candidates[candidate], t->rows, t->columns, &unused);
}

static void record(fpjit_sweep *s, swept_tensor *t, size_t candidate, fpjit_loss loss)
{
    s->unmeasured -= t->losses[candidate].size == 0;
    loss.size = sizeof loss;
    t->losses[candidate] = loss;
}

typedef struct sweep_run {
    fpjit_context *context;
    fpjit_sweep *sweep;
    fpjit_sweep_run_options options;
    fpjit_spec *lossless; /* It stands in for a candidate that does not fit. */
    double done, total;   /* In values times candidates. */
    bool is_stopped;
    fpjit_tensor view; /* Of the tensor in hand. */
    mapping copy;      /* From malloc. It holds the view's planes, if they are a file's. */
} sweep_run;

static bool take_in_hand(sweep_run *run, const swept_tensor *t, fpjit_error *error)
{
    run->view = t->view;
    if (!t->in_file || (run->sweep->reads_in_place && !tensor_is_scattered(t->in_file)))
        return true;
    size_t bytes = planes_place(&run->view, NULL);
    if (bytes > run->copy.bytes) {
        free(run->copy.data);
        run->copy = (mapping){malloc(bytes), bytes};
    }
    if (!run->copy.data)
        return REFUSE_MEMORY(error);
    planes_place(&run->view, run->copy.data);
    return tensor_file_copy(&run->sweep->file, t->in_file, run->context, &run->view, error) ||
           REFUSE_IN(error, "%s", run->sweep->source);
}

static bool measure_along_inputs(const sweep_run *run, const swept_tensor *t,
                                 const fpjit_spec **specs, size_t count, fpjit_loss *losses,
                                 fpjit_error *error)
{
    const fpjit_sweep *s = run->sweep;
    fpjit_spec *turned[ROUND_CANDIDATES] = {0};
    bool done = true;
    for (size_t i = 0; done && i < count && layer_is_turned(t->layer); i++) {
        done = spec_along_inputs(specs[i], t->layer, &t->shape, &turned[i], error);
        specs[i] = turned[i];
    }
    fpjit_cast_options options = {sizeof options, s->has_seed ? &s->seed : NULL,
                                  .stream = run->options.stream};
    done = done && !fpjit_measure(run->context, &run->view, specs, count, &options, losses, error);
    for (size_t i = 0; i < count; i++)
        fpjit_spec_free(turned[i]);
    return done || REFUSE_IN(error, "tensor '%s'", t->name);
}

static bool measure_step(sweep_run *run, swept_tensor *t, size_t first, size_t end,
                         fpjit_error *error)
{
    fpjit_sweep *s = run->sweep;
    const fpjit_spec *specs[ROUND_CANDIDATES];
    size_t wanted[ROUND_CANDIDATES], count = 0;
    for (size_t i = first; i < end; i++) {
        if (t->losses[i].size)
            continue;
        specs[count] = candidate_fits(s, i, t) ? s->candidates[i] : run->lossless;
        wanted[count++] = i;
    }
    fpjit_loss losses[ROUND_CANDIDATES] = {{sizeof *losses}};
    if (count && !measure_along_inputs(run, t, specs, count, losses, error))
        return false;
    for (size_t i = 0; i < count; i++)
        record(s, t, wanted[i],
               candidate_fits(s, wanted[i], t) ? losses[i] : loss_if_kept(t, &losses[i]));
    run->done += (double)values_of(t) * (double)(end - first);
    run->is_stopped =
        run->options.progress && !run->options.progress(run->options.user, run->done / run->total);
    return true;
}

static size_t lesser(size_t a, size_t b)
{
    return a < b ? a : b;
}

static bool measure_round(sweep_run *run, size_t first, size_t end, fpjit_error *error)
{
    fpjit_sweep *s = run->sweep;
    for (swept_tensor *t = s->tensors; t < s->tensors + s->tensor_count && !run->is_stopped; t++) {
        if (!take_in_hand(run, t, error))
            return false;
        size_t step = FEWEST_STEP_CANDIDATES + STEP_VALUES / values_of(t);
        for (size_t at = first; at < end && !run->is_stopped; at += step)
            if (!measure_step(run, t, at, lesser(at + step, end), error))
                return false;
        tensor_file_release(&s->file, &t->view);
    }
    return true;
}

fpjit_status fpjit_sweep_run(fpjit_context *context, fpjit_sweep *sweep,
                             const fpjit_sweep_run_options *options, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(sweep, error);
    sweep_run run = {context, sweep};
    TRY(sized_read(&run.options, sizeof run.options, options, "fpjit_sweep_run_options", error));
    TRY(fpjit_spec_parse("f64", &run.lossless, error));
    for (size_t i = 0; i < sweep->tensor_count; i++)
        run.total += (double)values_of(&sweep->tensors[i]) * (double)sweep->candidate_count;
    fpjit_error cause;
    bool done = true;
    for (size_t first = 0; first < sweep->candidate_count && done && !run.is_stopped;
         first += ROUND_CANDIDATES)
        done = measure_round(&run, first, lesser(first + ROUND_CANDIDATES, sweep->candidate_count),
                             &cause);
    fpjit_spec_free(run.lossless);
    free(run.copy.data);
    return done ? FPJIT_OK : error_hand_over(&cause, error);
}

static fpjit_status check_indexes(const fpjit_sweep *sweep, size_t tensor, size_t candidate,
                                  fpjit_error *error)
{
    REQUIRE(sweep, error);
    if (tensor >= sweep->tensor_count || candidate >= sweep->candidate_count)
        return FAIL_ARGUMENT(
            error, "an index is out of range: the sweep has %zu tensors and %zu candidates",
            sweep->tensor_count, sweep->candidate_count);
    return FPJIT_OK;
}

fpjit_status fpjit_sweep_record(fpjit_sweep *sweep, size_t tensor, size_t candidate,
                                const fpjit_loss *loss, fpjit_error *error)
{
    TRY(check_indexes(sweep, tensor, candidate, error));
    REQUIRE(loss, error);
    fpjit_loss ours;
    TRY(sized_read(&ours, sizeof ours, loss, "fpjit_loss", error));
    swept_tensor *t = &sweep->tensors[tensor];
    if (ours.values != values_of(t))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "that loss is of a tensor with another size than '%.200s'", t->name);
    record(sweep, t, candidate, ours);
    return FPJIT_OK;
}

bool sweep_check_measured(const fpjit_sweep *s, fpjit_error *error)
{
    return s->unmeasured == 0 ||
           REFUSE(error, "%zu losses are not measured yet; run the sweep to its end",
                  s->unmeasured);
}

fpjit_status fpjit_sweep_loss(const fpjit_sweep *sweep, size_t tensor, size_t candidate,
                              fpjit_loss *loss, fpjit_error *error)
{
    bool is_total = tensor == FPJIT_SWEEP_TOTAL;
    TRY(check_indexes(sweep, is_total ? 0 : tensor, candidate, error));
    fpjit_error cause;
    if (!sweep_check_measured(sweep, &cause))
        return error_hand_over(&cause, error);
    fpjit_loss ours =
        is_total ? sweep_total(sweep, candidate) : sweep->tensors[tensor].losses[candidate];
    return sized_write(loss, &ours, sizeof ours, "fpjit_loss", error);
}
