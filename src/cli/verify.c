/* fpjit verify: the compiled cast against the reference. */
#include "cli/cli.h"

#include <inttypes.h>
#include <string.h>

static bool describe_mismatch(invocation *call, const fpjit_spec_info *info,
                              const fpjit_verify_report *r)
{
    if (r->plane)
        return REFUSE(&call->error, "in %s, a code is 0x%" PRIx64 ", not 0x%" PRIx64, r->plane,
                      r->code, r->expected_code);
    float input = 0;
    memcpy(&input, &r->input_bits, sizeof input);
    if (r->scale_code != r->expected_scale_code)
        return REFUSE(&call->error,
                      "the block that holds %a has the code 0x%" PRIx64 ", not 0x%" PRIx64
                      ", for its scale%s",
                      (double)input, r->scale_code, r->expected_scale_code,
                      info->has_zeros          ? " or zero point"
                      : info->has_tensor_scale ? " or tensor scale"
                                               : "");
    return REFUSE(&call->error, "%a (0x%08" PRIx32 ") gives %s, not %s", (double)input,
                  r->input_bits, code_text(r->code, info->bits).text,
                  code_text(r->expected_code, info->bits).text);
}

static bool hear_progress(void *user, uint64_t done, uint64_t total)
{
    (void)user;
    show_progress("verify", done, total);
    return true;
}

static bool run_verify(invocation *call)
{
    fpjit_spec_info info;
    const fpjit_spec *spec = call_spec(call, call->operands[0], &info);
    fpjit_verify_options options = {.size = sizeof options, .progress = hear_progress};
    fpjit_verify_report report = {.size = sizeof report};
    fpjit_context_info context = {.size = sizeof context};
    if (!spec || !option_integer(call, "samples", &options.samples))
        return false;
    if (option_value(call, "samples") && options.samples == 0)
        return MISUSE(call, "--samples must be at least 1; leave it out to try every input");
    if (!option_integer(call, "seed", &options.seed) || !call_worker(call) ||
        fpjit_context_describe(call->worker, &context, &call->error) != FPJIT_OK ||
        fpjit_verify(call->worker, spec, &options, &report, &call->error) != FPJIT_OK)
        return false;

    fpjit_gpu_info gpu = {.size = sizeof gpu};
    if (call->device.kind == FPJIT_CUDA &&
        fpjit_gpu_describe(call->device.index, &gpu, &call->error) != FPJIT_OK)
        return false;
    const char *target = gpu.target ? gpu.target : context.cpu;
    if (!option_value(call, "json"))
        printf("%s on %s: %" PRIu64 " inputs checked, %" PRIu64 " mismatches\n",
               fpjit_spec_name(spec), target, report.checked, report.mismatches);
    else if (!print_json(call, json_pack("{s:s, s:s, s:I, s:I}", "spec", fpjit_spec_text(spec),
                                         "target", target, "checked", (json_int_t)report.checked,
                                         "mismatches", (json_int_t)report.mismatches)))
        return false;
    return report.mismatches == 0 || describe_mismatch(call, &info, &report);
}

const command verify_command = {
    "verify",
    "SPEC",
    "hold the compiled cast against the reference, on every f32",
    1,
    1,
    {{"samples", "N", "try only about this many inputs"},
     {"seed", "N", "the first seed for stochastic rounding (default: 0)"},
     DEVICE_OPTION,
     JSON_OPTION},
    run_verify};
