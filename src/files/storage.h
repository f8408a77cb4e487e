/* Where the planes of a tensor lie in another tool's file, and how their bits are ordered there. */
#ifndef FPJIT_FILES_STORAGE_H
#define FPJIT_FILES_STORAGE_H

#include "files/tensor_file.h"

/* How a stored plane differs from a dense one of ours that has a row for each output. In any of
 * them, entries form streams, lowest bit first, which are padded to whole words of the dtype. */
typedef struct plane_rule {
    const char *ending;    /* Of its tensor's name. */
    const char *dtypes;    /* That it may have, between spaces. NULL is any. */
    const char *order;     /* A digit for each entry of a group: its place there. */
    bool runs_down;        /* Each stream is a column, not a row. */
    bool has_turned_words; /* The matrix of the streams' words is transposed. */
    bool is_offset;        /* A signed integer is stored with half its range added. */
    bool is_narrow;        /* A zero point has only the bits of a code. */
    bool is_less_one;
    bool is_flat;   /* One stream holds all rows, and blocks run on from one row to the next. */
    bool is_shaped; /* Its tensor's shape is other than that of its matrix. */
} plane_rule;

typedef struct stored_plane {
    plane_rule rule;
    mapping bytes;
    int word_bits;
    int64_t matrices; /* 1 if all of a stack share it. */
    part_grid grid;   /* Of one matrix. */
    int64_t block_rows, block_columns;
    int64_t tile_rows, tile_bytes; /* If set, it is stored tile by tile. */
} stored_plane;

/* Scales of scales that no spec can hold. They are multiplied out into f32 scales. */
typedef struct second_level {
    mapping factors; /* An f32 for each run of scales. */
    int64_t run;
    const char *codes; /* The spec of the first level. */
    bool divides;
    float offset;
} second_level;

typedef struct ggml_type ggml_type;

struct tensor_storage {
    const ggml_type *blocks;           /* In a GGUF file, where the first plane holds all. */
    int64_t matrices, rows, columns;   /* With a row for each output. */
    int64_t block_rows, block_columns; /* Of the spec's scales, which may repeat stored ones. */
    bool is_turned;                    /* The tensor has a row for each input. */
    mapping groups;                    /* If set, an I32 for each column says which scale it has. */
    second_level second;
    size_t stored_bytes;
    bool lies_dense; /* All its planes do, so the tensor is a view of the file. */
    void *loaded;    /* From malloc. */
    stored_plane planes[];
};

/* Whether its view has no data until it is loaded. */
static inline bool tensor_is_scattered(const named_tensor *t)
{
    return t->storage && t->spec && !t->storage->lies_dense;
}

/* Whether the stored bytes are the dense plane already. */
bool plane_lies_dense(const named_tensor *t, part p);
bool plane_gather(const tensor_file *file, const named_tensor *t, part p, fpjit_context *context,
                  uint8_t *to, fpjit_error *error);
/* The other way, for one matrix. `bits` is the width of an entry of the dense plane. */
bool plane_scatter(const stored_plane *stored, const uint8_t *from, int bits, bool is_signed,
                   fpjit_context *context, fpjit_error *error);
/* The sides of a stored matrix, in words. */
void stored_sides(const stored_plane *stored, int64_t *rows, int64_t *columns);

/* Runs IR text on dense tensors. Their specs are the program's own. */
bool run_program(fpjit_context *context, const char *text, fpjit_tensor *inputs, size_t count,
                 fpjit_tensor *output, const float *parameter, fpjit_error *error);

static inline fpjit_tensor matrix_at(const void *data, int64_t rows, int64_t columns, int bits)
{
    fpjit_plane codes = {(void *)data, (size_t)(rows * ((columns * bits + 7) / 8))};
    return (fpjit_tensor){sizeof(fpjit_tensor), NULL, rows, columns, codes};
}

#endif
