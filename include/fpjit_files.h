/* Checkpoints, and tensors in .safetensors, GGUF and .npy files, as the fpjit command reads and
 * writes them.
 *
 * It is a library of its own, libfpjit-files, with the conventions of fpjit.h. After
 * FPJIT_ERROR_SYSTEM, errno holds the cause. */
#ifndef FPJIT_FILES_H
#define FPJIT_FILES_H

#include "fpjit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The kind of layer whose weight a tensor is, which says where the layer's inputs lie. */
typedef enum fpjit_layer {
    FPJIT_LAYER_UNKNOWN = 0,                /* It is then told from names and shapes. */
    FPJIT_LAYER_LINEAR = 1,                 /* [..., outputs, inputs] */
    FPJIT_LAYER_TRANSPOSED = 2,             /* [..., inputs, outputs], as in GPT-2 and Flax. */
    FPJIT_LAYER_CONVOLUTION = 3,            /* [outputs, inputs, kernel...] */
    FPJIT_LAYER_TRANSPOSED_CONVOLUTION = 4, /* [inputs, outputs, kernel...] */
    FPJIT_LAYER_EMBEDDING = 5,
    FPJIT_LAYER_OTHER = 6
} fpjit_layer;

/* One tensor of a file. */
typedef struct fpjit_file_entry { /* NOLINT(clang-analyzer-optin.performance.Padding) */
    size_t size;
    const char *name; /* UTF-8. The tensor of a .npy file is "array". */
    /* 0 to 64. A row of the tensor is the last dimension. In a quantized one it may be the last
     * several, as a convolution's inputs and kernel are. */
    int rank;
    const int64_t *shape;
    /* An ordinary tensor's type as safetensors names it, such as "F32", "F8_E4M3" or "BOOL". NULL
     * for a quantized tensor, whose spec the file records. */
    const char *dtype;
    /* Its spec is NULL if no kernel reads the dtype, and `codes` holds the elements all the same.
     * In saving, any ordinary tensor may leave it NULL. */
    const fpjit_tensor *tensor;
    /* In reading: the name of what looks like another tool's scales for these bare codes, or NULL.
     * No config says how they apply, so the tensor's values lack them. */
    const char *foreign_scales;
    fpjit_layer layer; /* A sweep, fpjit_classify and other tools' layouts read it. */
} fpjit_file_entry;

/* What a tensor is to its model. Only weights are rounded by default. */
typedef enum fpjit_role {
    FPJIT_ROLE_WEIGHT = 0,
    FPJIT_ROLE_EMBEDDING = 1,
    FPJIT_ROLE_HEAD = 2,
    FPJIT_ROLE_ROUTER = 3,
    FPJIT_ROLE_ADAPTER = 4,
    FPJIT_ROLE_MASK = 5,
    FPJIT_ROLE_VECTOR = 6,
    FPJIT_ROLE_FOREIGN = 7, /* Part of a layer whose codes no config describes. */
    FPJIT_ROLE_OTHER = 8
} fpjit_role;

/* Fills in a role and a layer for each entry of a model, by the rule of `fpjit quantize`. It reads
 * names, shapes, dtypes and the layers that are known, so an entry's tensor may be NULL. */
FPJIT_API fpjit_status fpjit_classify(const fpjit_file_entry *entries, size_t count,
                                      fpjit_role *roles, fpjit_layer *layers, fpjit_error *error);

/* ---- Reading ---- */

/* An open file may be shared between threads. */
typedef struct fpjit_file fpjit_file;

typedef struct fpjit_open_options {
    size_t size;
    /* The format of a .npy file of raw bytes, as NumPy saves the types of ml_dtypes. Without it,
     * such a file is FPJIT_ERROR_SPEC. Other files ignore it. */
    const fpjit_spec *raw_spec;
    /* For the kernels that rearrange another tool's codes. It must outlast the file. Default: one
     * of the file's own. */
    fpjit_context *context;
    /* Gives other tools' codes and scales as the tensors that they are stored in, whatever a config
     * says. A GGUF file's blocks are then bytes. */
    int64_t is_raw;
} fpjit_open_options;

typedef struct fpjit_file_info {
    size_t size;
    size_t entry_count;
    const char *metadata; /* The user's own, as the text of a JSON object. */
    const char *layout;   /* "gguf", the method that its config names, or NULL. */
} fpjit_file_info;

/* Maps the file, whose kind is told from its contents, or the model in a folder. Each layer that
 * another tool quantized is one entry, under the name and in the shape of the weight that it was.
 */
FPJIT_API fpjit_status fpjit_file_open(const char *path, const fpjit_open_options *options,
                                       fpjit_file **file, fpjit_error *error);
FPJIT_API void fpjit_file_close(fpjit_file *file);

/* All that these point to lives until the file is closed, and may only be read. Tensors are dense,
 * but for a raw .npy file, whose codes are strided. fpjit_tensor_clone makes one that lasts.
 * Codes in another order than ours are rearranged into the file's own memory when they are first
 * asked for. */
FPJIT_API fpjit_status fpjit_file_describe(const fpjit_file *file, fpjit_file_info *info,
                                           fpjit_error *error);
FPJIT_API fpjit_status fpjit_file_entry_at(const fpjit_file *file, size_t index,
                                           fpjit_file_entry *entry, fpjit_error *error);
/* FPJIT_ERROR_NOT_FOUND if there is none. */
FPJIT_API fpjit_status fpjit_file_entry_named(const fpjit_file *file, const char *name,
                                              fpjit_file_entry *entry, fpjit_error *error);

/* A setting of the model as text, or NULL if it has none of that name. It is from a GGUF file's
 * metadata, or else from the config.json beside the tensors, where dots lead into objects. A string
 * comes without its quotes, and anything else as JSON. */
FPJIT_API const char *fpjit_file_setting(const fpjit_file *file, const char *name);

/* These two go through a large model in little memory. The first rearranges nothing, so the planes
 * of its tensor have sizes but may have no data. The second fills planes of those sizes, in the
 * host's memory. It fails as fpjit_file_read does if the file was cut short. */
FPJIT_API fpjit_status fpjit_file_peek(const fpjit_file *file, size_t index,
                                       fpjit_file_entry *entry, fpjit_error *error);
FPJIT_API fpjit_status fpjit_file_copy(const fpjit_file *file, size_t index, const fpjit_tensor *to,
                                       fpjit_error *error);

/* Copies bytes of an entry's plane to the host's memory. If the file was cut short since it was
 * opened, this is FPJIT_ERROR_FILE, where reading the plane in place would raise SIGBUS. */
FPJIT_API fpjit_status fpjit_file_read(const fpjit_file *file, const void *from, size_t bytes,
                                       void *to, fpjit_error *error);

/* ---- Writing ---- */

typedef struct fpjit_save_options {
    size_t size;
    const char *metadata; /* The text of a JSON object whose values are strings. */
    fpjit_stream stream;  /* Tensors on a GPU are copied after this stream's earlier work. */
    /* "fpjit", "compressed-tensors" or "gguf". Default: "gguf" for a .gguf file, and else "fpjit".
     */
    const char *layout;
    /* The path of a checkpoint. A folder gets its config, tokenizer and other files, and a GGUF
     * file, which needs one, its metadata. */
    const char *like;
    /* For a folder's config: the spec that quantized layers round their inputs to, or "none".
     * Default: that of `like`. */
    const char *activations;
    uint64_t shard_bytes;   /* The most for one of a folder's shards. Default: 5 GB. */
    fpjit_context *context; /* For the kernels that rearrange codes. Default: a new one. */
    fpjit_log *note;        /* Hears of what is left out. */
    void *user;
} fpjit_save_options;

/* Writes a .safetensors or .gguf file, a model's folder, or one ordinary tensor to a .npy file. A
 * folder's path ends in a slash, unless it exists or a layout is named. It must be new or empty.
 *
 * Tensors may have any layout and device, and may be views of the file that is replaced. No value
 * changes: a tensor that the layout cannot hold is refused. The output appears in one step once it
 * is on disk, and a failure leaves an old one as it was. A symbolic link to a file is replaced, and
 * what it pointed to is not. */
FPJIT_API fpjit_status fpjit_file_save(const char *path, const fpjit_file_entry *entries,
                                       size_t count, const fpjit_save_options *options,
                                       fpjit_error *error);
/* The same for all of a checkpoint, one tensor at a time. The input is also its `like`. */
FPJIT_API fpjit_status fpjit_file_convert(const char *input, const char *output,
                                          const fpjit_save_options *options, fpjit_error *error);
/* Whether a layout can hold a linear layer's weight in that spec. If not, the message names the
 * nearest spec that it can. */
FPJIT_API fpjit_status fpjit_layout_check(const char *layout, const fpjit_spec *spec, int64_t rows,
                                          int64_t columns, fpjit_error *error);

#ifdef __cplusplus
}
#endif

#endif
