/* Seeded random products: bit-defined accumulators against the reference, and schedules against
 * each other. */
#include "support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct product_maker {
    dice d;
    fpjit_graph *graph;
    matrix inputs[4];
    float parameters[2];
    bool with_specials;
} product_maker;

#define ROLL_AMONG(d, choices) (choices)[roll(d, 0, (int)COUNT_OF(choices) - 1)]

/* `type` describes the tensor as it is stored. */
static fpjit_value add_input(product_maker *m, spec type, extent shape, bool flipped)
{
    m->inputs[m->graph->port_counts[FPJIT_PORT_INPUT]] =
        matrix_random(&m->d, &type, extent_flipped(shape, flipped), m->with_specials);
    fpjit_value input = fpjit_graph_input(m->graph, NULL, spec_handle(&type));
    return flipped ? fpjit_graph_transpose(m->graph, input) : input;
}

static fpjit_value add_scalar(product_maker *m)
{
    m->parameters[m->graph->port_counts[FPJIT_PORT_PARAMETER]] =
        roll(&m->d, 0, 1) ? 1 : (float)roll(&m->d, -2, 2) * 1.3F;
    return fpjit_graph_parameter(m->graph, NULL);
}

static void finish_product(product_maker *m, fpjit_value a, fpjit_value b, extent shape,
                           fpjit_gemm_options o)
{
    static const char *const results[] = {"f32", "f32", "f32", "bf16", "e4m3:round=stochastic",
                                          "f64"};
    o.size = sizeof o;
    o.to = spec_named(ROLL_AMONG(&m->d, results));
    o.alpha_value = roll(&m->d, 0, 2) ? 0 : add_scalar(m);
    o.c = roll(&m->d, 0, 1) ? 0 : add_input(m, spec_f32, shape, roll(&m->d, 0, 3) == 0);
    o.beta_value = o.c && roll(&m->d, 0, 1) ? add_scalar(m) : 0;
    o.bias = roll(&m->d, 0, 3) ? 0 : add_input(m, spec_f32, (extent){1, shape.columns}, false);
    fpjit_graph_output(m->graph, NULL, fpjit_graph_gemm(m->graph, a, b, &o));
}

static product_maker maker_start(uint64_t seed)
{
    product_maker m = {{seed}, fpjit_graph_create()};
    m.with_specials = roll(&m.d, 0, 3) == 0;
    return m;
}

static verdict maker_end(product_maker *m, verdict result)
{
    for (size_t i = 0; i < COUNT_OF(m->inputs); i++)
        matrix_free(&m->inputs[i]);
    fpjit_graph_free(m->graph);
    return result;
}

/* ---- Schedules ---- */

static void roll_schedule(dice *d, char *written, size_t room)
{
    static const int rows[] = {1, 1, 1, 2, 2, 3, 4, 5, 6, 12},
                     slices[] = {32, 64, 64, 96, 128, 192, 512};
    static const char *const splits[] = {"any", "rows", "columns"};
    bool is_narrow = roll(d, 0, 1);
    int slice = ROLL_AMONG(d, slices);
    int used = snprintf(written, room, "%s:tile=%dx%d,block=%dx%d,split=%s",
                        is_narrow       ? "narrow"
                        : roll(d, 0, 3) ? "wide"
                                        : "bf16",
                        ROLL_AMONG(d, rows), 8 << roll(d, 0, 3), 64 * roll(d, 1, 3),
                        64 * roll(d, 1, 4), ROLL_AMONG(d, splits));
    if (roll(d, 0, 3))
        used += snprintf(written + used, room - (size_t)used, ",slice=%d,depth=%d", slice,
                         slice << roll(d, 0, 4));
    if (!is_narrow && roll(d, 0, 3))
        snprintf(written + used, room - (size_t)used, ",panel=%d,unroll=%d", 32 * roll(d, 1, 4),
                 1 << roll(d, 0, 3));
}

/* Each run has other layouts too, and may prepack its last input. A schedule that is refused is
 * rolled again. */
static verdict compare_schedules(fpjit_context *context, trial t, dice *d, int count)
{
    matrix usual = {0};
    verdict result = trial_run(context, &t, NULL, &usual);
    char written[200];
    t.schedule = written;
    for (int tries = 0; !result && count > 0; tries++) {
        matrix other = {0};
        roll_schedule(d, written, sizeof written);
        t.prepacks = roll(d, 0, 1);
        if (tries >= 200)
            snprintf(written, sizeof written, "wide:block=64x64");
        result = trial_run(context, &t, roll(d, 0, 1) ? d : NULL, &other);
        bool is_refused = result && strstr(result, "prepare: the schedule: ") && tries < 200;
        result = is_refused ? NULL : result ? result : matrix_compare(&other, &usual);
        count -= !is_refused;
        matrix_free(&other);
    }
    matrix_free(&usual);
    char *program = NULL;
    if (result && fpjit_graph_print(t.graph, &program, NULL) == FPJIT_OK)
        result = failure("%s\nunder %s\n%s", result, written, program);
    fpjit_free(program);
    return result;
}

static verdict check_made(fpjit_context *context, product_maker *m, uint64_t seed, int schedules)
{
    trial t = {m->graph, m->inputs, m->parameters, seed};
    verdict result = trial_check(context, &t, seed % 2 ? &m->d : NULL);
    if (!result && context_device(context).kind == FPJIT_CPU)
        result = compare_schedules(context, t, &m->d, schedules);
    return maker_end(m, result);
}

static spec with_random_blocks(dice *d, const char *element)
{
    static const char *const blocks[] = {"row", "tensor", "8",   "16",   "32",  "32",  "32",
                                         "33",  "64",     "128", "4x32", "300", "col", "2"};
    static const char *const keys[] = {
        "", "", ",scale=e8m0", ",scale=e8m0", ",scale=bf16", ",scale=e4m3,tensor_scale=yes"};
    spec type = must_parse(element);
    if (roll(d, 0, 3) == 0)
        return type;
    spec_text written;
    bool has_zeros =
        type.element.kind == FORMAT_INTEGER && !type.element.bias && roll(d, 0, 2) == 0;
    snprintf(written.text, sizeof written.text, "%s%cblock=%s%s", element,
             strchr(element, ':') ? ',' : ':', ROLL_AMONG(d, blocks),
             has_zeros ? ",rule=minmax" : ROLL_AMONG(d, keys));
    return must_parse(written.text);
}

static spec roll_integral(dice *d)
{
    static const char *const elements[] = {"int8",
                                           "int8",
                                           "int8",
                                           "uint8",
                                           "int4",
                                           "uint4",
                                           "int2",
                                           "int3",
                                           "uint5",
                                           "int6",
                                           "int7",
                                           "int12",
                                           "int8:bias=6",
                                           "e2m1",
                                           "e2m1",
                                           "e2m1",
                                           "e1m1",
                                           "e3m0",
                                           "e2m2",
                                           "e2m3",
                                           "e3m2",
                                           "ue2m2:nan=none",
                                           "table:values=(-1,1)",
                                           "table:values=(-127,-80,-50,-9,0,13,60,113)"};
    return with_random_blocks(d, ROLL_AMONG(d, elements));
}

static spec roll_weights(dice *d)
{
    static const char *const elements[] = {"e2m1",
                                           "e4m3",
                                           "e5m2",
                                           "bf16",
                                           "f16",
                                           "f32",
                                           "e2m1:nan=fnuz",
                                           "e2m1:nan=ieee",
                                           "table:values=(-1,-0.3,0.1,0.7)",
                                           "table:values=(-1,0,1)"};
    int kind = roll(d, 0, 4);
    if (kind == 0)
        return roll_integral(d);
    if (kind == 1)
        return roll(d, 0, 2) ? with_random_blocks(d, elements[roll(d, 0, 2)]) : must_parse("nf4");
    if (kind == 2)
        return must_parse(ROLL_AMONG(d, elements));
    spec element = roll_format(d, (format_wish){2, 16, -1, -1, false, false});
    return roll(d, 0, 1) ? roll_scaled(d, &element) : element;
}

verdict check_random_schedules(fpjit_context *context, uint64_t seed)
{
    static const int heights[] = {0, 1, 1, 1, 1, 2, 3, 4, 5, 7, 16, 17, 67},
                     sizes[] = {0, 1, 2, 31, 32, 64, 97, 128, 256, 257};
    product_maker m = maker_start(seed);
    dice *d = &m.d;
    extent shape = {ROLL_AMONG(d, heights), roll(d, 0, 1) ? ROLL_AMONG(d, sizes) : roll(d, 1, 300)};
    int64_t depth = roll(d, 0, 2)   ? roll(d, 1, roll(d, 0, 3) ? 400 : 2300)
                    : roll(d, 0, 3) ? ROLL_AMONG(d, sizes)
                                    : 2048;
    bool is_integral = roll(d, 0, 1), quantizes = roll(d, 0, 3) == 0;
    spec left = is_integral ? roll_integral(d)
                : quantizes ? roll_weights(d)
                            : must_parse(roll(d, 0, 1) ? "f32" : "bf16");
    fpjit_value a =
        add_input(&m, quantizes ? spec_f32 : left, (extent){shape.rows, depth}, roll(d, 0, 4) == 0);
    if (quantizes)
        a = fpjit_graph_cast(m.graph, a, spec_handle(&left), 0);
    fpjit_value b = add_input(&m, is_integral ? roll_integral(d) : roll_weights(d),
                              (extent){depth, shape.columns}, roll(d, 0, 3) > 0);
    finish_product(&m, a, b, shape, (fpjit_gemm_options){0});
    return check_made(context, &m, seed, 2);
}

/* ---- Accumulators ---- */

static spec roll_fused_operand(dice *d, int promote)
{
    static const char *const elements[] = {"e4m3", "e5m2", "f16", "bf16",
                                           "e2m1", "tf32", "f32", "e4m3:bias=140"};
    spec element = roll(d, 0, 3) ? must_parse(ROLL_AMONG(d, elements))
                                 : roll_format(d, (format_wish){3, 20, -1, -1, true, true});
    if (element.element.kind != FORMAT_FLOAT)
        return must_parse("e4m3");
    if (roll(d, 0, 2))
        return element;
    spec type = roll_scaled(d, &element);
    type.block =
        (extent){1, promote && roll(d, 0, 3) ? (int64_t)promote * roll(d, 1, 2) : FPJIT_WHOLE};
    return type;
}

static spec_text roll_model(dice *d, bool is_fused, int *group)
{
    static const char *const formats[] = {"f32",
                                          "bf16",
                                          "f16",
                                          "e4m3",
                                          "bf16:round=zero",
                                          "f16:round=stochastic",
                                          "bf16:round=stochastic",
                                          "e8m10:round=stochastic,rbits=13",
                                          "int16:bias=8",
                                          "f32:round=up"};
    static const int groups[] = {1, 2, 3, 4, 8, 8, 16, 24, 32, 64},
                     bits[] = {1, 7, 13, 13, 23, 24, 25, 28, 29, 40};
    *group = is_fused ? ROLL_AMONG(d, groups) : 1;
    spec_text written;
    snprintf(written.text, sizeof written.text, "fused:group=%d,bits=%d", *group,
             ROLL_AMONG(d, bits));
    if (is_fused)
        return written;
    int kind = roll(d, 0, 9);
    spec type = kind < 4 ? must_parse(ROLL_AMONG(d, formats))
                : kind < 9
                    ? roll_format(d, (format_wish){4, 32, -1, -1, false, false})
                    : must_parse("table:values=(-8,-3,-1,-0.3,0,0.4,1.1,2,5),round=stochastic");
    return spec_spell(&type);
}

/* Moves an unscaled operand's values toward one end of its range. */
static void shift_values(dice *d, matrix *operand, int binades)
{
    double *values = matrix_values(operand, false);
    for (int64_t i = 0; i < operand->shape.rows * operand->shape.columns; i++)
        values[i] = ldexp(values[i], binades + roll(d, -3, 3));
    if (!operand->type.scaled)
        matrix_encode(operand, values, false, false, 0);
    free(values);
}

verdict check_random_accumulator(fpjit_context *context, uint64_t seed)
{
    product_maker m = maker_start(seed);
    dice *d = &m.d;
    extent shape = {roll(d, 1, roll(d, 0, 5) ? 5 : 35), roll(d, 1, 40)};
    int64_t depth = roll(d, 0, roll(d, 0, 5) ? 70 : 300);
    bool is_fused = seed % 2;
    int group = 0;
    spec_text model = roll_model(d, is_fused, &group);
    int promote = roll(d, 0, 1) ? group * roll(d, 1, 128 / group) : 0;
    fpjit_value a = add_input(&m, is_fused ? roll_fused_operand(d, promote) : roll_weights(d),
                              (extent){shape.rows, depth}, false);
    fpjit_value b = add_input(&m, is_fused ? roll_fused_operand(d, promote) : roll_weights(d),
                              (extent){depth, shape.columns}, is_fused || roll(d, 0, 1));
    if (roll(d, 0, 3) == 0) {
        int binades = roll(d, 0, 1) ? -70 : 62;
        shift_values(d, &m.inputs[GEMM_A], binades);
        shift_values(d, &m.inputs[GEMM_B], binades);
    }
    finish_product(&m, a, b, shape,
                   (fpjit_gemm_options){.accumulator = model.text, .promote = promote});
    return check_made(context, &m, seed / 2, 1);
}
