/* Single products under a pinned schedule, for the GPU's tensor-core skeletons. */
#include "support/support.h"

#include <stdio.h>
#include <stdlib.h>

static fpjit_graph *graph_of(const pinned_product *p, const matrix *inputs, fpjit_value *gemm)
{
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value operands[2];
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        operands[side] = graph_add(graph, (node){.op = OP_INPUT, .type = inputs[side].type}, NULL);
        if (p->is_turned[side])
            operands[side] = fpjit_graph_transpose(graph, operands[side]);
    }
    fpjit_gemm_options options = {.size = sizeof options,
                                  .to = p->to ? spec_named(p->to) : NULL,
                                  .accumulator = p->accumulator};
    *gemm = fpjit_graph_gemm(graph, operands[GEMM_A], operands[GEMM_B], &options);
    fpjit_graph_output(graph, NULL, *gemm);
    return graph;
}

verdict pinned_run(fpjit_context *context, pinned_product p, matrix *result)
{
    bool prepacks =
        p.prepacks || (p.schedule && strncmp(p.schedule, "narrow", strlen("narrow")) == 0);
    p.is_turned[GEMM_B] = p.is_turned[GEMM_B] && !prepacks;
    matrix turned[2] = {matrix_transposed(p.a), matrix_transposed(p.b)};
    matrix inputs[2] = {p.is_turned[GEMM_A] ? turned[GEMM_A] : *p.a,
                        p.is_turned[GEMM_B] ? turned[GEMM_B] : *p.b};
    fpjit_value gemm = 0;
    fpjit_graph *graph = graph_of(&p, inputs, &gemm);
    verdict outcome =
        trial_run(context, &(trial){graph, inputs, .schedule = p.schedule, .prepacks = prepacks},
                  p.layouts, result);
    if (!outcome && !p.accumulator) {
        matrix values[8] = {0};
        values[graph->nodes[gemm].operands[GEMM_A]] = *p.a;
        values[graph->nodes[gemm].operands[GEMM_B]] = *p.b;
        outcome = check_product(&graph->nodes[gemm], values, result, 0);
    }
    matrix_free(&turned[GEMM_A]);
    matrix_free(&turned[GEMM_B]);
    fpjit_graph_free(graph);
    if (!outcome)
        return NULL;
    return failure("%s\n%.200s x %.200s, %dx%dx%d, by %s", outcome, spec_spell(&p.a->type).text,
                   spec_spell(&p.b->type).text, (int)p.a->shape.rows, (int)p.a->shape.columns,
                   (int)p.b->shape.columns, p.schedule ? p.schedule : "the heuristic's");
}

/* With its blocks as lines x terms. */
static spec roll_operand(dice *d, bool is_integer, bool is_weight)
{
    static const char *const wide[] = {"bf16", "bf16", "f16"}, *const keys[] = {
                                                                   "", ",rule=minmax",
                                                                   ",scale=e8m0",
                                                                   ",scale=e4m3,tensor_scale=yes"};
    static const char *const blocks[] = {"16",  "32",  "32",  "64",     "96",
                                         "128", "256", "row", "tensor", "128x128"};
    if (!is_integer && !is_weight && roll(d, 0, 1))
        return must_parse(wide[roll(d, 0, 2)]);
    char written[SPEC_TEXT_BYTES + 100];
    snprintf(written, sizeof written, "%sint%d", roll(d, 0, 1) ? "u" : "", roll(d, 2, 8));
    spec type = is_integer ? must_parse(written)
                           : roll_format(d, (format_wish){2, is_weight ? 8 : 11, -1, -1, false,
                                                          roll(d, 0, 5) == 0});
    int kind = roll(d, 0, 5);
    if (kind <= 1)
        return kind ? roll_scaled(d, &type) : type;
    spec_text element = spec_spell(&type);
    snprintf(written, sizeof written, "%s%cblock=%s%s", element.text,
             strchr(element.text, ':') ? ',' : ':', blocks[roll(d, 0, (int)COUNT_OF(blocks) - 1)],
             keys[roll(d, 0, (int)COUNT_OF(keys) - 1)]);
    spec scaled;
    return spec_parse(written, strlen(written), &scaled, NULL) == FPJIT_OK ? scaled : type;
}

static void roll_schedule(dice *d, int kind, char written[100])
{
    int stages = roll(d, 2, 4);
    if (kind == 0)
        snprintf(written, 100, "mma:tile=%dx%d,stages=%d,warps=%dx%d", 16 << roll(d, 0, 3),
                 16 << roll(d, 0, 3), stages, 1 << roll(d, 0, 2), 1 << roll(d, 0, 2));
    else if (kind == 1)
        snprintf(written, 100, "narrow:tile=%dx%d,stages=%d,split=%d", 16 << roll(d, 0, 2),
                 32 << roll(d, 0, 2), stages, 1 << roll(d, 0, 2));
    else
        snprintf(written, 100, "wgmma:tile=%dx%d,stages=%d,feeders=%d", 64 << roll(d, 0, 2),
                 64 << roll(d, 0, 2), stages, 4 << roll(d, 0, 1));
}

static int64_t roll_size(dice *d, int most)
{
    return roll(d, 0, 2) ? roll(d, 1, most) : 16 * roll(d, 0, most / 16);
}

verdict check_random_mma(fpjit_context *context, uint64_t seed)
{
    dice d = {seed};
    for (int tries = 0; tries < 200; tries++) {
        char schedule[100];
        roll_schedule(&d, tries < 100 ? (int)(seed % 3) : 0, schedule);
        bool is_integer = roll(&d, 0, 3) == 0, has_specials = roll(&d, 0, 2) == 0;
        spec left = roll_operand(&d, is_integer, false), right = roll_operand(&d, is_integer, true);
        int64_t depth = roll_size(&d, roll(&d, 0, 3) ? 700 : 40);
        right = spec_transposed(&right);
        matrix a = matrix_random(
            &d, &left, (extent){roll_size(&d, seed % 3 == 1 ? 40 : 150), depth}, has_specials);
        matrix b = matrix_random(&d, &right, (extent){depth, roll_size(&d, 150)}, has_specials),
               c = {0};
        bool turns_a = roll(&d, 0, 3) == 0, turns_b = roll(&d, 0, 3) > 0;
        verdict result = pinned_run(
            context,
            (pinned_product){&a, &b, schedule, {turns_a, turns_b}, roll(&d, 0, 2) ? NULL : &d}, &c);
        matrix_free(&a);
        matrix_free(&b);
        matrix_free(&c);
        if (!result || !strstr(result, "prepare: the schedule: "))
            return result;
    }
    return "no random schedule was legal";
}
