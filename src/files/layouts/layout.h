/* Other tools' quantized layers in safetensors files. A checkpoint's config names a method, the
 * method's packings say which tensors make a layer, and its `describe` says what they mean. */
#ifndef FPJIT_FILES_LAYOUTS_LAYOUT_H
#define FPJIT_FILES_LAYOUTS_LAYOUT_H

#include "files/names.h"
#include "files/storage.h"

#define FLOAT_DTYPES " F32 F16 BF16 "
#define SCALE_DTYPES " F32 F16 BF16 F8_E4M3 F8_E8M0 U8 "

/* A layer's tensors have names that start with one stem. The layer is found by its first two. */
typedef struct packing {
    plane_rule planes[PART_COUNT]; /* In the order of the spec's planes. */
    const char *weight;            /* The stem and this name the result. NULL adds nothing. */
    const char *groups;            /* The ending of a list with each column's group. */
    bool turns_conv1d;             /* GPT-2's layers are stored with a row for each output. */
} packing;

typedef struct patterns patterns;

/* One layer, while it is read. */
typedef struct stored_layer {
    tensor_file *file;
    const json_t *config;
    json_t *notes; /* What the method's `prepare` found. */
    patterns **patterns;
    const char *name;   /* Of its weight. */
    const char *module; /* The same, without ".weight". */
    const named_tensor *codes;
    size_t stem_length;
    packing packing;
    size_t stored_bytes;
    bool has_no_layers; /* `prepare` may find that the config rounds no weight. */

    /* `describe` sets these. The spec is a format from formats/ with some planes declared anew,
     * or else an element whose scales have the type that they are stored in. */
    const char *format, *element;
    const char *spec; /* Or it is all of this. */
    char declarations[3][80];
    int bits;
    int64_t block_rows, block_columns;
    const char *byte_scales; /* What scales of the dtype U8 are. */
    bool has_zeros, has_tensor_scale, tensor_scale_divides;
    int64_t tile_rows[3], tile_bytes[3];
    second_level second;
    shape shape;     /* Of the result. Otherwise the codes' shape tells. */
    int64_t columns; /* As in a named_tensor. */
    bool is_turned;
} stored_layer;

typedef struct method {
    const char *const *names;  /* For "quant_method". */
    const packing *packings;   /* Up to one with no codes. */
    const char *const *scales; /* The endings of names that must belong to some layer. */
    /* Checks what holds for all layers, and sets the file's `activations`. It may be NULL. */
    bool (*prepare)(stored_layer *all, fpjit_error *error);
    bool (*describe)(stored_layer *l, fpjit_error *error);
} method;

extern const method compressed_tensors_method, modelopt_method, fp8_method, gpt_oss_method,
    gptq_method, bitsandbytes_method, mlx_method, packed_model_method;

/* Turns the layer's tensors into one, in the place of its codes. */
bool layer_attach(stored_layer *l, fpjit_error *error);

/* ---- For the methods ---- */

/* NULL if the file has no such tensor. `take` also makes it part of the layer. */
const named_tensor *layer_find(const stored_layer *l, const char *ending);
const named_tensor *layer_take(stored_layer *l, const char *ending);
/* Takes a small tensor and copies it out. It must have that dtype and size. */
bool layer_read(stored_layer *l, const char *ending, const char *dtype, void *to, size_t bytes,
                fpjit_error *error);
/* Takes it if it is there, and fails unless all of it is zero. */
bool layer_drop_zeros(stored_layer *l, const char *ending, fpjit_error *error);
/* From a shape with a row for each output. */
bool layer_set_shape(stored_layer *l, const shape *by_outputs, fpjit_error *error);
/* Sets the element and its bits. */
bool layer_set_integers(stored_layer *l, int64_t bits, bool is_signed, fpjit_error *error);
/* A group of -1 is a whole row. */
bool layer_set_group(stored_layer *l, int64_t group, fpjit_error *error);
/* From a list of two sizes. */
bool read_block(const json_t *sides, int64_t *rows, int64_t *columns, fpjit_error *error);
void layer_declare(stored_layer *l, part p, const char *pattern, ...) PRINTF_LIKE(3, 4);
/* The spec that a dtype's entries have as scales. */
const char *layer_scale_spec(const stored_layer *l, const named_tensor *scales);

/* These two give `otherwise` for a key that is absent or null. A value of another type gives 0 or
 * "?", which no method takes. */
int64_t config_integer(const json_t *config, const char *key, int64_t otherwise);
const char *config_text(const json_t *config, const char *key, const char *otherwise);

/* As Python's re.match does. */
bool pattern_matches(patterns **cache, const char *pattern, const char *name, bool *matches,
                     fpjit_error *error);
void patterns_free(patterns *cache);

/* ---- compressed-tensors, for its reader and its writer ---- */

typedef enum compressed_packing {
    PACKED_FLOATS,
    PACKED_INTEGERS,
    UNPACKED,
    TILES
} compressed_packing;
extern const packing compressed_packings[];

/* The arguments of a rounding of activations that needs no stored scales, or NULL. */
json_t *compressed_activations(const char *spec);

#endif
