/* The CUDA runtime's promises, on any driver: a real one, or the test driver. */
#include "gpu/rig.h"

#include <pthread.h>
#include <stdlib.h>

/* Two passes, with a workspace between them. */
#define WHOLE_TENSOR "e4m3:block=tensor"

static fpjit_context *context;
static fpjit_error error;
static gpu *device;
static more_driver more;

static void set_up(void)
{
    context = must_create_context("cpu", 1);
    OK(gpu_open(0, &device, &error));
    more = must_find_more(device->driver);
}

static void clean_up(void)
{
    fpjit_context_free(context);
}

TestSuite(cuda, .init = set_up, .fini = clean_up);

static CUcontext current(void)
{
    CUcontext found = NULL;
    CU(device->driver->cuCtxGetCurrent(&found));
    return found;
}

/* It does not wait for the default stream. The GPU's context stays current. */
static CUstream own_stream(void)
{
    CUstream stream = NULL;
    CU(device->driver->cuCtxPushCurrent(device->context));
    CU(more.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static fpjit_kernel *prepare_on(fpjit_device where, const char *program)
{
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_prepare_options options = {.size = sizeof options, .device = where};
    fpjit_kernel *kernel = NULL;
    OK(fpjit_prepare(context, graph, &options, &kernel, &error));
    fpjit_graph_free(graph);
    return kernel;
}

static fpjit_arguments arguments_of(const job *j)
{
    return (fpjit_arguments){sizeof(fpjit_arguments), &j->x, &j->q, 1, 1};
}

static void *launch_alone(void *argument)
{
    CUcontext left = NULL;
    bool worked = job_start(context, argument, NULL, NULL) == FPJIT_OK &&
                  device->driver->cuCtxGetCurrent(&left) == CUDA_SUCCESS;
    return worked && !left ? argument : NULL;
}

Test(cuda, new_threads_launch_at_once_and_are_left_with_no_context)
{
    enum { THREADS = 4 };
    job jobs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        jobs[i] = job_create(first_gpu, i % 2 ? "mxfp4" : WHOLE_TENSOR, 50 + i, 96);
    OK(job_start(context, &jobs[0], NULL, &error));
    job_refill(&jobs[0], 2);
    for (int i = 0; i < THREADS; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, launch_alone, &jobs[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        cr_expect(result && job_is_right(&jobs[i], NULL));
        job_free(&jobs[i]);
    }
    cr_expect_null(current());
}

Test(cuda, two_devices_have_their_own_kernels_and_the_callers_context_is_kept)
{
    if (device->driver->device_count < 2)
        cr_skip_test("there is only one GPU");
    job first = job_create(first_gpu, WHOLE_TENSOR, 33, 65),
        second = job_create(second_gpu, WHOLE_TENSOR, 33, 65);
    CU(device->driver->cuCtxPushCurrent(device->context));
    for (uint64_t turn = 2; turn < 4; turn++) {
        job_refill(&second, turn);
        OK(job_start(context, &second, NULL, &error));
        OK(job_start(context, &first, NULL, &error));
        cr_expect(job_is_right(&first, NULL) && job_is_right(&second, NULL));
        cr_expect_eq(current(), device->context);
    }
    cr_expect_eq(context_facts(context).compiles, 2);

    FAILS(fpjit_quantize(context, &first.x, &second.q, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "output 'q': it is on cuda:1, but the kernel is on cuda:0");
    OK(fpjit_memory_copy(first_gpu, first.x.codes.data, second_gpu, second.x.codes.data,
                         first.x.codes.bytes, NULL, &error));
    OK(job_start(context, &first, NULL, &error));
    cr_expect(job_is_right(&(job){first.x, first.q, second.expected}, NULL));
    job_free(&first);
    job_free(&second);
}

Test(cuda, work_goes_to_the_callers_stream)
{
    job j = job_create(first_gpu, WHOLE_TENSOR, 100, 100);
    CUstream stream = own_stream();
    OK(job_start(context, &j, stream, &error));
    OK(fpjit_synchronize(first_gpu, stream, &error));
    cr_expect(job_is_right(&j, NULL));
    job_free(&j);
}

/* The graph outlives the kernels and the context that it was captured from. */
Test(cuda, runs_and_one_line_calls_can_be_captured_and_replayed)
{
    job direct = job_create(first_gpu, WHOLE_TENSOR, 70, 90),
        called = job_create(first_gpu, "int4:block=col", 40, 64);
    CUstream stream = own_stream();
    fpjit_kernel *kernel =
        prepare_on(first_gpu, "%x = input f32\n%q = cast %x to " WHOLE_TENSOR "\noutput %q");
    fpjit_arguments arguments = arguments_of(&direct);
    arguments.stream = stream;
    OK(fpjit_kernel_workspace(kernel, &arguments, &arguments.workspace_bytes, &error));
    OK(fpjit_memory_allocate(first_gpu, arguments.workspace_bytes, &arguments.workspace, &error));
    OK(job_start(context, &called, stream, &error));
    OK(fpjit_synchronize(first_gpu, stream, &error));

    CUgraph graph = NULL;
    CUgraphExec runnable = NULL;
    CU(more.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(fpjit_run(kernel, &arguments, &error));
    OK(job_start(context, &called, stream, &error));
    fpjit_kernel_free(kernel);
    fpjit_context_free(context);
    context = NULL;
    CU(more.cuStreamEndCapture(stream, &graph));
    CU(more.cuGraphInstantiateWithFlags(&runnable, graph, 0));
    cr_expect_eq(device->retired_count, 0);
    for (uint64_t turn = 2; turn < 5; turn++) {
        job_refill(&direct, turn);
        job_refill(&called, turn);
        CU(more.cuGraphLaunch(runnable, stream));
        cr_expect(job_is_right(&direct, stream) && job_is_right(&called, stream));
    }
    fpjit_memory_free(first_gpu, arguments.workspace);
    job_free(&direct);
    job_free(&called);
}

Test(cuda, a_write_takes_its_bytes_at_once_and_can_be_captured)
{
    job j = job_create(first_gpu, "e4m3", 30, 99);
    CUstream stream = own_stream();
    fpjit_tensor x;
    OK(fpjit_tensor_clone(the_host, &x, sizeof x, &j.x, NULL, &error));
    OK(fpjit_memory_write(first_gpu, j.x.codes.data, &(float){0}, 4, stream, &error));
    OK(job_start(context, &j, stream, &error));
    FAILS(fpjit_memory_write(first_gpu, x.codes.data, &(float){0}, 4, stream, &error),
          FPJIT_ERROR_BUFFER, "cannot reach the memory of the destination");

    CUgraph graph = NULL;
    CUgraphExec runnable = NULL;
    CU(more.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(fpjit_memory_write(first_gpu, j.x.codes.data, x.codes.data, x.codes.bytes, stream, &error));
    memset(x.codes.data, 0, x.codes.bytes);
    OK(job_start(context, &j, stream, &error));
    CU(more.cuStreamEndCapture(stream, &graph));
    CU(more.cuGraphInstantiateWithFlags(&runnable, graph, 0));
    CU(more.cuGraphLaunch(runnable, stream));
    cr_expect(job_is_right(&j, stream));
    fpjit_tensor_free(&x);
    job_free(&j);
}

Test(cuda, a_scaling_state_follows_its_tensors_and_refuses_capture)
{
    job j = job_create(first_gpu, WHOLE_TENSOR, 8, 8);
    fpjit_tensor x = tensor_on("f32", 1, 1, &(float){10000}, NULL),
                 q = tensor_on(WHOLE_TENSOR, 1, 1, &(uint8_t){0}, &(float){0});
    fpjit_scaling_options history = {sizeof history, .window = 3, .never_in_time = true};
    fpjit_cast_options options = {.size = sizeof options, .stream = own_stream()};
    fpjit_scaling *state = NULL;
    float scale = 0, maxima[3];
    OK(fpjit_scaling_create(q.spec, &history, &state, &error));
    OK(fpjit_scaling_quantize(context, state, &x, &q, NULL, &error));
    OK(fpjit_scaling_quantize(context, state, &j.x, &j.q, &options, &error));

    CUgraph graph = NULL;
    CU(more.cuStreamBeginCapture(options.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    FAILS(fpjit_scaling_quantize(context, state, &j.x, &j.q, &options, &error),
          FPJIT_ERROR_UNSUPPORTED, "cannot be captured");
    CU(more.cuStreamEndCapture(options.stream, &graph));

    OK(fpjit_scaling_quantize(context, state, &x, &q, NULL, &error));
    OK(fpjit_scaling_read(state, &scale, NULL, maxima, &error));
    cr_expect(scale == 0x1p-5F && maxima[0] == 10000 && maxima[2] == 10000);
    cr_expect_eq(maxima[1] / 448, *(float *)j.expected.scales.data);
    fpjit_scaling_free(state);
    job_free(&j);
}

Test(cuda, memory_in_the_wrong_place_is_refused_before_it_can_fault)
{
    job j = job_create(first_gpu, WHOLE_TENSOR, 4, 4);
    float at_home[16] = {0};
    fpjit_tensor x = tensor_on("f32", 4, 4, at_home, NULL);
    FAILS(fpjit_quantize(context, &x, &j.q, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "input 'x': it is on cpu, but the kernel is on cuda:0");
    x.device = first_gpu;
    FAILS(fpjit_quantize(context, &x, &j.q, NULL, &error), FPJIT_ERROR_BUFFER,
          "input 'x': cuda:0 cannot reach the memory of the codes");

    static char workspace[4096];
    fpjit_kernel *kernel =
        prepare_on(first_gpu, "%x = input f32\n%q = cast %x to " WHOLE_TENSOR "\noutput %q");
    fpjit_arguments arguments = arguments_of(&j);
    FAILS(fpjit_run(kernel, &arguments, &error), FPJIT_ERROR_BUFFER, "the workspace is too small");
    arguments.workspace = workspace;
    arguments.workspace_bytes = sizeof workspace;
    FAILS(fpjit_run(kernel, &arguments, &error), FPJIT_ERROR_BUFFER, "the memory of the workspace");
    OK(job_start(context, &j, NULL, &error));
    cr_expect(job_is_right(&j, NULL));

    void *memory = NULL;
    FAILS(fpjit_memory_allocate((fpjit_device){FPJIT_CUDA, 99}, 8, &memory, &error),
          FPJIT_ERROR_ARGUMENT, "there is no cuda:99");
    FAILS(fpjit_memory_allocate(first_gpu, (size_t)1 << 45, &memory, &error), FPJIT_ERROR_MEMORY,
          "bytes on cuda:0");
    fpjit_kernel_free(kernel);
    job_free(&j);
}

/* It was prepared for aligned rows, and gets all others too. It needs no workspace. */
Test(cuda, one_kernel_serves_every_shape_and_alignment)
{
    static const extent shapes[] = {{1, 1}, {64, 512}, {37, 96}, {5, 1001}, {1, 9000}, {0, 32}};
    fpjit_kernel *kernel =
        prepare_on(first_gpu, "%x = input f32\n%q = cast %x to mxfp6\noutput %q");
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        job j = job_create(first_gpu, "mxfp6", shapes[i / 2].rows, shapes[i / 2].columns),
            shifted = j;
        shifted.x.codes = (fpjit_plane){NULL, j.x.codes.bytes + i % 2, i % 2};
        OK(fpjit_memory_allocate(first_gpu, shifted.x.codes.bytes + 1, &shifted.x.codes.data,
                                 &error));
        OK(fpjit_memory_copy(first_gpu, (char *)shifted.x.codes.data + i % 2, first_gpu,
                             j.x.codes.data, j.x.codes.bytes, NULL, &error));
        fpjit_arguments arguments = arguments_of(&shifted);
        OK(fpjit_run(kernel, &arguments, &error));
        cr_expect(j.q.rows == 0 || job_is_right(&j, NULL), "shape %zu", i / 2);
        fpjit_memory_free(first_gpu, shifted.x.codes.data);
        job_free(&j);
    }
    fpjit_kernel_free(kernel);
}

Test(cuda, more_regions_than_a_grid_has_rows)
{
    fpjit_kernel *kernel =
        prepare_on(first_gpu, "%x = input f32\n%q = cast %x to int8:block=row\noutput %q");
    int64_t region_rows = cuda_state(kernel)->program.steps[0].schedule.region.rows;
    job j = job_create(first_gpu, "int8:block=row", 65538 * region_rows + 1, 2);
    fpjit_arguments arguments = arguments_of(&j);
    OK(fpjit_run(kernel, &arguments, &error));
    cr_expect(job_is_right(&j, NULL));
    fpjit_kernel_free(kernel);
    job_free(&j);
}

Test(cuda, a_context_on_a_gpu_takes_the_hosts_tensors_with_their_gaps_and_in_place)
{
    fpjit_context *remote = must_create_context("cuda", 1);
    float values[4][4] = {{5.5F, 1, -1, -1}, {2.25F, 3, -1, -1}};
    fpjit_tensor left = tensor_on("f32", 2, 2, values, NULL);
    left.codes = (fpjit_plane){values, sizeof values, 0, FPJIT_LAYOUT_ROWS, sizeof values[0]};
    fpjit_tensor right = left;
    right.codes.offset = 2 * sizeof(float);
    OK(fpjit_simulate(remote, &left, spec_named("e2m1"), &right, NULL, &error));
    cr_expect_arr_eq(values, ((float[]){5.5F, 1, 6, 1, 2.25F, 3, 2, 3, 0}), 9 * sizeof(float));
    OK(fpjit_simulate(remote, &left, spec_named("int2:block=tensor"), &left, NULL, &error));
    cr_expect_arr_eq(values, ((float[]){5.5F, 0, 6, 1, 0, 5.5F, 2, 3, 0}), 9 * sizeof(float));
    fpjit_context_free(remote);
}

Test(cuda, cubins_go_through_the_disk_cache, .init = enter_scratch_directory,
     .fini = leave_scratch_directory)
{
    for (uint64_t turn = 0; turn < 2; turn++) {
        fpjit_context_options options = {.size = sizeof options, .cache_directory = "cache"};
        fpjit_context *cached = NULL;
        OK(fpjit_context_create(&options, &cached, &error));
        job j = job_create(first_gpu, "mxfp4", 8, 64);
        OK(job_start(cached, &j, NULL, &error));
        OK(job_start(cached, &j, NULL, &error));
        fpjit_context_info counts = context_facts(cached);
        cr_expect(counts.compiles == 1 - turn && counts.disk_hits == turn &&
                  counts.memory_hits == 1);
        cr_expect(job_is_right(&j, NULL));
        job_free(&j);
        fpjit_context_free(cached);
    }
}
