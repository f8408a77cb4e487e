/* fpjit info FILE: a checkpoint's tensors, their formats and their bits. */
#include "cli/cli.h"
#include "files/gguf/gguf.h"

#include <inttypes.h>

enum { WIDEST_NAME_COLUMN = 64 };

typedef struct listed {
    shape shape;
    const char *format;
    uint64_t values, bytes;
} listed;

static listed list_tensor(const named_tensor *t)
{
    listed row = {t->shape,
                  t->is_quantized || !t->dtype ? fpjit_spec_name(t->spec) : t->dtype->name,
                  (uint64_t)(t->view.rows * t->view.columns), tensor_stored_bytes(t)};
    if (t->foreign && t->storage) {
        row.format = t->storage->blocks->name;
        row.shape.sizes[row.shape.rank - 1] = t->storage->columns;
        row.values = (uint64_t)(t->storage->rows * t->storage->columns);
    }
    return row;
}

/* NF4's table would fill three lines. */
static const char *short_format(const named_tensor *t, const listed *row)
{
    return t->is_quantized && tensor_decodes_as(t, "nf4") ? "nf4" : row->format;
}

static double bits_of(uint64_t bytes, uint64_t values)
{
    return values ? 8 * (double)bytes / (double)values : 0;
}

static json_t *figures_json(json_int_t tensors, uint64_t values, uint64_t bytes)
{
    return json_pack("{s:I, s:I, s:I, s:f}", "tensors", tensors, "values", (json_int_t)values,
                     "bytes", (json_int_t)bytes, "bits_per_value", bits_of(bytes, values));
}

static uint64_t figure(const json_t *figures, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(figures, key));
}

static json_t *with_row(const json_t *sum, const listed *row)
{
    return figures_json((json_int_t)figure(sum, "tensors") + 1, figure(sum, "values") + row->values,
                        figure(sum, "bytes") + row->bytes);
}

static json_t *report_of(const tensor_file *file)
{
    json_t *tensors = json_array(), *formats = json_object(), *total = figures_json(0, 0, 0);
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        listed row = list_tensor(t);
        const char *format = short_format(t, &row);
        json_array_append_new(tensors,
                              json_pack("{s:s, s:o, s:s, s:b, s:b, s:I, s:f}", "name", t->name,
                                        "shape", shape_json(&row.shape), "format", format,
                                        "quantized", t->is_quantized || t->storage, "readable",
                                        !t->foreign, "bytes", (json_int_t)row.bytes,
                                        "bits_per_value", bits_of(row.bytes, row.values)));
        json_object_set_new(formats, format, with_row(json_object_get(formats, format), &row));
        json_t *more = with_row(total, &row);
        json_decref(total);
        total = more;
    }
    return json_pack("{s:s?, s:s?, s:o, s:o, s:o}", "layout", file->layout, "activations",
                     file->activations, "tensors", tensors, "formats", formats, "total", total);
}

static void print_sum(const char *label, const json_t *sum)
{
    printf("%7" PRIu64 "  %14" PRIu64 "  %10.3f  ", figure(sum, "tensors"), figure(sum, "values"),
           json_real_value(json_object_get(sum, "bits_per_value")));
    print_text(stdout, label);
    putchar('\n');
}

static void print_listing(const tensor_file *file, const json_t *report)
{
    int width = (int)strlen("tensor");
    for (size_t i = 0; i < file->count; i++) {
        size_t length = strlen(file->tensors[i].name);
        width = length > (size_t)width && length <= WIDEST_NAME_COLUMN ? (int)length : width;
    }
    printf("%-*s  %16s  bits/value  format\n", width, "tensor", "shape");
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        listed row = list_tensor(t);
        int printed = print_text(stdout, t->name);
        printf("%*s  %16s  %10.3f  ", printed < width ? width - printed : 0, "",
               shape_text(&row.shape).text, bits_of(row.bytes, row.values));
        print_text(stdout, short_format(t, &row));
        puts(t->foreign ? ", of a layer that fpjit cannot decode" : "");
    }
    printf("\ntensors          values  bits/value  format\n");
    json_t *formats = json_object_get(report, "formats");
    for (void *at = json_object_iter(formats); at; at = json_object_iter_next(formats, at))
        print_sum(json_object_iter_key(at), json_object_iter_value(at));
    print_sum("all", json_object_get(report, "total"));
    if (file->layout)
        printf("The layout is %s.\n", file->layout);
    if (file->activations) {
        fputs("Activations round to ", stdout);
        print_text(stdout, file->activations);
        puts(".");
    }
}

bool print_checkpoint(invocation *call)
{
    if (call->option_count > !!option_value(call, "json") + !!option_value(call, "from"))
        return MISUSE(call, "a checkpoint takes no option but --json and --from");
    tensor_file file = {0};
    bool done = open_input(call, call->operands[0], NULL, OUTPUT_OTHER, &file);
    json_t *report = done ? report_of(&file) : NULL;
    if (done && (option_value(call, "json") || !report)) {
        done = print_json(call, report);
    } else if (done) {
        print_listing(&file, report);
        json_decref(report);
    }
    tensor_file_close(&file);
    return done;
}
