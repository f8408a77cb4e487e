/* libFuzzer targets for all that reads users' bytes. $FUZZ_READER names one. Whatever is accepted
 * must also hold together: it prints and parses back to itself, or its planes lie in its file. */
#include "readers.h"

#include "files/storage.h"
#include "os/disk_cache.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length);

static char *terminated(const char *data, size_t length)
{
    char *text = strndup(data, length);
    require(text);
    return text;
}

/* In the current directory, which the runner makes for this process. */
static void write_file(const char *path, const char *data, size_t length)
{
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    require(file >= 0 && write(file, data, length) == (ssize_t)length && close(file) == 0);
}

static void read_spec(const char *data, size_t length)
{
    char *text = terminated(data, length);
    fpjit_spec *spec = NULL, *again = NULL;
    if (fpjit_spec_parse(text, &spec, &(fpjit_error){0}) == FPJIT_OK)
        require(fpjit_spec_parse(fpjit_spec_text(spec), &again, NULL) == FPJIT_OK &&
                strcmp(fpjit_spec_text(spec), fpjit_spec_text(again)) == 0 &&
                spec_info(spec).largest > 0);
    fpjit_spec_free(spec);
    fpjit_spec_free(again);
    free(text);
}

static void read_ir(const char *data, size_t length)
{
    fpjit_graph *graph = NULL, *again = NULL;
    char *first = NULL, *second = NULL;
    if (fpjit_graph_parse(data, length, &graph, NULL) == FPJIT_OK)
        require(fpjit_graph_print(graph, &first, NULL) == FPJIT_OK &&
                fpjit_graph_parse(first, strlen(first), &again, NULL) == FPJIT_OK &&
                fpjit_graph_print(again, &second, NULL) == FPJIT_OK && strcmp(first, second) == 0);
    fpjit_free(first);
    fpjit_free(second);
    fpjit_graph_free(graph);
    fpjit_graph_free(again);
}

static bool lies_in(const fpjit_plane *plane, const mapping *m)
{
    uintptr_t skipped = (uintptr_t)plane->data - (uintptr_t)m->data;
    return skipped <= m->bytes && plane->bytes <= m->bytes - skipped;
}

/* Whatever a kernel would read or write for it must lie in its file, and fit the view. */
static void check_storage(const tensor_file *file, const named_tensor *t)
{
    const tensor_storage *s = t->storage;
    for (part p = PART_CODES; p < (s->blocks ? 1 : PART_COUNT); p++) {
        if (!part_plane(&t->view, p)->bytes)
            continue;
        const stored_plane *stored = &s->planes[p];
        require(lies_in(&(fpjit_plane){stored->bytes.data, stored->bytes.bytes}, &file->contents));
        if (s->blocks) {
            require(stored->bytes.bytes == tensor_bytes(&t->view));
            continue;
        }
        int64_t rows = 0, columns = 0;
        stored_sides(stored, &rows, &columns);
        require(rows * columns * (stored->rule.is_flat ? 1 : stored->matrices) *
                    stored->word_bits ==
                8 * (int64_t)stored->bytes.bytes);
    }
}

static void check_tensors(const char *path, const char *raw_spec)
{
    static fpjit_context *context;
    fpjit_context_options options = {sizeof options, .threads = 1, .no_disk_cache = true};
    require(context || fpjit_context_create(&options, &context, NULL) == FPJIT_OK);
    tensor_file file;
    bool opened = tensor_file_open(&file, path, raw_spec, &(fpjit_error){0});
    for (named_tensor *t = file.tensors; opened && !file.shards && t < file.tensors + file.count;
         t++) {
        if (t->storage)
            check_storage(&file, t);
        for (part p = PART_CODES; p < PART_COUNT && !tensor_is_scattered(t); p++) {
            const fpjit_plane *plane = part_plane(&t->view, p);
            bool is_inside = plane->bytes == 0 || lies_in(plane, &file.contents);
            for (size_t k = 0; k < file.copy_count; k++)
                is_inside = is_inside || lies_in(plane, &file.copies[k]);
            require(is_inside);
        }
        /* With no compiler, each plane goes as far as its first kernel, which checks its buffers.
         */
        bool has_planes = t->storage && tensor_is_scattered(t) && !t->storage->blocks;
        for (part p = PART_CODES; p < PART_COUNT && has_planes; p++) {
            size_t bytes = part_plane(&t->view, p)->bytes;
            uint8_t *plane = bytes ? malloc(bytes) : NULL;
            if (plane)
                plane_gather(&file, t, p, context, plane, &(fpjit_error){0});
            free(plane);
        }
    }
    tensor_file_close(&file);
}

static void read_tensors(const char *data, size_t length)
{
    write_file("tensors", data, length);
    check_tensors("tensors", length % 2 ? "bf16" : NULL);
}

/* A config, a NUL, a safetensors header, a NUL, and its data. */
static void read_checkpoint(const char *data, size_t length)
{
    size_t config = strnlen(data, length), start = config + (config < length);
    uint64_t header = strnlen(data + start, length - start);
    size_t end = start + header + (start + header < length);
    char *file = malloc(length + sizeof header);
    require(file);
    memcpy(file, &header, sizeof header);
    memcpy(file + sizeof header, data + start, header);
    memcpy(file + sizeof header + header, data + end, length - end);
    mkdir("model", 0700);
    write_file("model/config.json", data, config);
    write_file("model/model.safetensors", file, sizeof header + header + length - end);
    free(file);
    check_tensors("model/model.safetensors", NULL);
}

static void read_cache_entry(const char *data, size_t length)
{
    write_file("00000000000000000000000000000000.fpk", data, length);
    char *object = NULL;
    size_t bytes = 0;
    if (disk_cache_read(&(disk_cache){"."}, (digest){0}, &object, &bytes, &(fpjit_error){0}))
        require(bytes < length && memcmp(object, data + length - bytes, bytes) == 0);
    free(object);
}

/* It is loaded, and never called. */
static void read_tuning_table(const char *data, size_t length)
{
    fpjit_context *context = NULL;
    fpjit_context_options options = {sizeof options, .threads = 1, .no_disk_cache = true};
    require(fpjit_context_create(&options, &context, NULL) == FPJIT_OK);
    char *exported = NULL;
    if (fpjit_tuning_import(context, data, length, NULL, NULL) == FPJIT_OK)
        require(fpjit_tuning_export(context, &exported, NULL) == FPJIT_OK &&
                fpjit_tuning_import(context, exported, strlen(exported), NULL, NULL) == FPJIT_OK);
    fpjit_free(exported);
    fpjit_context_free(context);
}

static void read_scaling_state(const char *data, size_t length)
{
    fpjit_scaling *state = NULL, *again = NULL;
    char *saved = NULL;
    if (fpjit_scaling_restore(data, length, &state, NULL) == FPJIT_OK)
        require(fpjit_scaling_save(state, &saved, NULL) == FPJIT_OK &&
                fpjit_scaling_restore(saved, strlen(saved), &again, NULL) == FPJIT_OK);
    fpjit_free(saved);
    fpjit_scaling_free(state);
    fpjit_scaling_free(again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length)
{
    static const struct {
        const char *name;
        void (*read)(const char *data, size_t length);
    } readers[] = {{"spec", read_spec},
                   {"ir", read_ir},
                   {"safetensors", read_tensors},
                   {"npy", read_tensors},
                   {"gguf", read_tensors},
                   {"layouts", read_checkpoint},
                   {"cache", read_cache_entry},
                   {"object", read_object},
                   {"bundle", read_bundle},
                   {"tuning", read_tuning_table},
                   {"scaling", read_scaling_state}};
    const char *wanted = getenv("FUZZ_READER");
    for (size_t i = 0; wanted && i < sizeof readers / sizeof *readers; i++) {
        if (strcmp(readers[i].name, wanted) == 0) {
            readers[i].read((const char *)data, length);
            return 0;
        }
    }
    fputs("set FUZZ_READER to the name of a reader\n", stderr);
    abort();
}
