/* The flows of a CUDA program, for people to read. */
#include "codegen/cuda/emit.h"
#include "codegen/cuda/mma.h"

#include <inttypes.h>

static void print_mma_side(const mma_gemm *gemm, int side, text *out)
{
    static const char *const routes[] = {[ROUTE_DIRECT] = "copied as it is",
                                         [ROUTE_STAGED] = "copied, then decoded",
                                         [ROUTE_REGISTERS] = "loaded, then decoded",
                                         [ROUTE_HELD] = "copied, then decoded in registers",
                                         [ROUTE_SLABS] = "decoded from slabs"};
    const mma_side *n = &gemm->layout.numerics.sides[side];
    const mma_flows *flows = &gemm->flows[side];
    char name = "AB"[side];
    text_append(out, "%c as %s: %s%s%s%s%s\n", name, mma_types[n->type].word,
                routes[gemm->layout.supplies[side].route], n->rounds_values ? ", rounded" : "",
                n->folds_scales ? ", scales folded in" : "",
                n->defers_scales ? ", scales applied to sums" : "",
                n->defers_zeros ? ", zero points applied to sums" : "");
    flow_print(flows->panel.flow, out);
    for (int role = 0; role < TABLE_ROLES; role++)
        flow_print(flows->tables[role].flow, out);
    if (gemm->layout.supplies[side].route != ROUTE_DIRECT)
        flow_print_lanes("to decode a pair of codes", flows->pairs.body, out);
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
            flow_print(step->gemm->panels[side].flow, out);
            flow_print(step->gemm->run_scales[side].flow, out);
        }
        flow_print(step->work.flow, out);
    }
}
