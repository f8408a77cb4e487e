/* What `info` and `cast` say of a written format, whose planes are its own. */
#include "cli/cli.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int table_length(const fpjit_plane_info *plane)
{
    return plane->table_rows * plane->table_columns;
}

/* ---- info ---- */

json_t *planes_json(const fpjit_spec *spec)
{
    json_t *planes = json_array();
    for (part p = 0; p < PART_COUNT; p++) {
        fpjit_plane_info plane = plane_info(spec, p);
        if (parts_needed(spec) & PART_BIT(p))
            json_array_append_new(planes,
                                  json_pack("{s:s, s:s, s:i, s:s, s:i}", "name", plane.name, "spec",
                                            plane.spec, "bits", (int)plane.bits, "block",
                                            block_text(plane.block_rows, plane.block_columns).text,
                                            "entries", table_length(&plane)));
    }
    return planes;
}

void print_written_info(const fpjit_spec *spec, const fpjit_spec_info *info)
{
    for (part p = 0; p < PART_COUNT && plane_info(spec, p).name; p++) {
        fpjit_plane_info plane = plane_info(spec, p);
        bool is_long = strlen(plane.spec) > 60,
             is_one = plane.block_rows == 1 && plane.block_columns == 1;
        printf("%-16s%s: ", p ? "" : "planes", plane.name);
        if (table_length(&plane) > 1)
            printf("%d of ", table_length(&plane));
        printf("%s, for each %s\n", is_long ? "a table" : plane.spec,
               is_one ? "value" : block_text(plane.block_rows, plane.block_columns).text);
    }
    printf("bits per value  %g\n", info->bits_per_value);
    printf("kernel          %s\n", info->form);
    if (info->is_read_only)
        printf("encode          none, so it can only be read\n");
}

/* The first sentence of its file's opening comment. */
static int title_of(const char *source, const char **title)
{
    *title = source + strspn(source, "# ");
    const char *end = strstr(*title, ". ");
    return (int)(end ? end - *title : 0);
}

bool list_formats(invocation *call)
{
    json_t *list = option_value(call, "json") ? json_array() : NULL;
    const char *name = NULL, *source = NULL, *title = NULL;
    if (!list)
        printf("%-12s %10s\n", "format", "bits/value");
    for (size_t i = 0; (name = fpjit_format_name(i, &source)); i++) {
        fpjit_spec *spec = NULL;
        if (fpjit_spec_parse(name, &spec, &call->error) != FPJIT_OK) {
            json_decref(list);
            return false;
        }
        double bits = spec_info(spec).bits_per_value;
        int length = title_of(source, &title);
        if (list)
            json_array_append_new(list, json_pack("{s:s, s:f, s:s#}", "spec", name,
                                                  "bits_per_value", bits, "title", title, length));
        else
            printf("%-12s %10.4g  %.*s\n", name, bits, length, title);
        fpjit_spec_free(spec);
    }
    return !list || print_json(call, json_pack("{s:o}", "formats", list));
}

bool print_source(invocation *call, const fpjit_spec *spec)
{
    const char *name = NULL, *source = NULL;
    for (size_t i = 0; (name = fpjit_format_name(i, &source)); i++)
        if (strcmp(name, fpjit_spec_text(spec)) == 0)
            return fputs(source, stdout) >= 0;
    return REFUSE(
        &call->error,
        "--source prints the formats that `fpjit info --list` names, and %.200s is not one",
        fpjit_spec_name(spec));
}

/* ---- cast ---- */

/* Into `y`, for the caller to free. */
static bool decode_plane(invocation *call, const fpjit_tensor *q, part p, const fpjit_spec *f64,
                         fpjit_tensor *y)
{
    part_grid grid = part_grid_of(&(named_tensor){.spec = (fpjit_spec *)q->spec, .view = *q}, p);
    fpjit_spec *entry = NULL;
    bool done = fpjit_spec_parse(plane_info(q->spec, p).spec, &entry, &call->error) == FPJIT_OK &&
                fpjit_tensor_allocate(y, sizeof *y, f64, grid.rows, grid.columns, &call->error) ==
                    FPJIT_OK &&
                decode_to_f64(call->worker,
                              &(fpjit_tensor){sizeof(fpjit_tensor), entry, grid.rows, grid.columns,
                                              *part_plane(q, p)},
                              y, &call->error);
    fpjit_spec_free(entry);
    return done;
}

/* Entry k of what a plane has for the block of one number in the row. */
static double entry_for(const fpjit_plane_info *plane, const fpjit_tensor *decoded, int64_t column,
                        int k)
{
    int64_t block = column / plane->block_columns;
    return ((const double *)
                decoded->codes.data)[plane->table_rows > 1 ? k * decoded->columns + block
                                                           : block * plane->table_columns + k];
}

static json_t *number_json(const fpjit_spec *spec, const fpjit_tensor *planes, int64_t column,
                           double input, double value)
{
    json_t *entries = json_object();
    for (part p = 0; p < PART_COUNT && planes[p].spec; p++) {
        fpjit_plane_info plane = plane_info(spec, p);
        json_t *table = table_length(&plane) > 1
                            ? json_array()
                            : json_number(entry_for(&plane, &planes[p], column, 0));
        for (int k = 0; json_is_array(table) && k < table_length(&plane); k++)
            json_array_append_new(table, json_number(entry_for(&plane, &planes[p], column, k)));
        json_object_set_new(entries, plane.name, table);
    }
    return json_pack("{s:o, s:o, s:o}", "input", json_number(input), "value", json_number(value),
                     "planes", entries);
}

static void print_number(const fpjit_spec *spec, const fpjit_tensor *planes, int64_t column,
                         double input, double value)
{
    printf("%s\t%s", number_text(input, false).text, number_text(value, true).text);
    for (part p = 0; p < PART_COUNT && planes[p].spec; p++) {
        fpjit_plane_info plane = plane_info(spec, p);
        printf("\t%s", plane.name);
        for (int k = 0; k < table_length(&plane); k++)
            printf(" %s", number_text(entry_for(&plane, &planes[p], column, k), true).text);
    }
    putchar('\n');
}

bool cast_written(invocation *call, const fpjit_tensor *x, const fpjit_spec *spec,
                  const fpjit_tensor *y, const fpjit_cast_options *options)
{
    fpjit_tensor q = {0}, planes[PART_COUNT] = {0};
    bool done =
        fpjit_tensor_allocate(&q, sizeof q, spec, 1, x->columns, &call->error) == FPJIT_OK &&
        fpjit_quantize(call->worker, x, &q, options, &call->error) == FPJIT_OK &&
        decode_to_f64(call->worker, &q, y, &call->error);
    for (part p = 0; done && p < PART_COUNT && plane_info(spec, p).name; p++)
        done = decode_plane(call, &q, p, y->spec, &planes[p]);

    const double *inputs = x->codes.data, *values = y->codes.data;
    json_t *list = done && option_value(call, "json") ? json_array() : NULL;
    for (int64_t i = 0; done && i < x->columns; i++) {
        if (list)
            json_array_append_new(list, number_json(spec, planes, i, inputs[i], values[i]));
        else
            print_number(spec, planes, i, inputs[i], values[i]);
    }
    for (part p = 0; p < PART_COUNT; p++)
        fpjit_tensor_free(&planes[p]);
    fpjit_tensor_free(&q);
    return list ? print_json(
                      call, json_pack("{s:s, s:o}", "spec", fpjit_spec_text(spec), "numbers", list))
                : done;
}
