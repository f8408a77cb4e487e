/* A product sums over a layer's inputs, so blocks belong along them, however it is stored. */
#include "files/roles.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Whether the codes are one unbroken run of whole bytes. */
static bool is_contiguous(const fpjit_tensor *view, int bits)
{
    const fpjit_plane *codes = &view->codes;
    int64_t row_bits = view->columns * bits;
    bool rows_follow = view->rows == 1 || 8 * codes->row_stride == row_bits;
    if (view->transposed || row_bits % 8 != 0)
        return false;
    if (codes->layout == FPJIT_LAYOUT_STRIDED)
        return rows_follow && (view->columns == 1 || 8 * codes->column_stride == bits);
    return codes->layout == FPJIT_LAYOUT_DENSE || rows_follow;
}

bool fold_kernel(named_tensor *t, fpjit_error *error)
{
    fpjit_tensor *view = &t->view;
    int64_t values = view->rows * view->columns;
    bool is_convolution =
        t->layer == FPJIT_LAYER_CONVOLUTION || t->layer == FPJIT_LAYER_TRANSPOSED_CONVOLUTION;
    if (!is_convolution || t->is_quantized || t->shape.rank < 3 || values == 0)
        return true;
    if (!is_contiguous(view, spec_info(view->spec).bits))
        return REFUSE(error, "a convolution's weight must be contiguous, in rows of whole bytes");
    view->rows = t->shape.sizes[0];
    view->columns = t->columns = values / view->rows;
    view->codes = (fpjit_plane){view->codes.data, view->codes.bytes, view->codes.offset};
    return true;
}

/* Fused experts lie one below the other, so a column must end with each. */
static bool end_columns_at(int64_t rows, fpjit_spec **spec, fpjit_error *error)
{
    static const char column[] = "block=col";
    const char *old = fpjit_spec_text(*spec), *at = strstr(old, column);
    char *text = NULL;
    if (!at || rows == 0 || spec_info(*spec).definition)
        return true;
    if (asprintf(&text, "%.*sblock=%" PRId64 "x1%s", (int)(at - old), old, rows,
                 at + strlen(column)) < 0)
        return REFUSE_MEMORY(error);
    fpjit_spec_free(*spec);
    bool done = fpjit_spec_parse(text, spec, error) == FPJIT_OK;
    free(text);
    return done;
}

bool spec_along_inputs(const fpjit_spec *spec, fpjit_layer layer, const shape *s, fpjit_spec **laid,
                       fpjit_error *error)
{
    if (!layer_is_turned(layer))
        return fpjit_spec_parse(fpjit_spec_text(spec), laid, error) == FPJIT_OK;
    return fpjit_spec_transpose(spec, laid, error) == FPJIT_OK &&
           (layer != FPJIT_LAYER_TRANSPOSED || s->rank < 3 ||
            end_columns_at(s->sizes[s->rank - 2], laid, error));
}
