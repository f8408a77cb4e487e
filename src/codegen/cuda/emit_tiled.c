/* Prints the struct P of templates/gemm.cu and gemm_modelled.cu. */
#include "codegen/cuda/emit.h"

#include "base/numbers.h"

#include <inttypes.h>

static void print_source(printer *out, const cuda_step *step, const cuda_flow *f, const char *name,
                         const bool *is_along_k)
{
    extent patch = {1, is_along_k ? PANEL_RUN : 1};
    print_source_loads(out, step, f, name, patch, false);
    if (is_along_k)
        print_line(out, "static constexpr bool is_along_k = %s;", boolean(*is_along_k));
    print_line(out, "INLINE auto decode(const arguments &a, const patch &at) {");
    print_source_work(out, step, f, patch);
    print_line(out, "return c%d_0;", f->flow->op_count - 1);
    print_line(out, "}");
    print_line(out, "};");
}

static void print_function_body(printer *out, const lane_program *body, const char *const *loads)
{
    print_statements(out, body, loads);
    print_line(out, "return %s;", lane_expression(body, body->stores[0].value, out->code.memory));
    print_line(out, "}");
}

static void print_model(printer *out, const cuda_step *step)
{
    const cuda_gemm *gemm = step->gemm;
    const gemm_numerics *n = &gemm->numerics;
    print_line(out, "static constexpr i64 group = %d, interval = %" PRId64 ";", n->group,
               side_or_zero(n->promote));
    print_line(out, "static constexpr bool has_start = %s;", boolean(n->starts_from_c));
    if (n->starts_from_c)
        print_source(out, step, &gemm->start, "start", NULL);

    const char *loads[STEP_FACTORS + 2 * LARGEST_GROUP] = {[STEP_SUM] = "sum", [STEP_K] = "k"};
    for (int i = 0; i < 2 * n->group; i++)
        loads[STEP_FACTORS + i] = text_format(out->code.memory, "%c[%d]", "xy"[i % 2], i / 2);
    print_line(out,
               "template <class LINE> static INLINE u32 add(const arguments &a, const patch &at, "
               "u32 sum, u32 k, LINE x, LINE y, int h = 0, int w = 0) {");
    print_function_body(out, gemm->step, loads);
    print_line(out, "static INLINE u32 promote(u32 total, u32 sum, u32 x, u32 y) {");
    print_function_body(out, gemm->promotion, (const char *[]){"total", "sum", "x", "y"});
}

void print_tiled_factors(printer *out, const cuda_step *step)
{
    const cuda_gemm *gemm = step->gemm;
    const gemm_numerics *n = &gemm->numerics;
    int64_t a_run =
        sums_are_narrower(n) ? round_down(n->exact_terms, gemm->depth) : n->runs[GEMM_A];
    print_line(out, "struct factors {");
    print_line(out, "typedef f%d sum;", n->sum_bits);
    print_line(out, "typedef f%d total;", n->total_bits);
    print_line(out, "static constexpr int side = %d, depth = %d;", gemm->pitch, gemm->depth);
    print_line(out, "static constexpr bool promotes = %s, scales_runs = %s;",
               boolean(sums_are_promoted(n)), boolean(n->scales_runs));
    print_line(out, "static constexpr i64 a_run = %" PRId64 ", b_run = %" PRId64 ";",
               side_or_zero(a_run), side_or_zero(n->runs[GEMM_B]));
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        print_source(out, step, &gemm->panels[side], side == GEMM_A ? "a" : "b",
                     &gemm->is_along_k[side]);
        if (n->scales_runs)
            print_source(out, step, &gemm->run_scales[side],
                         side == GEMM_A ? "a_scales" : "b_scales", NULL);
    }
    if (gemm->step)
        print_model(out, step);
    print_line(out, "};");
}
