/* Work that a context's threads share: the host's own tasks, and products of one input. */
#include "harness.h"

#include <stdatomic.h>

enum { THREADS = 3, TASKS = 40, SIDE = 256 };

static fpjit_error error;

typedef struct work {
    fpjit_context *context;
    fpjit_tensor x, results[TASKS];
    atomic_int busy[THREADS], calls[TASKS], inner_calls, faults;
} work;

static void count_inner(void *argument, int64_t index, int thread)
{
    (void)index;
    work *w = argument;
    w->inner_calls++;
    w->faults += thread < 0 || thread >= THREADS;
}

static void multiply(void *argument, int64_t index, int thread)
{
    work *w = argument;
    w->calls[index]++;
    w->faults += thread < 0 || thread >= THREADS || w->busy[thread]++ != 0;
    w->faults += fpjit_matmul(w->context, &w->x, &w->x, &w->results[index], NULL, NULL) != FPJIT_OK;
    w->faults += fpjit_run_tasks(w->context, 2, count_inner, w, NULL) != FPJIT_OK;
    w->busy[thread]--;
}

Test(tasks, each_runs_once_on_a_thread_of_its_own_and_may_call_the_library, .timeout = 120)
{
    dice d = {1};
    work w = {must_create_context(NULL, THREADS), tensor_normal(&d, SIDE, SIDE)};
    fpjit_tensor expected = tensor_new("f32", SIDE, SIDE);
    for (int i = 0; i < TASKS; i++)
        w.results[i] = tensor_new("f32", SIDE, SIDE);
    OK(fpjit_run_tasks(w.context, TASKS, multiply, &w, &error));
    OK(fpjit_matmul(w.context, &w.x, &w.x, &expected, NULL, &error));
    cr_expect(w.faults == 0 && w.inner_calls == 2 * TASKS);
    for (int i = 0; i < TASKS; i++) {
        cr_expect_eq(w.calls[i], 1);
        cr_expect_arr_eq(w.results[i].codes.data, expected.codes.data, expected.codes.bytes);
        fpjit_tensor_free(&w.results[i]);
    }
    OK(fpjit_run_tasks(w.context, 0, multiply, NULL, &error));
    FAILS(fpjit_run_tasks(w.context, -1, multiply, &w, &error), FPJIT_ERROR_ARGUMENT, "negative");
    FAILS(fpjit_run_tasks(w.context, 1, NULL, &w, &error), FPJIT_ERROR_ARGUMENT, "task");
    fpjit_tensor_free(&expected);
    fpjit_tensor_free(&w.x);
    fpjit_context_free(w.context);
}

/* One thread may be at the second product, with its other blocks, while another ends the first. */
Test(tasks, products_that_share_an_input_do_not_meet_in_the_workspace, .timeout = 120)
{
    enum { ROWS = 256, DEPTH = 128, PRODUCTS = 3 };
    fpjit_graph *graph =
        must_parse_graph("%x = input f32; %a = input f32; %b = input f32; %c = input f32\n"
                         "%q = gemm %x, %a.T; %k = gemm %x, %b.T; %v = gemm %x, %c.T\n"
                         "output %q; output %k; output %v");
    dice d = {1};
    fpjit_context *context = must_create_context(NULL, 2);
    fpjit_tensor inputs[1 + PRODUCTS] = {tensor_normal(&d, ROWS, DEPTH)}, outputs[PRODUCTS],
                            expected[PRODUCTS];
    for (int i = 0; i < PRODUCTS; i++) {
        inputs[1 + i] = tensor_normal(&d, i == 1 ? 96 : 320, DEPTH);
        fpjit_tensor b = inputs[1 + i];
        b.transposed = true;
        outputs[i] = tensor_new("f32", ROWS, b.rows);
        expected[i] = tensor_new("f32", ROWS, b.rows);
        OK(fpjit_matmul(context, inputs, &b, &expected[i], NULL, &error));
    }
    fpjit_kernel *kernel = NULL;
    fpjit_arguments a = {sizeof a, inputs, outputs, 1 + PRODUCTS, PRODUCTS};
    OK(fpjit_prepare(context, graph, NULL, &kernel, &error));
    for (int turn = 0; turn < 300; turn++) {
        OK(fpjit_call(context, kernel, &a, &error));
        for (int i = 0; i < PRODUCTS; i++)
            cr_assert_arr_eq(outputs[i].codes.data, expected[i].codes.data,
                             expected[i].codes.bytes);
    }
    for (int i = 0; i < PRODUCTS; i++) {
        fpjit_tensor_free(&inputs[1 + i]);
        fpjit_tensor_free(&outputs[i]);
        fpjit_tensor_free(&expected[i]);
    }
    fpjit_tensor_free(inputs);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
}
