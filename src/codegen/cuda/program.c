/* Each flow of a pass becomes one step. */
#include "codegen/cuda/program.h"

#include "base/numbers.h"
#include "codegen/cuda/mma.h"
#include "codegen/cuda/schedule.h"

static int slot_of_plane(step_builder *b, int plane)
{
    cuda_step *step = &b->step;
    for (int slot = 0; slot < step->plane_count; slot++)
        if (step->planes[slot].plane == plane)
            return slot;
    ARENA_APPEND(b->memory, step->planes, step->plane_count)->plane = plane;
    return step->plane_count - 1;
}

cuda_flow step_add_flow(step_builder *b, const flow *f, bool runs_along, bool runs_across)
{
    const pass_list *p = b->flows.passes;
    plane_access *accesses = ARENA_NEW(b->flows.memory, plane_access, (size_t)f->op_count);
    for (int i = 0; i < f->op_count; i++) {
        const flow_op *op = &f->ops[i];
        if (!flow_op_has_plane(op) || op->use.plane == PLANE_GEMM)
            continue;
        int index = storage_of_plane(op->use.plane);
        bool is_first = part_of_plane(op->use.plane) == PART_CODES;
        bool has_codes = (is_first || p->storages[index].type.written) && !op->entries.rows;
        const storage *s = &p->storages[index];
        spec lines = s->layout.flipped ? spec_transposed(&s->type) : s->type;
        bool is_prepacked = s->layout.prepacked &&
                            (is_first || slabs_have_strips(&lines, part_of_plane(op->use.plane)));
        if (op->kind == FLOW_ADD_UP)
            b->step.terms = op->summed.terms;
        bool is_patch = op->kind == FLOW_LOAD ||
                        (op->kind == FLOW_STORE && f->ops[op->inputs[0].op].kind == FLOW_MAP);
        accesses[i] = (plane_access){.slot = slot_of_plane(b, op->use.plane),
                                     .in_runs = has_codes && !is_prepacked && is_patch &&
                                                extent_equal(op->block, one_by_one) &&
                                                (op->use.crosses_memory ? runs_across : runs_along),
                                     .is_prepacked = is_prepacked};
        if (index < p->input_count + p->output_count)
            accesses[i].alignment = b->hints->ports[index];
    }
    return (cuda_flow){f, accesses};
}

/* ---- GEMM ---- */

/* A thread has registers for 8 x 8 sums only if they are f32 and need no totals beside them. */
static int gemm_side(const cuda_target *target, const gemm_numerics *numerics)
{
    /* Its panels are then as deep as the largest group. */
    if (numerics->summation == SUM_MODELLED)
        return GEMM_THREADS * PANEL_RUN / LARGEST_GROUP;
    bool has_room = target->shared_bytes >= 128 * 128 * 4 + TABLE_BYTES;
    return has_room && numerics->total_bits == 32 && !sums_are_promoted(numerics) ? 128 : 64;
}

bool cuda_tile_holds_unit(const pass *p, extent least, extent tile)
{
    least = (extent){least_common_multiple(p->unit.rows, least.rows),
                     least_common_multiple(p->unit.columns, least.columns)};
    double keys = (double)least.rows * (double)least.columns * p->blocks_per_element;
    return keys * sizeof(uint64_t) <= (double)TABLE_BYTES && least.rows <= tile.rows &&
           least.columns <= tile.columns;
}

/* A sum in pairs must lie in one warp, even with the patches that serve any layout. A warp that is
 * narrow, or alone in its rows, is too short for a long rotation. */
static bool warps_hold_sums(const pass *p)
{
    enum { SHORTEST_WARP_ROW = 128 };
    if (!p->sums_unit.rows && !p->has_row_sums)
        return !p->has_odd_sums;
    extent lanes = {divide_up(max64(p->sums_unit.rows, 1), PANEL_RUN),
                    p->has_row_sums ? WARP_LANES
                                    : max64(divide_up(p->sums_unit.columns, PANEL_RUN), 2)};
    return !p->gemm && !p->has_odd_sums &&
           saturating_multiply(lanes.rows, lanes.columns) <= WARP_LANES &&
           lanes.columns <= WARP_LANES &&
           (p->longest_rotation <= SHORTEST_WARP_ROW || (lanes.rows == 1 && !p->has_row_sums));
}

/* Fusion comes before the schedule, so it goes by the tiled skeleton, which is always legal. */
bool cuda_allows_unit(const void *target, const fpjit_graph *graph, const pass *p)
{
    int64_t side = FPJIT_WHOLE;
    if (p->gemm) {
        gemm_numerics numerics =
            gemm_numerics_of(graph, &graph->nodes[p->gemm], ((const cuda_target *)target)->traits);
        side = gemm_side(target, &numerics);
    }
    return warps_hold_sums(p) &&
           cuda_tile_holds_unit(p, (extent){PANEL_RUN, PANEL_RUN}, (extent){side, side});
}

static void build_operand(step_builder *b, cuda_gemm *gemm, int side)
{
    const flow *panel = flow_of_operand(&b->flows, side);
    gemm->is_along_k[side] = panel->domain.flipped == (side == GEMM_B);
    gemm->panels[side] = step_add_flow(b, panel, true, false);
    if (gemm->numerics.scales_runs)
        gemm->run_scales[side] =
            step_add_flow(b,
                          flow_of_run_grid(&b->flows, (run_grid)(A_SCALES + side),
                                           gemm->numerics.runs[side], false),
                          false, false);
}

static void build_model(step_builder *b, cuda_gemm *gemm)
{
    const flow_context *c = &b->flows;
    gemm->step = lower_gemm_step(c->passes->graph, gemm->node, false, c->traits, c->memory);
    gemm->promotion = lower_gemm_promotion(&gemm->numerics, c->traits, c->memory);
    if (gemm->numerics.starts_from_c)
        gemm->start = step_add_flow(b, flow_of_first_sums(c), false, false);
}

static void build_tiled(step_builder *b, cuda_gemm *gemm)
{
    gemm->numerics = gemm_numerics_of(b->flows.passes->graph, gemm->node, b->flows.traits);
    const gemm_numerics *n = &gemm->numerics;
    int side = gemm_side(b->target, n);
    gemm->tile = (extent){side, side};
    gemm->least = (extent){PANEL_RUN, PANEL_RUN};
    gemm->threads = GEMM_THREADS;
    gemm->pitch = side;
    gemm->depth = GEMM_THREADS * PANEL_RUN / side;
    int panel = gemm->depth * (side + 4);
    gemm->working_bytes =
        n->summation == SUM_MODELLED
            ? 4 * (2 * side * side + 4 * panel)
            : (int)max64(2 * panel * n->sum_bits / 8, side * side * n->total_bits / 8);
    for (int operand = GEMM_A; operand <= GEMM_B; operand++)
        build_operand(b, gemm, operand);
    if (n->summation == SUM_MODELLED)
        build_model(b, gemm);
}

static cuda_gemm *build_gemm(step_builder *b, const gemm_schedule *schedule)
{
    const pass_list *p = b->flows.passes;
    cuda_gemm *gemm = ARENA_NEW(b->memory, cuda_gemm, 1);
    gemm->node = &p->graph->nodes[p->items[b->flows.pass_index].gemm];
    gemm->mma = mma_gemm_build(b, gemm->node, schedule);
    if (!gemm->mma) {
        build_tiled(b, gemm);
        return gemm;
    }
    const mma_layout *made = &gemm->mma->layout;
    extent slice = {made->shape.tile.rows / made->slices, made->shape.tile.columns};
    *gemm = (cuda_gemm){gemm->node,         slice,    made->least, made->multipliers, made->pitch,
                        made->shared_bytes, gemm->mma};
    return gemm;
}

const mma_layout *step_layout(const cuda_step *step)
{
    return step->gemm && step->gemm->mma ? &step->gemm->mma->layout : NULL;
}

int step_threads(const cuda_step *step)
{
    return step_layout(step) ? step_layout(step)->shape.threads : step->schedule.threads;
}

/* ---- Passes ---- */

cuda_program cuda_program_build(const pass_list *p, const gemm_schedule *schedules,
                                const access_hints *hints, const cuda_target *target, arena *memory,
                                arena *scratch)
{
    cuda_program program = {.target = *target,
                            .word_count =
                                parameter_word(p->graph->port_counts[FPJIT_PORT_PARAMETER])};
    for (int i = 0; i < p->count; i++) {
        step_builder *b = ARENA_NEW(scratch, step_builder, 1);
        *b = (step_builder){{p, i, target->traits, target->traits, scratch}, target, hints, memory};
        flow **flows = flows_of_pass(&b->flows);
        for (int k = 0; flows[k]; k++) {
            const node *product = &p->graph->nodes[p->items[i].gemm];
            b->step =
                (cuda_step){.frame = flows[k]->frame, p->graph->frames[product->operands[GEMM_A]]};
            b->step.gemm = k == 0 && p->items[i].gemm ? build_gemm(b, &schedules[i]) : NULL;
            b->step.work = step_add_flow(b, flows[k], k == 0, k == 0);
            schedule_choose(&b->step, hints->has_short_rows, scratch);
            *ARENA_APPEND(memory, program.steps, program.step_count) = b->step;
        }
    }
    return program;
}
