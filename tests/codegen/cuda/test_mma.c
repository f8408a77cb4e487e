/* The tensor-core skeletons keep every promise of the default GEMM, under several schedules each.
 */
#include "gpu/rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MMA, NARROW, WGMMA, SCHEDULES = 3, RANDOM_PRODUCTS = 12 };

static const char *const schedules[][SCHEDULES] = {
    [MMA] = {"mma:tile=128x128,warps=2x4", "mma:tile=16x64,stages=4,warps=1x4",
             "mma:tile=64x32,stages=2,warps=2x1"},
    [NARROW] = {"narrow:tile=16x128,split=2", "narrow:tile=32x32,stages=2,split=4",
                "narrow:tile=16x64,stages=3,split=1"},
    [WGMMA] = {"wgmma:tile=128x128", "wgmma:tile=128x64,stages=3", "wgmma:tile=256x64,stages=2"}};

static fpjit_context *context;
static int turn;

/* With a disk cache, since many shapes share a kernel. */
static void set_up(void)
{
    enter_scratch_directory();
    fpjit_context_options options = {
        .size = sizeof options, .cache_directory = "cache", .device = first_gpu};
    fpjit_error error;
    OK(fpjit_context_create(&options, &context, &error));
}

static void clean_up(void)
{
    fpjit_context_free(context);
    leave_scratch_directory();
}

TestSuite(mma, .init = set_up, .fini = clean_up);

static void skip_unless_there(int kind)
{
    gpu *device = NULL;
    cr_assert_eq(gpu_open(0, &device, NULL), FPJIT_OK);
    if (kind == WGMMA ? !device->target.has_wgmma : device->target.capability < FIRST_WITH_MMA)
        cr_skip_test("%s has no such instructions", device->name);
}

#define ON_SKELETON(name, word, kind) \
    Test(mma, word##_##name)          \
    {                                 \
        skip_unless_there(kind);      \
        name(kind);                   \
    }

#define ON_EACH_SKELETON(name)        \
    ON_SKELETON(name, mma, MMA)       \
    ON_SKELETON(name, narrow, NARROW) \
    ON_SKELETON(name, wgmma, WGMMA)

/* Both operands are given as lines x terms, and freed. Each call takes the next schedule. */
static double *multiply_as(pinned_product p, int kind, matrix a, matrix lines)
{
    matrix b = matrix_transposed(&lines), c = {0};
    p.a = &a;
    p.b = &b;
    p.schedule = p.schedule ? p.schedule : schedules[kind][turn++ % SCHEDULES];
    assert_passes(pinned_run(context, p, &c), "the product");
    double *values = matrix_values(&c, false);
    matrix *all[] = {&a, &lines, &b, &c};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        matrix_free(all[i]);
    return values;
}

static const pinned_product along_k = {.is_turned = {false, true}};

static double dot(int kind, matrix a, matrix b, const char *to)
{
    pinned_product p = along_k;
    p.to = to;
    double *values = multiply_as(p, kind, a, b), value = values[0];
    free(values);
    return value;
}

static matrix row_of(const char *written, const double *values, int64_t depth)
{
    return matrix_quantize(values, (extent){1, depth}, &spec_named(written)->value, 0);
}

static matrix filled(const char *written, double value, int64_t depth)
{
    double *values = must_allocate((size_t)depth, sizeof *values);
    for (int64_t k = 0; k < depth; k++)
        values[k] = value;
    matrix m = row_of(written, values, depth);
    free(values);
    return m;
}

static matrix random_lines(dice *d, const char *written, int64_t lines, int64_t depth,
                           bool with_specials)
{
    return matrix_random(d, &spec_named(written)->value, (extent){lines, depth}, with_specials);
}

/* ---- The bound ---- */

static void keeps_the_bound(int kind)
{
    enum { NOT_NARROW = 1 << NARROW, NOT_WGMMA = 1 << WGMMA };
    static const struct {
        const char *a, *b;
        int rows, depth, columns, left_out;
    } cases[] = {
        {"bf16", "bf16", 131, 328, 67, NOT_NARROW},
        {"bf16", "mxfp4", 17, 1056, 131},
        {"f16", "mxfp6", 1, 577, 33},
        {"mxfp8", "mxfp4", 67, 352, 9},
        {"bf16", "uint3:block=64,rule=minmax", 5, 640, 257},
        {"e4m3:block=128", "e5m2:block=128x128", 33, 400, 130},
        {"bf16", "nvfp4", 3, 275, 19},
        {"mxint8", "int4:block=64", 11, 416, 35},
        {"int8:block=row", "uint5:block=row", 19, 393, 2},
        {"uint8:block=32,rule=minmax", "int8:block=64,rule=minmax", 23, 200, 50, NOT_WGMMA},
        {"e3m4:block=33", "e2m2:block=7x48", 9, 301, 24, NOT_WGMMA},
        {"uint8:block=row,rule=minmax", "int8:block=256,rule=minmax", 150, 600, 70, NOT_NARROW},
        {"bf16", "if4", 13, 416, 137},
        {"f16", "q4_0", 2, 288, 131},
        {"f16", "f16", 7, 77, 13, NOT_NARROW},
        {"int11:block=col", "table:values=(-3,-1,0,0.75,5),block=16", 4, 37, 5, NOT_WGMMA}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        dice d = {i};
        if (cases[i].left_out >> kind & 1)
            continue;
        pinned_product p = {.is_turned = {i % 4 == 3, i % 5 != 2},
                            .layouts = i % 3 == 2 ? &d : NULL};
        matrix a = random_lines(&d, cases[i].a, cases[i].rows, cases[i].depth, i % 2);
        free(multiply_as(p, kind, a,
                         random_lines(&d, cases[i].b, cases[i].columns, cases[i].depth, i % 2)));
    }
}

static void keeps_the_bound_on_random_products(int kind)
{
    for (int number = kind; number < 3 * RANDOM_PRODUCTS; number += 3) {
        verdict result = check_random_mma(context, (uint64_t)number);
        cr_expect(!result, "fpjit-conform mma %d 1 cuda: %s", number, result);
    }
}

/* The last has more rows of blocks than one band. */
static void takes_any_shape(int kind)
{
    static const int shapes[][3] = {{0, 64, 8}, {8, 0, 8},       {8, 64, 0},
                                    {1, 32, 1}, {2, 32 * 37, 3}, {1300, 32, 132}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        dice d = {i};
        pinned_product p = along_k;
        p.schedule = schedules[kind][1];
        matrix a = random_lines(&d, "bf16", shapes[i][0], shapes[i][1], false);
        free(multiply_as(p, kind, a,
                         random_lines(&d, "int4:block=64", shapes[i][2], shapes[i][1], false)));
    }
}

/* The test driver has two multiprocessors, so each thread block takes several tiles. */
Test(mma, wgmma_holds_either_operand_and_takes_its_sums_in_waves)
{
    static const struct {
        const char *a, *b, *schedule;
    } cases[] = {{"bf16", "mxfp4", "wgmma:tile=256x128"},
                 {"bf16", "uint3:block=32,rule=minmax", "wgmma:tile=64x256,feeders=8"},
                 {"mxfp6", "bf16", "wgmma:tile=128x256"},
                 {"bf16", "int7:block=128", "wgmma:tile=128x128"},
                 {"bf16", "if4", "wgmma:tile=64x128"},
                 {"int8:block=128", "int8:block=128x128", "wgmma:tile=128x256"}};
    skip_unless_there(WGMMA);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        dice d = {i};
        pinned_product p = along_k;
        p.schedule = cases[i].schedule;
        matrix a = random_lines(&d, cases[i].a, 259, 144, i % 2);
        free(multiply_as(p, WGMMA, a, random_lines(&d, cases[i].b, 261, 144, i % 2)));
    }
}

/* ---- What is exact ---- */

static matrix all_lowest_under_the_highest_zero(int64_t depth)
{
    matrix m = matrix_create(&spec_named("int8:block=row,rule=minmax")->value, (extent){1, depth});
    for (int64_t k = 0; k < depth; k++)
        m.codes[k] = 0x80;
    m.scales[0] = bits_of_float(1);
    m.zeros[0] = 127;
    return m;
}

static void gives_known_sums(int kind)
{
    turn = 1;
    cr_expect_eq(dot(kind, filled("e5m2", 1. / 32, 8192), filled("e5m2", 3, 8192), "f32"), 768);
    cr_expect_eq(dot(kind, filled("mxfp4", 1, 96), filled("mxfp4", 1, 96), "f32"), 96);
    cr_expect_eq(dot(kind, filled("uint8", 255, 2), filled("int8", 127, 2), "f32"), 64770);
    /* Past what the instruction's own 32 bits hold. */
    cr_expect_eq(dot(kind, filled("uint8", 255, 33409), filled("uint8", 255, 33409), "f64"),
                 255. * 255 * 33409);
    turn = 1;
    cr_expect_eq(dot(kind, all_lowest_under_the_highest_zero(40000),
                     all_lowest_under_the_highest_zero(40000), "f64"),
                 2601000000);
}

/* A tiny first run is followed by runs whose second half undoes the first. */
static void adds_integers_exactly_over_each_run(int kind)
{
    static const char *const specs[] = {"int8:block=128", "mxint8", "int8:block=1504"};
    for (int i = 0; i < (kind == NARROW ? 2 : 3); i++) {
        dice d = {(uint64_t)i};
        int run = (int)spec_named(specs[i])->value.block.columns, depth = 3008 / run * run;
        static double x[3008], y[3008];
        for (int k = 0; k < depth; k++) {
            bool undoes = k >= run && k % run >= run / 2;
            x[k] =
                undoes ? -x[k - run / 2] : (k < run ? 0x1p-12 : 1) * (1 + 0.9 * roll_uniform(&d));
            y[k] = undoes ? y[k - run / 2] : (k < run ? 0x1p-12 : 1) * (1 + 0.9 * roll_uniform(&d));
        }
        turn = i;
        double whole = dot(kind, row_of(specs[i], x, depth), row_of(specs[i], y, depth), "f32");
        turn = i;
        cr_expect(whole > 0 &&
                      whole == dot(kind, row_of(specs[i], x, run), row_of(specs[i], y, run), "f32"),
                  "%s", specs[i]);
    }
}

/* The two scales are far apart, so applying either alone would leave f32's range. The last two
 * pairs have a value that is an f32, but falls between bf16's subnormals. */
static void gives_a_lone_product_exactly(int kind)
{
    static const char *const specs[] = {"mxint8", "e4m3:block=32,rule=floor", "mxfp8"};
    static const double factors[][2] = {{0x1.8p126, 0x1p-10},
                                        {0x1p-100, 0x1p125},
                                        {0x1p-70, 0x1.8p-70},
                                        {0x1.ep-133, 0x1p100},
                                        {0x1p90, 0x1p-136}};
    for (int i = 0; i < 3; i++) {
        for (size_t pair = 0; pair < COUNT_OF(factors) - (i ? 0 : 2); pair++) {
            double x[64] = {[40] = factors[pair][0]}, y[64] = {[40] = factors[pair][1]};
            turn = i;
            cr_expect_eq(dot(kind, row_of(specs[i], x, 64), row_of(specs[i], y, 64), "f32"),
                         x[40] * y[40], "%s, pair %zu", specs[i], pair);
        }
    }
}

static void is_exact_on_small_integers_and_keeps_a_nan_to_its_outputs(int kind)
{
    enum { M = 37, K = 1024, N = 70, NAN_ROW = 36, NAN_COLUMN = 17 };
    static double x[M * K], y[N * K];
    dice d = {1};
    for (int i = 0; i < N * K; i++) {
        x[i % (M * K)] = roll(&d, -100, 100);
        y[i] = roll(&d, -4, 4);
    }
    x[NAN_ROW * K + 300] = y[NAN_COLUMN * K + K - 1] = NAN;
    for (int i = 0; i < SCHEDULES; i++) {
        double *found = multiply_as(
            along_k, kind, matrix_quantize(x, (extent){M, K}, &spec_named("bf16")->value, 0),
            matrix_quantize(y, (extent){N, K}, &spec_named("mxfp4")->value, 0));
        for (int at = 0; at < M * N; at++) {
            double exact = 0;
            for (int k = 0; k < K; k++)
                exact += x[at / N * K + k] * y[at % N * K + k];
            cr_assert(found[at] == exact || (isnan(found[at]) && isnan(exact)), "at %d", at);
        }
        free(found);
    }
}

/* B's scale waits for the sum. Before it, the products lie past either end of f32's range. */
static void loses_no_value_beside_a_scale_that_waits(int kind)
{
    static const char *const specs[] = {"int4:block=64,rule=floor", "e4m3:block=row,rule=floor"};
    static const double factors[][2] = {
        {0x1.8p-125, 0x1p100}, {0x1.02p-110, 0x1p60}, {0x1p127, 0x1p-90}};
    for (size_t i = 0; i < 2 * COUNT_OF(factors); i++) {
        double x[64] = {[40] = factors[i / 2][0]}, y[64] = {[40] = factors[i / 2][1]};
        /* The block's largest value makes the other one its least, or else is that one. */
        y[0] = x[40] > 1 ? 0 : y[40] * (i % 2 ? 0x1p17 : 4);
        turn = 1;
        cr_expect_eq(dot(kind, row_of("bf16", x, 64), row_of(specs[i % 2], y, 64), "f32"),
                     x[40] * y[40], "%s, pair %zu", specs[i % 2], i / 2);
    }
}

/* One total would lose every term after the first. So would the first stretch, which has zeros. */
static double long_sum(int kind, const char *schedule, const char *written)
{
    enum { STRETCH = 8192, K = 2 * STRETCH + 512 };
    static double x[K], y[K];
    for (int k = 0; k < K; k++)
        x[k] = y[k] = k == 0 ? 0x1p15 : k >= STRETCH;
    pinned_product p = along_k;
    p.schedule = schedule;
    double *values = multiply_as(p, kind, row_of("bf16", x, K), row_of(written, y, K));
    double sum = values[0] - 0x1p30;
    free(values);
    return sum;
}

static void promotes_long_sums(int kind)
{
    cr_expect_eq(long_sum(kind, schedules[kind][1], "mxfp4"), 8192 + 512);
    cr_expect_eq(long_sum(kind, schedules[kind][1], "int4:block=32,rule=floor"), 8192 + 512);
}

Test(mma, tiled_promotes_long_sums)
{
    cr_expect_eq(long_sum(MMA, "tiled", "f32"), 8192 + 512);
}

ON_EACH_SKELETON(loses_no_value_beside_a_scale_that_waits)
ON_EACH_SKELETON(promotes_long_sums)
ON_EACH_SKELETON(keeps_the_bound)
ON_EACH_SKELETON(keeps_the_bound_on_random_products)
ON_EACH_SKELETON(takes_any_shape)
ON_EACH_SKELETON(gives_known_sums)
ON_EACH_SKELETON(adds_integers_exactly_over_each_run)
ON_EACH_SKELETON(gives_a_lone_product_exactly)
ON_EACH_SKELETON(is_exact_on_small_integers_and_keeps_a_nan_to_its_outputs)

/* Each line of B is zero but for one code, at a place that differs from line to line. */
static void expect_every_code(int kind, const char *ones, const char *written)
{
    enum { LINES = 256, K = 128 };
    static const double zeros[LINES * K];
    matrix b = matrix_quantize(zeros, (extent){LINES, K}, &spec_named(written)->value, 0);
    for (int line = 0; line < LINES; line++)
        b.codes[line * K + line * 37 % K] = (uint64_t)line & low_bits(b.type.element.bits);
    double *values = matrix_values(&b, false);
    pinned_product p = along_k;
    p.schedule = (const char *[]){[MMA] = "mma:tile=16x128,warps=1x4",
                                  [NARROW] = "narrow:tile=16x64,split=1",
                                  [WGMMA] = "wgmma:tile=64x128"}[kind];
    double *found = multiply_as(p, kind, filled(ones, 1, K), b);
    for (int line = 0; line < LINES; line++) {
        double value = values[line * K + line * 37 % K];
        cr_expect(found[line] == value || (isnan(found[line]) && isnan(value)),
                  "code %d of %s as %s is %g, not %g", line, written, ones, found[line], value);
    }
    free(values);
    free(found);
}

static void decodes_every_code_of_every_width(int kind)
{
    static const char *const specs[] = {"e1m0",
                                        "int2",
                                        "e2m0:nan=fn",
                                        "uint3",
                                        "e2m1",
                                        "ue2m2",
                                        "e3m1:nan=fnuz,bias=5",
                                        "int5:bias=3",
                                        "e3m2:nan=ieee",
                                        "ue3m3:nan=p3109",
                                        "int7",
                                        "e4m2:nan=p3109",
                                        "e4m3",
                                        "e5m2",
                                        "int8",
                                        "uint8",
                                        "e3m4:bias=-2",
                                        "table:values=(-2,0,1.5)"};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        bool is_widest = spec_named(specs[i])->value.element.bits == 8;
        if (is_widest || (i + (size_t)kind) % 2)
            expect_every_code(kind, "bf16", specs[i]);
        if (is_widest ? kind == NARROW : (i + (size_t)kind) % 2 == 0)
            expect_every_code(kind, "f16", specs[i]);
    }
}

ON_SKELETON(decodes_every_code_of_every_width, mma, MMA)
ON_SKELETON(decodes_every_code_of_every_width, narrow, NARROW)

Test(mma, wgmma_decodes_every_code_of_every_width)
{
    static const char *const specs[] = {"int2",          "e2m0:nan=fn", "e2m1", "int5:bias=3",
                                        "e3m2:nan=ieee", "int7",        "e4m3"};
    skip_unless_there(WGMMA);
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        expect_every_code(WGMMA, i % 2 ? "f16" : "bf16", specs[i]);
}

/* The test driver runs warps in the other order at each launch. */
Test(mma, a_split_of_k_gives_the_same_bits_every_time)
{
    skip_unless_there(NARROW);
    double *found[2];
    for (int i = 0; i < 2; i++) {
        dice d = {1};
        job between = job_create(first_gpu, "e4m3", i, 1);
        fpjit_error error;
        OK(job_start(context, &between, NULL, &error));
        matrix a = random_lines(&d, "bf16", 5, 4096, false);
        found[i] = multiply_as((pinned_product){.schedule = "narrow:tile=16x32,split=8"}, NARROW, a,
                               random_lines(&d, "e3m2", 40, 4096, false));
        job_free(&between);
    }
    cr_expect_arr_eq(found[0], found[1], sizeof(double) * 5 * 40);
    free(found[0]);
    free(found[1]);
}

/* ---- acc=fast ---- */

static void is_near_under_fast(int kind)
{
    static const char *const pairs[][2] = {{"f32", "nf4"},
                                           {"e4m3:block=128", "e4m3:block=128x128"},
                                           {"e5m2:bias=9", "e4m3:block=256"},
                                           {"f16", "int4:block=32"}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        dice d = {i};
        matrix a = random_lines(&d, pairs[i][0], 21, 528, false),
               b = random_lines(&d, pairs[i][1], 133, 528, false);
        double *x = matrix_values(&a, false), *y = matrix_values(&b, false), signal = 0, noise = 0;
        pinned_product p = {.is_turned = {i == 2, true}, .accumulator = "fast"};
        double *found = multiply_as(p, kind, a, b);
        for (int at = 0; at < 21 * 133; at++) {
            double exact = 0, size = 0;
            for (int k = 0; k < 528; k++) {
                exact += x[at / 133 * 528 + k] * y[at % 133 * 528 + k];
                size += fabs(x[at / 133 * 528 + k] * y[at % 133 * 528 + k]);
            }
            cr_assert_leq(fabs(found[at] - exact), 0x1p-7 * size, "%s x %s", pairs[i][0],
                          pairs[i][1]);
            signal += exact * exact;
            noise += pow(found[at] - exact, 2);
        }
        cr_expect_lt(sqrt(noise / signal), 0x1p-8, "%s x %s", pairs[i][0], pairs[i][1]);
        free(x);
        free(y);
        free(found);
    }
}

ON_EACH_SKELETON(is_near_under_fast)

/* FP8 sums keep 13 bits, and cutting them always loses on positive terms. */
Test(mma, promotion_keeps_an_all_positive_fp8_sum_near)
{
    skip_unless_there(WGMMA);
    double loss = loss_on_positive_fp8(context, "fast");
    cr_expect(loss > 1e-5 && loss < 1e-3, "it lost %g", loss);
    cr_expect_lt(fabs(loss_on_positive_fp8(context, NULL)), 1e-5);
}

/* ---- The rest of the pass ---- */

static void fuses_what_comes_before_and_after(int kind)
{
    static const char *const programs[] = {
        "%a = input f32\n%c = input f16\n%b = input mxfp4:block=32x1\n%q = cast %a to mxfp6\n"
        "%y = gemm %q, %b, alpha=0.5, beta=2, c=%c\n%z = cast %y to e4m3:block=16\noutput %z",
        "%a = input e4m3\n%c = input f16\n%b = input int3\n%y = gemm %a, %b to bf16\n%s = add %y, "
        "%c\n"
        "%z = cast %s.T to int4:block=2x8\n%m = block_amax %s over tensor\noutput %z\noutput %m"};
    static const extent shapes[] = {{45, 200}, {45, 139}, {200, 139}};
    for (size_t i = 0; i < COUNT_OF(programs); i++) {
        dice d = {i};
        fpjit_graph *graph = must_parse_graph(programs[i]);
        matrix inputs[3];
        for (size_t k = 0; k < 3; k++)
            inputs[k] = matrix_random(
                &d, &graph->nodes[graph_port(graph, FPJIT_PORT_INPUT, k)].type, shapes[k], false);
        trial t = {graph, inputs, .schedule = schedules[kind][i], .prepacks = kind == NARROW};
        assert_passes(trial_check(context, &t, NULL), t.schedule);
        for (size_t k = 0; k < 3; k++)
            matrix_free(&inputs[k]);
        fpjit_graph_free(graph);
    }
}

ON_EACH_SKELETON(fuses_what_comes_before_and_after)

/* One kernel, prepared for aligned rows, is captured on them and on rows that no map describes. */
Test(mma, wgmma_can_be_captured_and_takes_any_alignment)
{
    enum { SIDE = 40, K = 160, PITCH = 2 * K + 16 };
    skip_unless_there(WGMMA);
    static uint16_t codes[SIDE * PITCH];
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        codes[i] = (uint16_t)(bits_of_float((float)(i % 7)) >> 16);
    fpjit_tensor x = tensor_on("bf16", SIDE, K, codes, NULL), there, c;
    x.codes = (fpjit_plane){codes, sizeof codes, 0, FPJIT_LAYOUT_ROWS, PITCH};
    fpjit_error error;
    OK(fpjit_tensor_clone(first_gpu, &there, sizeof there, &x, NULL, &error));
    OK(fpjit_tensor_allocate_on(first_gpu, &c, sizeof c, spec_named("f32"), SIDE, SIDE, &error));
    fpjit_graph *graph = must_parse_graph("%x = input bf16\n%c = gemm %x, %x.T\noutput %c");
    fpjit_kernel *kernel = NULL;
    OK(fpjit_prepare(context, graph,
                     &(fpjit_prepare_options){sizeof(fpjit_prepare_options), first_gpu,
                                              .schedule = "wgmma:tile=128x64"},
                     &kernel, &error));

    gpu *device = NULL;
    OK(gpu_open(0, &device, &error));
    more_driver more = must_find_more(device->driver);
    CUstream stream = NULL;
    CU(device->driver->cuCtxPushCurrent(device->context));
    CU(more.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    static const int views[][2] = {
        {0, PITCH}, {2, PITCH}, {0, PITCH + 2}, {SIDE * PITCH, -PITCH}, {0, 0}};
    for (size_t i = 0; i < COUNT_OF(views); i++) {
        CUgraph captured = NULL;
        CUgraphExec runnable = NULL;
        there.codes.offset = (size_t)views[i][0];
        there.codes.row_stride = views[i][1];
        CU(more.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        OK(fpjit_run(
            kernel, &(fpjit_arguments){sizeof(fpjit_arguments), &there, &c, 1, 1, .stream = stream},
            &error));
        CU(more.cuStreamEndCapture(stream, &captured));
        CU(more.cuGraphInstantiateWithFlags(&runnable, captured, 0));
        CU(more.cuGraphLaunch(runnable, stream));
        float found[SIDE * SIDE];
        OK(fpjit_memory_copy(the_host, found, first_gpu, c.codes.data, sizeof found, stream,
                             &error));
        for (int at = 0; at < SIDE * SIDE; at++) {
            int exact = 0, row = (views[i][0] + at / SIDE * views[i][1]) / 2,
                column = (views[i][0] + at % SIDE * views[i][1]) / 2;
            for (int k = 0; k < K; k++)
                exact += (row + k) % 7 * ((column + k) % 7);
            cr_assert_eq(found[at], (float)exact, "view %zu", i);
        }
    }
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_tensor_free(&there);
    fpjit_tensor_free(&c);
}
