/* Listing and pinning schedules. */
#include "products.h"

static fpjit_error error;

static fpjit_status try_schedule(fpjit_context *context, example *e, const char *target,
                                 const char *schedule)
{
    e->options.schedule = schedule;
    fpjit_emit_options options = {sizeof options, target, FPJIT_STAGE_GRAPH, &e->options};
    char *output = NULL;
    fpjit_status status = fpjit_emit(context, e->graph, &options, &output, NULL, &error);
    fpjit_free(output);
    return status;
}

static void check_listing(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const struct {
        const char *a, *b, *keys;
        extent shape;
    } cases[] = {{"f32", "mxfp4", "", {1, 100}},
                 {"int8:block=row", "int8:block=row", "", {40, 30}},
                 {"f64", "f32", "", {5, 9}},
                 {"e4m3", "e4m3", ", acc=(fused:group=3,bits=9)", {3, 20}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        example *e =
            example_create(context, cases[i].a, cases[i].b, cases[i].keys, cases[i].shape, 200);
        char *listing = NULL, *rest = NULL;
        OK(fpjit_schedules(context, e->graph, &e->options, 0, &listing, &error));
        const char *first = strtok_r(listing, "\n", &rest), *last = first;
        cr_assert_str_eq(first, example_schedule(context, e, 0).text, "on %s", target);
        for (const char *line; (line = strtok_r(NULL, "\n", &rest)); last = line) {
            cr_assert_str_neq(line, first);
            OK(try_schedule(context, e, NULL, line));
        }
        cr_expect(last != first || !is_on_cpu(context), "case %zu on %s has no choice", i, target);
        e->options.schedule = last;
        cr_expect_str_eq(example_schedule(context, e, 0).text, last);
        fpjit_free(listing);
        example_free(e);
    }
}

Test(schedules, each_listed_one_is_legal_and_the_heuristics_is_first)
{
    on_each_target(check_listing, 0);
}

Test(schedules, a_pin_may_leave_keys_out)
{
    static const char *const pins[][2] = {{"narrow", "narrow:tile="},
                                          {" Wide: unroll = 2", "unroll=2"},
                                          {"wide:depth=192", "depth=192"},
                                          {"narrow:slice=192", "slice=192"},
                                          {"wide:split=rows,tile=1x16", "wide:tile=1x16,depth="}};
    fpjit_context *context = must_create_context(NULL, 1);
    example *e = example_create(context, "f32", "mxfp4", "", (extent){64, 64}, 512);
    for (size_t i = 0; i < COUNT_OF(pins); i++) {
        e->options.schedule = pins[i][0];
        schedule_text whole = example_schedule(context, e, 0);
        cr_expect(strstr(whole.text, pins[i][1]) && !strstr(whole.text, "=0"), "%s", whole.text);
    }
    example_free(e);
    fpjit_context_free(context);
}

Test(schedules, an_illegal_one_names_its_limit)
{
    static const struct {
        const char *schedule, *words, *operands, *keys;
    } cases[] = {
        {"tall", "this device has wide, narrow"},
        {"wide:tile", "expected key=value"},
        {"wide:tile=4", "tile takes two numbers"},
        {"wide:depth=0", "depth takes a number from 1 to"},
        {"wide:depth=64,depth=64", "given twice"},
        {"wide:split=k", "one of: any rows columns"},
        {"narrow:unroll=2", "unknown key 'unroll'; narrow has tile, depth"},
        {"wide:tile=2x24", "a power of two from 8 to 32, not 24"},
        {"narrow:tile=1x8", "a power of two from 16 to 32, not 8"},
        {"wide:tile=17x8", "at most 16 rows"},
        {"wide:tile=8x16", "needs 16 registers for its sums, but x86-64-v3 can spare 14"},
        {"wide:unroll=3", "unroll is a power of two up to 16"},
        {"wide:slice=48", "slice must be a multiple of 32"},
        {"wide:slice=64,depth=96", "depth must be a multiple of 64"},
        {"wide:block=40x64", "each side of block must be a multiple of 32"},
        {"wide:block=64x16384", "up to 8192"},
        {"wide:panel=8", "panel must be a multiple of 32"},
        {"wide:block=8192x8192", "over 32 MiB for each thread"},
        {"wide:slice=1024", "a 32-bit sum holds only 511", "int12"},
        {"wide:unroll=2", "takes unroll=1", "f32", ", acc=bf16"},
        {"narrow", "no bit-defined accumulator", "f32", ", acc=bf16"},
        {"narrow", "no f64 sums", "f64"},
        {"narrow", "blocks of a multiple of 32", "int4:block=4"},
        {"narrow", "stored, not computed", "f32", "\n%n = neg %b\n%d = gemm %a, %n.T\noutput %d"},
        {"narrow", "stored along K", "int8", "\n%d = gemm %a, %b\noutput %d"}};
    fpjit_context *context = must_create_context(NULL, 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *operands = cases[i].operands ? cases[i].operands : "f32";
        example *e = example_create(context, operands, operands, cases[i].keys ? cases[i].keys : "",
                                    (extent){64, 64}, 64);
        FAILS(try_schedule(context, e, "x86-64-v3", cases[i].schedule), FPJIT_ERROR_ARGUMENT,
              cases[i].words);
        example_free(e);
    }
    fpjit_context_free(context);
}

Test(schedules, need_a_product)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    example *e = example_create(context, "f32", "f32", "", (extent){4, 4}, 4);
    char *listing = NULL;
    FAILS(fpjit_schedules(context, e->graph, &e->options, 1, &listing, &error),
          FPJIT_ERROR_ARGUMENT, "no product 1");
    cr_expect_null(listing);
    fpjit_graph_free(e->graph);
    e->graph = must_parse_graph("%a = input f32\n%b = input f32\n%c = add %a, %b\noutput %c");
    FAILS(try_schedule(context, e, NULL, "wide"), FPJIT_ERROR_ARGUMENT, "computes no product");
    example_free(e);
    fpjit_context_free(context);
}
