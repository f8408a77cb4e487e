/* The limits of docs/embedding.md: all that is within them works, and the rest is refused. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

TestSuite(limits, .timeout = 60);

static fpjit_error error;

Test(limits, a_spec_has_up_to_16383_characters)
{
    char *padded = memset(must_allocate(16385, 1), ' ', 16384);
    memcpy(padded + 100, (char[]){'f', '1', '6'}, 3);
    fpjit_spec *parsed = NULL;
    OK(fpjit_spec_parse(padded + 1, &parsed, &error));
    fpjit_spec_free(parsed);
    FAILS(fpjit_spec_parse(padded, &parsed, &error), FPJIT_ERROR_SPEC, "longer than 16383");
    free(padded);
}

Test(limits, a_scale_has_no_scale_of_its_own)
{
    enum { DEPTH = 700 };
    char nested[16384] = "", *end = nested;
    for (int i = 0; i < DEPTH; i++)
        end = stpcpy(end, "e4m3:block=2,scale=(");
    memset(stpcpy(end, "f32"), ')', DEPTH);
    fpjit_spec *parsed = NULL;
    FAILS(fpjit_spec_parse(nested, &parsed, &error), FPJIT_ERROR_SPEC, "scale");
}

/* An input, so many sums that each need the last, and an output. */
static char *chain_of(int sums)
{
    char *program = must_allocate((size_t)sums + 2, 32),
         *end = stpcpy(program, "%v0 = input f32\n");
    for (int i = 0; i < sums; i++)
        end += sprintf(end, "%%v%d = add %%v%d, %%v0\n", i + 1, i);
    sprintf(end, "output %%v%d\n", sums);
    return program;
}

Test(limits, a_graph_has_up_to_1023_nodes_at_any_depth)
{
    char *longest = chain_of(1021), *too_long = chain_of(1022);
    fpjit_graph *graph = NULL;
    FAILS(fpjit_graph_parse(too_long, strlen(too_long), &graph, &error), FPJIT_ERROR_GRAPH,
          "1023 nodes");
    graph = must_parse_graph(longest);
    fpjit_context *context = must_create_context(NULL, 1);
    fpjit_kernel *kernel = NULL;
    float sum = 0;
    fpjit_tensor x = tensor_on("f32", 1, 1, &(float){1}, NULL),
                 y = tensor_on("f32", 1, 1, &sum, NULL);
    OK(fpjit_prepare(context, graph, NULL, &kernel, &error));
    OK(fpjit_call(context, kernel, &(fpjit_arguments){sizeof(fpjit_arguments), &x, &y, 1, 1},
                  &error));
    cr_expect_eq(sum, 1022);
    fpjit_kernel_free(kernel);
    fpjit_context_free(context);
    fpjit_graph_free(graph);
    free(longest);
    free(too_long);
}

Test(limits, text_of_over_2_gib_is_refused_unread)
{
    size_t bytes = (size_t)1 << 31;
    char *sealed = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fpjit_graph *graph = NULL;
    FAILS(fpjit_graph_parse(sealed, bytes, &graph, &error), FPJIT_ERROR_GRAPH, "2 GiB");
    munmap(sealed, bytes);
}

Test(limits, a_name_has_up_to_59_characters)
{
    char name[61] = "";
    memset(name, 'x', 60);
    fpjit_graph *graph = fpjit_graph_create();
    cr_expect_neq(fpjit_graph_input(graph, name + 1, spec_named("f32")), 0);
    cr_expect_eq(fpjit_graph_input(graph, name, spec_named("f32")), 0);
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_GRAPH, "59");
    fpjit_graph_free(graph);
}

Test(limits, a_tensor_has_up_to_2_to_the_53_elements)
{
    fpjit_tensor t;
    OK(fpjit_tensor_describe(&t, sizeof t, spec_named("e2m1"), 1 << 26, 1 << 27, &error));
    cr_expect_eq(t.codes.bytes, UINT64_C(1) << 52);
    FAILS(fpjit_tensor_describe(&t, sizeof t, spec_named("e2m1"), (1 << 26) + 1, 1 << 27, &error),
          FPJIT_ERROR_SHAPE, "2^53");
}
