/* A kernel runs in phases. Each reduction that needs a table ends one, since its result is known
 * only after a barrier. A phase prints the ops that it needs and does not already have: if a
 * region takes several tiles, those of earlier phases are gone and come again.
 *
 * Result r of op n is the variable cn_r. */
#include "codegen/cuda/emit.h"

#include "base/numbers.h"
#include "codegen/cuda/mma.h"
#include "codegen/cuda/schedule.h"
#include "codegen/cuda/templates.h"

#include <inttypes.h>

typedef struct emitter {
    printer *out;
    arena *memory;
    const flow *flow;
    const plane_access *accesses;
    const cuda_step *step;
    const cuda_schedule *schedule;
    bool joins_rows;
    exchange *exchanges;
    bool *is_needed, *is_printed;
} emitter;

static emitter emitter_start(printer *out, const cuda_step *step, const cuda_flow *f,
                             const cuda_schedule *s)
{
    arena *memory = out->code.memory;
    size_t count = (size_t)f->flow->op_count;
    return (emitter){.out = out,
                     .memory = memory,
                     .flow = f->flow,
                     .accesses = f->accesses,
                     .step = step,
                     .schedule = s,
                     .exchanges = ARENA_NEW(memory, exchange, count),
                     .is_needed = ARENA_NEW(memory, bool, count),
                     .is_printed = ARENA_NEW(memory, bool, count)};
}

static bool has_table(const emitter *e, int index)
{
    return e->exchanges[index].table.rows != 0;
}

/* ---- Names and types ---- */

static const char *sides(const emitter *e, extent shape)
{
    return text_format(e->memory, "%" PRId64 ", %" PRId64, side_or_zero(shape.rows),
                       side_or_zero(shape.columns));
}

static const char *name_of(const emitter *e, flow_value from)
{
    return text_format(e->memory, "c%d_%d", from.op, from.result);
}

static const char *cells_type(const emitter *e, int bits, extent block)
{
    return text_format(e->memory, "cells<u%d, L, %s>", bits > 32 ? 64 : 32, sides(e, block));
}

static const plane_access *access_of(const emitter *e, const flow_op *op)
{
    return &e->accesses[op - e->flow->ops];
}

static const char *result_type(const emitter *e, const flow_op *op, int result)
{
    return cells_type(e, lane_type_bits(lane_type_of(op->body, op->body->stores[result].value)),
                      op->block);
}

static const char *runs_type(const emitter *e, const flow_op *op)
{
    return text_format(e->memory, "runs<L, %d, %s, %d>", op->use.bits,
                       boolean(op->use.crosses_memory),
                       schedule_piece(e->schedule, op, access_of(e, op), e->joins_rows));
}

static const char *grid_type(const emitter *e, const flow_op *op)
{
    return text_format(e->memory, "%sgrid<%d, %s>",
                       !access_of(e, op)->is_prepacked              ? ""
                       : part_of_plane(op->use.plane) == PART_CODES ? "slab_"
                                                                    : "strip_",
                       op->use.bits, boolean(op->use.crosses_memory));
}

static const char *grid_of(const emitter *e, const flow_op *op)
{
    return text_format(e->memory, "%s{a.planes[%d]}", grid_type(e, op), access_of(e, op)->slot);
}

static const char *combiner_of(const flow_op *op)
{
    return op->combines == BY_TOTAL ? "by_adding" : "by_maximum";
}

static const char *group_of(const emitter *e, int index)
{
    return text_format(e->memory, "group<%s, %s>", sides(e, e->exchanges[index].group),
                       combiner_of(&e->flow->ops[index]));
}

/* ---- Ops ---- */

static void declare_load(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    if (op->entries.rows)
        print_line(e->out, "cells<stored_table<%s, %s>, L, %s> c%d_0;", grid_type(e, op),
                   sides(e, op->entries), sides(e, op->block), index);
    else
        print_line(e->out, "%s c%d_0;",
                   access_of(e, op)->in_runs ? runs_type(e, op)
                                             : cells_type(e, op->use.bits, op->block),
                   index);
}

static void print_load(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    if (op->use.plane == PLANE_GEMM)
        print_line(e->out, "load_cells(c%d_0, totals_of<u%d, %d, %s>{r}, at);", index, op->use.bits,
                   e->step->gemm->pitch, boolean(e->step->gemm->mma));
    else if (op->kind == FLOW_ADD_UP)
        print_line(e->out, "load_cells(c%d_0, added_up<%s, %d, %s>{%s, a.size}, at);", index,
                   sides(e, op->summed.block), op->summed.parts, grid_type(e, op), grid_of(e, op));
    else if (op->entries.rows)
        print_line(e->out, "find_tables(c%d_0, a.planes[%d], at);", index, access_of(e, op)->slot);
    else if (access_of(e, op)->in_runs)
        print_line(e->out, "c%d_0.load(a.planes[%d], at);", index, access_of(e, op)->slot);
    else
        print_line(e->out, "load_cells(c%d_0, %s, at);", index, grid_of(e, op));
}

static void print_body(const emitter *e, int index, const char *const *loads,
                       const char *const *neighbours)
{
    const flow_op *op = &e->flow->ops[index];
    for (int i = 0; i < op->body->store_count; i++)
        print_line(e->out, "%s c%d_%d;", result_type(e, op, i), index, i);
    print_line(e->out, "FOR_%s(decltype(c%d_0), h, w) {", neighbours ? "PAIRS" : "CELLS", index);
    print_with_neighbour(e->out, op->body, loads, neighbours);
    for (int i = 0; i < op->body->store_count; i++) {
        lane value = op->body->stores[i].value;
        print_line(e->out, "c%d_%d.at(h, w) = %s;", index, i,
                   lane_expression(op->body, value, e->memory));
        if (neighbours)
            print_line(e->out, "c%d_%d.at(h, w + 1) = %s;", index, i,
                       neighbour_expression(op->body, value, e->memory));
    }
    print_line(e->out, "}");
}

static const char *const *inputs_at(const emitter *e, const flow_op *op, const char *column)
{
    const char **loads = ARENA_NEW(e->memory, const char *, (size_t)op->input_count + 1);
    for (int i = 0; i < op->input_count; i++)
        loads[i] = text_format(e->memory, "%s.at(h, %s)", name_of(e, op->inputs[i]), column);
    return loads;
}

static void print_map(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    bool in_pairs =
        op->block.columns == 1 && e->schedule->patch.columns > 1 && lanes_take_pairs(op->body);
    print_body(e, index, inputs_at(e, op, "w"), in_pairs ? inputs_at(e, op, "w + 1") : NULL);
}

/* Takes the largest keys as far as they go within one phase. */
static void print_keys(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    print_line(e->out, "%s keys%d;", cells_type(e, op->use.bits, op->block), index);
    if (op->combines == BY_PAIRS) {
        print_line(e->out, "add_in_pairs<%s, %s>(keys%d, %s, at);",
                   sides(e, e->exchanges[index].group), boolean(op->summed.flipped), index,
                   name_of(e, op->inputs[0]));
        if (has_table(e, index))
            print_line(e->out, "add_to_rows(table%d, waiting%d, keys%d, at);", index, index, index);
        return;
    }
    print_line(e->out, "%s::combine(keys%d, %s, at);", group_of(e, index), index,
               name_of(e, op->inputs[0]));
    if (has_table(e, index))
        print_line(e->out, "%s::raise(table%d, keys%d, at);", group_of(e, index), index, index);
    else if (op->kind == FLOW_MERGE)
        print_line(e->out, "%s::raise(%s, keys%d, at);", group_of(e, index), grid_of(e, op), index);
}

static void print_reduction(const emitter *e, int index)
{
    if (has_table(e, index)) {
        print_line(e->out, "%s c%d_0;", result_type(e, &e->flow->ops[index], 0), index);
        print_line(e->out, "load_cells(c%d_0, table%d, at);", index, index);
        return;
    }
    print_keys(e, index);
    const char *key = text_format(e->memory, "keys%d.at(h, w)", index);
    print_body(e, index, &key, NULL);
}

static void print_store(const emitter *e, const flow_op *op)
{
    const char *codes = name_of(e, op->inputs[0]);
    if (access_of(e, op)->in_runs)
        print_line(e->out, "%s().%s(a.planes[%d], at, %s);", runs_type(e, op),
                   schedule_stores_in_fours(e->schedule, op, access_of(e, op), e->joins_rows)
                       ? "store_in_fours"
                       : "store",
                   access_of(e, op)->slot, codes);
    else
        print_line(e->out, "store_cells(%s, %s, at);", grid_of(e, op), codes);
}

static bool is_load(const flow_op *op)
{
    return op->kind == FLOW_LOAD || op->kind == FLOW_ADD_UP;
}

static void print_op(const emitter *e, int index)
{
    switch (e->flow->ops[index].kind) {
    case FLOW_LOAD:
    case FLOW_ADD_UP:
        declare_load(e, index);
        print_load(e, index);
        break;
    case FLOW_MAP:
        print_map(e, index);
        break;
    case FLOW_REDUCE:
        print_reduction(e, index);
        break;
    case FLOW_MERGE:
        print_keys(e, index);
        break;
    case FLOW_ROTATE:
        print_line(e->out, "auto c%d_0 = %s;", index, name_of(e, e->flow->ops[index].inputs[0]));
        print_line(e->out, "rotate<%d>(c%d_0);", e->flow->ops[index].rotation, index);
        break;
    case FLOW_STORE:
        print_store(e, &e->flow->ops[index]);
        break;
    }
    e->is_printed[index] = true;
}

/* ---- Phases ---- */

static void print_barrier(const emitter *e)
{
    print_line(e->out, "%s();", step_layout(e->step) ? "factors::meet" : "__syncthreads");
}

static bool ends_phase(const emitter *e, int index)
{
    return e->flow->ops[index].kind == FLOW_REDUCE && has_table(e, index);
}

/* The first phase in which each op's result can be had. */
static int *number_phases(const emitter *e, int *last)
{
    int *phases = ARENA_NEW(e->memory, int, (size_t)e->flow->op_count);
    for (int i = 0; i < e->flow->op_count; i++) {
        const flow_op *op = &e->flow->ops[i];
        for (int k = 0; k < op->input_count; k++)
            phases[i] = (int)max64(phases[i], phases[op->inputs[k].op]);
        phases[i] += ends_phase(e, i);
        *last = (int)max64(*last, phases[i]);
    }
    return phases;
}

/* All loads go first, so that they wait for memory together, and so that nothing is written over
 * what they read. */
static void print_needed(const emitter *e)
{
    for (int i = e->flow->op_count - 1; i >= 0; i--)
        for (int k = 0; e->is_needed[i] && !ends_phase(e, i) && k < e->flow->ops[i].input_count;
             k++)
            e->is_needed[e->flow->ops[i].inputs[k].op] = true;
    for (int loads = 1; loads >= 0; loads--)
        for (int i = 0; i < e->flow->op_count; i++)
            if (e->is_needed[i] && !e->is_printed[i] && is_load(&e->flow->ops[i]) == loads)
                print_op(e, i);
}

static bool stores_a_table(const emitter *e, const flow_op *op)
{
    return op->kind == FLOW_STORE && has_table(e, op->inputs[0].op);
}

/* Whether a grid is worked out from a table. */
static bool follows_table(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    bool follows = has_table(e, index);
    for (int k = 0; k < op->input_count && op->kind == FLOW_MAP; k++)
        follows = follows || follows_table(e, op->inputs[k].op);
    return follows;
}

/* Later tiles may still read the old scales, so new ones wait for a phase after all others. */
static bool is_stored_late(const emitter *e, const flow_op *op)
{
    return op->kind == FLOW_STORE && !access_of(e, op)->in_runs && !stores_a_table(e, op) &&
           !schedule_is_resident(e->schedule) && follows_table(e, op->inputs[0].op);
}

static bool mark_needs(const emitter *e, const int *phases, int phase, int last)
{
    bool has_work = false, is_resident = schedule_is_resident(e->schedule);
    for (int i = 0; i < e->flow->op_count; i++) {
        const flow_op *op = &e->flow->ops[i];
        bool is_sink = op->kind == FLOW_MERGE || (op->kind == FLOW_STORE && !stores_a_table(e, op));
        bool is_last = phase == last + is_stored_late(e, op);
        bool is_raised = ends_phase(e, i) && phases[i] == phase + 1;
        e->is_printed[i] = e->is_printed[i] && is_resident;
        e->is_needed[i] = (is_last && is_sink) || (is_resident && phase == 0 && is_load(op));
        if (is_raised)
            e->is_needed[op->inputs[0].op] = true;
        has_work = has_work || is_raised || (is_last && is_sink);
    }
    return has_work;
}

static void finish_table(const emitter *e, int index)
{
    const flow_op *op = &e->flow->ops[index];
    const char *key = "key";
    print_line(e->out, "table%d.change_each([](u%d key) {", index, op->use.bits);
    print_statements(e->out, op->body, &key);
    print_line(e->out, "return %s;",
               lane_expression(op->body, op->body->stores[0].value, e->memory));
    print_line(e->out, "});");
}

static void print_phase(const emitter *e, const int *phases, int phase, int last)
{
    bool loops = !schedule_is_resident(e->schedule);
    if (!mark_needs(e, phases, phase, last))
        return;
    if (loops) {
        print_line(e->out, "FOR_TILES(L, r, down, across) {");
        print_line(e->out, "const patch at = own_patch<L>(r, down, across);");
    }
    print_needed(e);
    for (int i = 0; i < e->flow->op_count; i++)
        if (ends_phase(e, i) && phases[i] == phase + 1)
            print_keys(e, i);
    if (loops)
        print_line(e->out, "}");
    if (phase >= last)
        return;
    print_barrier(e);
    for (int i = 0; i < e->flow->op_count; i++)
        if (ends_phase(e, i) && phases[i] == phase + 1)
            finish_table(e, i);
    print_barrier(e);
}

/* Returns whether there are any. */
static bool declare_tables(const emitter *e)
{
    bool any = false;
    for (int i = 0; i < e->flow->op_count; i++) {
        const flow_op *op = &e->flow->ops[i];
        if (!has_table(e, i))
            continue;
        print_line(e->out,
                   "const table<u%d, %s, %s, L::threads> table%d{(u%d *)(shared_memory + %d), r};",
                   op->use.bits, sides(e, op->block), sides(e, e->exchanges[i].table), i,
                   op->use.bits, e->exchanges[i].table_offset);
        print_line(e->out, "table%d.clear();", i);
        if (op->combines == BY_PAIRS)
            print_line(e->out, "%s waiting%d = {};", cells_type(e, op->use.bits, op->block), i);
        any = true;
    }
    return any;
}

/* Last of all, since new scales may go where the old ones were read. */
static void send_tables(const emitter *e)
{
    print_barrier(e);
    for (int i = 0; i < e->flow->op_count; i++) {
        const flow_op *op = &e->flow->ops[i];
        if (op->kind == FLOW_MERGE && has_table(e, i))
            print_line(e->out, "table%d.merge_into<%s>(%s);", i, combiner_of(op), grid_of(e, op));
        else if (stores_a_table(e, op))
            print_line(e->out, "table%d.store_to(%s);", op->inputs[0].op, grid_of(e, op));
    }
}

/* Blocks that wait at barriers need company, if registers and shared memory allow it. */
static int least_blocks(const cuda_step *step, const cuda_target *target)
{
    const mma_layout *made = step_layout(step);
    if (!made)
        return step->gemm || step->schedule.threads > GEMM_THREADS ? 2 : 0;
    if (made->shape.kind == MMA_NARROW)
        return mma_resident_blocks(made, step->shared_bytes, target);
    bool has_room = made->shape.threads <= GEMM_THREADS && made->registers <= 64 &&
                    2 * step->shared_bytes <= target->shared_bytes;
    return has_room ? 2 : 1;
}

static const mma_skeleton_row *row_of(const cuda_gemm *gemm)
{
    return gemm && gemm->mma ? &mma_skeletons[gemm->mma->layout.shape.kind] : NULL;
}

/* A tensor-core skeleton calls the rest of the pass on each region that it has finished. */
static void print_opening(const emitter *e, int number, const cuda_program *program)
{
    const cuda_gemm *gemm = e->step->gemm;
    const mma_skeleton_row *mma = row_of(gemm);
    const char *last = mma ? mma->argument : NULL;
    print_line(e->out,
               "extern \"C\" __global__ BOUNDS(%d, %d) void " STEP_NAME
               "(const __grid_constant__ arguments %s%s) {",
               step_threads(e->step), least_blocks(e->step, &program->target), number,
               program->is_batched ? "first, const __grid_constant__ batch<arguments> members"
                                   : "a",
               last ? text_format(e->memory, ", const __grid_constant__ %s last", last) : "");
    if (program->is_batched)
        print_line(e->out, "const arguments a = own_member<%d>(first, members);", WORD_KEY_LOW);
    if (mma) {
        print_line(e->out, "%s<factors>(a, %s[&](const region &r) {", mma->function,
                   last ? "last, " : "");
        return;
    }
    print_line(e->out, "const region r = own_region<%s>(a.size, blockIdx.z%s);",
               sides(e, e->schedule->region), program->is_batched ? " % members.layers" : "");
    print_line(e->out, "if (r.columns <= 0) return;");
    if (gemm)
        print_line(e->out, "multiply%s<factors>(a, r);", gemm->step ? "_modelled" : "");
}

static void print_kernel(printer *out, const cuda_step *step, int number,
                         const cuda_program *program)
{
    const cuda_schedule *s = &step->schedule;
    emitter e = emitter_start(out, step, &step->work, s);
    e.joins_rows = step->expects_joining;
    schedule_exchanges(step, s, e.exchanges);
    print_line(out, "typedef tiling<%s, %d, %d, %d> L;", sides(&e, s->patch), s->lanes_across,
               s->warps_across, s->threads);
    print_opening(&e, number, program);
    bool has_tables = declare_tables(&e);
    if (has_tables)
        print_barrier(&e);
    if (schedule_is_resident(s))
        print_line(out, "const patch at = own_patch<L>(r, 0, 0);");
    if (schedule_is_resident(s) && !has_tables && !schedule_rotates_between_warps(step, s))
        print_line(out, "if (!warp_has_work(at)) return;");

    int last = 0;
    const int *phases = number_phases(&e, &last);
    for (int phase = 0; phase <= last; phase++)
        print_phase(&e, phases, phase, last);
    if (has_tables) {
        send_tables(&e);
        print_phase(&e, phases, last + 1, last);
    }
    if (row_of(step->gemm))
        print_line(out, "});");
    print_line(out, "}");
}

/* ---- A GEMM's sources ---- */

void print_source_loads(printer *out, const cuda_step *step, const cuda_flow *f, const char *name,
                        extent patch, bool skips_first)
{
    cuda_schedule s = {patch};
    emitter e = emitter_start(out, step, f, &s);
    print_line(out, "struct %s {", name);
    print_line(out, "typedef tiling<%s> L;", sides(&e, patch));
    for (int i = 0; i < f->flow->op_count; i++)
        if (is_load(&f->flow->ops[i]))
            declare_load(&e, i);
    print_line(out, "INLINE void fetch(const arguments &a, const patch &at) {");
    for (int i = skips_first; i < f->flow->op_count; i++)
        if (is_load(&f->flow->ops[i]))
            print_load(&e, i);
    print_line(out, "}");
}

void print_source_work(printer *out, const cuda_step *step, const cuda_flow *f, extent patch)
{
    cuda_schedule s = {patch};
    emitter e = emitter_start(out, step, f, &s);
    for (int i = 0; i < f->flow->op_count; i++)
        if (!is_load(&f->flow->ops[i]))
            print_op(&e, i);
}

/* ---- The module ---- */

static void print_once(text *out, const char *template)
{
    if (!strstr(out->data, template))
        text_append(out, "%s\n", template);
}

/* Parsing takes time, so a module gets only the skeletons that it uses. */
static void print_templates(const cuda_program *program, text *out)
{
    text_append(out, "%s\n%s\n%s\n%s\n%s\n%s\n%s\n", template_basics, template_ptx, template_patch,
                template_runs, template_blocks, template_rotate, template_prepacked);
    print_once(out, program->is_batched ? template_batch : "");
    for (int i = 0; i < program->step_count; i++) {
        const cuda_gemm *gemm = program->steps[i].gemm;
        const flow *work = program->steps[i].work.flow;
        for (int k = 0; k < work->op_count; k++)
            if (work->ops[k].kind == FLOW_ADD_UP || work->ops[k].combines == BY_PAIRS)
                print_once(out, template_pairs);
        print_once(out,
                   gemm ? "extern \"C\" { __device__ __align__(16) u64 " ZEROS_NAME "[8]; }" : "");
        if (row_of(gemm)) {
            const char *const parts[] = {MMA_TEMPLATES, row_of(gemm)->templates[0],
                                         row_of(gemm)->templates[1]};
            for (size_t k = 0; k < COUNT_OF(parts) && parts[k]; k++)
                print_once(out, parts[k]);
        } else if (gemm) {
            print_once(out, template_gemm);
            print_once(out, gemm->step ? template_gemm_modelled : "");
        }
    }
}

text cuda_emit(const cuda_program *program, arena *memory)
{
    printer out = {{.memory = memory}};
    text_append(&out.code, "/* Generated by fpjit for %s. */\n", program->target.name);
    for (int i = 0; i < program->step_count; i++)
        if (step_threads(&program->steps[i]) > program->steps[i].schedule.threads)
            print_once(&out.code, "#define SHARES_REGISTERS");
    print_templates(program, &out.code);
    for (int i = 0; i < program->step_count; i++) {
        const cuda_step *step = &program->steps[i];
        print_line(&out, "namespace step%d {", i);
        print_line(&out, "typedef launch<%d, %d> arguments;", step->plane_count,
                   program->word_count);
        if (step->gemm)
            (step->gemm->mma ? print_mma_factors : print_tiled_factors)(&out, step);
        print_kernel(&out, step, i, program);
        print_line(&out, "}");
    }
    return out.code;
}
