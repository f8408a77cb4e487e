/* Compiled kernels against the reference, on every instruction set that this CPU runs, or on every
 * GPU.
 * `fpjit-conform` repeats any one of these by its number. */
#include "harness.h"

#include <stdio.h>

enum { FORMATS = 432, GRAPHS = 240, GEMMS = 120, TABLES = 48, RECIPES = 160, PRODUCTS = 48 };
enum { DEFINITIONS = 96, EXPRESSIONS = 120 };

static void expect_number(verdict result, const char *kind, int number, const char *target)
{
    cr_expect(result == NULL, "fpjit-conform %s %d 1 %s: %s", kind, number, target, result);
}

static void check_formats(fpjit_context *context, const char *target, int share)
{
    for (int number = share; number < FORMATS; number += SHARES) {
        spec type = conformance_format(number);
        expect_number(check_format(context, &type, (uint64_t)number), "formats", number, target);
    }
}

static void check_graphs(fpjit_context *context, const char *target, int share)
{
    for (int number = share; number < GRAPHS; number += SHARES)
        expect_number(check_random_graph(context, (uint64_t)number), "graphs", number, target);
    for (int number = share; number < GEMMS; number += SHARES)
        expect_number(check_random_gemm(context, (uint64_t)number), "gemms", number, target);
}

static void check_recipes(fpjit_context *context, const char *target, int share)
{
    for (int number = share; number < TABLES; number += SHARES)
        expect_number(check_random_table(context, number), "tables", number, target);
    for (int number = share; number < RECIPES; number += SHARES)
        expect_number(check_random_recipe(context, (uint64_t)number), "recipes", number, target);
}

static void check_written(fpjit_context *context, const char *target, int share)
{
    int fewer = context_device(context).kind == FPJIT_CPU ? 1 : 2;
    for (int number = share; number < DEFINITIONS / fewer; number += SHARES)
        expect_number(check_random_definition(context, (uint64_t)number), "definitions", number,
                      target);
    for (int number = share; number < EXPRESSIONS; number += SHARES)
        expect_number(check_random_expression(context, (uint64_t)number), "expressions", number,
                      target);
    for (int number = share; fpjit_format_name((size_t)number, NULL); number += SHARES)
        expect_number(check_shipped_format(context, (uint64_t)number), "shipped", number, target);
}

/* A GPU is mostly emulated, so it takes fewer. */
static void check_products(fpjit_context *context, const char *target, int share)
{
    int count = context_device(context).kind == FPJIT_CPU ? PRODUCTS : PRODUCTS / 2;
    for (int number = share; number < count; number += SHARES) {
        expect_number(check_random_accumulator(context, (uint64_t)number), "accumulators", number,
                      target);
        expect_number(check_random_schedules(context, (uint64_t)number), "schedules", number,
                      target);
    }
}

#define SHARE(number)                                \
    Test(conformance, random_products_##number)      \
    {                                                \
        on_targets_of_share(check_products, number); \
    }                                                \
    Test(conformance, written_formats_##number)      \
    {                                                \
        on_targets_of_share(check_written, number);  \
    }                                                \
    Test(conformance, random_recipes_##number)       \
    {                                                \
        on_targets_of_share(check_recipes, number);  \
    }                                                \
    Test(conformance, random_formats_##number)       \
    {                                                \
        on_targets_of_share(check_formats, number);  \
    }                                                \
    Test(conformance, random_graphs_##number)        \
    {                                                \
        on_targets_of_share(check_graphs, number);   \
    }

SHARE(0)
SHARE(1)
SHARE(2)
SHARE(3)

Test(conformance, the_random_formats_cover_every_kind)
{
    int exhaustive_floats[ROUNDINGS][3] = {0}, by_nan[5] = {0}, by_kind[3] = {0}, by_bits[33] = {0};
    for (int number = 0; number < FORMATS; number++) {
        format f = conformance_format(number).element;
        exhaustive_floats[f.round][f.overflow] += f.bits <= 16 && f.kind == FORMAT_FLOAT;
        by_nan[f.nan]++;
        by_kind[f.kind]++;
        by_bits[f.bits]++;
    }
    for (int i = 0; i < ROUNDINGS * 3; i++)
        cr_expect_geq(exhaustive_floats[i / 3][i % 3], 4, "%s, %s", rounding_names[i / 3],
                      overflow_names[i % 3]);
    for (int i = 0; i < 5; i++)
        cr_expect(by_nan[i] > 20 && by_kind[i % 3] > 3);
    for (int bits = 1; bits <= 16; bits++)
        cr_expect_gt(by_bits[bits], 0, "%d bits", bits);
}

static void check_famous(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const char *const names[] = {"f64",
                                        "f32",
                                        "tf32",
                                        "bf16",
                                        "f16",
                                        "e4m3",
                                        "e4m3:overflow=ieee",
                                        "e5m2",
                                        "e4m3fnuz",
                                        "e5m2fnuz",
                                        "e3m4",
                                        "e2m3",
                                        "e3m2",
                                        "e2m1",
                                        "e8m0",
                                        "e8m0:overflow=ieee",
                                        "ue8m0:nan=p3109",
                                        "binary8p1se",
                                        "binary9p1se",
                                        "binary9p1sf",
                                        "int32",
                                        "int8",
                                        "uint16",
                                        "uint1",
                                        "posit3:es=0",
                                        "posit5",
                                        "posit8",
                                        "posit8:es=4",
                                        "posit11:es=1",
                                        "posit16",
                                        "posit16:es=3",
                                        "hif8",
                                        "hif8:overflow=saturate",
                                        "f32:round=odd",
                                        "f32:overflow=saturate"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        verdict result = check_format(context, &spec_named(names[i])->value, i);
        cr_expect(result == NULL, "%s on %s: %s", names[i], target, result);
    }
}

Test(conformance, famous_formats)
{
    on_each_target(check_famous, 0);
}

/* The default mode has shorter ways of its own, by bytes and through f16, so it gets every shape.
 */
static void check_short_ways(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    dice d = {4};
    for (int i = 0; i < 80; i++) {
        spec type =
            roll_format(&d, (format_wish){2, i % 4 ? 8 : 16, ROUND_EVEN, i % 3, true, i % 2});
        assert_passes(check_format(context, &type, (uint64_t)i), target);
    }
}

Test(conformance, nearest_even_on_small_floats)
{
    on_each_target(check_short_ways, 0);
}

static void check_widths(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    dice d = {5};
    for (int bits = 1; bits <= 32; bits++) {
        spec type = roll_format(&d, (format_wish){bits, bits, ROUND_EVEN, -1, true, false});
        char program[600];
        snprintf(
            program, sizeof program,
            "%%x = input %s\n%%y = cast %%x to f32\noutput %%y\noutput %%x as a\noutput %%x.T as b",
            spec_spell(&type).text);
        fpjit_graph *graph = must_parse_graph(program);
        matrix x = matrix_create(&type, (extent){67, 131});
        for (int i = 0; i < 67 * 131; i++)
            x.codes[i] = roll_bits(&d) & low_bits(type.element.bits);
        assert_passes(trial_check(context, &(trial){graph, &x}, NULL), target);
        matrix_free(&x);
        fpjit_graph_free(graph);
    }
}

Test(conformance, every_width_packs_and_transposes)
{
    on_each_target(check_widths, 0);
}

/* Each block's maximum comes from its own binade, so scales meet both ends of their range. */
static void check_scale_ranges(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    dice d = {6};
    for (int i = 0; i < 60; i++) {
        spec element =
            roll_format(&d, (format_wish){2, 10, i % 2 ? ROUND_EVEN : -1, -1, false, i % 3 == 0});
        spec type = roll_scaled(&d, &element);
        type.block = (extent){1, 4};
        const spec *source = i % 5 ? &spec_f32 : &spec_f64;
        char program[600];
        snprintf(
            program, sizeof program,
            "%%x = input %s\n%%q = cast %%x to %s\n%%y = cast %%q to %s\noutput %%q\noutput %%y",
            spec_spell(source).text, spec_spell(&type).text, spec_spell(source).text);
        fpjit_graph *graph = must_parse_graph(program);
        matrix x = matrix_create(source, (extent){2048, 8});
        int fraction_bits = source->element.mantissa_bits;
        for (int k = 0; k < 2048 * 8; k++) {
            uint64_t field =
                (uint64_t)max64(0, k / 8 % (source == &spec_f32 ? 256 : 2048) - roll(&d, 0, 2));
            uint64_t fraction =
                (roll_bits(&d) << (fraction_bits - 4) | (k % 16 < 8 ? 0 : roll_bits(&d))) &
                low_bits(fraction_bits);
            x.codes[k] = (roll_bits(&d) & 1) << (source->element.bits - 1) |
                         field << fraction_bits | fraction >> (field ? 0 : roll(&d, 0, 20));
        }
        assert_passes(trial_check(context, &(trial){graph, &x, NULL, 1}, NULL), target);
        matrix_free(&x);
        fpjit_graph_free(graph);
    }
}

Test(conformance, scales_over_the_whole_range)
{
    on_each_target(check_scale_ranges, 0);
}

/* A 24-bit mantissa shows every bit of the quotient, however a device arrives at it. Half the
 * blocks' scales have mantissas of nearly all ones, which are the hardest to divide by. */
static void check_quotients(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    enum { ROWS = 4096, COLUMNS = 64 };
    static const char *const programs[] = {
        "%x = input f32\n%q = cast %x to e6m23:block=row\noutput %q",
        "%x = input f32\n%q = cast %x to e6m23:block=row,scale=(e3m12:round=zero)\noutput %q"};
    dice d = {8};
    matrix x = matrix_create(&spec_f32, (extent){ROWS, COLUMNS});
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        int row = i / COLUMNS, column = i % COLUMNS;
        uint64_t field =
            (uint64_t)max64(0, row % 255 - (column == 0 ? 0 : roll(&d, 1, column % 4 ? 3 : 200)));
        uint64_t fraction = column == 0 && row % 2 ? low_bits(23) - (uint64_t)roll(&d, 0, 8)
                                                   : roll_bits(&d) & low_bits(23);
        x.codes[i] = (roll_bits(&d) & 1) << 31 | (column == 1 ? 0 : field << 23 | fraction);
    }
    for (size_t i = 0; i < COUNT_OF(programs); i++) {
        fpjit_graph *graph = must_parse_graph(programs[i]);
        assert_passes(trial_check(context, &(trial){graph, &x}, NULL), target);
        fpjit_graph_free(graph);
    }
    matrix_free(&x);
}

Test(conformance, quotients_are_rounded_correctly)
{
    on_each_target(check_quotients, 0);
}

/* Every format that may borrow a hardware conversion, with its own bias and with others, near
 * both ends of f32's range. */
static void check_borrowed_conversions(fpjit_context *context, const char *target, int share)
{
    static const char *const formats[] = {
        "e4m3:nan=fn",        "e4m3:nan=fnuz",  "e4m3:nan=ieee", "e4m3:nan=p3109", "e4m3:nan=none",
        "e4m3:bias=133",      "e4m3:bias=-112", "e5m2:nan=ieee", "e5m2:nan=fn",    "e5m2:bias=3",
        "e5m2:subnormals=no", "ue4m3:nan=fn",   "e2m1:bias=1",   "e2m1:bias=40",   "e2m1:nan=fnuz",
        "e2m3:bias=1",        "e3m2:bias=3",    "e3m2:nan=ieee", "e1m3:bias=0",    "e5m10:bias=15",
        "e5m10:bias=140",     "e4m10:nan=fn",   "e8m7:bias=127", "e7m7:bias=127"};
    for (size_t i = (size_t)share; i < 3 * COUNT_OF(formats); i += SHARES) {
        char written[80];
        snprintf(written, sizeof written, "%s,overflow=%s", formats[i / 3], overflow_names[i % 3]);
        verdict result = check_format(context, &spec_named(written)->value, i);
        cr_expect(result == NULL, "%s on %s: %s", written, target, result);
    }
}

TEST_SHARES(conformance, borrowed_conversions, check_borrowed_conversions)

Test(conformance, verify_samples_plain_and_scaled_specs)
{
    static const char *const names[] = {"e4m3", "f32", "e5m2:round=stochastic", "mxfp4",
                                        "int4:block=3x5,scale=e4m3"};
    fpjit_context *context = must_create_context(tested_device(), 0);
    fpjit_verify_options options = {.size = sizeof options, .samples = 1500000};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_error error;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        OK(fpjit_verify(context, spec_named(names[i]), &options, &report, &error));
        cr_expect(report.checked >= options.samples && report.mismatches == 0, "%s", names[i]);
    }
    fpjit_context_free(context);
}

Test(conformance, verify_knows_every_part_and_rotations_both_ways)
{
    static const char *const names[] = {"nf4", "nvfp4:peak=(6,4)", "int4:block=3x5,rule=minmax",
                                        "mxfp8:rotate=2048", "e4m3:rotate=16x1"};
    fpjit_context *context = must_create_context(tested_device(), 0);
    fpjit_verify_options options = {.size = sizeof options, .samples = 70000};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_error error;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        OK(fpjit_verify(context, spec_named(names[i]), &options, &report, &error));
        cr_expect(report.checked >= options.samples && report.mismatches == 0, "%s", names[i]);
    }
    fpjit_context_free(context);
}

static void skip_first_job(void *first_call, int count, fpjit_task *task, void *argument)
{
    for (int i = 0; i < count && !*(bool *)first_call; i++)
        task(argument, i);
    *(bool *)first_call = false;
}

Test(conformance, verify_sees_a_kernel_that_did_no_work)
{
    bool first_call = true;
    fpjit_context_options lazy = {.size = sizeof lazy,
                                  .threads = 2,
                                  .no_disk_cache = true,
                                  .parallel_for = skip_first_job,
                                  .user = &first_call};
    fpjit_context *context = NULL;
    fpjit_verify_options options = {.size = sizeof options, .samples = 1 << 20};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_error error;
    OK(fpjit_context_create(&lazy, &context, &error));
    OK(fpjit_verify(context, spec_named("e4m3"), &options, &report, &error));
    cr_assert(report.mismatches > 1000 && report.code != report.expected_code);
    fpjit_context_free(context);
}

static bool stop_at_once(void *heard, uint64_t done, uint64_t total)
{
    cr_expect_lt(done, total);
    *(uint64_t *)heard = done;
    return false;
}

Test(conformance, verify_stops_when_told)
{
    uint64_t heard = 0;
    fpjit_context *context = must_create_context(NULL, 1);
    fpjit_verify_options options = {
        .size = sizeof options, .progress = stop_at_once, .user = &heard};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_error error;
    OK(fpjit_verify(context, spec_named("e4m3"), &options, &report, &error));
    cr_expect(heard > 0 && report.checked == heard && report.mismatches == 0);
    fpjit_context_free(context);
}
