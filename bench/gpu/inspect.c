/* What bench/python/gpu_static.py needs to know of a row's default kernel on an H100: its cubin, or
 * what it does on the test driver. */
#include "gpu_bench.h"

#include "codegen/cuda/mma.h"
#include "gpu/more_driver.h"

#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHORT_TILES = 8, SAMPLE_SIDE = 256 };

static fpjit_graph *graph_of(const inspected *row)
{
    char program[400];
    if (row->b)
        snprintf(program, sizeof program,
                 "%%a = input %s; %%b = input %s; %%c = gemm %%a, %%b.T%s%s to bf16; output %%c",
                 row->a, row->b, row->accumulator ? ", acc=" : "",
                 row->accumulator ? row->accumulator : "");
    else
        snprintf(program, sizeof program, "%%a = input %s; %%c = cast %%a%s to %s; output %%c",
                 row->a, row->transposes ? ".T" : "", row->to);
    return must_parse_graph(program);
}

static fpjit_tensor example(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    fpjit_error error;
    insist_ok(fpjit_tensor_describe(&t, sizeof t, spec_named(written), rows, columns, &error),
              &error);
    return t;
}

static void write_cubin(const bench_rig *rig, const fpjit_graph *graph,
                        const fpjit_prepare_options *examples)
{
    char *cubin = NULL;
    size_t length = 0;
    fpjit_error error;
    fpjit_emit_options options = {sizeof options, "sm_90a", FPJIT_STAGE_OBJECT, examples};
    insist_ok(fpjit_emit(rig->context, graph, &options, &cubin, &length, &error), &error);
    fwrite(cubin, 1, length, stdout);
    fpjit_free(cubin);
}

/* On one tile of the result. */
static test_driver_controls count_run(const bench_rig *rig, const inspected *row,
                                      const fpjit_kernel *kernel, extent tile, int64_t depth)
{
    test_driver_controls *driver =
        dlsym(dlopen(getenv("FPJIT_CUDA_DRIVER"), RTLD_NOW), TEST_DRIVER_CONTROLS);
    insist(driver ? NULL : "it must name the test driver", "FPJIT_CUDA_DRIVER");
    assert(driver);
    fpjit_tensor inputs[2] = {gpu_random(rig, row->a, tile.rows, depth)}, b = {0};
    fpjit_tensor c = gpu_blank(row->b ? "bf16" : row->to, tile.rows, tile.columns);
    fpjit_prepacked *prepacked = NULL;
    fpjit_error error;
    if (row->b)
        inputs[1] = b = gpu_random(rig, row->b, tile.columns, depth);
    if (row->is_prepacked) {
        b.transposed = true;
        insist_ok(fpjit_prepack(rig->context, &b, NULL, &prepacked, &error), &error);
        insist_ok(fpjit_prepacked_tensor(prepacked, &inputs[1], sizeof *inputs, &error), &error);
        inputs[1].transposed = false;
    }
    driver->counts_conflicts = 1;
    driver->conflicts = driver->mapped_bytes = driver->rare_events = 0;
    fpjit_arguments arguments = {sizeof arguments, inputs, &c,
                                 row->b ? 2 : 1,   1,      .seed = &(uint64_t){1}};
    insist_ok(fpjit_call(rig->context, kernel, &arguments, &error), &error);
    insist_ok(fpjit_synchronize(the_gpu, NULL, &error), &error);
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(inputs);
    fpjit_tensor_free(&b);
    fpjit_tensor_free(&c);
    return *driver;
}

/* What twice the depth adds is the steady loop's. */
static void describe_product(const bench_rig *rig, const inspected *row, const fpjit_kernel *kernel)
{
    const mma_layout *made = &cuda_state(kernel)->program.steps->gemm->mma->layout;
    test_driver_controls once = count_run(rig, row, kernel, made->shape.tile,
                                          (int64_t)SHORT_TILES * made->depth),
                         twice = count_run(rig, row, kernel, made->shape.tile,
                                           2L * SHORT_TILES * made->depth);
    printf("\"schedule\": \"%s\", \"rows\": %d, \"columns\": %d, \"depth\": %d, \"interval\": %d, "
           "\"multipliers\": %d, "
           "\"feeders\": %d, \"has_fragments\": %d, \"b_bits\": %g, \"conflicts\": %g, "
           "\"last_conflicts\": %ld, \"mapped_bytes\": %g, \"rare_events\": %ld}\n",
           fpjit_kernel_schedule(kernel, 0), (int)made->shape.tile.rows,
           (int)made->shape.tile.columns, made->depth, made->interval,
           made->multipliers / WARP_LANES, (made->shape.threads - made->multipliers) / WARP_LANES,
           mma_has_x_in_registers(made), row->bits,
           (double)(twice.conflicts - once.conflicts) / (double)SHORT_TILES,
           2 * once.conflicts - twice.conflicts,
           (double)(twice.mapped_bytes - once.mapped_bytes) / (double)SHORT_TILES,
           twice.rare_events - once.rare_events);
}

/* A step that only finishes a grid has patches of one entry. */
static void describe_cast(const bench_rig *rig, const inspected *row, const fpjit_kernel *kernel)
{
    const cuda_program *program = &cuda_state(kernel)->program;
    test_driver_controls counted =
        count_run(rig, row, kernel, (extent){SAMPLE_SIDE, SAMPLE_SIDE}, SAMPLE_SIDE);
    printf("\"bits\": %g, \"conflicts\": %g, \"patches\": [", row->bits,
           (double)counted.conflicts / (SAMPLE_SIDE * SAMPLE_SIDE));
    for (int i = 0; i < program->step_count; i++) {
        extent patch = program->steps[i].schedule.patch;
        printf("%s%d", i ? ", " : "", (int)(patch.rows * patch.columns));
    }
    printf("]}\n");
}

double bits_per_value(const char *written, extent shape)
{
    fpjit_tensor t = example(written, shape.rows, shape.columns);
    size_t bytes = 0;
    for (size_t i = 0; i < FPJIT_MOST_PLANES; i++)
        bytes += fpjit_tensor_plane(&t, i)->bytes;
    return 8 * (double)bytes / (double)(shape.rows * shape.columns);
}

void inspect_row(const bench_rig *rig, const inspected *row)
{
    fpjit_graph *graph = graph_of(row);
    fpjit_tensor inputs[2] = {example(row->a, row->m, row->k)};
    if (row->b)
        inputs[1] = example(row->b, row->n, row->k);
    inputs[1].codes.layout = row->is_prepacked ? FPJIT_LAYOUT_PREPACKED : FPJIT_LAYOUT_DENSE;
    fpjit_prepare_options examples = {sizeof examples, the_gpu, inputs,
                                      .input_count = row->b ? 2 : 1};
    fpjit_kernel *kernel = NULL;
    fpjit_error error;
    if (rig->task == WRITE_CUBIN) {
        write_cubin(rig, graph, &examples);
    } else {
        insist_ok(fpjit_prepare(rig->context, graph, &examples, &kernel, &error), &error);
        printf("{\"target\": %g, ", row->target);
        (row->b ? describe_product : describe_cast)(rig, row, kernel);
    }
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
}
