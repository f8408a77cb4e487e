/* libfpjit-files, through its header and the shared library alone. */
#include "checks.h"
#include "fpjit_files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATH "t.safetensors"

static char directory[] = "/tmp/fpjit-files-XXXXXX";
static fpjit_error error;
static fpjit_file *file;
static fpjit_spec *spec;

static void enter(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
}

/* The directory goes only if no test left a stray file in it. */
static void leave(void)
{
    fpjit_file_close(file);
    fpjit_spec_free(spec);
    unlink(PATH);
    unlink("t.npy");
    cr_assert_eq(rmdir(directory), 0);
}

TestSuite(files, .init = enter, .fini = leave);

static fpjit_tensor view_of(const char *text, int64_t rows, int64_t columns, void *codes,
                            size_t bytes)
{
    fpjit_spec_free(spec);
    spec = NULL;
    if (text)
        OK(fpjit_spec_parse(text, &spec, &error));
    return (fpjit_tensor){sizeof(fpjit_tensor), spec, rows, columns, {codes, bytes}};
}

static fpjit_status save(const char *path, const fpjit_tensor *t, const char *dtype)
{
    int64_t shape[] = {t->transposed ? t->columns : t->rows, t->transposed ? t->rows : t->columns};
    fpjit_file_entry entry = {sizeof entry, "w", 2, shape, dtype, t};
    return fpjit_file_save(path, &entry, 1, NULL, &error);
}

static fpjit_file_entry first_entry(const char *path)
{
    fpjit_file_entry entry = {.size = sizeof entry};
    fpjit_file_close(file);
    OK(fpjit_file_open(path, NULL, &file, &error));
    OK(fpjit_file_entry_at(file, 0, &entry, &error));
    return entry;
}

static void expect_plane(const fpjit_plane *plane, const void *bytes, size_t count)
{
    cr_assert_eq(plane->bytes, count);
    cr_assert_arr_eq(plane->data, bytes, count);
}

Test(files, entries_and_metadata_round_trip)
{
    int64_t ids[] = {7, -1}, id_shape[] = {2}, shape[] = {1, 1, 3};
    fpjit_tensor plain = view_of(NULL, 1, 2, ids, sizeof ids);
    fpjit_tensor q = view_of("mxfp4", 1, 3, (uint8_t[]){0x21, 0xff}, 2);
    q.scales = (fpjit_plane){(uint8_t[]){0x80}, 1};
    fpjit_file_entry entries[] = {{sizeof *entries, "w.scales", 1, id_shape, "I64", &plain},
                                  {sizeof *entries, "w", 3, shape, NULL, &q}};
    fpjit_save_options options = {sizeof options, "{\"note\": \"a\\u0000b\"}"};
    OK(fpjit_file_save(PATH, entries, 2, &options, &error));

    fpjit_file_entry entry = first_entry(PATH);
    cr_assert_str_eq(entry.dtype, "I64");
    cr_assert_null(entry.tensor->spec);
    expect_plane(&entry.tensor->codes, ids, sizeof ids);
    OK(fpjit_file_entry_named(file, "w", &entry, &error));
    cr_assert(entry.rank == 3 && entry.shape[2] == 3 && !entry.dtype && !entry.foreign_scales);
    cr_assert_str_eq(fpjit_spec_text(entry.tensor->spec), fpjit_spec_text(spec));
    expect_plane(&entry.tensor->codes, "\x21\x0f", 2);
    expect_plane(&entry.tensor->scales, "\x80", 1);

    fpjit_file_info info = {.size = sizeof info};
    OK(fpjit_file_describe(file, &info, &error));
    cr_assert_eq(info.entry_count, 2);
    cr_assert_str_eq(info.metadata, "{\"note\":\"a\\u0000b\"}");
    FAILS(fpjit_file_entry_at(file, 2, &entry, &error), FPJIT_ERROR_ARGUMENT, "the file has 2");
    FAILS(fpjit_file_entry_named(file, "x", &entry, &error), FPJIT_ERROR_NOT_FOUND, "named 'x'");
}

Test(files, planes_that_the_spec_does_not_ask_for_are_kept)
{
    float scale = 2, tensor_scale = 3;
    fpjit_tensor q = view_of("int4:block=row", 1, 2, (uint8_t[]){0x21}, 1);
    q.scales = (fpjit_plane){&scale, sizeof scale};
    OK(save(PATH, &q, NULL));
    const fpjit_tensor *read = first_entry(PATH).tensor;
    cr_assert(!read->zeros.data && !read->tensor_scale.data);

    q.zeros = (fpjit_plane){(int8_t[]){-3}, 1};
    q.tensor_scale = (fpjit_plane){&tensor_scale, sizeof tensor_scale};
    OK(save(PATH, &q, NULL));
    read = first_entry(PATH).tensor;
    expect_plane(&read->zeros, "\xfd", 1);
    expect_plane(&read->tensor_scale, &tensor_scale, sizeof tensor_scale);
}

Test(files, a_transposed_view_is_stored_as_the_matrix_it_stands_for)
{
    fpjit_tensor q = view_of("mxfp4:block=2", 2, 3, (uint8_t[]){0x21, 0x03, 0x54, 0x06}, 4);
    q.scales = (fpjit_plane){(uint8_t[]){1, 2, 3, 4}, 4};
    q.transposed = true;
    OK(save(PATH, &q, NULL));
    const fpjit_tensor *read = first_entry(PATH).tensor;
    cr_assert(read->rows == 3 && read->columns == 2 && !read->transposed);
    cr_assert_str_eq(fpjit_spec_text(read->spec), "e2m1:block=2x1,scale=e8m0");
    expect_plane(&read->codes, "\x41\x52\x63", 3);
    expect_plane(&read->scales, "\1\3\2\4", 4);
}

Test(files, strided_codes_are_packed)
{
    fpjit_tensor q = view_of("e2m1", 2, 3, (uint8_t[]){6, 5, 4, 3, 2, 1}, 6);
    q.codes = (fpjit_plane){q.codes.data, 6, 5, FPJIT_LAYOUT_STRIDED, -3, -1};
    OK(save(PATH, &q, NULL));
    expect_plane(&first_entry(PATH).tensor->codes, "\x21\x03\x54\x06", 4);

    /* As F4 the rows have no padding, and the reader gives it back. */
    OK(save(PATH, &q, "F4"));
    fpjit_file_entry entry = first_entry(PATH);
    const uint8_t *rows = entry.tensor->codes.data;
    cr_assert_str_eq(entry.dtype, "F4");
    cr_assert(rows[0] == 0x21 && (rows[1] & 15) == 3 && rows[2] == 0x54 && (rows[3] & 15) == 6);
}

Test(files, an_open_file_can_be_saved_over_itself)
{
    float values[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    fpjit_tensor x = view_of("f32", 1, 9, values, sizeof values);
    OK(save("t.npy", &x, "F32"));
    fpjit_file_entry entry = first_entry("t.npy");
    OK(fpjit_file_save("t.npy", &entry, 1, NULL, &error));
    expect_plane(&entry.tensor->codes, values, sizeof values);
    entry = first_entry("t.npy");
    cr_assert_str_eq(entry.name, "array");
    expect_plane(&entry.tensor->codes, values, sizeof values);
}

Test(files, another_tools_scales_are_pointed_out)
{
    float scale = 1;
    fpjit_tensor codes = view_of(NULL, 1, 1, (uint8_t[]){0x7e}, 1);
    fpjit_tensor scales = view_of(NULL, 1, 1, &scale, sizeof scale);
    fpjit_file_entry entries[] = {{sizeof *entries, "w", 0, NULL, "F8_E4M3", &codes},
                                  {sizeof *entries, "w_scale", 0, NULL, "F32", &scales}};
    OK(fpjit_file_save(PATH, entries, 2, NULL, &error));
    cr_assert_str_eq(first_entry(PATH).foreign_scales, "w_scale");
}

Test(files, bad_tensors_leave_the_old_file)
{
    uint8_t codes[4] = {1, 2, 3, 4};
    fpjit_tensor t = view_of("e4m3", 2, 2, codes, 4);
    OK(save(PATH, &t, "F8_E4M3"));
    FAILS(save(PATH, &t, "F8_E5M2"), FPJIT_ERROR_ARGUMENT, "cannot hold e4m3");
    FAILS(save(PATH, &t, "F9"), FPJIT_ERROR_ARGUMENT, "'F9' is unknown");
    FAILS(save("t.npy", &t, NULL), FPJIT_ERROR_ARGUMENT, "one ordinary tensor");
    FAILS(save("t.pt", &t, NULL), FPJIT_ERROR_ARGUMENT, "end its name in .safetensors");
    t.scales = t.codes;
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_ARGUMENT, "a plane for its scales");
    t.scales.data = NULL;
    t.codes.bytes = 3;
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_BUFFER, "tensor 'w': the codes: 2x2 of them reach");
    t.codes = (fpjit_plane){codes, 4, 1, FPJIT_LAYOUT_STRIDED, -2, 1};
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_BUFFER, "outside their buffer");
    t.codes.row_stride = INT64_MAX;
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_BUFFER, "outside their buffer");
    t.codes.layout = FPJIT_LAYOUT_DENSE;
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_ARGUMENT, "layout");
    t = view_of("mxfp8", 2, 2, codes, 4);
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_BUFFER, "the scales: their data is NULL");
    FAILS(save(PATH, &t, "F8_E4M3"), FPJIT_ERROR_ARGUMENT, "cannot hold");
    t = view_of(NULL, 1, 3, codes, 4);
    FAILS(save(PATH, &t, NULL), FPJIT_ERROR_ARGUMENT, "neither a dtype nor a spec");
    FAILS(save(PATH, &t, "F4"), FPJIT_ERROR_ARGUMENT, "whole bytes");
    expect_plane(&first_entry(PATH).tensor->codes, codes, 4);
}

Test(files, bad_names_shapes_and_metadata_write_nothing)
{
    fpjit_tensor t = view_of(NULL, 1, 1, (uint8_t[]){1}, 1);
    fpjit_file_entry entry = {sizeof entry, "w", 0, NULL, "U8", &t}, two[] = {entry, entry};
    FAILS(fpjit_file_save(PATH, two, 2, NULL, &error), FPJIT_ERROR_ARGUMENT, "two tensors");
    two[1].name = "__metadata__";
    FAILS(fpjit_file_save(PATH, two, 2, NULL, &error), FPJIT_ERROR_ARGUMENT, "keeps that name");
    two[1].name = "\xff";
    FAILS(fpjit_file_save(PATH, two, 2, NULL, &error), FPJIT_ERROR_ARGUMENT, "not UTF-8");
    two[1] = (fpjit_file_entry){sizeof entry, "v", 1, (int64_t[]){2}, "U8", &t};
    FAILS(fpjit_file_save(PATH, two, 2, NULL, &error), FPJIT_ERROR_SHAPE, "folds to 1x2");
    two[0].size = 0;
    FAILS(fpjit_file_save(PATH, two, 2, NULL, &error), FPJIT_ERROR_ARGUMENT, "sizeof");

    const char *texts[] = {"[]", "{", "{\"a\": 1}", "{\"fpjit.version\": \"2\"}"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        fpjit_save_options options = {sizeof options, texts[i]};
        FAILS(fpjit_file_save(PATH, &entry, 1, &options, &error), FPJIT_ERROR_ARGUMENT, "metadata");
    }
    cr_assert_neq(access(PATH, F_OK), 0);
}

Test(files, the_systems_errors_set_errno)
{
    fpjit_status status = fpjit_file_open(PATH, NULL, &file, NULL);
    int number = errno;
    cr_assert(status == FPJIT_ERROR_SYSTEM && number == ENOENT && !file);
    errno = 0;
    status = fpjit_file_save("missing/" PATH, NULL, 0, NULL, NULL);
    number = errno;
    cr_assert(status == FPJIT_ERROR_SYSTEM && number == ENOENT);
    FAILS(fpjit_file_open(".", NULL, &file, &error), FPJIT_ERROR_FILE, "a directory");
    FAILS(fpjit_file_open(NULL, NULL, &file, &error), FPJIT_ERROR_ARGUMENT, "path is NULL");
}
