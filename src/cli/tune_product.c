/* From the sizes or the checkpoint on the command line, and its specs, to graphs. */
#include "cli/tune.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* Moves past a positive number, or returns 0. */
static int64_t take_size(const char **at)
{
    char *end = NULL;
    errno = 0;
    int64_t size = strtoll(*at, &end, 10);
    bool is_number = **at >= '0' && **at <= '9' && !errno;
    *at = end;
    return is_number ? size : 0;
}

static bool read_sizes(invocation *call, product *p)
{
    int64_t *sizes[] = {&p->m, &p->n, &p->k};
    const char *at = call->operands[0];
    for (int i = 0; i < 3; i++, at++) {
        *sizes[i] = take_size(&at);
        if (*sizes[i] < 1 || (i == 2 ? *at != '\0' : *at != 'x' && *at != 'X'))
            return MISUSE(call,
                          "expected MxNxK, three positive sizes such as 16x4096x1024, or a "
                          "checkpoint that exists, not '%.80s'",
                          call->operands[0]);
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

typedef struct factor {
    const fpjit_spec *spec; /* Of what is stored. */
    bool is_transposed;
} factor;

/* A spec that ends in .T is that of the operand's transpose. */
static bool read_factor(invocation *call, const char *name, const char *usual, factor *f)
{
    const char *written = option_value(call, name) ? option_value(call, name) : usual;
    if (!written)
        return MISUSE(call, "tune needs the spec of each operand: --%s SPEC", name);
    size_t length = strlen(written);
    f->is_transposed = length > 2 && strcasecmp(written + length - 2, ".T") == 0;
    char *bare = strndup(written, f->is_transposed ? length - 2 : length);
    if (!bare)
        return REFUSE_MEMORY(&call->error);
    f->spec = option_spec(call, name, bare);
    free(bare);
    return f->spec != NULL;
}

static bool add_operand(invocation *call, product *p, int side, factor f, fpjit_value *value)
{
    int64_t rows = side ? p->k : p->m, columns = side ? p->n : p->k;
    if (fpjit_tensor_describe(&p->operands[side], sizeof *p->operands, f.spec,
                              f.is_transposed ? columns : rows, f.is_transposed ? rows : columns,
                              &call->error) != FPJIT_OK)
        return false;
    p->operands[side].device = call->device;
    *value = fpjit_graph_input(p->graph, side ? "b" : "a", f.spec);
    if (f.is_transposed)
        *value = fpjit_graph_transpose(p->graph, *value);
    return true;
}

/* Only the device knows which planes it prepacks, so it is given real weights, of zeros. */
static bool prepack_b(invocation *call, product *p, factor b)
{
    fpjit_tensor *operand = &p->operands[1], zeros;
    if (fpjit_tensor_allocate(&zeros, sizeof zeros, b.spec, operand->rows, operand->columns,
                              &call->error) != FPJIT_OK)
        return false;
    for (part i = 0; i < PART_COUNT; i++)
        if (part_plane(&zeros, i)->data)
            memset(part_plane(&zeros, i)->data, 0, part_plane(&zeros, i)->bytes);
    zeros.transposed = b.is_transposed;
    bool done =
        fpjit_prepack(call->worker, &zeros, NULL, &p->prepacked, &call->error) == FPJIT_OK &&
        fpjit_prepacked_tensor(p->prepacked, operand, sizeof *operand, &call->error) == FPJIT_OK;
    operand->transposed = !b.is_transposed;
    fpjit_tensor_free(&zeros);
    return done;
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

static bool build_product(invocation *call, product *p, factor a, factor b, bool prepacks)
{
    const char *to = option_value(call, "to"), *quantized = option_value(call, "quantize-a");
    fpjit_gemm_options gemm = {.size = sizeof gemm};
    fpjit_value left = 0, right = 0;
    p->graph = fpjit_graph_create();
    if (!read_accumulator(call, &gemm) || !add_operand(call, p, 0, a, &left) ||
        !add_operand(call, p, 1, b, &right))
        return false;
    if (quantized) {
        const fpjit_spec *spec = option_spec(call, "quantize-a", quantized);
        if (!spec)
            return false;
        left = fpjit_graph_cast(p->graph, left, spec, 0);
    }
    const fpjit_spec *result = option_spec(call, "to", to ? to : "f32");
    if (!result)
        return false;
    gemm.to = spec_is_plain(result) ? result : NULL;
    fpjit_value c = fpjit_graph_gemm(p->graph, left, right, &gemm);
    fpjit_graph_output(p->graph, "c", gemm.to ? c : fpjit_graph_cast(p->graph, c, result, 0));
    return fpjit_graph_check(p->graph, &call->error) == FPJIT_OK &&
           (!prepacks || prepack_b(call, p, b));
}

static product *add_item(invocation *call, product_list *list)
{
    product *items = reallocarray(list->items, list->count + 1, sizeof *items);
    if (!items)
        return (void)REFUSE_MEMORY(&call->error), NULL;
    list->items = items;
    items[list->count] = (product){0};
    return &items[list->count++];
}

/* ---- A checkpoint's products ---- */

/* One winner serves all sizes up to a power of two. */
static bool share_winner(int64_t x, int64_t y)
{
    return x == y ||
           (x > 1 && y > 1 && __builtin_clzll((uint64_t)x - 1) == __builtin_clzll((uint64_t)y - 1));
}

static bool add_layer(invocation *call, product_list *list, product wanted, factor a, factor b)
{
    fpjit_spec *lines = NULL;
    if (!b.is_transposed && fpjit_spec_transpose(b.spec, &lines, &call->error) != FPJIT_OK)
        return false;
    const char *text = fpjit_spec_text(lines ? lines : b.spec);
    product *p = list->items;
    while (p && p < list->items + list->count &&
           !(share_winner(p->m, wanted.m) && share_winner(p->n, wanted.n) &&
             share_winner(p->k, wanted.k) &&
             strcmp(fpjit_spec_text(p->operands[1].spec), text) == 0))
        p++;
    fpjit_spec_free(lines);
    if (p && p < list->items + list->count) {
        p->tensors++;
        return true;
    }
    p = add_item(call, list);
    if (!p)
        return false;
    *p = wanted;
    return build_product(call, p, a, b, true);
}

static bool add_layers(invocation *call, product_list *list, const tensor_file *file, int64_t m)
{
    factor a, given = {0};
    if (!read_factor(call, "a", "f32", &a) ||
        (option_value(call, "b") && !read_factor(call, "b", NULL, &given)))
        return false;
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        bool is_turned = t->layer == FPJIT_LAYER_TRANSPOSED;
        if (t->role != FPJIT_ROLE_WEIGHT || (t->layer != FPJIT_LAYER_LINEAR && !is_turned) ||
            t->shape.rank < 2 || !t->spec || t->foreign)
            continue;
        const int64_t *sides = t->shape.sizes + t->shape.rank - 2;
        product wanted = {m, sides[is_turned], sides[!is_turned], .tensors = 1};
        factor b = given.spec ? (factor){given.spec, true} : (factor){t->spec, !is_turned};
        if (wanted.n > 0 && wanted.k > 0 && !add_layer(call, list, wanted, a, b))
            return REFUSE_IN(&call->error, "tensor '%s'", t->name);
    }
    return list->count > 0 ||
           REFUSE(&call->error, "%.200s holds no weight of a linear layer", file->path);
}

static bool read_checkpoint(invocation *call, product_list *list)
{
    const char *rows = option_value(call, "rows") ? option_value(call, "rows") : "1", *at = rows;
    tensor_file file = {0};
    bool done =
        open_input(call, call->operands[0], option_value(call, "plot"), OUTPUT_OTHER, &file) &&
        roles_assign(&file, &call->error);
    for (bool has_more = true; done && has_more; has_more = *at++ == ',') {
        int64_t m = take_size(&at);
        done =
            m > 0 && (*at == ',' || *at == '\0')
                ? add_layers(call, list, &file, m)
                : MISUSE(call, "--rows takes positive numbers, such as 1,512, not '%.80s'", rows);
    }
    tensor_file_close(&file);
    return done;
}

static bool read_product(invocation *call, product_list *list)
{
    product *p = add_item(call, list);
    factor a, b;
    if (option_value(call, "rows"))
        return MISUSE(call, "--rows needs a checkpoint, and '%.80s' does not exist",
                      call->operands[0]);
    return p && read_sizes(call, p) && read_factor(call, "a", NULL, &a) &&
           read_factor(call, "b", NULL, &b) &&
           build_product(call, p, a, b, option_value(call, "prepacked"));
}

bool products_read(invocation *call, product_list *list)
{
    list->is_of_checkpoint = access(call->operands[0], F_OK) == 0;
    if (!(list->is_of_checkpoint ? read_checkpoint : read_product)(call, list))
        return false;
    for (size_t i = 0; i < list->count; i++)
        list->items[i].options =
            (fpjit_prepare_options){.size = sizeof(fpjit_prepare_options),
                                    .device = call->device,
                                    .inputs = list->items[i].operands,
                                    .input_count = SIDES,
                                    .schedule = option_value(call, "schedule")};
    return true;
}

void products_free(product_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        fpjit_graph_free(list->items[i].graph);
        fpjit_prepacked_free(list->items[i].prepacked);
    }
    free(list->items);
}
