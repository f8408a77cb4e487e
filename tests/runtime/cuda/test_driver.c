/* What goes wrong around the driver and NVRTC. These need the test driver. */
#include "gpu/rig.h"
#include "tune/stopwatch.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static fpjit_error error;

TestSuite(driver, .init = enter_scratch_directory, .fini = leave_scratch_directory);

static fpjit_status cast_on(fpjit_device device, const char *written, fpjit_error *report)
{
    fpjit_context_options options = {
        .size = sizeof options, .cache_directory = "cache", .threads = 1, .device = device};
    fpjit_context *context = NULL;
    float values[4] = {0.5F, 1, 2, 448}, scale = 0;
    uint8_t codes[4] = {0};
    fpjit_tensor x = tensor_on("f32", 2, 2, values, NULL),
                 q = tensor_on(written, 2, 2, codes, &scale);
    fpjit_status status = fpjit_context_create(&options, &context, report);
    if (status == FPJIT_OK)
        status = fpjit_quantize(context, &x, &q, NULL, report);
    fpjit_context_free(context);
    if (status == FPJIT_OK && memcmp(codes, "\x30\x38\x40\x7e", 4) != 0)
        abort();
    return status;
}

/* The CPU works all the same. */
static void expect_refusal(fpjit_status status, const char *cause, const char *remedy)
{
    FAILS(cast_on(first_gpu, "e4m3", &error), status, cause);
    cr_expect(strstr(error.message, remedy), "%s", error.message);
    OK(cast_on(the_host, "e4m3", &error));
}

Test(driver, a_missing_driver_is_named_and_looked_for_again)
{
    char test_driver[4096];
    snprintf(test_driver, sizeof test_driver, "%s", getenv("FPJIT_CUDA_DRIVER"));
    setenv("FPJIT_CUDA_DRIVER", "/nowhere/libcuda.so.1", 1);
    expect_refusal(FPJIT_ERROR_DEVICE, "cannot open the CUDA driver (/nowhere/libcuda.so.1",
                   "FPJIT_CUDA_DRIVER");
    setenv("FPJIT_CUDA_DRIVER", "libm.so.6", 1);
    expect_refusal(FPJIT_ERROR_DEVICE, "older than CUDA 12", "version 525 or newer");
    setenv("FPJIT_CUDA_DRIVER", test_driver, 1);
    setenv("TEST_DRIVER_LACKS", "cuMemFreeAsync", 1);
    expect_refusal(FPJIT_ERROR_DEVICE, "lacks cuMemFreeAsync", "install NVIDIA's driver");
    unsetenv("TEST_DRIVER_LACKS");
    setenv("TEST_DRIVER_GPUS", "", 1);
    expect_refusal(FPJIT_ERROR_DEVICE, "the driver sees no GPU", "CUDA_VISIBLE_DEVICES");
    unsetenv("TEST_DRIVER_GPUS");
    OK(cast_on(first_gpu, "e4m3", &error));
}

Test(driver, the_toolkits_stub_is_recognised)
{
    const char *stub = getenv("TEST_DRIVER_STUB");
    if (!stub || access(stub, R_OK) != 0)
        cr_skip_test("the CUDA toolkit, which has the stub, is not installed");
    setenv("FPJIT_CUDA_DRIVER", stub, 1);
    expect_refusal(FPJIT_ERROR_DEVICE, "is the toolkit's stub", "install NVIDIA's driver");
}

Test(driver, a_missing_nvrtc_is_named)
{
    setenv("FPJIT_NVRTC", "/nowhere/libnvrtc.so.13", 1);
    expect_refusal(FPJIT_ERROR_COMPILER, "cannot open NVRTC (/nowhere/libnvrtc.so.13",
                   "FPJIT_NVRTC");
}

Test(driver, an_nvrtc_that_is_newer_than_the_driver_is_refused)
{
    setenv("TEST_DRIVER_VERSION", "12040", 1);
    setenv("TEST_NVRTC_VERSION", "13.0", 1);
    expect_refusal(FPJIT_ERROR_COMPILER, "too new for this driver, which runs CUDA 12.4",
                   "(version 580 or newer), or NVRTC 12 (`pip install nvidia-cuda-nvrtc-cu12`)");
}

Test(driver, an_old_nvrtc_is_refused)
{
    setenv("TEST_NVRTC_VERSION", "11.8", 1);
    expect_refusal(FPJIT_ERROR_COMPILER, "is too old", "CUDA 12 or newer");
}

/* Whether the code that the device would get holds these words. */
static bool source_holds(const char *device, const char *program, const char *words)
{
    fpjit_context *context = must_create_context("cpu", 1);
    fpjit_graph *graph = must_parse_graph(program);
    char *source = NULL;
    OK(fpjit_emit(context, graph,
                  &(fpjit_emit_options){sizeof(fpjit_emit_options), device, FPJIT_STAGE_ASM},
                  &source, NULL, &error));
    bool holds = strstr(source, words) != NULL;
    fpjit_free(source);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
    return holds;
}

static void expect_instructions(const char *version, bool has_fp8_on_ada, bool has_mixed_wgmma)
{
    static const char cast[] = "%x = input f32\n%q = cast %x to e4m3\noutput %q",
                      product[] =
                          "%a = input int8\n%b = input uint8\n%c = gemm %a, %b.T\noutput %c";
    setenv("TEST_NVRTC_VERSION", version, 1);
    setenv("TEST_DRIVER_GPUS", "89,90", 1);
    cr_expect_eq(source_holds("cuda:0", cast, "e4m3x2"), has_fp8_on_ada);
    cr_expect_eq(source_holds("sm_89", cast, "e4m3x2"), has_fp8_on_ada);
    cr_expect(source_holds("cuda:1", cast, "e4m3x2"));
    cr_expect_eq(source_holds("cuda:1", product, "wgmma"), has_mixed_wgmma);
    OK(cast_on(first_gpu, "e4m3", &error));
}

Test(driver, nvrtc_12_0_gets_no_instruction_that_it_lacks)
{
    expect_instructions("12.0", false, false);
}

Test(driver, nvrtc_12_1_converts_to_fp8_on_sm_89)
{
    expect_instructions("12.1", true, false);
}

Test(driver, nvrtc_12_4_has_wgmma_on_mixed_integers)
{
    expect_instructions("12.4", true, true);
}

Test(driver, gpus_that_are_too_old_or_too_new_are_named)
{
    setenv("TEST_DRIVER_GPUS", "61,990", 1);
    expect_refusal(FPJIT_ERROR_UNSUPPORTED, "cuda:0 (Emulated sm_61) is sm_61", "sm_75 or newer");
    FAILS(cast_on(second_gpu, "e4m3", &error), FPJIT_ERROR_COMPILER,
          "does not know the GPU architecture sm_990a");
}

/* NVIDIA's pip package has no path to its own parts, and the directory's name is no pattern. */
Test(driver, nvrtc_is_found_in_a_virtual_environment)
{
    char *command = NULL, *version = NULL;
    cr_assert_gt(
        asprintf(
            &command,
            "lib='env [1]/lib/python3.12/site-packages/nvidia/cu13/lib' && mkdir -p \"$lib\" && "
            "ln -s \"$(dirname '%s')\"/libnvrtc* \"$lib\"",
            getenv("TEST_NVRTC_REAL")),
        0);
    cr_assert_eq(system(command), 0);
    free(command);
    unsetenv("FPJIT_NVRTC");
    setenv("VIRTUAL_ENV", "env [1]", 1);
    const char *path = NULL;
    OK(fpjit_cuda_compiler((const char **)&version, &path, &error));
    cr_expect(strstr(version, "NVRTC 1") && strstr(path, "env [1]/lib/python3.12"), "%s", path);
}

Test(driver, a_run_neither_waits_nor_allocates)
{
    test_driver_controls *driver = test_driver_open();
    fpjit_context *context = must_create_context("cpu", 1);
    job j = job_create(first_gpu, "e4m3:block=tensor", 64, 64);
    OK(job_start(context, &j, NULL, &error));
    job_refill(&j, 2);
    test_driver_controls before = *driver;
    OK(job_start(context, &j, NULL, &error));
    cr_expect(driver->waits == before.waits && driver->launches == before.launches);
    cr_expect(job_is_right(&j, NULL));
    cr_expect(driver->launches > before.launches && driver->allocations == before.allocations);
    cr_expect_eq(driver->pool_mappings, 1, "the workspace stays mapped over a wait");
    job_free(&j);
    cr_expect_eq(driver->allocations, 0);
    fpjit_context_free(context);
}

Test(driver, a_gpu_with_no_memory_pools_waits_instead)
{
    setenv("TEST_DRIVER_NO_POOLS", "1", 1);
    fpjit_context *context = must_create_context("cpu", 1);
    job j = job_create(first_gpu, "e4m3:block=tensor", 8, 8);
    OK(job_start(context, &j, NULL, &error));
    cr_expect(job_is_right(&j, NULL));
    job_free(&j);
    fpjit_context_free(context);
}

static fpjit_status start_and_forget(const fpjit_tensor *x, const fpjit_tensor *y,
                                     fpjit_error *report)
{
    fpjit_context_options options = {
        .size = sizeof options, .cache_directory = "cache", .threads = 1};
    fpjit_context *context = NULL;
    TRY(fpjit_context_create(&options, &context, report));
    fpjit_status status = fpjit_quantize(context, x, y, NULL, report);
    fpjit_context_free(context);
    return status;
}

Test(driver, modules_are_unloaded_in_time_but_never_while_they_may_run)
{
    test_driver_controls *driver = test_driver_open();
    job j = job_create(first_gpu, "e4m3", 4, 4);
    for (int i = 0; i < 200; i++) {
        OK(start_and_forget(&j.x, &j.q, &error));
        cr_assert_leq(driver->modules, 65);
    }
    cr_expect(job_is_right(&j, NULL));
    job_free(&j);
}

/* ---- A failure of each call in turn ---- */

/* A product with much shared memory, a workspace, and a kernel that makes room for itself. */
static fpjit_status multiply_on_gpu(fpjit_context *context, const fpjit_tensor *x,
                                    fpjit_error *report)
{
    fpjit_tensor c = {0}, back = {0};
    fpjit_status status = fpjit_tensor_allocate_on(first_gpu, &c, sizeof c,
                                                   spec_named("e4m3:block=tensor"), 1, 1, report);
    gpu *device = NULL;
    if (status == FPJIT_OK && gpu_open(0, &device, NULL) == FPJIT_OK)
        device->retired_count += 1000;
    if (status == FPJIT_OK)
        status = fpjit_memory_write(first_gpu, x->codes.data, &(float){3}, 4, NULL, report);
    if (status == FPJIT_OK)
        status = fpjit_matmul(context, x, x, &c, NULL, report);
    if (status == FPJIT_OK)
        status = fpjit_synchronize(first_gpu, NULL, report);
    if (status == FPJIT_OK)
        status = fpjit_tensor_clone(the_host, &back, sizeof back, &c, NULL, report);
    if (status == FPJIT_OK && *(float *)back.scales.data != 9.0F / 448)
        abort();
    fpjit_tensor_free(&back);
    fpjit_tensor_free(&c);
    return status;
}

static fpjit_status multiply_by_tensor_maps(void *context, fpjit_error *report)
{
    float nine = 0;
    fpjit_tensor three = tensor_on("bf16", 1, 1, &(uint16_t){0x4040}, NULL),
                 c = tensor_on("f32", 1, 1, &nine, NULL);
    fpjit_matmul_options options = {.size = sizeof options, .schedule = "wgmma:tile=128x64"};
    TRY(fpjit_matmul(context, &three, &three, &c, &options, report));
    if (nine != 9)
        abort();
    return FPJIT_OK;
}

static fpjit_status time_a_product(fpjit_context *context, fpjit_error *report)
{
    stopwatch watch;
    fpjit_status status = stopwatch_open(context, (fpjit_device){FPJIT_CUDA}, &watch, report);
    if (status == FPJIT_OK)
        status = stopwatch_time(&watch, multiply_by_tensor_maps, context, &(double){0}, report);
    stopwatch_close(&watch);
    return status;
}

static fpjit_status scale_twice(fpjit_context *context, const fpjit_tensor *x, fpjit_error *report)
{
    fpjit_scaling *state = NULL;
    fpjit_tensor q = tensor_on("e4m3:block=tensor", 1, 1, &(uint8_t){0}, &(float){0}), there = {0};
    TRY(fpjit_scaling_create(q.spec, NULL, &state, report));
    fpjit_status status = fpjit_tensor_clone(first_gpu, &there, sizeof there, &q, NULL, report);
    for (int i = 0; i < 2 && status == FPJIT_OK; i++)
        status = fpjit_scaling_quantize(context, state, x, &there, NULL, report);
    fpjit_scaling_free(state);
    fpjit_tensor_free(&there);
    return status;
}

/* Each failure runs its job twice more, so a few short jobs cost less than one that does all. */
typedef enum use { PRODUCTS, SCALING, TIMING, USES } use;

static fpjit_status use_gpu(use which, fpjit_error *report)
{
    /* It also leaves modules for the product to unload. */
    if (which == PRODUCTS)
        TRY(cast_on(first_gpu, "e4m3:block=tensor", report));
    fpjit_context_options options = {
        .size = sizeof options, .cache_directory = "cache", .threads = 1, .device = first_gpu};
    fpjit_context *context = NULL;
    fpjit_tensor three = tensor_on("f32", 1, 1, &(float){3}, NULL), x = {0};
    TRY(fpjit_context_create(&options, &context, report));
    fpjit_status status = fpjit_tensor_clone(first_gpu, &x, sizeof x, &three, NULL, report);
    if (status == FPJIT_OK)
        status = which == PRODUCTS  ? multiply_on_gpu(context, &x, report)
                 : which == SCALING ? scale_twice(context, &x, report)
                                    : time_a_product(context, report);
    fpjit_tensor_free(&x);
    fpjit_context_free(context);
    return status;
}

typedef struct outcome {
    char function[64];
    fpjit_status status, second_status;
    fpjit_error error;
    int allocations;
} outcome;

/* In a process of its own, so that the calls that open the driver are made every time. */
static outcome fail_call(test_driver_controls *driver, use which, int number)
{
    outcome *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    if (child == 0) {
        driver->failing_call = number;
        shared->status = use_gpu(which, &shared->error);
        snprintf(shared->function, sizeof shared->function, "%s",
                 driver->failed_function ? driver->failed_function : "");
        driver->failing_call = 0;
        shared->second_status = use_gpu(which, NULL);
        shared->allocations = driver->allocations;
        _exit(0);
    }
    int status = 0;
    cr_assert(waitpid(child, &status, 0) == child && status == 0,
              "call %d: a crash, or a wrong result", number);
    outcome result = *shared;
    munmap(shared, sizeof *shared);
    return result;
}

static void fail_each_call(test_driver_controls *driver, use which, char *failed, size_t room)
{
    cr_assert_eq(fail_call(driver, which, 0).status, FPJIT_OK);
    for (int number = 1;; number++) {
        outcome o = fail_call(driver, which, number);
        if (!*o.function)
            break;
        o.function[strcspn(o.function, "_")] = '\0';
        snprintf(failed + strlen(failed), room - strlen(failed), "%s ", o.function);
        /* A cache entry that fails to load is compiled again, and freeing has no status. */
        cr_expect(o.status == FPJIT_OK ||
                      (o.status == FPJIT_ERROR_DEVICE && strstr(o.error.message, o.function) &&
                       strstr(o.error.message, "999")),
                  "call %d, %s: %s", number, o.function, o.error.message);
        bool may_pass = strstr(" cuCtxGetCurrent cuCtxPushCurrent cuCtxPopCurrent cuMemFree "
                               "cuCtxSynchronize cuModuleUnload cuEventDestroy cuMemFreeHost "
                               "cuModuleLoadData cuModuleGetFunction cuModuleGetGlobal "
                               "cuFuncSetAttribute ",
                               o.function) != NULL;
        cr_expect(o.status != FPJIT_OK || may_pass, "call %d, %s, failed unseen", number,
                  o.function);
        cr_expect_eq(o.second_status, FPJIT_OK, "call %d, %s", number, o.function);
        bool lost_a_free = strstr(o.function, "cuMemFree") ||
                           (o.status == FPJIT_OK && strstr(o.function, "Current"));
        cr_expect_leq(o.allocations, lost_a_free, "call %d, %s", number, o.function);
    }
}

Test(driver, each_failed_call_is_reported_and_does_no_lasting_harm)
{
    test_driver_controls *driver = test_driver_open();
    char failed[16384] = " ";
    for (use which = 0; which < USES; which++)
        fail_each_call(driver, which, failed, sizeof failed);
#define AS_NAME(name, ...) " " #name " ",
    static const char *const names[] = {DRIVER_FUNCTIONS(AS_NAME)};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_expect(strstr(failed, names[i]) || strstr(names[i], "cuGetErrorString"),
                  "%s never failed", names[i]);
}
