/* fpjit_call: a run that finds its own memory. */
#include "runtime/context.h"
#include "runtime/cuda/gpu.h"
#include "runtime/device.h"
#include "runtime/run.h"

static fpjit_status run_with_spare(fpjit_context *context, bound_run *run, fpjit_error *error)
{
    size_t bytes = (size_t)run->needs.bytes;
    spare_workspace workspace = context_take_workspace(context, bytes);
    if (!workspace.memory)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for a workspace of %zu bytes", bytes);
    run->arguments.workspace = workspace.memory;
    fpjit_status status = run->kernel->back_end->run(run, error);
    context_return_workspace(context, workspace);
    return status;
}

fpjit_status run_call(fpjit_context *context, bound_run *run, fpjit_error *error)
{
    if (run->arguments.workspace)
        TRY(run_check_workspace(run, error));
    if (run->kernel->device.kind == FPJIT_CUDA)
        return staged_run(run, error);
    return run->arguments.workspace ? run->kernel->back_end->run(run, error)
                                    : run_with_spare(context, run, error);
}

fpjit_status fpjit_call(fpjit_context *context, const fpjit_kernel *kernel,
                        const fpjit_arguments *arguments, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(kernel, error);
    bound_run run;
    TRY(run_bind(kernel, arguments, device_equal(context->device, kernel->device), &run, error));
    return run_call(context, &run, error);
}
