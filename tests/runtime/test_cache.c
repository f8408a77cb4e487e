#include "harness.h"

#include "base/digest.h"
#include "runtime/context.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(cache, .init = enter_scratch_directory, .fini = leave_scratch_directory);

enum { RACED_KERNELS = 4 };

static fpjit_error error;
static char logged[4096];

static void keep_log(void *unused, const char *message)
{
    (void)unused;
    snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", message);
}

static fpjit_context *open_context(const char *directory, uint64_t cap_bytes)
{
    fpjit_context_options options = {.size = sizeof options,
                                     .threads = 1,
                                     .cache_directory = directory,
                                     .cache_bytes = cap_bytes,
                                     .log = keep_log};
    fpjit_context *context = NULL;
    logged[0] = '\0';
    OK(fpjit_context_create(&options, &context, &error));
    return context;
}

/* Each bias is another kernel, and its result is checked. */
static void cast_with_bias(fpjit_context *context, int bias, int64_t count)
{
    char written[40];
    snprintf(written, sizeof written, "int16:bias=%d", bias);
    float values[64] = {3};
    int16_t codes[64] = {0};
    fpjit_tensor x = tensor_on("f32", 1, count, values, NULL),
                 q = tensor_on(written, 1, count, codes, NULL);
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    cr_assert_eq(codes[0], 3 << bias);
}

/* Whether a new context, as in a new process, has to compile. */
static bool compiles_anew(const char *directory, int bias, uint64_t cap_bytes)
{
    fpjit_context *context = open_context(directory, cap_bytes);
    cast_with_bias(context, bias, 1);
    fpjit_context_info info = context_facts(context);
    cr_assert_eq(info.compiles + info.disk_hits, 1);
    fpjit_context_free(context);
    return info.compiles;
}

static spec_text only_entry(const char *pattern)
{
    glob_t found;
    spec_text path;
    cr_assert(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    snprintf(path.text, sizeof path.text, "%s", found.gl_pathv[0]);
    globfree(&found);
    return path;
}

Test(cache, memory_first_and_then_disk)
{
    fpjit_context *context = open_context("new/cache", 0);
    cast_with_bias(context, 1, 1);
    cast_with_bias(context, 1, 64);
    cast_with_bias(context, 2, 1);
    fpjit_context_info info = context_facts(context);
    cr_expect(info.compiles == 2 && info.memory_hits == 1 && info.disk_hits == 0 &&
              info.compile_seconds > 0);
    cr_expect(strstr(logged, "compiled") && strstr(logged, "memory cache hit"), "%s", logged);

    cr_expect_not(compiles_anew("new/cache", 2, 0));
    cr_expect(strstr(logged, "disk cache hit"));
    struct stat facts;
    cr_expect(stat("new/cache", &facts) == 0 && (facts.st_mode & 0777) == 0700);

    fpjit_cache_info usage = {.size = sizeof usage};
    close(creat("new/cache/notes.txt", 0600));
    OK(fpjit_cache_describe(context, &usage, &error));
    cr_expect(usage.entries == 2 && usage.bytes > 1000);
    OK(fpjit_cache_clear(context, &error));
    cr_expect_str_eq(only_entry("new/cache/*").text, "new/cache/notes.txt");
    cr_expect(compiles_anew("new/cache", 2, 0));
    fpjit_context_free(context);
}

static void cast_once(fpjit_context *context, const char *cpu, int unused)
{
    (void)context, (void)unused;
    setenv("FPJIT_CPU", cpu, 1);
    cr_expect(compiles_anew("cache", 1, 0), "%s", cpu);
}

Test(cache, each_instruction_set_has_entries_of_its_own)
{
    on_each_target(cast_once, 0);
}

Test(cache, an_entry_is_as_its_readme_says)
{
    compiles_anew("c", 1, 0);
    spec_text path = only_entry("c/*.fpk");
    uint64_t words[4096];
    int file = open(path.text, O_RDONLY);
    ssize_t length = read(file, words, sizeof words);
    close(file);
    cr_assert(length > 32 && memcmp(words, "fpjit-o1", 8) == 0 &&
              words[1] == (uint64_t)length - 32);
    cr_expect_arr_eq(words + 4, "\177ELF", 4);

    digest key = {.low = strtoull(path.text + 18, NULL, 16)};
    path.text[18] = '\0';
    key.high = strtoull(path.text + 2, NULL, 16);
    cr_expect(digest_equal(digest_extend(key, words + 4, words[1]), (digest){words[2], words[3]}));
}

Test(cache, a_bad_entry_is_a_miss_and_is_replaced)
{
    compiles_anew("other", 2, 0);
    compiles_anew("cache", 1, 0);
    spec_text path = only_entry("cache/*");
    for (int damage = 0; damage < 6; damage++) {
        int file = open(path.text, O_WRONLY);
        bool done = damage == 0   ? ftruncate(file, 100) == 0
                    : damage == 1 ? ftruncate(file, 0) == 0
                    : damage == 2 ? pwrite(file, "?", 1, 200) == 1
                    : damage == 3 ? fchmod(file, 0666) == 0
                    : damage == 4 ? rename(only_entry("other/*").text, path.text) == 0
                                  : unlink(path.text) == 0 && mkfifo(path.text, 0600) == 0;
        close(file);
        cr_assert(done);
        cr_expect(compiles_anew("cache", 1, 0), "damage %d", damage);
        cr_expect(strstr(logged, "damaged or foreign"));
        cr_expect_not(compiles_anew("cache", 1, 0), "damage %d", damage);
    }
}

Test(cache, a_directory_that_is_unsafe_or_missing_is_not_used)
{
    compiles_anew("cache", 1, 0);
    cr_assert_eq(chmod("cache", 0770), 0);
    cr_expect(compiles_anew("cache", 1, 0));
    cr_expect(strstr(logged, "another user"));
    cr_expect(compiles_anew("cache", 2, 0));
    only_entry("cache/*");

    close(creat("file", 0600));
    cr_expect(compiles_anew("file/cache", 1, 0));
    fpjit_context *context = open_context("file/cache", 0);
    FAILS(fpjit_cache_clear(context, &error), FPJIT_ERROR_SYSTEM, "cannot open or create");
    fpjit_context_free(context);
}

/* A child may not use Criterion's assertions. It ends with 0 if every result was right. */
static pid_t start_writer(int first_bias, int count, void (*set_up)(void))
{
    pid_t child = fork();
    if (child != 0)
        return child;
    if (set_up)
        set_up();
    fpjit_context_options options = {sizeof options, .threads = 1, .cache_directory = "cache"};
    fpjit_context *context = NULL;
    bool is_right = fpjit_context_create(&options, &context, NULL) == FPJIT_OK;
    for (int i = 0; i < count && is_right; i++) {
        int bias = (first_bias + i) % RACED_KERNELS;
        char written[40];
        snprintf(written, sizeof written, "int16:bias=%d", bias);
        int16_t code = 0;
        fpjit_tensor x = {sizeof x, spec_named("f32"), 1, 1, {&(float){3}, sizeof(float)}};
        fpjit_tensor q = {sizeof q, spec_named(written), 1, 1, {&code, sizeof code}};
        is_right = fpjit_quantize(context, &x, &q, NULL, NULL) == FPJIT_OK && code == 3 << bias;
    }
    _exit(!is_right);
}

static int status_of(pid_t child)
{
    int status = -1;
    return waitpid(child, &status, 0) == child ? status : -1;
}

static size_t count_files(void)
{
    glob_t found = {0};
    glob("cache/{*,.[!.]*}", GLOB_BRACE, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

Test(cache, sixteen_processes_race_on_an_empty_one, .timeout = 120)
{
    pid_t children[16];
    for (int i = 0; i < 16; i++)
        children[i] = start_writer(i / 8, RACED_KERNELS, NULL);
    for (int i = 0; i < 16; i++)
        cr_expect_eq(status_of(children[i]), 0);
    cr_expect_eq(count_files(), RACED_KERNELS);
    for (int bias = 0; bias < RACED_KERNELS; bias++)
        cr_expect_not(compiles_anew("cache", bias, 0));
}

static void die_in_the_first_write(void)
{
    signal(SIGXFSZ, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0});
}

Test(cache, killed_writers_leave_nothing_that_is_taken_for_an_entry, .timeout = 120)
{
    int status = status_of(start_writer(0, 1, die_in_the_first_write));
    cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ && count_files() == 1);
    for (unsigned round = 0; round < 12; round++) {
        pid_t child = start_writer((int)round, RACED_KERNELS, NULL);
        usleep(3000 * round);
        kill(child, SIGKILL);
        status_of(child);
    }
    for (int bias = 0; bias < RACED_KERNELS; bias++) {
        compiles_anew("cache", bias, 0);
        cr_expect_null(strstr(logged, "damaged"));
        cr_expect_not(compiles_anew("cache", bias, 0));
    }
}

static void fail_writes_part_way(void)
{
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, 100});
}

/* Permissions do not hold root back, unless it gives up that power. */
static void obey_permissions(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {{0}};
    syscall(SYS_capset, &header, none);
}

Test(cache, a_full_or_read_only_directory_only_costs_time, .timeout = 120)
{
    compiles_anew("cache", 0, 0);
    cr_expect_eq(status_of(start_writer(0, 3, fail_writes_part_way)), 0);
    cr_expect_eq(count_files(), 1);
    cr_assert_eq(chmod("cache", 0500), 0);
    cr_expect_eq(status_of(start_writer(0, 3, obey_permissions)), 0);
    cr_expect_eq(count_files(), 1);
    cr_assert_eq(chmod("cache", 0700), 0);
}

Test(cache, the_least_recently_used_go_when_it_is_full)
{
    compiles_anew("cache", 1, 0);
    struct stat entry;
    cr_assert_eq(stat(only_entry("cache/*").text, &entry), 0);
    uint64_t cap = 4 * (uint64_t)entry.st_size;
    for (int bias = 2; bias < 10; bias++) {
        cr_expect(compiles_anew("cache", bias, cap));
        /* File times move in ticks of a few milliseconds. */
        usleep(15000);
        cr_expect_not(compiles_anew("cache", 1, cap));
    }
    fpjit_context *context = open_context("cache", cap);
    fpjit_cache_info usage = {.size = sizeof usage};
    OK(fpjit_cache_describe(context, &usage, &error));
    cr_expect(usage.bytes <= cap && usage.entries >= 2);
    cr_expect(compiles_anew("cache", 2, cap));
    fpjit_context_free(context);
}

Test(cache, memory_holds_a_bounded_number_of_kernels)
{
    fpjit_context *context = open_context("cache", 0);
    for (int i = 0; i <= REMEMBERED_KERNELS + 1; i++) {
        char program[80];
        snprintf(program, sizeof program, "%%x = input f32\noutput %%x as y%d",
                 i % (REMEMBERED_KERNELS + 1));
        fpjit_graph *graph = must_parse_graph(program);
        fpjit_kernel *kernel = NULL;
        OK(fpjit_prepare(context, graph, NULL, &kernel, &error));
        fpjit_kernel_free(kernel);
        fpjit_graph_free(graph);
    }
    fpjit_context_info info = context_facts(context);
    cr_expect(info.compiles == 1 && info.memory_hits == 0);
    fpjit_context_free(context);
}

static void expect_directory(const char *expected)
{
    fpjit_context *context = open_context(NULL, 0);
    cr_expect_str_eq(context_facts(context).cache_directory, expected);
    fpjit_context_free(context);
}

Test(cache, is_where_the_environment_says)
{
    setenv("FPJIT_CACHE_DIR", "", 1);
    setenv("XDG_CACHE_HOME", "relative", 1);
    setenv("HOME", "/home/someone", 1);
    expect_directory("/home/someone/.cache/fpjit");
    setenv("XDG_CACHE_HOME", "/caches", 1);
    expect_directory("/caches/fpjit");
    setenv("FPJIT_CACHE_DIR", "/kernels", 1);
    expect_directory("/kernels");
}
