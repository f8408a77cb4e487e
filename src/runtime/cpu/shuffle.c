/* fpjit_shuffle_bits: its checks, its kernel, and the loops around that. */
#include "base/numbers.h"
#include "codegen/cpu/emit.h"
#include "runtime/context.h"
#include "runtime/cpu/state.h"

enum { FEWEST_STEP_BYTES = 64, TASK_BYTES = 1 << 17 };

typedef struct shuffling {
    fpjit_shuffle order;
    size_t source_bytes, target_bytes; /* Of a record of each array, together. */
    size_t records, step;              /* The second is how many the kernel takes at a time. */
    shuffling_function *function;
} shuffling;

static fpjit_status measure_side(const fpjit_records *arrays, size_t count, size_t records,
                                 size_t *bytes, fpjit_error *error)
{
    if (!arrays || count < 1 || count > FPJIT_MOST_PLANES)
        return FAIL_ARGUMENT(error, "a shuffle has 1 to %d sources, and as many targets at most",
                             FPJIT_MOST_PLANES);
    for (size_t i = 0; i < count; i++) {
        if (arrays[i].record_bytes < 1 || arrays[i].record_bytes > FPJIT_MOST_RECORD_BYTES - *bytes)
            return FAIL_ARGUMENT(error, "a side's records must take 1 to %d bytes together",
                                 FPJIT_MOST_RECORD_BYTES);
        if (records && !arrays[i].data)
            return FAIL(error, FPJIT_ERROR_BUFFER, "the data of an array of records is NULL");
        *bytes += arrays[i].record_bytes;
    }
    return FPJIT_OK;
}

static bool overlaps_any(const fpjit_records *own, const fpjit_records *others, size_t count,
                         size_t records)
{
    for (const fpjit_records *other = others; other < others + count; other++)
        if ((uintptr_t)own->data - (uintptr_t)other->data < records * other->record_bytes ||
            (uintptr_t)other->data - (uintptr_t)own->data < records * own->record_bytes)
            return true;
    return false;
}

static fpjit_status check(shuffling *s, fpjit_error *error)
{
    const fpjit_shuffle *o = &s->order;
    REQUIRE(o->origins, error);
    if (s->records > (size_t)1 << 38)
        return FAIL(error, FPJIT_ERROR_SHAPE, "%zu records are too many", s->records);
    TRY(measure_side(o->sources, o->source_count, s->records, &s->source_bytes, error));
    TRY(measure_side(o->targets, o->target_count, s->records, &s->target_bytes, error));
    for (size_t i = 0; i < 8 * s->target_bytes; i++)
        if (o->origins[i] % FPJIT_INVERTED >= 8 * s->source_bytes)
            return FAIL_ARGUMENT(error, "origin %zu is %d, but the sources have %zu bits", i,
                                 o->origins[i] % FPJIT_INVERTED, 8 * s->source_bytes);
    for (size_t i = 0; i < o->target_count; i++)
        if (overlaps_any(&o->targets[i], o->sources, o->source_count, s->records) ||
            overlaps_any(&o->targets[i], o->targets, i, s->records))
            return FAIL(error, FPJIT_ERROR_BUFFER, "target %zu overlaps another array", i);
    return FPJIT_OK;
}

static fpjit_status generate(void *argument, fpjit_error *error)
{
    (void)error;
    compilation *job = argument;
    const shuffling *s = job->subject;
    cpu_kernel *own = cpu_state(job->kernel);
    cpu_source source = cpu_emit_shuffle(&s->order, own->target, (int)s->step, &job->scratch);
    job->source = source.code;
    own->symbol = source.symbol;
    own->program.function_count = 1;
    return FPJIT_OK;
}

static fpjit_status find_kernel(fpjit_context *context, const shuffling *s, fpjit_kernel **kernel,
                                fpjit_error *error)
{
    const fpjit_shuffle *o = &s->order;
    size_t sizes[2][FPJIT_MOST_PLANES] = {{0}};
    for (size_t i = 0; i < FPJIT_MOST_PLANES; i++) {
        sizes[0][i] = i < o->source_count ? o->sources[i].record_bytes : 0;
        sizes[1][i] = i < o->target_count ? o->targets[i].record_bytes : 0;
    }
    digest key = digest_extend(digest_extend_string((digest){0}, "shuffle"), sizes, sizeof sizes);
    key = digest_extend(key, o->origins, 8 * s->target_bytes * sizeof *o->origins);
    compilation job = {.context = context, .generate = generate, .subject = s, .contract = key};
    return kernel_obtain(&job, (fpjit_device){FPJIT_CPU}, key, kernel, error);
}

static void point_at(const fpjit_records *arrays, size_t count, size_t record, void **pointers)
{
    for (size_t i = 0; i < count; i++)
        pointers[i] = (char *)arrays[i].data + record * arrays[i].record_bytes;
}

static size_t steps_a_task(const shuffling *s)
{
    return TASK_BYTES / (s->step * s->target_bytes);
}

static void run_task(void *argument, int index)
{
    const shuffling *s = argument;
    size_t first = (size_t)index * steps_a_task(s);
    void *sources[FPJIT_MOST_PLANES], *targets[FPJIT_MOST_PLANES];
    point_at(s->order.sources, s->order.source_count, first * s->step, sources);
    point_at(s->order.targets, s->order.target_count, first * s->step, targets);
    s->function(sources, targets,
                min64((int64_t)steps_a_task(s), (int64_t)(s->records / s->step - first)));
}

/* Fewer records than a step go through buffers. */
static void run_rest(const shuffling *s)
{
    const fpjit_shuffle *o = &s->order;
    size_t rest = s->records % s->step;
    void *sources[FPJIT_MOST_PLANES], *targets[FPJIT_MOST_PLANES], *ends[FPJIT_MOST_PLANES];
    char staged[2 * FPJIT_MOST_RECORD_BYTES] = {0}, *at = staged;
    point_at(o->sources, o->source_count, s->records - rest, ends);
    for (size_t i = 0; i < o->source_count; at += s->step * o->sources[i++].record_bytes)
        sources[i] = memcpy(at, ends[i], rest * o->sources[i].record_bytes);
    for (size_t i = 0; i < o->target_count; at += s->step * o->targets[i++].record_bytes)
        targets[i] = at;
    s->function(sources, targets, 1);
    point_at(o->targets, o->target_count, s->records - rest, ends);
    for (size_t i = 0; i < o->target_count; i++)
        memcpy(ends[i], targets[i], rest * o->targets[i].record_bytes);
}

fpjit_status fpjit_shuffle_bits(fpjit_context *context, const fpjit_shuffle *shuffle,
                                size_t records, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(shuffle, error);
    shuffling s = {.records = records, .step = 1};
    TRY(sized_read(&s.order, sizeof s.order, shuffle, "fpjit_shuffle", error));
    TRY(check(&s, error));
    while (s.step * s.source_bytes < FEWEST_STEP_BYTES &&
           s.step * s.target_bytes < FEWEST_STEP_BYTES)
        s.step *= 2;
    fpjit_kernel *kernel = NULL;
    TRY(find_kernel(context, &s, &kernel, error));
    s.function = cpu_function_at(kernel, 0).shuffling;
    pool_run(kernel->threads,
             (int)divide_up((int64_t)(records / s.step), (int64_t)steps_a_task(&s)), run_task, &s);
    if (records % s.step)
        run_rest(&s);
    fpjit_kernel_free(kernel);
    return FPJIT_OK;
}
