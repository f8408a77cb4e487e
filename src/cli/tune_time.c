/* Times one schedule, on random operands. It records nothing. */
#include "cli/tune.h"

#include <stdlib.h>
#include <time.h>

enum { FEWEST_RUNS = 3, MOST_RUNS = 1001 };
static const double wanted_seconds = 0.5;
static const uint64_t seed = 1;

typedef struct timed_run {
    fpjit_kernel *kernel;
    fpjit_tensor operands[SIDES], result;
    fpjit_arguments arguments;
} timed_run;

/* Uniform from -1 to 1, or over the whole range of a bare integer. */
static void fill_randomly(const fpjit_tensor *values, const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    double size = info.is_integer && !info.scale ? info.largest : 1;
    unsigned short state[3] = {1, 2, 3};
    for (int64_t i = 0; i < values->rows * values->columns; i++)
        ((float *)values->codes.data)[i] = (float)(size * (2 * erand48(state) - 1));
}

static bool make_operand(invocation *call, const fpjit_tensor *like, fpjit_tensor *operand)
{
    fpjit_error *error = &call->error;
    fpjit_cast_options options = {.size = sizeof options, .seed = &seed};
    fpjit_tensor values = {0};
    fpjit_spec *f32 = NULL;
    bool done = fpjit_spec_parse("f32", &f32, error) == FPJIT_OK &&
                fpjit_tensor_allocate(&values, sizeof values, f32, like->rows, like->columns,
                                      error) == FPJIT_OK &&
                fpjit_tensor_allocate_on(call->device, operand, sizeof *operand, like->spec,
                                         like->rows, like->columns, error) == FPJIT_OK;
    if (done)
        fill_randomly(&values, like->spec);
    done = done && fpjit_quantize(call->worker, &values, operand, &options, error) == FPJIT_OK;
    fpjit_tensor_free(&values);
    fpjit_spec_free(f32);
    return done;
}

static bool set_up(invocation *call, const product *p, timed_run *run)
{
    fpjit_error *error = &call->error;
    fpjit_arguments *arguments = &run->arguments;
    *arguments =
        (fpjit_arguments){sizeof *arguments, run->operands, &run->result, SIDES, 1, .seed = &seed};
    return fpjit_prepare(call->worker, p->graph, &p->options, &run->kernel, error) == FPJIT_OK &&
           make_operand(call, &p->operands[0], &run->operands[0]) &&
           make_operand(call, &p->operands[1], &run->operands[1]) &&
           fpjit_tensor_allocate_on(call->device, &run->result, sizeof run->result, p->result, p->m,
                                    p->n, error) == FPJIT_OK &&
           fpjit_kernel_workspace(run->kernel, arguments, &arguments->workspace_bytes, error) ==
               FPJIT_OK &&
           fpjit_memory_allocate(call->device, arguments->workspace_bytes, &arguments->workspace,
                                 error) == FPJIT_OK;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool measure(invocation *call, const timed_run *run, double *median)
{
    double samples[MOST_RUNS], total = 0;
    size_t count = 0;
    while (count < FEWEST_RUNS || (count < MOST_RUNS && total < wanted_seconds)) {
        double start = now();
        if (fpjit_run(run->kernel, &run->arguments, &call->error) != FPJIT_OK ||
            fpjit_synchronize(call->device, NULL, &call->error) != FPJIT_OK)
            return false;
        samples[count] = now() - start;
        total += samples[count++];
    }
    qsort(samples, count, sizeof *samples, ascending);
    *median = samples[count / 2];
    return true;
}

static bool report_time(invocation *call, const product *p, const char *schedule, double seconds,
                        json_t *report)
{
    double gflops = product_gflops(p, seconds);
    if (report)
        return json_object_update_new(report, json_pack("{s:s, s:o, s:o}", "schedule", schedule,
                                                        "seconds", json_number(seconds), "gflops",
                                                        json_number(gflops))) == 0 ||
               REFUSE_MEMORY(&call->error);
    printf("%.4f ms, %.1f GFLOP/s: %s\n", 1e3 * seconds, gflops, schedule);
    return true;
}

bool product_time(invocation *call, const product *p, json_t *report)
{
    timed_run run = {0};
    double seconds = 0;
    bool done = set_up(call, p, &run) && measure(call, &run, &seconds) &&
                report_time(call, p, fpjit_kernel_schedule(run.kernel, 0), seconds, report);
    fpjit_memory_free(call->device, run.arguments.workspace);
    for (int side = 0; side < SIDES; side++)
        fpjit_tensor_free(&run.operands[side]);
    fpjit_tensor_free(&run.result);
    fpjit_kernel_free(run.kernel);
    return done;
}
