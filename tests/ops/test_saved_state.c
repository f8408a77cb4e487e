/* The text of a saved scaling state. */
#include "harness.h"

#include <math.h>
#include <stdio.h>

/* Checkpoints hold this format, so every later version must open this very text. */
#define VERSION_1                      \
    "fpjit-scaling 1\n"                \
    "spec e4m3:block=tensor\n"         \
    "window 4\n"                       \
    "margin -1\n"                      \
    "in_time 0\n"                      \
    "count 5000000001\n"               \
    "scale_inv 0.03125\n"              \
    "maxima 10.1 1.4013e-45 inf nan\n" \
    "end\n"

static fpjit_error error;

static void expect_version_1(const char *source)
{
    fpjit_scaling *state = NULL;
    fpjit_scaling_info info = {.size = sizeof info};
    float scale = 0, maxima[4];
    char *saved = NULL;
    OK(fpjit_scaling_restore(source, strlen(source), &state, &error));
    OK(fpjit_scaling_describe(state, &info, &error));
    cr_expect_str_eq(fpjit_spec_text(info.spec), "e4m3:block=tensor");
    cr_assert(info.window == 4 && info.margin == -1 && info.never_in_time &&
              info.count == 5000000001);
    OK(fpjit_scaling_read(state, &scale, NULL, maxima, &error));
    cr_expect(scale == 32 && maxima[0] == 10.1F && maxima[1] == 0x1p-149F && isinf(maxima[2]) &&
              isnan(maxima[3]));
    OK(fpjit_scaling_save(state, &saved, &error));
    cr_expect_str_eq(saved, VERSION_1);
    fpjit_free(saved);
    fpjit_scaling_free(state);
}

Test(saved_state, version_1_opens_however_an_editor_left_it)
{
    expect_version_1(VERSION_1);
    expect_version_1("\xef\xbb\xbf" VERSION_1 "\n\n");
    expect_version_1(
        "fpjit-scaling 1\r\nspec E4M3\r\n\twindow  4 \r\nmargin -1\rin_time 0\r\n"
        "count 5000000001\r\nscale_inv 0x1p-5\r\nmaxima 1.01E1 1e-45\r\n Infinity NaN\r\nend");
}

Test(saved_state, text_that_is_cut_short_never_opens)
{
    for (size_t length = 0; length < strlen(VERSION_1) - 1; length++) {
        guarded source = guarded_create(length, false);
        memcpy(source.data, VERSION_1, length);
        fpjit_scaling *state = NULL;
        fpjit_status status = fpjit_scaling_restore((char *)source.data, length, &state, &error);
        cr_expect(status != FPJIT_OK && !state && strstr(error.message, "the saved state: "),
                  "at %zu bytes", length);
        guarded_free(&source);
    }
}

Test(saved_state, errors_name_the_cause)
{
    static const struct {
        const char *old, *new;
        fpjit_status status;
        const char *words;
    } changes[] = {
        {"scaling 1\nspec", "scaling 2\nformat", FPJIT_ERROR_UNSUPPORTED,
         "version 2, which needs a newer fpjit"},
        {"fpjit-scaling", "{", FPJIT_ERROR_ARGUMENT, "expected 'fpjit-scaling', not '{'"},
        {"e4m3:block=tensor", "fp8", FPJIT_ERROR_SPEC, "unknown format 'fp8'"},
        {"block=tensor", "block=32", FPJIT_ERROR_SPEC, "one f32 scale"},
        {"window 4", "window 0", FPJIT_ERROR_ARGUMENT,
         "window must be a whole number from 1 to 65536"},
        {"window 4", "window 5", FPJIT_ERROR_ARGUMENT, "maximum 5 of 5 is missing"},
        {"window 4", "window 3", FPJIT_ERROR_ARGUMENT, "expected 'end', not 'nan'"},
        {"margin -1\n", "", FPJIT_ERROR_ARGUMENT, "expected 'margin', not 'in_time'"},
        {"in_time 0", "in_time yes", FPJIT_ERROR_ARGUMENT, "from 0 to 1, not 'yes'"},
        {"5000000001", "99999999999999999999", FPJIT_ERROR_ARGUMENT, "count must be"},
        {"0.03125", "0.03", FPJIT_ERROR_ARGUMENT, "a power of two"},
        {"0.03125", "-2", FPJIT_ERROR_ARGUMENT, "a power of two"},
        {"0.03125", "0x1p-128", FPJIT_ERROR_ARGUMENT, "a power of two"},
        {"0.03125", "inf", FPJIT_ERROR_ARGUMENT, "a power of two"},
        {"10.1", "10,1", FPJIT_ERROR_ARGUMENT, "maximum 1 of 4"},
        {"10.1", "-10.1", FPJIT_ERROR_ARGUMENT, "no magnitude"},
        {"end\n", "", FPJIT_ERROR_ARGUMENT, "cut short before 'end'"},
        {"end\n", "end\n" VERSION_1, FPJIT_ERROR_ARGUMENT, "nothing more"}};
    static const char original[] = VERSION_1;
    fpjit_scaling *state = NULL;
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        char source[2 * sizeof original];
        const char *at = strstr(original, changes[i].old);
        snprintf(source, sizeof source, "%.*s%s%s", (int)(at - original), original, changes[i].new,
                 at + strlen(changes[i].old));
        FAILS(fpjit_scaling_restore(source, strlen(source), &state, &error), changes[i].status,
              changes[i].words);
    }
    FAILS(fpjit_scaling_restore("\xff\xfe"
                                "f\0p\0",
                                6, &state, &error),
          FPJIT_ERROR_ARGUMENT, "not UTF-8");
    cr_expect_null(state);
}

Test(saved_state, the_longest_window_and_a_table_round_trip)
{
    fpjit_scaling_options options = {sizeof options, .window = 65536};
    fpjit_scaling *state = NULL, *restored = NULL;
    char *first = NULL, *second = NULL;
    OK(fpjit_scaling_create(spec_named("nf4:block=tensor"), &options, &state, &error));
    OK(fpjit_scaling_save(state, &first, &error));
    OK(fpjit_scaling_restore(first, strlen(first), &restored, &error));
    OK(fpjit_scaling_save(restored, &second, &error));
    cr_expect(strstr(first, "spec table:values=(-1,") && strcmp(first, second) == 0);
    fpjit_free(first);
    fpjit_free(second);
    fpjit_scaling_free(state);
    fpjit_scaling_free(restored);
}
