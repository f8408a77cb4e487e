#include "harness.h"

#include "ir/arithmetic.h"

static int live_operations(const lane_program *l)
{
    const bool *live = lanes_live(l);
    int count = 0;
    for (lane i = 1; i < l->count; i++)
        count += live[i] && l->code[i].op != LANE_CONSTANT && l->code[i].op != LANE_BITCAST;
    return count;
}

static fpjit_status check_folding(void *memory, fpjit_error *error)
{
    (void)error;
    lane_program *l = lanes_create(memory, (lane_traits){0});
    lane x = lane_leaf(l, LANE_LOAD, TYPE_I32, 0), y = lane_leaf(l, LANE_LOAD, TYPE_I32, 1);
    cr_expect_eq(lane_binary(l, LANE_ADD, x, y), lane_binary(l, LANE_ADD, y, x));
    cr_expect_neq(lane_binary(l, LANE_SUB, x, y), lane_binary(l, LANE_SUB, y, x));
    cr_expect_eq(lane_with(l, LANE_AND, lane_with(l, LANE_SHL, x, 0), -1), x);
    cr_expect_eq(lane_select(l, lane_with(l, LANE_LESS, lane_integer(l, TYPE_I32, -1), 0), x, y),
                 x);
    cr_expect(
        lane_is(l, lane_with(l, LANE_SAR, lane_integer(l, TYPE_I32, INT32_MIN), 31), UINT32_MAX));
    cr_expect_eq(lane_bits(l, lane_from_bits(l, x)), x);

    lane first = lane_with(l, LANE_XOR, x, 1);
    for (int i = 2; i < 5000; i++)
        lane_with(l, LANE_XOR, x, i);
    cr_expect_eq(lane_with(l, LANE_XOR, x, 1), first);
    lane_store_to(l, 0, first);
    cr_expect_eq(live_operations(l), 2);
    return FPJIT_OK;
}

static int encoding_length(arena *memory, const char *written)
{
    lane_program *l =
        lanes_create(memory, (lane_traits){.has_halves = true, .has_packed_bytes = true});
    lane value = lane_from_bits(l, lane_leaf(l, LANE_LOAD, TYPE_I32, 0));
    lane_store_to(
        l, 1, lane_encode(l, &spec_named(written)->value.element, (cast_input){.value = value}));
    return live_operations(l);
}

static fpjit_status check_novel_formats(void *memory, fpjit_error *error)
{
    (void)error;
    cr_expect_eq(encoding_length(memory, "e3m2:bias=9,nan=fn"), encoding_length(memory, "e4m3"));
    cr_expect_eq(encoding_length(memory, "e3m1:bias=5"), encoding_length(memory, "e2m1"));
    return FPJIT_OK;
}

static void in_arena(guarded_work *check)
{
    arena memory = {0};
    cr_assert_eq(arena_guard(check, &memory, NULL), FPJIT_OK);
    arena_free(&memory);
}

Test(lanes, fold_and_deduplicate_as_they_are_emitted)
{
    in_arena(check_folding);
}

Test(lanes, a_novel_format_costs_what_its_famous_neighbour_does)
{
    in_arena(check_novel_formats);
}
