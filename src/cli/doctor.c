/* fpjit doctor: what works here, and what is missing. */
#include "cli/cli.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum { TRIAL_SAMPLES = 65536 };

/* Each check leaves its finding, good or bad, as the error's message. */
typedef bool check(invocation *call, fpjit_error *finding);

static bool check_version(invocation *call, fpjit_error *finding)
{
    (void)call;
    problem(finding, "%s", fpjit_version());
    return true;
}

static bool describe_context(invocation *call, fpjit_context_info *info, fpjit_error *finding)
{
    info->size = sizeof *info;
    if (!call_context(call))
        return PROBLEM(finding, "%s", call->error.message);
    return fpjit_context_describe(call->context, info, finding) == FPJIT_OK;
}

static bool check_cpu(invocation *call, fpjit_error *finding)
{
    fpjit_context_info info;
    if (!describe_context(call, &info, finding))
        return false;
    problem(finding, "%s, %d threads", info.cpu, info.threads);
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
    problem(finding, "%s", list);
    return true;
}

static bool check_compiler(invocation *call, fpjit_error *finding)
{
    (void)call;
    const char *version = NULL;
    if (fpjit_cpu_compiler(&version, finding) != FPJIT_OK)
        return false;
    problem(finding, "%s", version);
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
        return PROBLEM(finding, "%s is read-only, so new kernels are not kept",
                       info.cache_directory);
    problem(finding, "%s, %" PRIu64 " entries", info.cache_directory, cache.entries);
    return true;
}

static bool check_kernel(invocation *call, fpjit_error *finding)
{
    fpjit_verify_options options = {.size = sizeof options, .samples = TRIAL_SAMPLES};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_context_info info;
    if (!describe_context(call, &info, finding) ||
        fpjit_verify(call->context, call_spec(call, "e4m3", NULL), &options, &report, finding) !=
            FPJIT_OK)
        return false;
    problem(finding, "a cast of %" PRIu64 " values differs from the reference in %" PRIu64,
            report.checked, report.mismatches);
    return report.mismatches == 0;
}

static bool check_gpu(invocation *call, fpjit_error *finding)
{
    (void)call;
    problem(finding, "not used: this version runs on the CPU only");
    return true;
}

static bool run_doctor(invocation *call)
{
    static const struct {
        const char *name;
        check *run;
    } checks[] = {{"version", check_version}, {"cpu", check_cpu},
                  {"targets", check_targets}, {"compiler", check_compiler},
                  {"cache", check_cache},     {"kernel", check_kernel},
                  {"gpu", check_gpu}};
    json_t *report = option_value(call, "json") ? json_object() : NULL;
    int failures = 0;
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        fpjit_error finding = {0};
        bool is_good = checks[i].run(call, &finding);
        failures += !is_good;
        if (report) {
            json_object_set_new(
                report, checks[i].name,
                json_pack("{s:b, s:o}", "ok", is_good, "detail", json_text(finding.message)));
            continue;
        }
        printf("%-9s %s", checks[i].name, is_good ? "" : "PROBLEM: ");
        print_text(stdout, finding.message);
        putchar('\n');
    }
    if (report && !print_json(call, report))
        return false;
    return failures == 0 || PROBLEM(&call->error, "checks that failed: %d", failures);
}

const command doctor_command = {
    "doctor", "", "check the CPU, the compiler and the cache", 0, 0, {JSON_OPTION}, run_doctor};
