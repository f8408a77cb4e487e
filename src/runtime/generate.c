/* From a graph to a back end's source: expansion, fusion, and a schedule for each product. */
#include "base/numbers.h"
#include "codegen/summation.h"
#include "runtime/back_end.h"
#include "runtime/context.h"
#include "runtime/tuning.h"

fpjit_status compilation_fuse(compilation *job, fpjit_error *error)
{
    fpjit_kernel *kernel = job->kernel;
    kernel->graph = graph_copy(job->graph);
    if (!kernel->graph)
        return FAIL_MEMORY(error);
    TRY(graph_expand(job->graph, &kernel->expanded, &kernel->memory, error));
    for (fpjit_value v = 1; v < kernel->expanded->count; v++)
        kernel->needs_seed = kernel->needs_seed || node_is_stochastic(&kernel->expanded->nodes[v]);
    kernel->passes =
        fuse(kernel->expanded, &job->request, kernel->back_end->limits(job), &kernel->memory);
    const pass_list *p = &kernel->passes;
    kernel->trips = passes_count_trips(p);
    kernel->takes_batches = job->request.is_batched;
    int planes = 0;
    for (int i = 0; i < p->input_count + p->output_count; i++)
        planes += spec_count_parts(&p->storages[i].type);
    if (planes > MOST_PORT_PLANES)
        return FAIL(error, FPJIT_ERROR_GRAPH,
                    "its inputs and outputs have %d planes, but the limit is %d", planes,
                    MOST_PORT_PLANES);
    if (p->storage_count > MOST_STORAGES)
        return FAIL(error, FPJIT_ERROR_GRAPH, "it would store %d values, but the limit is %d",
                    p->storage_count, MOST_STORAGES);
    return FPJIT_OK;
}

gemm_case compilation_product(compilation *job, size_t product)
{
    const pass_list *p = &job->kernel->passes;
    int index = passes_find_product(p, product);
    if (index < 0)
        return (gemm_case){0};
    gemm_case found = {p, index, &p->graph->nodes[p->items[index].gemm],
                       job->kernel->back_end->limits(job).target,
                       .threads = pool_threads(job->context->threads)};
    extent *shapes = ARENA_NEW(&job->scratch, extent, job->graph->count);
    hints_apply(&job->hints, job->graph, shapes);
    extent a = frame_shape(&p->graph->frames[found.node->operands[GEMM_A]], shapes);
    found.rows = size_bucket(a.rows);
    found.depth = size_bucket(a.columns);
    found.columns =
        size_bucket(frame_shape(&p->graph->frames[found.node->operands[GEMM_B]], shapes).columns);
    return found;
}

static fpjit_status choose_schedule(compilation *job, size_t index, const gemm_case *product,
                                    gemm_schedule *chosen, fpjit_error *error)
{
    const schedule_space *space = job->kernel->back_end->schedules;
    if (job->candidate && job->tuned_product == index) {
        *chosen = *job->candidate;
    } else if (job->bundled_schedules) {
        size_t length = strcspn(job->bundled_schedules, "\n");
        const char *line = text_format(&job->scratch, "%.*s", (int)length, job->bundled_schedules);
        job->bundled_schedules += length + (job->bundled_schedules[length] != '\0');
        return schedule_parse(space, product, line, chosen, error);
    } else if (job->hints.schedule) {
        return schedule_parse(space, product, job->hints.schedule, chosen, error);
    } else if (!tuning_recall(job, product, chosen)) {
        *chosen = (gemm_schedule){0};
        space->complete(product, chosen);
    }
    return space->check(product, chosen, error);
}

fpjit_status compilation_generate(void *argument, fpjit_error *error)
{
    compilation *job = argument;
    fpjit_kernel *kernel = job->kernel;
    TRY(compilation_fuse(job, error));
    job->schedules = ARENA_NEW(&job->scratch, gemm_schedule, (size_t)kernel->passes.count);
    for (gemm_case product; (product = compilation_product(job, kernel->product_count)).node;) {
        gemm_schedule *chosen = &job->schedules[product.pass_index];
        TRY(choose_schedule(job, kernel->product_count, &product, chosen, error));
        gemm_numerics sum = gemm_numerics_of(kernel->expanded, product.node, (lane_traits){0});
        *ARENA_APPEND(&kernel->memory, kernel->products, kernel->product_count) =
            (struct product_facts){kernel->expanded->frames[product.node->operands[GEMM_A]],
                                   min64(sum.runs[GEMM_A], sum.runs[GEMM_B]), sum.longest_run,
                                   schedule_spell(chosen),
                                   kernel->back_end->schedules->arithmetic(&product, chosen)};
    }
    if (job->hints.schedule && kernel->product_count == 0)
        return FAIL_ARGUMENT(error, "a schedule was given, but the graph computes no product");
    kernel->back_end->generate(job);
    return FPJIT_OK;
}

fpjit_status compilation_write_source(compilation *job, fpjit_error *error)
{
    return job->generate ? arena_guard(job->generate, job, error)
                         : compilation_guard(job, compilation_generate, job, error);
}
