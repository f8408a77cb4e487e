/* Each pass becomes one loop nest over its elements, and small ones that finish its grids. */
#include "codegen/cpu/program.h"

#include "base/numbers.h"
#include "codegen/cpu/nest_builder.h"

static void add_step(cpu_program *program, nest_builder *b, gemm_work *gemm)
{
    cpu_step step = {nest_end(b), gemm};
    *ARENA_APPEND(b->memory, program->steps, program->step_count) = step;
}

/* A GEMM keeps a tile of its result, and that tile is a multiple of both a block and a step. */
bool cpu_allows_unit(const void *target, const fpjit_graph *graph, const pass *p)
{
    enum { TILE_STEP = 64, LARGEST_UNIT = 1024 };
    (void)target, (void)graph;
    return !p->gemm || (least_common_multiple(p->unit.rows, TILE_STEP) <= LARGEST_UNIT &&
                        least_common_multiple(p->unit.columns, TILE_STEP) <= LARGEST_UNIT);
}

static void store_reduction(nest_builder *b, const pass_result *result)
{
    grid_store(nest_reduce(b, result->value, result->flipped), plane_of_codes(result->storage),
               result->flipped, b->passes->storages[result->storage].type.element.bits);
}

static void store_elements(loop_builder *s, const pass_result *result)
{
    nest_builder *b = s->owner;
    const storage *to = &b->passes->storages[result->storage];
    elements_store(s, storage_use(b->passes, result->storage, result->flipped), ACCESS_STREAM,
                   lower_code(&s->low, result->value, result->flipped));
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        grid source;
        if (lower_result_part(&s->low, result, which, &source) &&
            grid_needs_elements(&s->low, &source))
            grid_store(nest_grid(b, &source), plane_of_part(result->storage, which),
                       result->flipped, storage_part_bits(to, which));
    }
}

/* The parts that the pass did not choose get small loop nests of their own. */
static void copy_parts(cpu_program *program, nest_builder *b, const lowering *low,
                       const pass_result *result)
{
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        grid source;
        if (!lower_result_part(low, result, which, &source) || grid_needs_elements(low, &source))
            continue;
        nest_begin(b, b->passes->items[b->pass_index].domain, source.block, one_by_one);
        loop_builder *s = elements_begin(b);
        plane_use to = {.plane = plane_of_part(result->storage, which),
                        .flipped = result->flipped,
                        .bits = storage_part_bits(&b->passes->storages[result->storage], which)};
        elements_store(s, to, ACCESS_STREAM, lower_grid_code(&s->low, &source));
        elements_end(s);
        add_step(program, b, NULL);
    }
}

static void finish_reduction(cpu_program *program, nest_builder *b, const pass_result *result)
{
    const pass_list *p = b->passes;
    nest_begin(b, (peeled){result->value, result->flipped}, one_by_one, one_by_one);
    loop_builder *s = elements_begin(b);
    elements_store(s, storage_use(p, result->storage, result->flipped), ACCESS_STREAM,
                   lower_merged_result(&s->low, result));
    elements_end(s);
    add_step(program, b, NULL);
}

static void build_pass(cpu_program *program, nest_builder *b)
{
    const pass *p = &b->passes->items[b->pass_index];
    gemm_work *gemm = p->gemm ? gemm_build(b, &program->function_count) : NULL;

    nest_begin(b, p->domain, one_by_one, p->unit);
    loop_builder *s = elements_begin(b);
    for (int i = 0; i < p->result_count; i++) {
        const pass_result *result = &p->results[i];
        if (!result_is_grid(b->passes, result))
            store_elements(s, result);
        else if (result->keys == NO_STORAGE)
            store_reduction(b, result);
    }
    nest_reduce_partly(b, p->results, p->result_count);
    elements_end(s);
    add_step(program, b, gemm);

    for (int i = 0; i < p->result_count; i++) {
        if (p->results[i].keys != NO_STORAGE)
            finish_reduction(program, b, &p->results[i]);
        copy_parts(program, b, &s->low, &p->results[i]);
    }
}

void cpu_program_visit(const cpu_program *program, loop_visitor *visit, void *argument)
{
    for (int i = 0; i < program->step_count; i++) {
        const cpu_step *step = &program->steps[i];
        gemm_work gemm = step->gemm ? *step->gemm : (gemm_work){0};
        strip_work strips = gemm.strips ? *gemm.strips : (strip_work){0};
        const loop_nest *nests[] = {gemm.start,
                                    gemm.pack[GEMM_A],
                                    gemm.run_scales[GEMM_A].loop_nest,
                                    gemm.pack[GEMM_B],
                                    gemm.run_scales[GEMM_B].loop_nest,
                                    strips.grids[0].loop_nest,
                                    strips.grids[1].loop_nest,
                                    step->loop_nest};
        for (size_t s = 0; s < COUNT_OF(nests); s++)
            for (int p = 0; nests[s] && p < nests[s]->phase_count; p++)
                for (int k = 0; k < nests[s]->phases[p]->loop_count; k++)
                    visit(argument, step, nests[s], nests[s]->phases[p]->vector_loops[k]);
    }
}

static void number_loop(void *argument, const cpu_step *step, const loop_nest *in, vector_loop *at)
{
    (void)step, (void)in;
    at->function = ((cpu_program *)argument)->function_count++;
}

cpu_program cpu_program_build(const pass_list *p, const cpu_target *target, arena *memory,
                              arena *scratch)
{
    cpu_program program = {.target = target};
    nest_builder b = {.passes = p, .target = target, .memory = memory, .scratch = scratch};
    for (b.pass_index = 0; b.pass_index < p->count; b.pass_index++)
        build_pass(&program, &b);
    cpu_program_visit(&program, number_loop, &program);
    return program;
}

static void print_loop(void *argument, const cpu_step *step, const loop_nest *in, vector_loop *at)
{
    static const char *const access_words[] = {
        [ACCESS_STREAM] = "stream",  [ACCESS_PANELS] = "panels", [ACCESS_SPREAD] = "spread",
        [ACCESS_REDUCE] = "reduce",  [ACCESS_COMBINE] = "fold",  [ACCESS_MERGE] = "merge",
        [ACCESS_ACCUMULATE] = "sums"};
    text *out = argument;
    text_append(out, "function %d: %s%s\n", at->function,
                at->body       ? "map"
                : at->rotation ? "butterflies"
                               : "transposition",
                in == step->loop_nest ? "" : ", to pack an operand");
    for (int i = 0; i < at->slot_count; i++) {
        const slot *s = &at->slots[i];
        text_append(out, "  slot %d: %s %s of %d bits, %s %d\n", i, s->writes ? "writes" : "reads",
                    access_words[s->access], s->bits, s->plane == NO_PLANE ? "buffer" : "plane",
                    s->plane == NO_PLANE ? s->buffer : s->plane);
    }
    if (at->body)
        lanes_print(at->body, out);
}

static void print_body(const char *title, const lane_program *body, text *out)
{
    if (!body)
        return;
    text_append(out, "%s\n", title);
    lanes_print(body, out);
}

void cpu_program_print_lanes(const cpu_program *program, text *out)
{
    for (int i = 0; i < program->step_count; i++) {
        const gemm_work *gemm = program->steps[i].gemm;
        if (!gemm)
            continue;
        print_body("to decode a strip of B", gemm->strips ? gemm->strips->body : NULL, out);
        print_body("to accumulate", gemm->step, out);
        print_body("to accumulate modest factors", gemm->in_range_step, out);
        print_body("to promote", gemm->promotes ? gemm->promotion : NULL, out);
    }
    cpu_program_visit(program, print_loop, out);
}
