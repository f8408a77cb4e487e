/* Where winners are kept, whom they serve, and their form as text. */
#include "products.h"

#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(tuning_tables, .init = enter_scratch_directory, .fini = leave_scratch_directory);

/* Users have such files. Never change these lines. */
#define FIRST_ENTRY                                                                \
    "target=sm_90a model=NVIDIA_H100 threads=0 a=e4m3 a_along=k b=e4m3 b_along=n " \
    "acc=fused:group=32,bits=13 promote=128 shape=4096x4096x4096 schedule=tiled"
#define SECOND_ENTRY                                                                  \
    "target=x86-64-v3 model=AuthenticAMD-25-1 threads=8 a=bf16 a_along=k "            \
    "b=e2m1:block=32x1,scale=e8m0 b_along=k acc=default promote=0 shape=1x4096x4096 " \
    "schedule=narrow:tile=1x32,depth=4096,slice=512,block=256x1024,split=any"
#define HEADING "fpjit-tuning 1\n"
#define VERSION_1 HEADING FIRST_ENTRY "\n" SECOND_ENTRY "\n"

/* Legal on every CPU, and no heuristic's choice. */
#define UNUSUAL "wide:tile=1x16,depth=192,slice=64,block=64x128,split=rows,panel=64,unroll=2"

static fpjit_error error;

static fpjit_context *open_context(const char *directory, int threads)
{
    fpjit_context_options options = {sizeof options, threads, .cache_directory = directory};
    fpjit_context *context = NULL;
    OK(fpjit_context_create(&options, &context, &error));
    return context;
}

static fpjit_status import(fpjit_context *context, const char *table)
{
    return fpjit_tuning_import(context, table, strlen(table), NULL, &error);
}

static void expect_table(fpjit_context *context, const char *expected)
{
    char *table = NULL;
    OK(fpjit_tuning_export(context, &table, &error));
    cr_expect_str_eq(table, expected, "%s", table);
    fpjit_free(table);
}

Test(tuning_tables, version_1_opens_however_it_was_saved)
{
    static const char *const tables[] = {VERSION_1,
                                         "\xef\xbb\xbf"
                                         "fpjit-tuning 1\r\n" SECOND_ENTRY "\r\n" FIRST_ENTRY,
                                         "# Caf\xc3\xa9\n\n\tfpjit-tuning\xc2\xa0"
                                         "1 # A note\n  " FIRST_ENTRY " \r" SECOND_ENTRY "\n\n",
                                         HEADING SECOND_ENTRY "\n\xef\xbb\xbf" HEADING FIRST_ENTRY
                                                              "\n"};
    fpjit_context *context = open_context("cache", 1), *other = open_context("cache", 1);
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        size_t entries = 0;
        OK(fpjit_tuning_import(context, tables[i], strlen(tables[i]), &entries, &error));
        cr_expect_eq(entries, 2);
        OK(fpjit_cache_clear(context, &error));
        expect_table(context, VERSION_1);
        expect_table(other, VERSION_1);
        OK(fpjit_tuning_clear(context, &error));
        expect_table(context, HEADING);
        expect_table(other, HEADING);
    }
    fpjit_context_free(context);
    fpjit_context_free(other);
}

Test(tuning_tables, a_mistake_records_nothing)
{
    static const char *const cases[][2] = {
        {"", "it is empty"},
        {FIRST_ENTRY, "line 1: expected 'fpjit-tuning 1'"},
        {"fpjit-tuning one", "line 1: expected"},
        {VERSION_1 "target=aarch64\n", "line 4: it ends before model="},
        {VERSION_1 "\r\nmodel=none\n", "line 5: expected target="},
        {VERSION_1 "target= model=none\n", "expected target= and a value"},
        {VERSION_1 FIRST_ENTRY " fast\n", "more after the schedule"},
        {VERSION_1 "target=\xc3\xa9\n", "the byte 0xc3"}};
    fpjit_context *context = open_context("cache", 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        FAILS(import(context, cases[i][0]), FPJIT_ERROR_ARGUMENT, cases[i][1]);
    FAILS(import(context, VERSION_1 "fpjit-tuning 2\n"), FPJIT_ERROR_UNSUPPORTED, "a newer fpjit");
    size_t entries = 1;
    FAILS(fpjit_tuning_import(context,
                              "\xff\xfe"
                              "f\0p\0",
                              6, &entries, &error),
          FPJIT_ERROR_ARGUMENT, "UTF-16");
    cr_expect_eq(entries, 0);
    expect_table(context, HEADING);
    fpjit_context_free(context);
}

static bool stop_after_one_race(void *unused, const fpjit_candidate *candidate)
{
    (void)unused;
    return candidate->is_heuristic;
}

/* Tunes, and then edits the table. */
static void make_winner(fpjit_context *context, const example *e, const char *schedule)
{
    fpjit_tune_options options = {sizeof options, &e->options, 1e6, stop_after_one_race};
    char *table = NULL, edited[600];
    OK(fpjit_tune(context, e->graph, &options, &error));
    OK(fpjit_tuning_export(context, &table, &error));
    const char *end = strstr(table, " schedule=");
    cr_assert(end && strstr(table, " threads=1 a=bf16 a_along=k b=e4m3 b_along=k acc=default "
                                   "promote=0 shape=4x64x128 schedule="),
              "%s", table);
    snprintf(edited, sizeof edited, "%.*s schedule=%s", (int)(end - table), table, schedule);
    OK(import(context, edited));
    fpjit_free(table);
}

static bool takes_winner(fpjit_context *context, const char *b, const char *keys, extent shape)
{
    example *e = example_create(context, "bf16", b, keys, shape, 100);
    bool takes = strcmp(example_schedule(context, e, 0).text, UNUSUAL) == 0;
    example_free(e);
    return takes;
}

static const extent tuned_shape = {3, 40};

Test(tuning_tables, a_winner_serves_like_products_in_any_context_and_process)
{
    fpjit_context *context = open_context("cache", 1);
    example *e = example_create(context, "bf16", "e4m3", "", tuned_shape, 100);
    cr_expect_not(takes_winner(context, "e4m3", "", tuned_shape));
    make_winner(context, e, UNUSUAL);
    cr_expect(takes_winner(context, "e4m3", "", tuned_shape));
    cr_expect(takes_winner(context, "e4m3:round=zero", ", alpha=2 to f16", (extent){4, 64}));
    cr_expect_not(takes_winner(context, "e4m3", "", (extent){5, 40}));
    cr_expect_not(takes_winner(context, "e5m2", "", tuned_shape));
    cr_expect_not(takes_winner(context, "e4m3", ", acc=f32", tuned_shape));
    for (int threads = 1; threads <= 2; threads++) {
        fpjit_context *other = open_context("cache", threads);
        cr_expect_eq(takes_winner(other, "e4m3", "", tuned_shape), threads == 1);
        fpjit_context_free(other);
    }
    pid_t child = fork();
    if (child == 0)
        _exit(!takes_winner(open_context("cache", 1), "e4m3", "", tuned_shape));
    int status = -1;
    cr_expect(waitpid(child, &status, 0) == child && status == 0);
    OK(fpjit_tuning_clear(context, &error));
    cr_expect_not(takes_winner(context, "e4m3", "", tuned_shape));
    example_free(e);
    fpjit_context_free(context);
}

/* The disk cache is keyed by the source, so a hit there shows that two calls had the same code. */
Test(tuning_tables, a_winner_serves_one_line_calls)
{
    fpjit_context *context = open_context("cache", 1);
    example *e = example_create(context, "bf16", "e4m3", "", tuned_shape, 100);
    dice d = {1};
    placed a = place_normal(&d, "bf16", (extent){3, 100}),
           b = place_normal(&d, "e4m3", (extent){40, 100});
    placed c = product_of(context, a.tensor, turned(b.tensor), "f32", MATMUL_OPTIONS());
    make_winner(context, e, UNUSUAL);
    fpjit_context_info before = context_facts(context);
    for (int pinned = 0; pinned < 2; pinned++) {
        placed again = product_of(context, a.tensor, turned(b.tensor), "f32",
                                  MATMUL_OPTIONS(.schedule = pinned ? UNUSUAL : NULL));
        cr_expect_null(tensor_compare(&again.tensor, &c.tensor));
        cr_expect_eq(context_facts(context).compiles, before.compiles + 1);
        placed_free(&again);
    }
    placed_free(&a);
    placed_free(&b);
    placed_free(&c);
    example_free(e);
    fpjit_context_free(context);
}

Test(tuning_tables, an_entry_whose_schedule_is_gone_is_passed_over)
{
    static const char *const gone[] = {"tall:tile=4x4", "wide:prefetch=2", "wide:tile=99x16"};
    fpjit_context *context = open_context("cache", 1);
    example *e = example_create(context, "bf16", "e4m3", "", tuned_shape, 100);
    schedule_text usual = example_schedule(context, e, 0);
    for (size_t i = 0; i < COUNT_OF(gone); i++) {
        make_winner(context, e, gone[i]);
        cr_expect_str_eq(example_schedule(context, e, 0).text, usual.text);
    }
    example_free(e);
    fpjit_context_free(context);
}

static bool count_winners(void *count, const fpjit_candidate *candidate)
{
    *(int *)count += candidate->is_winner;
    return true;
}

static void expect_only_the_context_to_know(const char *directory)
{
    fpjit_context *context = open_context(directory, 1);
    FAILS(import(context, VERSION_1), FPJIT_ERROR_SYSTEM, "only this context will know");
    expect_table(context, VERSION_1);

    /* A product of one term has so few schedules that its search ends by itself. */
    example *e =
        example_create(context, "f32", "f32", ", acc=f32\n%d = gemm %c, %b, acc=f32\noutput %d",
                       (extent){1, 1}, 1);
    int winners = 0;
    fpjit_tune_options options = {sizeof options, &e->options, 1e6, count_winners, &winners};
    FAILS(fpjit_tune(context, e->graph, &options, &error), FPJIT_ERROR_SYSTEM,
          "only this context will know");
    cr_expect_eq(winners, 2);
    example_free(e);
    fpjit_context_free(context);
}

Test(tuning_tables, with_a_directory_that_cannot_be_made)
{
    FILE *file = fopen("file", "w");
    cr_assert(file && fclose(file) == 0);
    expect_only_the_context_to_know("file/cache");
}

/* Root may write anywhere, so it plays another user meanwhile. */
Test(tuning_tables, with_a_read_only_directory)
{
    enum { NOBODY = 65534 };
    const char *version = NULL;
    OK(fpjit_cpu_compiler(&version, &error));
    uid_t user = geteuid();
    if (user == 0 && (chown(".", NOBODY, NOBODY) != 0 || seteuid(NOBODY) != 0))
        cr_skip_test("there is no other user");
    cr_assert_eq(mkdir("cache", 0500), 0);
    expect_only_the_context_to_know("cache");
    cr_assert_eq(seteuid(user), 0);
}

static pid_t clear_for_ever(fpjit_status (*clear)(fpjit_context *, fpjit_error *))
{
    fpjit_context *context = open_context("cache", 1);
    pid_t parent = getpid(), child = fork();
    while (child == 0)
        if (clear(context, NULL) != FPJIT_OK || getppid() != parent)
            _exit(1);
    fpjit_context_free(context);
    return child;
}

Test(tuning_tables, a_writer_does_not_fail_while_another_process_clears)
{
    for (int clears_winners = 0; clears_winners < 2; clears_winners++) {
        pid_t child = clear_for_ever(clears_winners ? fpjit_tuning_clear : fpjit_cache_clear);
        fpjit_context *writer = open_context("cache", 1);
        for (int i = 0; i < 300; i++) {
            OK(fpjit_tuning_clear(writer, &error));
            OK(import(writer, VERSION_1));
            fpjit_context *reader = open_context("cache", 1);
            if (!clears_winners)
                expect_table(reader, VERSION_1);
            fpjit_context_free(reader);
        }
        fpjit_context_free(writer);
        cr_expect(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    }
}
