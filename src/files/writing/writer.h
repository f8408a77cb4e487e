/* Writes a checkpoint tensor by tensor, in any container and layout. Nothing appears until all of
 * it is on disk. */
#ifndef FPJIT_FILES_WRITING_WRITER_H
#define FPJIT_FILES_WRITING_WRITER_H

#include "files/storage.h"

typedef enum container { INTO_SAFETENSORS, INTO_NPY, INTO_GGUF, INTO_FOLDER } container;

typedef struct destination {
    const char *path;
    const char *layout;      /* NULL leaves it to the path. */
    const tensor_file *like; /* Its config and other files, or its GGUF metadata, are kept. */
    const json_t *metadata;
    const char *activations; /* For a folder's config. */
    const char *dtype;       /* Likewise, as PyTorch names it. */
    uint64_t shard_bytes;
    bool may_invert; /* A tensor scale may become a divisor that rounds otherwise. */
    fpjit_context *context;
    fpjit_log *note;
    void *user;
    container container; /* These two come from destination_settle. */
    bool is_compressed;
} destination;

bool check_layout_name(const char *name, fpjit_error *error);
/* Call it once the input is open, and before any long work. */
bool destination_settle(destination *to, fpjit_error *error);
/* Whether it can hold a tensor of this spec, shape and layer. If not, the message names the nearest
 * spec that it can. */
bool destination_holds(const destination *to, const named_tensor *t, fpjit_error *error);
void destination_note(const destination *to, const char *pattern, ...) PRINTF_LIKE(2, 3);
/* Whether a tensor of the input serves only a rounding that the output's config will not have. */
bool destination_drops(const destination *to, const named_tensor *t);

typedef struct writer {
    destination to;
    named_tensor *tensors; /* The caller's. Each needs a name, a shape, and a spec or a dtype. */
    size_t count;
    output_file *files;
    size_t file_count;
    size_t *homes;        /* Each tensor's file. */
    named_tensor *stored; /* In another tool's layout: the tensors that each one becomes. */
    uint8_t *staged;      /* The planes in hand, if they cannot be made in place. */
    json_t *config, *strings;
    json_t *fused; /* By fused layer: the first of its weights, and their tensor scale. */
    size_t inverted;
} writer;

/* Close it even if this fails. */
bool writer_open(writer *w, const destination *to, named_tensor *tensors, size_t count,
                 fpjit_error *error);
/* Between these two, the tensor's view has dense planes to fill, which start as zeros. */
bool writer_begin(writer *w, size_t index, fpjit_error *error);
bool writer_finish(writer *w, size_t index, fpjit_error *error);
bool writer_commit(writer *w, fpjit_error *error);
size_t writer_bytes(const writer *w);
void writer_close(writer *w);

/* What a tensor of an input is as a result, if it is not to change. */
named_tensor result_as_it_is(const named_tensor *t);
/* Fills a result that was begun with the very codes of its source. */
bool writer_copy(writer *w, size_t index, const tensor_file *input, named_tensor *source,
                 fpjit_error *error);
/* The same values in another layout. */
bool checkpoint_convert(tensor_file *input, const destination *to, size_t *bytes,
                        fpjit_error *error);

/* The key of the layer that servers fuse this weight into, or NULL. The caller owns it. */
json_t *fused_layer_of(const char *name);
/* Whether a spec has a tensor scale that those must share. */
bool shares_tensor_scale(const destination *to, const fpjit_spec *spec);

/* ---- For the writer's own files ---- */

/* A tensor in compressed-tensors becomes up to so many. */
enum { MOST_STORED = 4 };

bool compressed_holds(const destination *to, const named_tensor *t, fpjit_error *error);
/* Describes the stored tensors, of which unused ones have no name, and the config. */
bool compressed_plan(writer *w, fpjit_error *error);
bool compressed_store(writer *w, size_t index, fpjit_error *error);

bool gguf_holds(const named_tensor *t, fpjit_error *error);
bool gguf_create(writer *w, fpjit_error *error);
bool gguf_store(writer *w, size_t index, fpjit_error *error);

bool folder_check(const destination *to, fpjit_error *error);
/* A path in the folder's parent, for a file that has no name yet. From malloc. */
char *folder_waiting_path(const destination *to, fpjit_error *error);
bool folder_commit(writer *w, fpjit_error *error);
/* Copies what the input's folder has beside its weights and its config. */
bool folder_copy_others(const destination *to, const char *folder, fpjit_error *error);
/* Prints the input's config with the writer's own in it. The argument is the writer. */
text_printer print_config;

#endif
