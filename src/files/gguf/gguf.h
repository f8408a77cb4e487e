/* GGUF, llama.cpp's file: typed pairs of metadata, a table of tensors, and their aligned data. */
#ifndef FPJIT_FILES_GGUF_H
#define FPJIT_FILES_GGUF_H

#include "files/storage.h"

enum { GGUF_UINT32 = 4, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_USUAL_ALIGNMENT = 32 };

/* Some bits of each of a range of a plane's entries, and where a block has them. `step` neighbours
 * lie in neighbouring bytes, and the next `step` in the bits above those. */
typedef struct ggml_field {
    int plane, bits, offset, step;
    int lowest;       /* Of the entry's bits. */
    int first, count; /* Of the entries. A count of 0 is all. */
    int shift;        /* In each byte. */
    bool is_offset;   /* The entry's top bit is inverted. */
} ggml_field;

struct ggml_type {
    const char *name;
    uint32_t number, file_type;
    int values, bytes;       /* Of a block. */
    const char *dtype;       /* If it is an ordinary type. */
    const char *spec;        /* NULL if it is, or if fpjit cannot decode it. */
    const char *signed_twin; /* A built-in spec with the same values, from signed codes. */
    ggml_field fields[10];
};

/* Each returns NULL if there is none. */
const ggml_type *ggml_type_numbered(uint32_t number);
const ggml_type *ggml_type_of(const named_tensor *t);
/* Among those that fit rows of this length. */
const char *ggml_nearest(double bits_per_value, int64_t columns);

bool ggml_gather(const tensor_file *file, const named_tensor *t, fpjit_context *context,
                 const fpjit_tensor *to, fpjit_error *error);
bool ggml_scatter(const ggml_type *type, const named_tensor *t, fpjit_context *context,
                  uint8_t *blocks, fpjit_error *error);

/* The file's `header` then has the start and the end of each pair in `pairs`, by its key. */
bool gguf_read(tensor_file *file, fpjit_error *error);

#endif
