/* A kernel runs in phases. Each reduction that needs a table ends one, since its result is known
 * only after a barrier. A phase prints the moves that it needs and does not already have: if a
 * region takes several tiles, those of earlier phases are gone and come again.
 *
 * Result r of move m is the variable cm_r. */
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
    const cuda_step *step;
    const cuda_schedule *schedule;
    bool joins_rows;
    exchange *exchanges;
    bool *is_needed, *is_printed;
} emitter;

static emitter emitter_start(printer *out, const cuda_step *step, const flow *f,
                             const cuda_schedule *s)
{
    arena *memory = out->code.memory;
    size_t count = (size_t)f->move_count;
    return (emitter){.out = out,
                     .memory = memory,
                     .flow = f,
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

static const char *name_of(const emitter *e, outlet from)
{
    return text_format(e->memory, "c%d_%d", from.move, from.result);
}

static const char *cells_type(const emitter *e, int bits, extent block)
{
    return text_format(e->memory, "cells<u%d, L, %s>", bits > 32 ? 64 : 32, sides(e, block));
}

static const char *result_type(const emitter *e, const move *m, int result)
{
    return cells_type(e, lane_type_bits(lane_type_of(m->body, m->body->stores[result].value)),
                      m->block);
}

static const char *runs_type(const emitter *e, const move *m)
{
    return text_format(e->memory, "runs<L, %d, %s, %d>", m->bits, boolean(m->across),
                       schedule_piece(e->schedule, m, e->joins_rows));
}

static const char *grid_of(const emitter *e, const move *m)
{
    return text_format(e->memory, "%sgrid<%d, %s>{a.planes[%d]}",
                       m->hints.prepacked ? "prepacked_" : "", m->bits, boolean(m->across),
                       m->slot);
}

static const char *combiner_of(const move *m)
{
    return m->sums ? "by_adding" : "by_maximum";
}

static const char *group_of(const emitter *e, int index)
{
    return text_format(e->memory, "group<%s, %s>", sides(e, e->exchanges[index].group),
                       combiner_of(&e->flow->moves[index]));
}

/* ---- Moves ---- */

static void declare_load(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    print_line(e->out, "%s c%d_0;", m->in_runs ? runs_type(e, m) : cells_type(e, m->bits, m->block),
               index);
}

static void print_load(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    if (m->kind == MOVE_LOAD_TOTALS)
        print_line(e->out, "load_cells(c%d_0, totals_of<u%d, %d>{r}, at);", index, m->bits,
                   e->step->gemm->pitch);
    else if (m->in_runs)
        print_line(e->out, "c%d_0.load(a.planes[%d], at);", index, m->slot);
    else
        print_line(e->out, "load_cells(c%d_0, %s, at);", index, grid_of(e, m));
}

static void print_body(const emitter *e, int index, const char *const *loads)
{
    const move *m = &e->flow->moves[index];
    for (int i = 0; i < m->body->store_count; i++)
        print_line(e->out, "%s c%d_%d;", result_type(e, m, i), index, i);
    print_line(e->out, "FOR_CELLS(decltype(c%d_0), h, w) {", index);
    print_statements(e->out, m->body, loads);
    for (int i = 0; i < m->body->store_count; i++)
        print_line(e->out, "c%d_%d.at(h, w) = %s;", index, i,
                   lane_expression(m->body, m->body->stores[i].value, e->memory));
    print_line(e->out, "}");
}

static void print_map(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    const char **loads = ARENA_NEW(e->memory, const char *, (size_t)m->input_count);
    for (int i = 0; i < m->input_count; i++)
        loads[i] = text_format(e->memory, "%s.at(h, w)", name_of(e, m->inputs[i]));
    print_body(e, index, loads);
}

/* Takes the largest keys as far as they go within one phase. */
static void print_keys(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    print_line(e->out, "%s keys%d;", cells_type(e, m->bits, m->block), index);
    print_line(e->out, "%s::fold(keys%d, %s, at);", group_of(e, index), index,
               name_of(e, m->inputs[0]));
    if (has_table(e, index))
        print_line(e->out, "%s::raise(table%d, keys%d, at);", group_of(e, index), index, index);
    else if (m->kind == MOVE_MERGE)
        print_line(e->out, "%s::raise(%s, keys%d, at);", group_of(e, index), grid_of(e, m), index);
}

static void print_reduction(const emitter *e, int index)
{
    if (has_table(e, index)) {
        print_line(e->out, "%s c%d_0;", result_type(e, &e->flow->moves[index], 0), index);
        print_line(e->out, "load_cells(c%d_0, table%d, at);", index, index);
        return;
    }
    print_keys(e, index);
    const char *key = text_format(e->memory, "keys%d.at(h, w)", index);
    print_body(e, index, &key);
}

static void print_store(const emitter *e, const move *m)
{
    const char *codes = name_of(e, m->inputs[0]);
    if (m->in_runs)
        print_line(e->out, "%s().%s(a.planes[%d], at, %s);", runs_type(e, m),
                   schedule_stores_in_fours(e->schedule, m, e->joins_rows) ? "store_in_fours"
                                                                           : "store",
                   m->slot, codes);
    else
        print_line(e->out, "store_cells(%s, %s, at);", grid_of(e, m), codes);
}

static bool is_load(const move *m)
{
    return m->kind == MOVE_LOAD || m->kind == MOVE_LOAD_TOTALS;
}

static void print_move(const emitter *e, int index)
{
    switch (e->flow->moves[index].kind) {
    case MOVE_LOAD:
    case MOVE_LOAD_TOTALS:
        declare_load(e, index);
        print_load(e, index);
        break;
    case MOVE_MAP:
        print_map(e, index);
        break;
    case MOVE_REDUCE:
        print_reduction(e, index);
        break;
    case MOVE_MERGE:
        print_keys(e, index);
        break;
    case MOVE_ROTATE:
        print_line(e->out, "auto c%d_0 = %s;", index, name_of(e, e->flow->moves[index].inputs[0]));
        print_line(e->out, "rotate<%d>(c%d_0);", e->flow->moves[index].rotation, index);
        break;
    case MOVE_STORE:
        print_store(e, &e->flow->moves[index]);
        break;
    }
    e->is_printed[index] = true;
}

/* ---- Phases ---- */

static bool ends_phase(const emitter *e, int index)
{
    return e->flow->moves[index].kind == MOVE_REDUCE && has_table(e, index);
}

/* The first phase in which each move's result can be had. */
static int *number_phases(const emitter *e, int *last)
{
    int *phases = ARENA_NEW(e->memory, int, (size_t)e->flow->move_count);
    for (int i = 0; i < e->flow->move_count; i++) {
        const move *m = &e->flow->moves[i];
        for (int k = 0; k < m->input_count; k++)
            phases[i] = (int)max64(phases[i], phases[m->inputs[k].move]);
        phases[i] += ends_phase(e, i);
        *last = (int)max64(*last, phases[i]);
    }
    return phases;
}

/* All loads go first, so that they wait for memory together, and so that nothing is written over
 * what they read. */
static void print_needed(const emitter *e)
{
    for (int i = e->flow->move_count - 1; i >= 0; i--)
        for (int k = 0; e->is_needed[i] && !ends_phase(e, i) && k < e->flow->moves[i].input_count;
             k++)
            e->is_needed[e->flow->moves[i].inputs[k].move] = true;
    for (int loads = 1; loads >= 0; loads--)
        for (int i = 0; i < e->flow->move_count; i++)
            if (e->is_needed[i] && !e->is_printed[i] && is_load(&e->flow->moves[i]) == loads)
                print_move(e, i);
}

static bool stores_a_table(const emitter *e, const move *m)
{
    return m->kind == MOVE_STORE && has_table(e, m->inputs[0].move);
}

/* Whether a grid is worked out from a table. */
static bool follows_table(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    bool follows = has_table(e, index);
    for (int k = 0; k < m->input_count && m->kind == MOVE_MAP; k++)
        follows = follows || follows_table(e, m->inputs[k].move);
    return follows;
}

/* Later tiles may still read the old scales, so new ones wait for a phase after all others. */
static bool is_stored_late(const emitter *e, const move *m)
{
    return m->kind == MOVE_STORE && !m->in_runs && !stores_a_table(e, m) &&
           !schedule_is_resident(e->schedule) && follows_table(e, m->inputs[0].move);
}

static bool mark_needs(const emitter *e, const int *phases, int phase, int last)
{
    bool has_work = false, is_resident = schedule_is_resident(e->schedule);
    for (int i = 0; i < e->flow->move_count; i++) {
        const move *m = &e->flow->moves[i];
        bool is_sink = m->kind == MOVE_MERGE || (m->kind == MOVE_STORE && !stores_a_table(e, m));
        bool is_last = phase == last + is_stored_late(e, m);
        bool is_raised = ends_phase(e, i) && phases[i] == phase + 1;
        e->is_printed[i] = e->is_printed[i] && is_resident;
        e->is_needed[i] = (is_last && is_sink) || (is_resident && phase == 0 && is_load(m));
        if (is_raised)
            e->is_needed[m->inputs[0].move] = true;
        has_work = has_work || is_raised || (is_last && is_sink);
    }
    return has_work;
}

static void finish_table(const emitter *e, int index)
{
    const move *m = &e->flow->moves[index];
    const char *key = "key";
    print_line(e->out, "table%d.change_each([](u%d key) {", index, m->bits);
    print_statements(e->out, m->body, &key);
    print_line(e->out, "return %s;", lane_expression(m->body, m->body->stores[0].value, e->memory));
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
    for (int i = 0; i < e->flow->move_count; i++)
        if (ends_phase(e, i) && phases[i] == phase + 1)
            print_keys(e, i);
    if (loops)
        print_line(e->out, "}");
    if (phase >= last)
        return;
    print_line(e->out, "__syncthreads();");
    for (int i = 0; i < e->flow->move_count; i++)
        if (ends_phase(e, i) && phases[i] == phase + 1)
            finish_table(e, i);
    print_line(e->out, "__syncthreads();");
}

/* Returns whether there are any. */
static bool declare_tables(const emitter *e)
{
    bool any = false;
    for (int i = 0; i < e->flow->move_count; i++) {
        const move *m = &e->flow->moves[i];
        if (!has_table(e, i))
            continue;
        print_line(e->out,
                   "const table<u%d, %s, %s, L::threads> table%d{(u%d *)(shared_memory + %d), r};",
                   m->bits, sides(e, m->block), sides(e, e->exchanges[i].table), i, m->bits,
                   e->exchanges[i].table_offset);
        print_line(e->out, "table%d.clear();", i);
        any = true;
    }
    return any;
}

/* Last of all, since new scales may go where the old ones were read. */
static void send_tables(const emitter *e)
{
    print_line(e->out, "__syncthreads();");
    for (int i = 0; i < e->flow->move_count; i++) {
        const move *m = &e->flow->moves[i];
        if (m->kind == MOVE_MERGE && has_table(e, i))
            print_line(e->out, "table%d.merge_into<%s>(%s);", i, combiner_of(m), grid_of(e, m));
        else if (stores_a_table(e, m))
            print_line(e->out, "table%d.store_to(%s);", m->inputs[0].move, grid_of(e, m));
    }
}

/* Blocks that wait at barriers need company, if registers and shared memory allow it. */
static int least_blocks(const cuda_step *step, const cuda_target *target)
{
    const mma_layout *made = step->gemm && step->gemm->mma ? &step->gemm->mma->layout : NULL;
    if (!made)
        return step->gemm || step->schedule.threads > GEMM_THREADS ? 2 : 0;
    bool has_room = made->shape.threads <= GEMM_THREADS && made->registers <= 64 &&
                    2 * step->shared_bytes <= target->shared_bytes;
    return has_room ? 2 : 1;
}

static const char *call_of(const cuda_gemm *gemm)
{
    if (!gemm->mma)
        return gemm->step ? "multiply_modelled<factors>(a, r)" : "multiply<factors>(a, r)";
    switch (gemm->mma->layout.shape.kind) {
    case MMA_SYNC:
        return "multiply_in_warps<factors, columns_in_tile<factors>>(a, r)";
    case MMA_NARROW:
        return "multiply_in_warps<factors, columns_in_slab<factors>>(a, r)";
    case MMA_WARPGROUPS:
        break;
    }
    return "multiply_in_warpgroups<factors>(a, maps, r)";
}

static void print_opening(const emitter *e, int number, const cuda_target *target)
{
    const cuda_gemm *gemm = e->step->gemm;
    const mma_gemm *mma = gemm ? gemm->mma : NULL;
    bool has_maps = mma && mma->layout.shape.kind == MMA_WARPGROUPS;
    print_line(e->out,
               "extern \"C\" __global__ BOUNDS(%d, %d) void " STEP_NAME
               "(const __grid_constant__ arguments a%s) {",
               e->schedule->threads, least_blocks(e->step, target), number,
               has_maps ? ", const __grid_constant__ tensor_maps maps" : "");
    print_line(e->out, "const region r = own_region%s<%s>(a.size);", mma ? "_in_bands" : "",
               sides(e, e->schedule->region));
    print_line(e->out, "if (r.columns <= 0) return;");
    if (gemm)
        print_line(e->out, "%s;", call_of(gemm));
}

static void print_kernel(printer *out, const cuda_step *step, int number, const cuda_target *target)
{
    const cuda_schedule *s = &step->schedule;
    emitter e = emitter_start(out, step, &step->flow, s);
    e.joins_rows = step->expects_joining;
    schedule_exchanges(step, s, e.exchanges);
    print_line(out, "typedef tiling<%s, %d, %d, %d> L;", sides(&e, s->patch), s->lanes_across,
               s->warps_across, s->threads);
    print_opening(&e, number, target);
    bool has_tables = declare_tables(&e);
    if (has_tables)
        print_line(out, "__syncthreads();");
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
    print_line(out, "}");
}

/* ---- A GEMM's sources ---- */

void print_source_loads(printer *out, const cuda_step *step, const flow *f, const char *name,
                        extent patch, bool skips_first)
{
    cuda_schedule s = {patch};
    emitter e = emitter_start(out, step, f, &s);
    print_line(out, "struct %s {", name);
    print_line(out, "typedef tiling<%s> L;", sides(&e, patch));
    for (int i = 0; i < f->move_count; i++)
        if (is_load(&f->moves[i]))
            declare_load(&e, i);
    print_line(out, "INLINE void fetch(const arguments &a, const patch &at) {");
    for (int i = skips_first; i < f->move_count; i++)
        if (is_load(&f->moves[i]))
            print_load(&e, i);
    print_line(out, "}");
}

void print_source_work(printer *out, const cuda_step *step, const flow *f, extent patch)
{
    cuda_schedule s = {patch};
    emitter e = emitter_start(out, step, f, &s);
    for (int i = 0; i < f->move_count; i++)
        if (!is_load(&f->moves[i]))
            print_move(&e, i);
}

/* ---- The module ---- */

enum { USES_TILED = 1, USES_MODEL = 2, USES_WARPS = 4, USES_WARPGROUPS = 8 };

static int templates_of(const cuda_gemm *gemm)
{
    if (!gemm)
        return 0;
    if (gemm->mma)
        return gemm->mma->layout.shape.kind == MMA_WARPGROUPS ? USES_WARPGROUPS : USES_WARPS;
    return gemm->step ? USES_TILED | USES_MODEL : USES_TILED;
}

/* Parsing takes time, so a module gets only the skeletons that it uses. */
static void print_templates(const cuda_program *program, text *out)
{
    int used = 0;
    for (int i = 0; i < program->step_count; i++)
        used |= templates_of(program->steps[i].gemm);
    text_append(out, "%s\n%s\n%s\n%s\n%s\n%s\n%s\n", template_basics, template_ptx, template_patch,
                template_runs, template_blocks, template_rotate, template_prepacked);
    if (used & (USES_WARPS | USES_WARPGROUPS))
        text_append(out, "%s\n%s\n%s\n", MMA_TEMPLATES);
    text_append(out, "%s%s%s%s", used & USES_TILED ? template_gemm : "",
                used & USES_MODEL ? template_gemm_modelled : "",
                used & USES_WARPS ? template_mma : "",
                used & USES_WARPGROUPS ? template_wgmma : "");
}

text cuda_emit(const cuda_program *program, arena *memory)
{
    printer out = {{.memory = memory}};
    text_append(&out.code, "/* Generated by fpjit for %s. */\n", program->target.name);
    print_templates(program, &out.code);
    for (int i = 0; i < program->step_count; i++) {
        const cuda_step *step = &program->steps[i];
        print_line(&out, "namespace step%d {", i);
        print_line(&out, "typedef launch<%d, %d> arguments;", step->plane_count,
                   program->word_count);
        if (step->gemm)
            (step->gemm->mma ? print_mma_factors : print_tiled_factors)(&out, step);
        print_kernel(&out, step, i, &program->target);
        print_line(&out, "}");
    }
    return out.code;
}
