/* Whole tensors as plain arrays of codes, on the reference's arithmetic. These need no more memory
 * than their callers give them. */
#ifndef FPJIT_REFERENCE_MATRIX_H
#define FPJIT_REFERENCE_MATRIX_H

#include "reference/reference.h"

typedef struct matrix {
    spec type;
    extent shape;
    /* Row-major, and NULL for a part that the type lacks. */
    union {
        struct {
            uint64_t *codes, *scales, *zeros, *tensor_scale;
        };
        uint64_t *parts[PARTS];
    };
} matrix;

extent matrix_part_shape(const matrix *m, part which);
int64_t block_at(extent shape, extent block, int64_t index);
reference_block matrix_block(const matrix *m, const reference_spec *r, int64_t block);

/* Does or undoes the type's rotation, if it has one. */
void matrix_rotate(const spec *type, extent shape, double *values);

/* What a cast sees: rotated values, with room for a copy of them and of their draws. */
typedef struct cast_source {
    const double *values;
    bool is_wide;
    uint64_t seed;
    double *block_values;
    uint32_t *block_randoms;
} cast_source;

/* Fills in one part, from those that it depends on. Where the choice among peaks is free, it takes
 * the scale in `preferred`, if that is set and is among the choices. */
void matrix_choose(matrix *m, part which, const cast_source *from, const uint64_t *preferred);
/* Fills in some of the codes. If the scales were chosen, a NaN scale gives codes of 0. */
void matrix_encode_range(matrix *m, const cast_source *from, bool chose_scales, int64_t first,
                         int64_t end);

#endif
