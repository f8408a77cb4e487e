/* The flows of a CUDA program, for people to read. */
#include "codegen/cuda/emit.h"
#include "codegen/cuda/mma.h"

#include <inttypes.h>

static void print_flow(const flow *f, const char *title, text *out)
{
    static const char *const words[] = {[MOVE_LOAD] = "load",    [MOVE_LOAD_TOTALS] = "load totals",
                                        [MOVE_MAP] = "map",      [MOVE_REDUCE] = "reduce",
                                        [MOVE_MERGE] = "merge",  [MOVE_STORE] = "store",
                                        [MOVE_ROTATE] = "rotate"};
    for (int i = 0; i < f->move_count; i++) {
        const move *m = &f->moves[i];
        text_append(out, "  %smove %d: %s, for blocks of %s", title, i, words[m->kind],
                    block_spell(m->block).text);
        if (move_has_plane(m))
            text_append(out, ", %d bits%s plane %d", m->bits, m->across ? " across" : " in",
                        m->slot);
        for (int k = 0; k < m->input_count; k++)
            text_append(out, "%s %d.%d", k ? "," : ", from", m->inputs[k].move,
                        m->inputs[k].result);
        text_append(out, "\n");
        if (m->body)
            lanes_print(m->body, out);
    }
}

static void print_mma_side(const mma_gemm *gemm, int side, text *out)
{
    static const char *const routes[] = {[ROUTE_DIRECT] = "copied as it is",
                                         [ROUTE_STAGED] = "copied, then decoded",
                                         [ROUTE_REGISTERS] = "loaded, then decoded",
                                         [ROUTE_SLABS] = "decoded from slabs"};
    const mma_side *n = &gemm->layout.numerics.sides[side];
    const mma_flows *flows = &gemm->flows[side];
    char name = "AB"[side];
    text_append(out, "  %c as %s: %s%s%s%s%s\n", name, mma_types[n->type].word,
                routes[gemm->layout.supplies[side].route], n->rounds_values ? ", rounded" : "",
                n->folds_scales ? ", scales folded in" : "",
                n->defers_scales ? ", scales applied to sums" : "",
                n->defers_zeros ? ", zero points applied to sums" : "");
    print_flow(&flows->panel, text_format(out->memory, "%c, ", name), out);
    for (int role = 0; role < TABLE_ROLES; role++)
        print_flow(&flows->tables[role],
                   text_format(out->memory, "%c's %s, ", name, mma_table_names[role]), out);
    if (!flows->pairs.body || gemm->layout.supplies[side].route == ROUTE_DIRECT)
        return;
    text_append(out, "  %c's pairs\n", name);
    lanes_print(flows->pairs.body, out);
}

void cuda_program_print_lanes(const cuda_program *program, text *out)
{
    for (int i = 0; i < program->step_count; i++) {
        const cuda_step *step = &program->steps[i];
        const cuda_schedule *s = &step->schedule;
        text_append(out, "step %d: regions of %s, %d threads, patches of %" PRId64 "x%" PRId64 "\n",
                    i, block_spell(s->region).text, s->threads, s->patch.rows, s->patch.columns);
        for (int side = GEMM_A; step->gemm && side <= GEMM_B; side++) {
            if (step->gemm->mma)
                print_mma_side(step->gemm->mma, side, out);
            print_flow(&step->gemm->panels[side], side == GEMM_A ? "A, " : "B, ", out);
            print_flow(&step->gemm->run_scales[side],
                       side == GEMM_A ? "A's scales, " : "B's scales, ", out);
        }
        print_flow(&step->flow, "", out);
    }
}
