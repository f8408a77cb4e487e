/* libFuzzer targets for all that reads users' bytes. $FUZZ_READER names one. Whatever is accepted
 * must also hold together: it prints and parses back to itself, or its planes lie in its file. */
#include "files/tensor_file.h"
#include "os/disk_cache.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length);

static void require(bool holds)
{
    if (!holds)
        abort();
}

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

static void read_tensors(const char *data, size_t length)
{
    write_file("tensors", data, length);
    tensor_file file;
    bool opened = tensor_file_open(&file, "tensors", length % 2 ? "bf16" : NULL, &(fpjit_error){0});
    for (size_t i = 0; opened && !file.shards && i < file.count; i++) {
        for (part p = PART_CODES; p < PART_COUNT; p++) {
            const fpjit_plane *plane = part_plane(&file.tensors[i].view, p);
            bool is_inside = plane->bytes == 0 || lies_in(plane, &file.contents);
            for (size_t k = 0; k < file.copy_count; k++)
                is_inside = is_inside || lies_in(plane, &file.copies[k]);
            require(is_inside);
        }
    }
    tensor_file_close(&file);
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
                   {"cache", read_cache_entry},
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
