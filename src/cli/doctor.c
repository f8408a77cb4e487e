/* fpjit doctor: what works here, and what is missing. */
#include "cli/cli.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define DESCRIBE(finding, ...) error_write(finding, FPJIT_OK, __VA_ARGS__)
/* Neither good nor bad. */
#define SKIP(finding, ...) error_write(finding, FPJIT_ERROR_NOT_FOUND, __VA_ARGS__)

enum { TRIAL_SAMPLES = 65536 };

/* Each check leaves its finding, good or bad, as the error's message. */
typedef bool check(invocation *call, fpjit_error *finding);

static bool check_version(invocation *call, fpjit_error *finding)
{
    (void)call;
    DESCRIBE(finding, "%s", fpjit_version());
    return true;
}

static bool describe_context(invocation *call, fpjit_context_info *info, fpjit_error *finding)
{
    info->size = sizeof *info;
    if (!call_context(call))
        return REFUSE(finding, "%s", call->error.message);
    return fpjit_context_describe(call->context, info, finding) == FPJIT_OK;
}

static bool check_cpu(invocation *call, fpjit_error *finding)
{
    fpjit_context_info info;
    if (!describe_context(call, &info, finding))
        return false;
    DESCRIBE(finding, "%s, %d threads", info.cpu, info.threads);
    return true;
}

static bool check_targets(invocation *call, fpjit_error *finding)
{
    (void)call;
    char list[sizeof finding->message] = "";
    bool runs_here = false;
    for (size_t i = 0; fpjit_cpu_name(i, &runs_here); i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s%s", i ? ", " : "",
                 fpjit_cpu_name(i, NULL), runs_here ? "" : " (emit only)");
    DESCRIBE(finding, "%s", list);
    return true;
}

static bool check_compiler(invocation *call, fpjit_error *finding)
{
    (void)call;
    const char *version = NULL;
    if (fpjit_cpu_compiler(&version, finding) != FPJIT_OK)
        return false;
    DESCRIBE(finding, "%s", version);
    return true;
}

static bool check_cache(invocation *call, fpjit_error *finding)
{
    fpjit_context_info info;
    fpjit_cache_info cache = {.size = sizeof cache};
    if (!describe_context(call, &info, finding) ||
        fpjit_cache_describe(call->context, &cache, finding) != FPJIT_OK)
        return false;
    if (access(info.cache_directory, W_OK) != 0)
        return REFUSE(finding, "%s is read-only, so new kernels are not kept",
                      info.cache_directory);
    DESCRIBE(finding, "%s, %" PRIu64 " entries", info.cache_directory, cache.entries);
    return true;
}

static bool try_cast(invocation *call, fpjit_context *context, fpjit_error *finding)
{
    fpjit_verify_options options = {.size = sizeof options, .samples = TRIAL_SAMPLES};
    fpjit_verify_report report = {.size = sizeof report};
    if (fpjit_verify(context, call_spec(call, "e4m3", NULL), &options, &report, finding) !=
        FPJIT_OK)
        return false;
    DESCRIBE(finding, "a cast of %" PRIu64 " values differs from the reference in %" PRIu64,
             report.checked, report.mismatches);
    return report.mismatches == 0;
}

static bool check_kernel(invocation *call, fpjit_error *finding)
{
    fpjit_context_info info;
    return describe_context(call, &info, finding) && try_cast(call, call->context, finding);
}

/* A machine with no GPU is healthy, unless the user asks for one. */
static bool may_be_missing(const invocation *call, fpjit_error *finding)
{
    fpjit_error cause = *finding;
    if (call->device.kind == FPJIT_CUDA)
        return false;
    SKIP(finding, "not available: %s", cause.message);
    return true;
}

static bool check_gpus(invocation *call, fpjit_error *finding)
{
    fpjit_cuda_info cuda = {.size = sizeof cuda};
    if (fpjit_cuda_describe(&cuda, finding) != FPJIT_OK)
        return may_be_missing(call, finding);
    char list[sizeof finding->message] = "";
    for (int i = 0; i < cuda.gpus; i++) {
        fpjit_gpu_info gpu = {.size = sizeof gpu};
        if (fpjit_gpu_describe(i, &gpu, finding) != FPJIT_OK)
            return false;
        snprintf(list + strlen(list), sizeof list - strlen(list),
                 "; cuda:%d is %s (%s, %" PRIu64 " GiB)", i, gpu.name, gpu.target,
                 gpu.memory_bytes >> 30);
    }
    DESCRIBE(finding, "a driver for CUDA %d.%d%s", cuda.driver_version / 1000,
             cuda.driver_version % 1000 / 10, list);
    return true;
}

static bool check_nvrtc(invocation *call, fpjit_error *finding)
{
    const char *version = NULL, *path = NULL;
    if (fpjit_cuda_compiler(&version, &path, finding) != FPJIT_OK)
        return may_be_missing(call, finding);
    DESCRIBE(finding, "%s, %s", version, path);
    return true;
}

static bool check_gpu_kernel(invocation *call, fpjit_error *finding)
{
    if (call->device.kind == FPJIT_CPU) {
        SKIP(finding, "not tried; `fpjit doctor --device cuda` runs one");
        return true;
    }
    return call_worker(call) ? try_cast(call, call->worker, finding)
                             : REFUSE(finding, "%s", call->error.message);
}

static bool run_doctor(invocation *call)
{
    static const struct {
        const char *name;
        check *run;
    } checks[] = {
        {"version", check_version},   {"cpu", check_cpu},     {"targets", check_targets},
        {"compiler", check_compiler}, {"cache", check_cache}, {"kernel", check_kernel},
        {"gpus", check_gpus},         {"nvrtc", check_nvrtc}, {"gpu_kernel", check_gpu_kernel}};
    if (!option_device(call))
        return false;
    json_t *report = option_value(call, "json") ? json_object() : NULL;
    int failures = 0;
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        fpjit_error finding = {0};
        bool is_good = checks[i].run(call, &finding);
        failures += !is_good;
        if (report) {
            json_object_set_new(report, checks[i].name,
                                json_pack("{s:o, s:o}", "ok",
                                          is_good && finding.status == FPJIT_ERROR_NOT_FOUND
                                              ? json_null()
                                              : json_boolean(is_good),
                                          "detail", json_text(finding.message)));
            continue;
        }
        printf("%-11s %s", checks[i].name, is_good ? "" : "PROBLEM: ");
        print_text(stdout, finding.message);
        putchar('\n');
    }
    if (report && !print_json(call, report))
        return false;
    return failures == 0 || REFUSE(&call->error, "checks that failed: %d", failures);
}

const command doctor_command = {
    "doctor",  "", "check the devices, the compilers and the cache",
    0,         0,  {{"device", "NAME", "a GPU that must work: cuda or cuda:N"}, JSON_OPTION},
    run_doctor};
