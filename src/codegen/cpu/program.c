/* Each flow of a pass becomes one loop nest. */
#include "codegen/cpu/program.h"

#include "base/numbers.h"
#include "codegen/cpu/nest_builder.h"

enum { MOST_STEP_NESTS = 4 + RUN_GRIDS + MOST_STRIP_GRIDS };

/* A GEMM keeps a tile of its result, and that tile is a multiple of both a block and a step. */
bool cpu_allows_unit(const void *target, const fpjit_graph *graph, const pass *p)
{
    enum { TILE_STEP = 64, LARGEST_UNIT = 1024 };
    (void)target, (void)graph;
    return !p->gemm || (least_common_multiple(p->unit.rows, TILE_STEP) <= LARGEST_UNIT &&
                        least_common_multiple(p->unit.columns, TILE_STEP) <= LARGEST_UNIT);
}

/* Those that it lacks are NULL. */
typedef struct step_nests {
    const loop_nest *at[MOST_STEP_NESTS];
} step_nests;

static step_nests nests_of(const cpu_step *step)
{
    gemm_work gemm = step->gemm ? *step->gemm : (gemm_work){0};
    strip_work strips = gemm.strips ? *gemm.strips : (strip_work){0};
    step_nests nests = {{gemm.start, gemm.pack[GEMM_A], gemm.pack[GEMM_B],
                         [MOST_STEP_NESTS - 1] = step->loop_nest}};
    for (int i = 0; i < RUN_GRIDS; i++)
        nests.at[3 + i] = gemm.run_grids[i].loop_nest;
    for (int i = 0; i < MOST_STRIP_GRIDS; i++)
        nests.at[MOST_STEP_NESTS - 1 - MOST_STRIP_GRIDS + i] = strips.grids[i].loop_nest;
    return nests;
}

void cpu_program_visit(const cpu_program *program, loop_visitor *visit, void *argument)
{
    for (const cpu_step *step = program->steps; step < program->steps + program->step_count;
         step++) {
        step_nests nests = nests_of(step);
        for (int i = 0; i < MOST_STEP_NESTS; i++)
            for (int p = 0; nests.at[i] && p < nests.at[i]->phase_count; p++)
                for (int k = 0; k < nests.at[i]->phases[p]->loop_count; k++)
                    visit(argument, step, nests.at[i]->phases[p]->vector_loops[k]);
    }
}

static void number_loop(void *argument, const cpu_step *step, vector_loop *at)
{
    (void)step;
    at->function = ((cpu_program *)argument)->function_count++;
}

/* ---- Products of one A ---- */

static bool sum_alike(const gemm_numerics *a, const gemm_numerics *b)
{
    bool alike = a->summation == b->summation && a->summation != SUM_MODELLED &&
                 a->sum_bits == b->sum_bits && a->total_bits == b->total_bits &&
                 a->scales_runs == b->scales_runs && a->dot == b->dot && a->group == b->group;
    for (int side = GEMM_A; side <= GEMM_B; side++)
        alike = alike && a->runs[side] == b->runs[side] && a->offsets[side] == b->offsets[side] &&
                a->keeps_zeros[side] == b->keeps_zeros[side];
    return alike;
}

static bool pack_a_alike(const gemm_work *a, const gemm_work *b)
{
    const gemm_blocking *x = &a->blocking, *y = &b->blocking;
    const strip_work *s = a->strips, *t = b->strips;
    return a->node->operands[GEMM_A] == b->node->operands[GEMM_A] &&
           sum_alike(&a->numerics, &b->numerics) && a->a_pitch == b->a_pitch &&
           a->alignment == b->alignment && a->stretch == b->stretch &&
           x->tile_rows == y->tile_rows && x->depth == y->depth && x->slice == y->slice &&
           x->takes_bf16 == y->takes_bf16 && (s && s->parts_nibbles) == (t && t->parts_nibbles) &&
           (s && s->rescales) == (t && t->rescales);
}

/* Only as it finishes a block may a product read what those before it in the group stored. */
static bool can_start_early(const pass_list *p, int first, int index)
{
    for (fpjit_value v = 1; v < p->graph->count; v++)
        if (p->pass_of[v] >= first && p->pass_of[v] < index &&
            p->items[index].seen[v] & SEEN_ELSEWHERE)
            return false;
    return true;
}

cpu_program cpu_program_build(const pass_list *p, const gemm_schedule *schedules,
                              const cpu_target *target, arena *memory, arena *scratch)
{
    cpu_program program = {.target = target};
    for (int i = 0, first_sharing = 0; i < p->count; i++) {
        /* Narrow lanes need a step of several vectors, which loops on grids do not have. */
        pass_builder *b = ARENA_NEW(scratch, pass_builder, 1);
        lane_traits traits = cpu_target_traits(target);
        *b = (pass_builder){{p, i, traits, {.dots = traits.dots}, scratch}, target, memory};
        gemm_work *gemm =
            p->items[i].gemm ? gemm_build(b, &schedules[i], &program.function_count) : NULL;
        gemm_work *before = program.step_count ? program.steps[program.step_count - 1].gemm : NULL;
        if (gemm && before && i - first_sharing < MOST_SHARING_PRODUCTS &&
            pack_a_alike(before, gemm) && can_start_early(p, first_sharing, i))
            before->shares_a_with_next = true;
        else
            first_sharing = i;
        for (flow **f = flows_of_pass(&b->flows); *f; f++, gemm = NULL) {
            cpu_step step = {nest_build(b, *f, ACCESS_STREAM), gemm};
            *ARENA_APPEND(memory, program.steps, program.step_count) = step;
        }
    }
    cpu_program_visit(&program, number_loop, &program);
    return program;
}

void cpu_program_print_lanes(const cpu_program *program, text *out)
{
    for (const cpu_step *step = program->steps; step < program->steps + program->step_count;
         step++) {
        const gemm_work *gemm = step->gemm;
        if (gemm) {
            flow_print_lanes("to decode a strip of B", gemm->strips ? gemm->strips->body : NULL,
                             out);
            for (int i = 0; gemm->strips && i < gemm->strips->grid_count; i++)
                flow_print_lanes("for a grid of B", gemm->strips->grids[i].body, out);
            for (int i = 0; i < RUN_GRIDS; i++)
                flow_print_lanes(run_grid_purposes[i], gemm->run_grids[i].body, out);
            flow_print_lanes("to accumulate", gemm->step, out);
            flow_print_lanes("to accumulate factors that are in range", gemm->in_range_step, out);
            flow_print_lanes("to promote", gemm->promotes ? gemm->promotion : NULL, out);
        }
        step_nests nests = nests_of(step);
        for (int i = 0; i < MOST_STEP_NESTS; i++)
            flow_print(nests.at[i] ? nests.at[i]->flow : NULL, out);
    }
}
