/* Other tools' layouts, through the header and the shared library alone. */
#include "checks.h"
#include "fpjit_files.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char directory[] = "/tmp/fpjit-layouts-XXXXXX";
static fpjit_error error;
static fpjit_file *file;
static fpjit_spec *spec;

static uint8_t codes[] = {0x21, 0x43, 0x65, 0x87, 0xa9, 0xcb, 0xed, 0x0f};
static float scales[] = {0.5F, 3};

static void enter(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
    OK(fpjit_spec_parse("int4:block=8", &spec, &error));
    fpjit_tensor q = {sizeof q, spec, 2, 8, {codes, sizeof codes}, {scales, sizeof scales}};
    fpjit_file_entry entry = {sizeof entry, "l.weight", 2, (int64_t[]){2, 8}, NULL, &q};
    fpjit_save_options options = {sizeof options, .layout = "compressed-tensors"};
    OK(fpjit_file_save("theirs", &entry, 1, &options, &error));
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *where)
{
    (void)facts, (void)kind, (void)where;
    return remove(path);
}

static void leave(void)
{
    fpjit_file_close(file);
    fpjit_spec_free(spec);
    cr_assert_eq(nftw(directory, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

TestSuite(layouts, .init = enter, .fini = leave);

static fpjit_file_entry entry_in(const char *path, const char *name, bool is_raw)
{
    fpjit_open_options options = {sizeof options, .is_raw = is_raw};
    fpjit_file_entry entry = {sizeof entry};
    fpjit_file_close(file);
    OK(fpjit_file_open(path, &options, &file, &error));
    OK(fpjit_file_entry_named(file, name, &entry, &error));
    return entry;
}

Test(layouts, an_entry_is_a_layer_unless_the_file_is_raw)
{
    const fpjit_tensor *q = entry_in("theirs", "l.weight", false).tensor;
    cr_expect_str_eq(fpjit_spec_text(q->spec), "int4:block=8");
    cr_expect_arr_eq(q->codes.data, codes, sizeof codes);
    cr_expect_arr_eq(q->scales.data, scales, sizeof scales);
    fpjit_file_info info = {sizeof info};
    OK(fpjit_file_describe(file, &info, &error));
    cr_expect(info.entry_count == 1 && strcmp(info.layout, "compressed-tensors") == 0);

    fpjit_file_entry stored = entry_in("theirs", "l.weight_packed", true);
    cr_expect_str_eq(stored.dtype, "I32");
    cr_expect_eq(*(const uint8_t *)stored.tensor->codes.data, 0xa9);
}

Test(layouts, a_caller_may_hold_the_only_copy)
{
    fpjit_file_entry entry = {sizeof entry};
    OK(fpjit_file_open("theirs", NULL, &file, &error));
    OK(fpjit_file_peek(file, 0, &entry, &error));
    cr_assert(!entry.tensor->codes.data && entry.tensor->codes.bytes == sizeof codes);
    fpjit_tensor q;
    OK(fpjit_tensor_allocate(&q, sizeof q, entry.tensor->spec, 2, 8, &error));
    OK(fpjit_file_copy(file, 0, &q, &error));
    cr_expect_arr_eq(q.codes.data, codes, sizeof codes);
    q.scales.bytes--;
    cr_expect_eq(fpjit_file_copy(file, 0, &q, &error), FPJIT_ERROR_BUFFER);
    fpjit_tensor_free(&q);
}

Test(layouts, conversions_and_what_a_layout_holds)
{
    OK(fpjit_file_convert("theirs", "ours.safetensors", NULL, &error));
    cr_expect_arr_eq(entry_in("ours.safetensors", "l.weight", true).tensor->codes.data, codes,
                     sizeof codes);
    OK(fpjit_layout_check("compressed-tensors", spec, 5, 16, &error));
    cr_expect_eq(fpjit_layout_check("compressed-tensors", spec, 5, 20, &error),
                 FPJIT_ERROR_ARGUMENT);
    cr_expect_eq(fpjit_layout_check("gguf", spec, 5, 32, &error), FPJIT_ERROR_ARGUMENT);
    cr_expect(strstr(error.message, "the nearest that it has is q8_0"), "%s", error.message);
}

Test(layouts, settings_come_from_the_config)
{
    entry_in("theirs", "l.weight", false);
    cr_expect_str_eq(fpjit_file_setting(file, "quantization_config.quant_method"),
                     "compressed-tensors");
    cr_expect_str_eq(
        fpjit_file_setting(file, "quantization_config.config_groups.group_0.weights.num_bits"),
        "4");
    cr_expect_null(fpjit_file_setting(file, "quantization_config.absent"));
}
