/* From sizes and specs on the command line to a graph. */
#include "cli/tune.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool read_sizes(invocation *call, product *p)
{
    int64_t *sizes[] = {&p->m, &p->n, &p->k};
    const char *at = call->operands[0];
    for (int i = 0; i < 3; i++) {
        char *end = NULL;
        errno = 0;
        *sizes[i] = strtoll(at, &end, 10);
        bool ends_right = i == 2 ? *end == '\0' : *end == 'x' || *end == 'X';
        if (*at < '0' || *at > '9' || errno || *sizes[i] < 1 || !ends_right)
            return MISUSE(call,
                          "expected MxNxK, three positive sizes such as 16x4096x1024, not '%.80s'",
                          call->operands[0]);
        at = end + 1;
    }
    return true;
}

static const fpjit_spec *option_spec(invocation *call, const char *name, const char *text)
{
    const fpjit_spec *spec = call_spec(call, text, NULL);
    if (!spec)
        error_prefix(&call->error, "--%s", name);
    return spec;
}

/* A spec that ends in .T is that of the operand's transpose, which is what is stored. */
static bool read_operand(invocation *call, const char *name, int64_t rows, int64_t columns,
                         fpjit_graph *graph, fpjit_tensor *operand, fpjit_value *value)
{
    const char *written = option_value(call, name);
    if (!written)
        return MISUSE(call, "tune needs the spec of each operand: --%s SPEC", name);
    size_t length = strlen(written);
    bool is_transposed = length > 2 && strcasecmp(written + length - 2, ".T") == 0;
    char *bare = strndup(written, is_transposed ? length - 2 : length);
    if (!bare)
        return REFUSE_MEMORY(&call->error);
    const fpjit_spec *spec = option_spec(call, name, bare);
    free(bare);
    if (!spec ||
        fpjit_tensor_describe(operand, sizeof *operand, spec, is_transposed ? columns : rows,
                              is_transposed ? rows : columns, &call->error) != FPJIT_OK)
        return false;
    operand->device = call->device;
    *value = fpjit_graph_input(graph, name, spec);
    if (is_transposed)
        *value = fpjit_graph_transpose(graph, *value);
    return true;
}

static bool read_accumulator(invocation *call, fpjit_gemm_options *gemm)
{
    uint64_t promote = 0;
    if (!option_integer(call, "promote", &promote))
        return false;
    if (option_value(call, "promote") && (promote < 1 || promote > INT_MAX))
        return MISUSE(call, "--promote must be from 1 to %d", INT_MAX);
    gemm->accumulator = option_value(call, "acc");
    gemm->promote = (int)promote;
    return true;
}

static void add_product(product *p, fpjit_value a, fpjit_value b, fpjit_gemm_options gemm)
{
    bool needs_cast = !spec_is_plain(p->result);
    gemm.to = needs_cast ? NULL : p->result;
    fpjit_value c = fpjit_graph_gemm(p->graph, a, b, &gemm);
    fpjit_graph_output(p->graph, "c", needs_cast ? fpjit_graph_cast(p->graph, c, p->result, 0) : c);
}

bool product_read(invocation *call, product *p)
{
    const char *to = option_value(call, "to"), *quantized = option_value(call, "quantize-a");
    fpjit_gemm_options gemm = {.size = sizeof gemm};
    fpjit_value a = 0, b = 0;
    p->graph = fpjit_graph_create();
    if (!read_sizes(call, p) || !read_accumulator(call, &gemm) ||
        !read_operand(call, "a", p->m, p->k, p->graph, &p->operands[0], &a) ||
        !read_operand(call, "b", p->k, p->n, p->graph, &p->operands[1], &b))
        return false;
    if (quantized) {
        const fpjit_spec *spec = option_spec(call, "quantize-a", quantized);
        if (!spec)
            return false;
        a = fpjit_graph_cast(p->graph, a, spec, 0);
    }
    p->result = option_spec(call, "to", to ? to : "f32");
    if (!p->result)
        return false;
    add_product(p, a, b, gemm);
    p->options = (fpjit_prepare_options){.size = sizeof p->options,
                                         .device = call->device,
                                         .inputs = p->operands,
                                         .input_count = SIDES,
                                         .schedule = option_value(call, "schedule")};
    return fpjit_graph_check(p->graph, &call->error) == FPJIT_OK;
}
