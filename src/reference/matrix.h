/* Whole tensors as plain arrays of codes, on the reference's arithmetic. Whatever takes an arena
 * runs under its guard. */
#ifndef FPJIT_REFERENCE_MATRIX_H
#define FPJIT_REFERENCE_MATRIX_H

#include "ir/graph.h"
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

static inline size_t count_of(extent shape)
{
    return (size_t)(shape.rows * shape.columns);
}

/* An axis of one entry spreads. */
static inline size_t place_in(extent own, extent shape, size_t index)
{
    int64_t row = (int64_t)index / shape.columns, column = (int64_t)index % shape.columns;
    return (size_t)(row % own.rows * own.columns + column % own.columns);
}

extent matrix_part_shape(const matrix *m, part which);
int64_t block_at(extent shape, extent block, int64_t index);
reference_block matrix_block(const matrix *m, const reference_spec *r, int64_t block);
/* Copies one block's values, and returns how much of it is there. */
extent matrix_gather(const double *values, extent shape, extent block, int64_t index,
                     double *gathered);

/* All its codes are 0. */
matrix matrix_allocate(const spec *type, extent shape, arena *memory);
matrix matrix_turn(const matrix *m, arena *memory);
/* Does or undoes the type's rotation, if it has one. */
void matrix_rotate(const spec *type, extent shape, double *values);
/* Before any rotation is undone. `in_f64` multiplies by the scales as an f64 destination does. */
double *matrix_decode_stored(const matrix *m, bool in_f64, arena *memory);
double *matrix_decode(const matrix *m, bool in_f64, arena *memory);

/* What a cast sees: rotated values, with room for one block's work. */
typedef struct cast_source {
    const double *values;
    bool is_wide;
    uint64_t seed;
    double *block_values, *block_terms;
    const double *importance; /* NULL, or for each value. */
} cast_source;

cast_source cast_source_of(const double *values, extent shape, const spec *type, bool is_wide,
                           uint64_t seed, arena *memory);
/* An axis of one entry spreads. */
void cast_source_weigh(cast_source *from, const matrix *importance, extent shape, const spec *type,
                       arena *memory);
/* Fills in one part, from those that it depends on. */
void matrix_choose(matrix *m, part which, const cast_source *from);
/* The same for all that it has, but the codes. */
void matrix_choose_all(matrix *m, const cast_source *from);
/* Fills in some of the codes. If the scales were chosen, a NaN scale gives codes of 0. */
void matrix_encode_range(matrix *m, const cast_source *from, bool chose_scales, int64_t first,
                         int64_t end);
/* The whole cast, to any spec. */
matrix matrix_cast(const double *values, extent shape, const spec *type, uint64_t seed,
                   arena *memory);

/* ---- Graphs ---- */

/* Of any public op but a product, an input and a parameter. `values` has those of earlier nodes. */
matrix interpret_node(const fpjit_graph *graph, const node *n, const matrix *values, uint64_t seed,
                      arena *memory);
/* A written format's two programs. */
double *interpret_decoder(const matrix *m, arena *memory);
matrix interpret_encoder(const cast_source *from, extent shape, const spec *type, arena *memory);

#endif
