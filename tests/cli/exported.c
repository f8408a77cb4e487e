/* Runs what test_export.py exported, and prints where the kernels came from and the result.
 * Usage: exported DEVICE [BUNDLE [PROGRAM...]]. It only prepares programs that it is given. */
#include "kernels.h"

#include <fpjit.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 3, N = 80, K = 64 };

static fpjit_error error;
static fpjit_context *context;
static fpjit_device device;

static void check(fpjit_status status)
{
    if (status != FPJIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static fpjit_tensor allocate(const char *text, int rows, int columns)
{
    fpjit_spec *spec = NULL;
    fpjit_tensor t, there;
    check(fpjit_spec_parse(text, &spec, &error));
    check(fpjit_tensor_allocate(&t, sizeof t, spec, rows, columns, &error));
    for (int i = 0; text[0] == 'f' && i < rows * columns; i++)
        ((float *)t.codes.data)[i] = (float)((i + i / columns) % 7 - 3);
    check(fpjit_tensor_clone(device, &there, sizeof there, &t, NULL, &error));
    return there;
}

static void run(const char *program, size_t length, fpjit_tensor *inputs, size_t count,
                fpjit_tensor *output)
{
    fpjit_graph *graph = NULL;
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options examples = {sizeof examples, device, inputs, output, count, 1};
    fpjit_arguments arguments = {sizeof arguments, inputs, output, count, 1};
    check(fpjit_graph_parse(program, length, &graph, &error));
    check(fpjit_prepare(context, graph, &examples, &kernel, &error));
    check(fpjit_call(context, kernel, &arguments, &error));
}

int main(int count, char **words)
{
    fpjit_context_options options = {sizeof options, .bundle_path = count > 2 ? words[2] : NULL};
#ifdef IS_LINKED
    options.bundle = kernels_bundle;
    options.bundle_bytes = kernels_bundle_bytes;
#endif
    check(fpjit_device_parse(words[1], &device, &error));
    check(fpjit_context_create(&options, &context, &error));
    for (int i = 3; i < count; i++) {
        fpjit_graph *graph = NULL;
        fpjit_kernel *kernel = NULL;
        check(fpjit_graph_parse(words[i], strlen(words[i]), &graph, &error));
        check(fpjit_prepare(context, graph, NULL, &kernel, &error));
    }
    if (count > 3)
        return 0;
    fpjit_tensor w = allocate("f32", N, K), q = allocate("mxfp4", N, K), y = allocate("f32", M, N);
    fpjit_tensor inputs[2] = {allocate("f32", M, K)}, here;
    run(kernels_round, sizeof kernels_round - 1, &w, 1, &q);

    fpjit_prepacked *prepacked = NULL;
    q.transposed = true;
    check(fpjit_prepack(context, &q, NULL, &prepacked, &error));
    check(fpjit_prepacked_tensor(prepacked, &inputs[1], sizeof inputs[1], &error));
    inputs[1].transposed = false;
    run(kernels_layer, sizeof kernels_layer - 1, inputs, 2, &y);
    check(fpjit_tensor_clone((fpjit_device){FPJIT_CPU}, &here, sizeof here, &y, NULL, &error));
    check(fpjit_synchronize(device, NULL, &error));

    fpjit_context_info info = {sizeof info};
    check(fpjit_context_describe(context, &info, &error));
    printf("%s %d", info.cpu, (int)info.compiles);
    for (int i = 0; i < M * N; i++)
        printf(" %g", ((float *)here.codes.data)[i]);
    return 0;
}
