/* Each kind of file written and read, and a sweep with each of its reports. */
#include "jobs.h"

#include "fpjit_sweep.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const float values[] = {1, 2, 3, 5};
static const int64_t shape[] = {4};
/* Long enough that each buffer on its way must grow. */
#define LONG_NAME "model.layers.11.self_attention.query_key_value.weight"

static void note_file(const char *path)
{
    static char contents[1 << 16];
    int file = open(path, O_RDONLY);
    ssize_t length = read(file, contents, sizeof contents);
    if (length <= 0 || close(file) != 0)
        abort();
    note_bytes(contents, (size_t)length);
}

static void write_index(const char *path)
{
    static const char index[] = "{\"weight_map\": {\"" LONG_NAME "\": \"a.safetensors\"}}";
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (write(file, index, sizeof index - 1) != sizeof index - 1 || close(file) != 0)
        abort();
}

static bool read_back(const char *path, fpjit_error *e)
{
    fpjit_file *file = NULL;
    fpjit_file_info info = {sizeof info};
    bool done = !fpjit_file_open(path, NULL, &file, e) && !fpjit_file_describe(file, &info, e);
    note_text(info.metadata);
    for (size_t i = 0; done && i < info.entry_count; i++) {
        fpjit_file_entry entry = {sizeof entry};
        if (fpjit_file_entry_at(file, i, &entry, e))
            abort();
        note_text(entry.name);
        note_text(fpjit_spec_text(entry.tensor->spec));
        note_bytes(entry.shape, (size_t)entry.rank * sizeof *entry.shape);
        note_bytes(entry.tensor->codes.data, entry.tensor->codes.bytes);
        note_bytes(entry.tensor->scales.data, entry.tensor->scales.bytes);
    }
    fpjit_file_close(file);
    return done;
}

static bool save_and_read(const char *path, const fpjit_file_entry *entries, size_t count,
                          const char *metadata, fpjit_error *e)
{
    fpjit_save_options options = {sizeof options, metadata};
    if (fpjit_file_save(path, entries, count, &options, e))
        return false;
    note_file(path);
    return read_back(path, e);
}

/* Into compressed-tensors and back. Its config has a pattern, and its codes need a kernel. */
static bool convert_layouts(fpjit_error *e)
{
    static const char *const written[] = {"theirs/config.json", "theirs/model.safetensors",
                                          "theirs"};
    for (size_t i = 0; i < sizeof written / sizeof *written; i++)
        remove(written[i]);
    fpjit_context *context = NULL;
    fpjit_spec *int4 = NULL;
    fpjit_context_options where = {sizeof where, .threads = 1, .cache_directory = "cache"};
    bool done =
        !fpjit_context_create(&where, &context, e) && !fpjit_spec_parse("int4:block=row", &int4, e);
    fpjit_tensor q = {sizeof q, int4, 1, 4, {(uint8_t[]){0x42, 0x95}, 2}, {(float[]){3}, 4}};
    fpjit_file_entry entry = {sizeof entry, "l.weight", 2, (int64_t[]){1, 4}, NULL, &q};
    fpjit_save_options theirs = {sizeof theirs, .layout = "compressed-tensors", .context = context};
    fpjit_save_options ours = {sizeof ours, .context = context};
    done = done && !fpjit_file_save("theirs", &entry, 1, &theirs, e) &&
           !fpjit_file_convert("theirs", "back.safetensors", &ours, e) &&
           read_back("back.safetensors", e);
    if (done)
        note_file("theirs/config.json");
    fpjit_spec_free(int4);
    fpjit_context_free(context);
    return done;
}

bool files_job(fpjit_error *error)
{
    mkdir("shards", 0700);
    mkdir("indexed", 0700);
    write_index("indexed/model.safetensors.index.json");
    fpjit_spec *mxfp4 = NULL;
    if (fpjit_spec_parse("mxfp4", &mxfp4, error))
        return false;
    fpjit_tensor x = {sizeof x, NULL, 1, 4, {(void *)values, sizeof values}};
    fpjit_tensor q = {sizeof q, mxfp4, 1, 4, {(uint8_t[]){0x42, 0x65}, 2}, {(uint8_t[]){127}, 1}};
    fpjit_file_entry entries[] = {{sizeof *entries, "q", 1, shape, NULL, &q},
                                  {sizeof *entries, LONG_NAME, 1, shape, "F32", &x}};
    bool done = save_and_read("shards/q.safetensors", entries, 2,
                              "{\"a key of more than sixteen bytes\": \"and its value\"}", error) &&
                save_and_read("indexed/a.safetensors", entries + 1, 1, NULL, error) &&
                save_and_read("x.npy", entries + 1, 1, NULL, error) && read_back("shards", error) &&
                read_back("indexed", error) && convert_layouts(error);
    fpjit_spec_free(mxfp4);
    return done;
}

static bool report_all(const fpjit_sweep *sweep, fpjit_error *e)
{
    fpjit_report_options options = {sizeof options, .budget = 8};
    for (options.kind = FPJIT_REPORT_TABLE; options.kind <= FPJIT_REPORT_PLAN; options.kind++) {
        char *text = NULL;
        if (fpjit_sweep_report(sweep, &options, &text, e))
            return false;
        note_text(text);
        fpjit_free(text);
    }
    options.kind = FPJIT_REPORT_PLAN;
    if (fpjit_sweep_save(sweep, &options, "plan.json", e))
        return false;
    note_file("plan.json");
    return true;
}

static bool plot(fpjit_context *context, const fpjit_spec *spec, const fpjit_tensor *x,
                 fpjit_error *e)
{
    char *svg = NULL;
    fpjit_plot_options options = {sizeof options, x, "x"};
    bool done = !fpjit_plot_format(context, spec, &options, &svg, e);
    note_text(svg);
    fpjit_free(svg);
    return done;
}

/* It reads an index and a config, and turns its spec. */
static bool sweep_a_shard(fpjit_context *context, const fpjit_tensor *x, fpjit_error *e)
{
    fpjit_tensor square = *x;
    square.rows = square.columns = 2;
    fpjit_file_entry entry = {sizeof entry, "experts.kernel", 3, (int64_t[]){1, 2, 2},
                              "F32",        &square};
    fpjit_sweep_options options = {sizeof options, "a.safetensors",
                                   .specs = (const char *[]){"int4:block=row", NULL}};
    fpjit_report_options plan = {sizeof plan, FPJIT_REPORT_PLAN, 32};
    fpjit_sweep *sweep = NULL;
    write_index("model.safetensors.index.json");
    write_index("config.json");
    bool done = !fpjit_file_save(options.path, &entry, 1, NULL, e) &&
                !fpjit_sweep_create(&options, &sweep, e) &&
                !fpjit_sweep_run(context, sweep, NULL, e) &&
                !fpjit_sweep_save(sweep, &plan, "plan.json", e);
    if (done)
        note_file("plan.json");
    fpjit_sweep_free(sweep);
    return done;
}

bool sweep_job(fpjit_error *error)
{
    fpjit_context *context = NULL;
    fpjit_spec *f32 = NULL;
    fpjit_sweep *sweep = NULL;
    fpjit_context_options where = {sizeof where, .threads = 1, .cache_directory = "cache"};
    bool done =
        !fpjit_context_create(&where, &context, error) && !fpjit_spec_parse("f32", &f32, error);
    fpjit_tensor x = {sizeof x, f32, 1, 4, {(void *)values, sizeof values}};
    fpjit_file_entry entries[] = {{sizeof *entries, "not UTF-8: \xff", 1, shape, "F32", &x},
                                  {sizeof *entries, "ids", 1, shape, "BOOL", &x}};
    fpjit_sweep_options options = {sizeof options,   .entries = entries,
                                   .entry_count = 2, .specs = (const char *[]){"e2m1", NULL},
                                   .bits = "4",      .kinds = "int",
                                   .block = "tensor"};
    done = done && !fpjit_sweep_create(&options, &sweep, error) &&
           !fpjit_sweep_run(context, sweep, NULL, error) && report_all(sweep, error) &&
           plot(context, fpjit_sweep_candidate(sweep, 0), &x, error);
    done = done && sweep_a_shard(context, &x, error);
    fpjit_sweep_free(sweep);
    fpjit_spec_free(f32);
    fpjit_context_free(context);
    return done;
}
