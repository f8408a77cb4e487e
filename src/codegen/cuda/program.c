/* Each pass becomes one step over its elements, and small ones that finish its grids. */
#include "codegen/cuda/program.h"

#include "base/numbers.h"
#include "codegen/cuda/flow.h"
#include "codegen/cuda/mma.h"
#include "codegen/cuda/schedule.h"

typedef struct program_builder {
    flow_builder flows;
    cuda_program program;
    bool has_short_rows;
    cuda_step step;
} program_builder;

static void step_begin(program_builder *b, peeled domain, extent domain_block, extent unit)
{
    b->step = (cuda_step){.domain = domain, .domain_block = domain_block, .unit = unit};
    b->flows.step = &b->step;
}

static void step_end(program_builder *b)
{
    schedule_choose(&b->step, b->has_short_rows, b->flows.scratch);
    *ARENA_APPEND(b->flows.memory, b->program.steps, b->program.step_count) = b->step;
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

/* Fusion comes before the schedule, so it goes by the tiled skeleton, which is always legal. */
bool cuda_allows_unit(const void *target, const fpjit_graph *graph, const pass *p)
{
    int64_t side = FPJIT_WHOLE;
    if (p->gemm) {
        gemm_numerics numerics =
            gemm_numerics_of(graph, &graph->nodes[p->gemm], ((const cuda_target *)target)->traits);
        side = gemm_side(target, &numerics);
    }
    return cuda_tile_holds_unit(p, (extent){PANEL_RUN, PANEL_RUN}, (extent){side, side});
}

static void build_operand(flow_builder *b, cuda_gemm *gemm, int side)
{
    fpjit_value operand = gemm->node->operands[side];
    bool flipped = pass_reads_across(b->passes, b->pass_index, operand);
    gemm->is_along_k[side] = flipped == (side == GEMM_B);
    flow_begin(b, &gemm->panels[side], true, false);
    map_builder *m = map_begin(b, one_by_one);
    map_result(m, lower_panel(&m->low, gemm->node, side, flipped));
    map_end(m);
    if (!gemm->numerics.scales_runs)
        return;
    flow_begin(b, &gemm->run_scales[side], false, false);
    m = map_begin(b, one_by_one);
    map_result(m, lower_run_scale(&m->low, gemm->node, side));
    map_end(m);
}

static void build_model(flow_builder *b, cuda_gemm *gemm)
{
    gemm->step = lower_gemm_step(b->passes->graph, gemm->node, b->traits, b->scratch);
    gemm->promotion = lower_gemm_promotion(&gemm->numerics, b->traits, b->scratch);
    if (!gemm->numerics.starts_from_c)
        return;
    flow_begin(b, &gemm->start, false, false);
    map_builder *m = map_begin(b, one_by_one);
    map_result(m, lower_gemm_start(&m->low, gemm->node));
    map_end(m);
}

static void build_tiled(flow_builder *b, const cuda_target *target, cuda_gemm *gemm)
{
    gemm->numerics = gemm_numerics_of(b->passes->graph, gemm->node, b->traits);
    const gemm_numerics *n = &gemm->numerics;
    int side = gemm_side(target, n);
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

static cuda_gemm *build_gemm(program_builder *b, fpjit_value value)
{
    cuda_gemm *gemm = ARENA_NEW(b->flows.memory, cuda_gemm, 1);
    gemm->node = &b->flows.passes->graph->nodes[value];
    gemm->mma = mma_gemm_build(&b->flows, &b->program.target);
    if (!gemm->mma) {
        build_tiled(&b->flows, &b->program.target, gemm);
        return gemm;
    }
    const mma_layout *made = &gemm->mma->layout;
    *gemm = (cuda_gemm){gemm->node,  made->shape.tile,   made->least, made->shape.threads,
                        made->pitch, made->shared_bytes, gemm->mma};
    return gemm;
}

/* ---- Passes ---- */

static void store_reduction(flow_builder *b, const pass_result *result)
{
    if (result->keys != NO_STORAGE)
        flow_merge(b, result->value, result->flipped, plane_of_codes(result->keys));
    else
        flow_store(b, flow_reduce(b, result->value, result->flipped),
                   plane_of_codes(result->storage), result->flipped);
}

static void store_elements(map_builder *m, outlet codes, const pass_result *result)
{
    flow_builder *b = m->owner;
    flow_store(b, codes, plane_of_codes(result->storage), result->flipped);
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        grid source;
        if (lower_result_part(&m->low, result, which, &source) &&
            grid_needs_elements(&m->low, &source))
            flow_store(b, flow_grid(b, &source), plane_of_part(result->storage, which),
                       result->flipped);
    }
}

static map_builder *grid_step_begin(program_builder *b, peeled domain, extent domain_block)
{
    step_begin(b, domain, domain_block, one_by_one);
    flow_begin(&b->flows, &b->step.flow, false, false);
    return map_begin(&b->flows, one_by_one);
}

static void grid_step_end(program_builder *b, map_builder *m, lane code, int plane, bool flipped)
{
    map_result(m, code);
    flow_store(&b->flows, (outlet){map_end(m)}, plane, flipped);
    step_end(b);
}

/* The parts that the pass did not choose get small steps of their own. */
static void copy_parts(program_builder *b, const lowering *low, const pass_result *result)
{
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        grid source;
        if (!lower_result_part(low, result, which, &source) || grid_needs_elements(low, &source))
            continue;
        map_builder *m =
            grid_step_begin(b, low->passes->items[low->pass_index].domain, source.block);
        grid_step_end(b, m, lower_grid_code(&m->low, &source),
                      plane_of_part(result->storage, which), result->flipped);
    }
}

static void finish_reduction(program_builder *b, const pass_result *result)
{
    map_builder *m = grid_step_begin(b, (peeled){result->value, result->flipped}, one_by_one);
    grid_step_end(b, m, lower_merged_result(&m->low, result), plane_of_codes(result->storage),
                  result->flipped);
}

static void build_pass(program_builder *b)
{
    flow_builder *flows = &b->flows;
    const pass *p = &flows->passes->items[flows->pass_index];
    step_begin(b, p->domain, one_by_one, p->unit);
    b->step.gemm = p->gemm ? build_gemm(b, p->gemm) : NULL;

    flow_begin(flows, &b->step.flow, true, true);
    map_builder *m = map_begin(flows, one_by_one);
    for (const pass_result *r = p->results; r < p->results + p->result_count; r++)
        if (!result_is_grid(flows->passes, r))
            map_result(m, lower_code(&m->low, r->value, r->flipped));
    outlet codes = {m->low.l->store_count ? map_end(m) : 0};

    for (int i = 0; i < p->result_count; i++) {
        if (result_is_grid(flows->passes, &p->results[i])) {
            store_reduction(flows, &p->results[i]);
        } else {
            store_elements(m, codes, &p->results[i]);
            codes.result++;
        }
    }
    step_end(b);

    for (int i = 0; i < p->result_count; i++) {
        if (p->results[i].keys != NO_STORAGE)
            finish_reduction(b, &p->results[i]);
        copy_parts(b, &m->low, &p->results[i]);
    }
}

cuda_program cuda_program_build(const pass_list *p, const fusion_request *request,
                                const cuda_target *target, arena *memory, arena *scratch)
{
    int word_count = parameter_word(p->graph->port_counts[FPJIT_PORT_PARAMETER]);
    program_builder b = {
        .flows = {.passes = p, .traits = target->traits, .memory = memory, .scratch = scratch},
        .program = {.target = *target, .word_count = word_count},
        .has_short_rows = request->has_short_rows};
    for (; b.flows.pass_index < p->count; b.flows.pass_index++)
        build_pass(&b);
    return b.program;
}
