/* Tensors in .safetensors, GGUF and .npy files. docs/files.md gives the layout of a quantized file.
 *
 * Files are mapped, and kernels read and write the mappings, so only a tensor whose bits must
 * move passes through the heap. */
#ifndef FPJIT_FILES_TENSOR_FILE_H
#define FPJIT_FILES_TENSOR_FILE_H

#include "base/error.h"
#include "fpjit_files.h"

#include <jansson.h>
#include <stdio.h>

/* Ends some work with JSON: false if Jansson ran out of memory in it, and otherwise `done`. */
bool json_had_memory(bool done, fpjit_error *error);

typedef struct dtype {
    const char *name;  /* In safetensors. */
    const char *numpy; /* Without the byte order, or NULL. */
    const char *spec;  /* NULL if no kernel reads it. */
    int bits;
    bool is_float;
} dtype;

/* Each returns NULL if there is none. */
const dtype *dtype_named(const char *name);
const dtype *dtype_of_numpy(const char *numpy);
/* Only the types that every reader of these files has: f16 and wider, and the integers. */
const dtype *dtype_of_spec(const fpjit_spec *spec);

fpjit_spec_info spec_info(const fpjit_spec *spec);
/* Whether a code alone gives a value: there is no block, rotation or definition. */
bool spec_is_plain(const fpjit_spec *spec);
/* Whether it has values that are not f32s. */
bool spec_is_wide(const fpjit_spec *spec);
bool check_rotation_fits(const fpjit_spec *spec, int64_t rows, int64_t columns, fpjit_error *error);

/* The safetensors library has the same limit on a header's bytes. */
enum { MOST_DIMENSIONS = 64, LONGEST_HEADER = 100000000 };

typedef struct shape {
    int rank;
    int64_t sizes[MOST_DIMENSIONS];
} shape;

/* Folds the leading dimensions into rows. Fails if the elements cannot be counted in 53 bits. */
bool shape_fold(const shape *s, int64_t *rows, int64_t *columns, fpjit_error *error);

json_t *shape_json(const shape *s);
bool shape_read(const json_t *sizes, shape *out, fpjit_error *error);

typedef struct mapping {
    uint8_t *data;
    size_t bytes;
} mapping;

/* A written format has its own planes at these indexes, and may have more. */
typedef enum part {
    PART_CODES,
    PART_SCALES,
    PART_ZEROS,
    PART_TENSOR_SCALE,
    PART_COUNT = FPJIT_MOST_PLANES
} part;
typedef unsigned part_set;
#define PART_BIT(p) (1U << (p))

enum { ROLE_COUNT = FPJIT_ROLE_OTHER + 1 };

typedef struct tensor_storage tensor_storage;

/* Its part in a layer whose codes fpjit cannot decode. */
typedef enum foreign_part { NOT_FOREIGN, FOREIGN_CODES, FOREIGN_COMPANION } foreign_part;

typedef struct named_tensor {
    const char *name;
    shape shape;
    const dtype *dtype; /* Of the file's own entry. NULL where only `spec` can describe it. */
    bool is_quantized;  /* The file records its spec. */
    fpjit_spec *spec;   /* Owned by the file, when read. NULL if no kernel can read it. */
    part_set parts;     /* Any that it has although its spec does not need them. */
    fpjit_tensor view;  /* With no spec, `codes` still holds the bytes. */
    fpjit_plane entry;  /* When read: the codes as a safetensors file holds them. */
    int64_t columns;    /* Of the view, if a row is several dimensions. Otherwise 0. */
    foreign_part foreign;
    const char *partner; /* The name of a companion of such codes, or of a companion's codes. */
    fpjit_role role;     /* These two come from roles_assign. */
    fpjit_layer layer;
    tensor_storage *storage; /* The file's. It is set if the tensor is in another tool's layout. */
    /* While layers are found: the name that it will have, or that it is now part of another. */
    const char *later_name;
    bool is_absorbed;
} named_tensor;

/* Whether it holds real numbers, as opposed to indexes, masks and the like. */
bool tensor_is_real(const named_tensor *t);

/* Whether its codes would have the same values under that spec. The text may be NULL. */
bool tensor_decodes_like(const named_tensor *t, const fpjit_spec *spec);
bool tensor_decodes_as(const named_tensor *t, const char *text);
bool element_is(const char *element, const char *wanted);

/* ---- A tensor's planes ---- */

typedef struct part_grid {
    int64_t rows, columns;
    int bits; /* Of an entry. 0 if the tensor has no such part. */
} part_grid;

/* The name is its key in a file's record, and the end of its tensor's name. With a NULL spec, or
 * for a plane that a built-in spec lacks, that is all there is. */
fpjit_plane_info plane_info(const fpjit_spec *spec, part p);
fpjit_plane *part_plane(const fpjit_tensor *tensor, part p);
part_set parts_allowed(const fpjit_spec *spec);
part_set parts_needed(const fpjit_spec *spec);
part_set parts_carried(const fpjit_tensor *tensor);
part_grid part_grid_of(const named_tensor *t, part p);
/* Of all planes. */
size_t tensor_bytes(const fpjit_tensor *tensor);
size_t tensor_stored_bytes(const named_tensor *t);
/* Points the planes into `memory`, unless that is NULL. Returns how many bytes it needs. */
size_t planes_place(fpjit_tensor *view, uint8_t *memory);

/* ---- Reading ---- */

typedef struct name_index {
    const named_tensor **tensors; /* Sorted by name. */
    size_t count;
} name_index;

/* Those that start with `length` letters of `start`, and then `more`. It shares the index's memory.
 */
name_index names_starting_with(name_index index, const char *start, size_t length,
                               const char *more);

enum { KNOWN_SPECS = 16 };

typedef struct tensor_file {
    const char *path;
    mapping contents;
    int descriptor; /* Open as long as `contents` is mapped. */
    named_tensor *tensors;
    size_t count;
    name_index by_name;
    json_t *metadata; /* The user's own entries, or NULL. */
    json_t *header;
    mapping *copies; /* Of tensors that had to be rearranged. */
    size_t copy_count;
    struct tensor_file *shards; /* Of a sharded checkpoint. Each owns its path. */
    size_t shard_count;
    char *index_path;    /* If it was found in a folder. */
    bool is_one_shard;   /* It was opened alone, but is part of a checkpoint. */
    json_t *shard_index; /* Of that checkpoint, if one lies beside it. */
    bool lacks_raw_spec; /* That is why it did not open. */
    bool is_model;       /* It is all of the model that its folder holds. */
    bool is_raw;         /* Other tools' tensors are left as they are stored. */
    const char *layout;  /* The method that its config names, LAYOUT_GGUF, or NULL. */
    /* The spec that all its layers' inputs round to, or else whether they or the KV cache round in
     * some way that no spec tells. */
    const char *activations;
    bool rounds_more;
    struct known_spec {
        char *text;
        fpjit_spec *spec;
    } known_specs[KNOWN_SPECS];
    size_t specs_so_far;
    json_t *strings;  /* That live as long as the file. */
    mapping pairs;    /* From malloc: a GGUF file's header. */
    size_t alignment; /* Of its data. */
} tensor_file;

#define LAYOUT_OWN "fpjit"
#define LAYOUT_COMPRESSED "compressed-tensors"
#define LAYOUT_GGUF "gguf"

static inline bool tensor_file_is_gguf(const tensor_file *file)
{
    return file->layout && strcmp(file->layout, LAYOUT_GGUF) == 0;
}

/* `raw_spec` names the format of a .npy file that does not say, and may be NULL. The kind of file
 * is told from its contents. A folder or an index gives the tensors of all its shards. Close the
 * file even if this fails. */
bool tensor_file_open(tensor_file *file, const char *path, const char *raw_spec,
                      fpjit_error *error);
bool tensor_file_open_raw(tensor_file *file, const char *path, const char *raw_spec,
                          fpjit_error *error);
void tensor_file_close(tensor_file *file);
/* Takes the reference to a string, which may be NULL for lack of memory. */
const char *tensor_file_keep(tensor_file *file, json_t *text, fpjit_error *error);
/* For the end of a message about something that is missing. */
const char *shard_advice(const tensor_file *file);
/* These borrow the entries' names and tensors. A view's size is 0 if its entry has none. */
bool tensor_of_entry(const fpjit_file_entry *entries, size_t index, named_tensor *t,
                     fpjit_error *error);
bool tensor_file_of_entries(tensor_file *file, const fpjit_file_entry *entries, size_t count,
                            fpjit_error *error);
/* Lookups need this. tensor_file_open does it. */
bool tensor_file_index(tensor_file *file, fpjit_error *error);
const named_tensor *tensor_file_find(const tensor_file *file, const char *name);
/* The name is `length` letters of `start`, and then `rest`. */
const named_tensor *tensor_file_find_in(const tensor_file *file, const char *start, size_t length,
                                        const char *rest);
/* By a shell pattern, or letter for letter. */
bool name_matches(const char *pattern, const char *name);
bool tensor_file_has_match(const tensor_file *file, const char *pattern);
size_t tensor_file_bytes(const tensor_file *file);
/* Lets the system take back a tensor's pages. One that lies outside the file is left alone. */
void tensor_file_release(const tensor_file *file, const fpjit_tensor *tensor);
void mapping_release(mapping whole, const fpjit_tensor *tensor);

/* Copies bytes that may lie in the file's mappings. A file that was cut short is then an error,
 * where a kernel would get a signal. */
bool tensor_file_read(const tensor_file *file, const void *from, size_t bytes, void *to,
                      fpjit_error *error);

/* Copies a tensor into dense planes, with no risk of a signal. */
bool tensor_file_copy(const tensor_file *file, const named_tensor *t, fpjit_context *context,
                      const fpjit_tensor *to, fpjit_error *error);
/* Between these two, the tensor's view has its data. */
bool tensor_file_load(const tensor_file *file, named_tensor *t, fpjit_context *context,
                      fpjit_error *error);
void tensor_file_unload(const tensor_file *file, named_tensor *t);

/* Makes one tensor of each layer that the config beside the file describes. */
bool layers_read(tensor_file *file, fpjit_error *error);
/* Sets each tensor's `foreign` and `partner`. tensor_file_index does it. */
bool foreign_layers_find(tensor_file *file, fpjit_error *error);
/* Whether it is another tool's FP8 or FP4 codes, which alone would give wrong numbers. */
bool lacks_its_scales(const named_tensor *t);
bool check_decodable(const named_tensor *t, fpjit_error *error);

/* Reads a file of text, or standard input for "-". The caller frees the result. */
char *text_file_read(const char *path, size_t *length, fpjit_error *error);
/* The same, parsed. NULL if it is not a JSON object. */
json_t *json_file_read(const char *path, fpjit_error *error);
/* `parsed` gets NULL if there is no such file. */
bool json_beside(const tensor_file *file, const char *name, json_t **parsed, fpjit_error *error);
/* Python's json module writes Infinity and NaN, and configs hold them. Each becomes a zero. */
void blank_out_not_finite(char *text, size_t length);

/* What config.json beside the file says. With none, it is all zeros. */
typedef struct model_config {
    char type[64];
    double vocabulary;
} model_config;

/* An object of strings, as fpjit_file_setting gives them. Release it even after a failure. */
bool model_settings_read(const tensor_file *file, json_t **settings, fpjit_error *error);
bool model_config_read(const tensor_file *file, model_config *config, fpjit_error *error);

/* ---- A model's folder ---- */

/* The path of `name` in the folder that `path` is, or else is in. NULL for lack of memory. */
char *path_beside(const char *path, const char *name);
const char *file_name_of(const char *path);

/* A name such as model-00001-of-00003.safetensors. */
typedef struct shard_name {
    const char *name;
    size_t stem_length; /* Before the separator and the number. */
    unsigned long long count;
    const char *ending; /* After the count. NULL if the name has no such numbers. */
} shard_name;

shard_name shard_name_parse(const char *name);
bool shards_belong_together(shard_name a, shard_name b);
/* Whether a loader takes a file of that name for the whole model. */
bool is_model_name(const char *name);
bool is_index_name(const char *name);
bool index_has_shard(const json_t *index, const char *name);
/* Sets `is_one_shard` and `shard_index`. */
bool find_own_checkpoint(tensor_file *file, fpjit_error *error);

/* For the readers. */
bool shard_open(tensor_file *file, const char *path, bool is_raw, fpjit_error *error);
bool check_no_overlap(const tensor_file *file, fpjit_error *error);
bool check_names_differ(name_index sorted, fpjit_error *error);
bool checkpoint_read_folder(tensor_file *file, fpjit_error *error);
bool checkpoint_read_index(tensor_file *file, const char *path, fpjit_error *error);
/* The names are of files in the folder that `file` is. This sorts them. */
bool checkpoint_read_shards(tensor_file *file, const char **names, size_t count,
                            fpjit_error *error);
bool safetensors_read(tensor_file *file, fpjit_error *error);
bool npy_read(tensor_file *file, const char *raw_spec, fpjit_error *error);
/* As fpjit_spec_parse, but most tensors of a file have a spec that an earlier one had. */
bool tensor_file_spec(tensor_file *file, const char *text, fpjit_spec **spec, fpjit_error *error);
bool tensor_attach(tensor_file *file, named_tensor *t, const char *spec, void *data, size_t bytes,
                   fpjit_error *error);
/* Memory backed by a temporary file, which lives as long as `file`. */
uint8_t *tensor_file_scratch(tensor_file *file, size_t bytes, fpjit_error *error);

/* ---- Writing ---- */

/* A file that gets its name only when it is complete. */
typedef struct output_file {
    char *path, *temporary_path;
    int descriptor;
    bool is_nameless, is_in_memory, is_synced;
    mapping contents;
} output_file;

bool output_create(output_file *out, const char *path, size_t bytes, fpjit_error *error);
/* Gives back the pages of a tensor that is complete. */
void output_release(const output_file *out, const fpjit_tensor *tensor);
/* The first puts it on disk. The second does too, and gives it its name. */
bool output_sync(output_file *out, fpjit_error *error);
bool output_commit(output_file *out, fpjit_error *error);
/* Discards the file unless it was committed. */
void output_close(output_file *out);
/* For signal handlers: removes the temporary files that have names. */
void outputs_abandon(void);
bool check_not_same_file(const char *output_path, const char *input_path, fpjit_error *error);

typedef enum output_kind { OUTPUT_QUANTIZED, OUTPUT_DECODED, OUTPUT_OTHER } output_kind;

/* Fails if the output would replace a part of the input's checkpoint, hide that from a loader, or
 * replace a file beside it that no command of this kind wrote. */
bool check_output_is_harmless(const char *path, output_kind kind, const tensor_file *input,
                              fpjit_error *error);
/* A whole file of text, from a function that prints it. */
typedef bool text_printer(FILE *stream, const void *argument, fpjit_error *error);
bool output_print(const char *path, text_printer *print, const void *argument, fpjit_error *error);
/* The text is from malloc, or NULL after a failure. */
bool print_to_memory(char **text, text_printer *print, const void *argument, fpjit_error *error);
/* So that long work need not fail at its end. */
bool check_can_create(const char *path, fpjit_error *error);
/* Whether two outputs would be one file, which need not exist yet. */
bool paths_lead_together(const char *first, const char *second);
char *path_resolve(const char *path);
bool are_same_file(const char *first, const char *second);
bool sync_directory_of(const char *path);
bool path_ends_in(const char *path, const char *ending);
bool path_is_npy(const char *path);

/* Each tensor needs its name, its shape, and a spec or else a dtype. These create the file and
 * point each tensor's view into it. */
bool safetensors_create(output_file *out, const char *path, named_tensor *tensors, size_t count,
                        const json_t *metadata, fpjit_error *error);
bool npy_create(output_file *out, const char *path, named_tensor *tensor, fpjit_error *error);
/* Sets the view's shape and sizes. */
bool tensor_measure(named_tensor *t, fpjit_error *error);

/* Of the config in a folder of quantized files. save_pretrained's is 1. */
enum { FOLDER_VERSION = 2 };

#define MANIFEST_KEY "fpjit.tensors"
#define VERSION_KEY "fpjit.version"
#define DEFINITIONS_KEY "fpjit.formats"
#define FORMAT_VERSION "2"
#define FORMAT_VERSION_WITH_DEFINITIONS "3"

#endif
