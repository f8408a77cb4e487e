/* Delayed scaling. Every step is a kernel on the caller's stream. Only each cast's maximum comes to
 * the host, and is not needed before the next: one that is not finite starts a new warm-up. */
#include "ops/scaling.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ops/one_line.h"
#include "runtime/device.h"

#include <math.h>
#include <stdlib.h>

static size_t numbers_bytes(const fpjit_scaling *state)
{
    return (size_t)(SLOT_MAXIMA + state->window) * sizeof(float);
}

static fpjit_status spec_for_state(const fpjit_spec *given, spec *type, fpjit_error *error)
{
    *type = (spec){
        given->value.element, spec_f32.element, {FPJIT_WHOLE, FPJIT_WHOLE}, RULE_ABSMAX, true};
    if (!given->value.scaled &&
        type->element.overflow == format_default_overflow(&type->element, false))
        type->element.overflow = format_default_overflow(&type->element, true);
    if (format_is_wide(&type->element) || given->value.rotation || given->value.written ||
        (given->value.scaled && !spec_equal(&given->value, type)))
        return FAIL(error, FPJIT_ERROR_SPEC,
                    "a scaling state chooses one f32 scale for the tensor, so it needs a format of "
                    "up to 32 bits with no other scaling or rotation, not %.200s",
                    fpjit_spec_name(given));
    return FPJIT_OK;
}

fpjit_status fpjit_scaling_create(const fpjit_spec *given, const fpjit_scaling_options *options,
                                  fpjit_scaling **state, fpjit_error *error)
{
    REQUIRE(state, error);
    *state = NULL;
    if (!given)
        return FAIL_ARGUMENT(error, "spec is NULL");
    fpjit_scaling_options o;
    spec type;
    TRY(sized_read(&o, sizeof o, options, "fpjit_scaling_options", error));
    TRY(spec_for_state(given, &type, error));
    if (o.window < 0 || o.window > LONGEST_WINDOW)
        return FAIL_ARGUMENT(error, "window must be from 1 to %d, not %d", LONGEST_WINDOW,
                             o.window);
    if (o.margin < -WIDEST_MARGIN || o.margin > WIDEST_MARGIN)
        return FAIL_ARGUMENT(error, "margin must be from %d to %d, not %d", -WIDEST_MARGIN,
                             WIDEST_MARGIN, o.margin);

    fpjit_scaling *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    *made = (fpjit_scaling){
        .window = o.window ? o.window : 1, .margin = o.margin, .never_in_time = o.never_in_time};
    made->numbers = calloc(1, numbers_bytes(made));
    fpjit_status status = spec_export(&type, &made->spec, error);
    if (status == FPJIT_OK && !made->numbers)
        status = FAIL_MEMORY(error);
    if (status != FPJIT_OK) {
        fpjit_scaling_free(made);
        return status;
    }
    made->numbers[scaling_scale_slot(0)] = 1;
    made->finite_maxima = made->window;
    *state = made;
    return FPJIT_OK;
}

static void close_watch(fpjit_device device, stream_watch *watch)
{
    if (watch)
        back_end_of(device)->streams->close_watch(watch);
}

void fpjit_scaling_free(fpjit_scaling *state)
{
    if (!state)
        return;
    close_watch(state->device, state->newest);
    fpjit_memory_free(state->device, state->numbers);
    fpjit_spec_free(state->spec);
    free(state);
}

/* Drops the last cast's maximum if it is not finite. To a caller, that changes nothing that it
 * could have seen, so calls that only read the state do it too. */
static fpjit_status catch_up(const fpjit_scaling *given, fpjit_error *error)
{
    fpjit_scaling *state = (fpjit_scaling *)given;
    if (!state->is_unread)
        return FPJIT_OK;
    float *place = &state->numbers[scaling_maximum_slot(state, 0)], newest = 0;
    if (state->newest)
        TRY(back_end_of(state->device)->streams->receive(state->newest, &newest, error));
    else
        newest = *place;
    if (!isfinite(newest))
        TRY(fpjit_memory_copy(state->device, place, the_host, &(float){0}, sizeof *place,
                              state->stream, error));
    state->finite_maxima =
        isfinite(newest) ? (int)min64(state->finite_maxima + 1, state->window) : 0;
    state->is_unread = false;
    return FPJIT_OK;
}

static bool is_warming_up(const fpjit_scaling *state)
{
    return state->count < (uint64_t)state->window || state->finite_maxima < state->window;
}

static bool is_in_time(const fpjit_scaling *state)
{
    return !state->never_in_time && (state->window == 1 || is_warming_up(state));
}

fpjit_status fpjit_scaling_describe(const fpjit_scaling *state, fpjit_scaling_info *info,
                                    fpjit_error *error)
{
    REQUIRE(state, error);
    TRY(catch_up(state, error));
    fpjit_scaling_info ours = {.spec = state->spec,
                               .window = state->window,
                               .margin = state->margin,
                               .count = state->count,
                               .never_in_time = state->never_in_time,
                               .is_warming_up = is_warming_up(state),
                               .is_in_time = is_in_time(state)};
    return sized_write(info, &ours, sizeof ours, "fpjit_scaling_info", error);
}

void fpjit_scaling_allow_in_time(fpjit_scaling *state, bool allows)
{
    if (state)
        state->never_in_time = !allows;
}

static fpjit_status copy_numbers(const fpjit_scaling *state, fpjit_device device, float **copy,
                                 fpjit_error *error)
{
    TRY(fpjit_memory_allocate(device, numbers_bytes(state), (void **)copy, error));
    fpjit_status status = fpjit_memory_copy(device, *copy, state->device, state->numbers,
                                            numbers_bytes(state), state->stream, error);
    if (status != FPJIT_OK)
        fpjit_memory_free(device, *copy);
    return status;
}

static fpjit_status move_numbers(fpjit_scaling *state, fpjit_device device, fpjit_error *error)
{
    if (device_equal(state->device, device))
        return FPJIT_OK;
    float *moved = NULL;
    stream_watch *watch = NULL;
    const stream_calls *streams = back_end_of(device)->streams;
    fpjit_status status =
        streams ? streams->open_watch(device.index, &watch, &(int64_t){0}, error) : FPJIT_OK;
    if (status == FPJIT_OK)
        status = copy_numbers(state, device, &moved, error);
    if (status != FPJIT_OK) {
        close_watch(device, watch);
        return status;
    }
    close_watch(state->device, state->newest);
    state->newest = watch;
    fpjit_memory_free(state->device, state->numbers);
    state->numbers = moved;
    state->device = device;
    return FPJIT_OK;
}

/* The count lives on the host, so a replay would use the same slots of the ring for ever. */
static fpjit_status refuse_capture(fpjit_device device, fpjit_stream stream, fpjit_error *error)
{
    const stream_calls *streams = back_end_of(device)->streams;
    bool is_captured = false;
    if (streams)
        TRY(streams->is_captured(device.index, stream, &is_captured, error));
    if (!is_captured)
        return FPJIT_OK;
    return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                "a scaling state cannot be captured into a CUDA graph; capture a cast with a "
                "supplied scale and an amax result instead");
}

static fpjit_tensor slots_of(const fpjit_scaling *state, const fpjit_spec *f32, int first,
                             int count)
{
    return (fpjit_tensor){sizeof(fpjit_tensor),
                          f32,
                          1,
                          count,
                          {state->numbers, numbers_bytes(state), (size_t)first * sizeof(float)},
                          .device = state->device};
}

/* The least power of two under which the maximum fits, with the margin. */
static fpjit_value next_scale(fpjit_graph *g, const fpjit_scaling *state, fpjit_value largest,
                              fpjit_value old)
{
    int peak_exponent = 0;
    float_mode host = float_mode_enter();
    double peak_mantissa = 2 * frexp(format_largest(&state->spec->value.element), &peak_exponent);
    float_mode_leave(host);
    fpjit_value exponent = APPLY(g, OP_EXPONENT, largest);
    fpjit_value is_over = APPLY(g, OP_LESS, graph_number(g, peak_mantissa),
                                APPLY(g, OP_LDEXP, largest, APPLY(g, OP_NEG, exponent)));
    fpjit_value power = graph_apply_with(g, OP_ADD, APPLY(g, OP_ADD, exponent, is_over),
                                         state->margin - (peak_exponent - 1));
    power = graph_apply_with(g, OP_MAX, graph_apply_with(g, OP_MIN, power, 127), -127);
    return fpjit_graph_select(g, graph_apply_with(g, OP_LESS, APPLY(g, OP_ABS, exponent), INFINITY),
                              APPLY(g, OP_LDEXP, graph_number(g, 1), power), old);
}

static fpjit_status update_scale(fpjit_context *context, const fpjit_scaling *state,
                                 const fpjit_tensor *maxima, const fpjit_tensor *next,
                                 fpjit_error *error)
{
    fpjit_tensor old = slots_of(state, next->spec, scaling_scale_slot(state->count), 1);
    call c;
    call_begin(&c, NULL, state->stream);
    fpjit_value largest = graph_reduce(c.graph, OP_BLOCK_AMAX, call_input(&c, maxima, "maxima"),
                                       (extent){1, FPJIT_WHOLE});
    call_output(&c, next, "next", next_scale(c.graph, state, largest, call_input(&c, &old, "old")));
    return call_finish(&c, context, error);
}

static fpjit_status reduce_in(const fpjit_scaling_group *group, fpjit_error *error)
{
    if (group && !group->reduce(group->user))
        return FAIL(error, FPJIT_ERROR_SYSTEM, "the group could not reduce its maxima");
    return FPJIT_OK;
}

static fpjit_status update_and_cast(fpjit_context *context, fpjit_scaling *state,
                                    const fpjit_scaling_group *group, const fpjit_tensor *x,
                                    const fpjit_tensor *q, fpjit_cast_options o, fpjit_error *error)
{
    const fpjit_spec *f32 = BARE_SPEC(spec_f32);
    bool in_time = is_in_time(state);
    fpjit_tensor scratch = slots_of(state, f32, SLOT_SCRATCH, 1);
    fpjit_tensor history = slots_of(state, f32, SLOT_MAXIMA, state->window);
    fpjit_tensor next = slots_of(state, f32, scaling_scale_slot(state->count + 1), 1);
    fpjit_tensor record = slots_of(state, f32, scaling_maximum_slot(state, state->window - 1), 1);
    /* A maximum enters the window only when nothing else can fail. */
    const fpjit_tensor *amax = in_time ? &scratch : &record;
    if (group)
        amax = group->amax;

    if (in_time) {
        TRY(call_amax(context, x, amax, o.stream, error));
        TRY(reduce_in(group, error));
    }
    TRY(update_scale(context, state, in_time ? amax : &history, &next, error));
    o.size = sizeof o;
    o.scales = &next;
    o.amax = in_time ? NULL : amax;
    TRY(fpjit_quantize(context, x, q, &o, error));
    if (!in_time)
        TRY(reduce_in(group, error));
    if (amax != &record)
        TRY(call_amax(context, amax, &record, o.stream, error));
    if (state->newest)
        TRY(back_end_of(state->device)
                ->streams->send(state->newest,
                                &state->numbers[scaling_maximum_slot(state, state->window - 1)],
                                o.stream, error));
    state->count++;
    state->is_unread = true;
    return FPJIT_OK;
}

static fpjit_status check_group(const fpjit_scaling_group *group, fpjit_device device,
                                fpjit_error *error)
{
    if (!group->reduce)
        return FAIL_ARGUMENT(error, "the group's reduce is NULL");
    fpjit_tensor amax;
    TRY(tensor_read_named(group->amax, "the group's amax", &amax, error));
    if (amax.rows != 1 || amax.columns != 1 || !spec_equal(&amax.spec->value, &spec_f32) ||
        !device_equal(amax.device, device))
        return FAIL_ARGUMENT(error, "the group's amax must be one f32 on x's device");
    return FPJIT_OK;
}

/* The group may be NULL. */
static fpjit_status quantize(fpjit_context *context, fpjit_scaling *state,
                             const fpjit_scaling_group *group, const fpjit_tensor *x,
                             const fpjit_tensor *q, const fpjit_cast_options *options,
                             fpjit_error *error)
{
    REQUIRE(state, error);
    fpjit_cast_options o;
    fpjit_tensor source, result;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    TRY(tensor_read_named(x, "x", &source, error));
    TRY(tensor_read_named(q, "q", &result, error));
    if (o.scales || o.zeros || o.tensor_scale || o.amax || o.importance)
        return FAIL_ARGUMENT(
            error,
            "of the options, only the seed, the stream and the transpose have a meaning here");
    if (!spec_equal(&result.spec->value, &state->spec->value))
        return FAIL_ARGUMENT(error, "q is %.200s, but the state's spec is %.200s",
                             fpjit_spec_text(result.spec), fpjit_spec_text(state->spec));
    if (group)
        TRY(check_group(group, source.device, error));
    TRY(device_check(source.device, error));
    TRY(refuse_capture(source.device, o.stream, error));
    TRY(catch_up(state, error));
    for (int i = SLOT_MAXIMA; state->is_as_saved && i < SLOT_MAXIMA + state->window; i++)
        state->numbers[i] = isfinite(state->numbers[i]) ? state->numbers[i] : 0;
    state->is_as_saved = false;
    TRY(move_numbers(state, source.device, error));
    state->stream = source.device.kind == FPJIT_CPU ? NULL : o.stream;
    return update_and_cast(context, state, group, &source, &result, o, error);
}

fpjit_status fpjit_scaling_quantize(fpjit_context *context, fpjit_scaling *state,
                                    const fpjit_tensor *x, const fpjit_tensor *q,
                                    const fpjit_cast_options *options, fpjit_error *error)
{
    return quantize(context, state, NULL, x, q, options, error);
}

fpjit_status fpjit_scaling_quantize_in_group(fpjit_context *context, fpjit_scaling *state,
                                             const fpjit_scaling_group *group,
                                             const fpjit_tensor *x, const fpjit_tensor *q,
                                             const fpjit_cast_options *options, fpjit_error *error)
{
    REQUIRE(group, error);
    fpjit_scaling_group ours;
    TRY(sized_read(&ours, sizeof ours, group, "fpjit_scaling_group", error));
    return quantize(context, state, &ours, x, q, options, error);
}

fpjit_status fpjit_scaling_read(const fpjit_scaling *state, float *scale, float *scale_inv,
                                float *maxima, fpjit_error *error)
{
    REQUIRE(state, error);
    float *numbers = NULL;
    TRY(catch_up(state, error));
    TRY(copy_numbers(state, the_host, &numbers, error));
    uint32_t bits = bits_of_float(numbers[scaling_scale_slot(state->count)]);
    if (scale_inv)
        *scale_inv = float_of_bits(bits);
    /* By its bits, because the host's mode may flush 2^-127. */
    if (scale)
        *scale = float_of_bits((uint32_t)max64((254 - (int64_t)(bits >> 23)) << 23, 1 << 22));
    for (int age = 0; maxima && age < state->window; age++)
        maxima[age] = numbers[scaling_maximum_slot(state, age)];
    fpjit_memory_free(the_host, numbers);
    return FPJIT_OK;
}
