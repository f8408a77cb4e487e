/* fpjit_call: a run that finds its own memory. */
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/run.h"

fpjit_status run_call(fpjit_context *context, bound_run *run, fpjit_error *error)
{
    if (run->arguments.workspace)
        TRY(run_check_workspace(run, error));
    return run->kernel->back_end->call(context, run, error);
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
