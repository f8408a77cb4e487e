/* The GPU's GEMM schedules. */
#include "codegen/cuda/program.h"

static const skeleton tiled = {"tiled"};

static void complete(const gemm_case *product, gemm_schedule *s)
{
    (void)product;
    s->skeleton = &tiled;
}

static fpjit_status check(const gemm_case *product, const gemm_schedule *s, fpjit_error *error)
{
    (void)product, (void)s, (void)error;
    return FPJIT_OK;
}

static bool is_worth_trying(const gemm_case *product, const gemm_schedule *s)
{
    (void)product, (void)s;
    return true;
}

const schedule_space cuda_schedules = {(const skeleton *const[]){&tiled, NULL}, complete, check,
                                       is_worth_trying};
