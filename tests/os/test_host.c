/* The library as a guest: threads, fork, and the host's floating-point mode. */
#include "harness.h"

#include "base/digest.h"
#include "os/pool.h"
#include "os/process.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

enum { SIDE = 512 };

TestSuite(host, .timeout = 120);

/* A hash of the bits of a job that needs subnormals, rounding to nearest and all threads. */
static uint64_t do_job(fpjit_context *context, const char *written)
{
    fpjit_tensor x, q;
    fpjit_spec *f32 = NULL, *type = NULL;
    if (fpjit_spec_parse("f32", &f32, NULL) || fpjit_spec_parse(written, &type, NULL) ||
        fpjit_tensor_allocate(&x, sizeof x, f32, SIDE, SIDE, NULL) ||
        fpjit_tensor_allocate(&q, sizeof q, type, SIDE, SIDE, NULL))
        abort();
    dice d = {1};
    for (uint32_t i = 0; i < SIDE * SIDE; i++)
        ((uint32_t *)x.codes.data)[i] = (uint32_t)(roll_bits(&d) & 0x80ffffff) | (i / SIDE % 2)
                                                                                     << 29;
    if (fpjit_quantize(context, &x, &q, NULL, NULL) ||
        fpjit_dequantize(context, &q, &x, NULL, NULL))
        abort();
    uint64_t hash = 0;
    for (int i = 0; i < SIDE * SIDE; i++)
        hash = hash * 1000003 + ((uint32_t *)x.codes.data)[i];
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_spec_free(f32);
    fpjit_spec_free(type);
    return hash;
}

#define JOB "e4m3:bias=130,block=32"

static uint64_t plain_result(void)
{
    fpjit_context *context = must_create_context(NULL, 1);
    uint64_t hash = do_job(context, JOB);
    fpjit_context_free(context);
    return hash;
}

/* Likewise for the helpers, and for specs with numbers that the host's own code has to handle. */
static uint64_t do_training(fpjit_context *context)
{
    static const char saved[] = "fpjit-scaling 1 spec e4m3 window 2 margin 0 in_time 0 count 2 "
                                "scale_inv 0x1p-127 maxima 1e-44 nan end";
    uint32_t input[] = {3, 0x80000100, 0x3f8ccccd, 0x7f800000}, results[8] = {0};
    fpjit_tensor x = tensor_on("f32", 1, 4, input, NULL), y = tensor_on("f32", 1, 4, results, NULL),
                 q = tensor_on("e4m3:block=tensor", 1, 4, results + 4, results + 5);
    fpjit_scaling *state = NULL;
    char *after = NULL;
    const fpjit_spec *table = spec_named("table:values=(-1e-42,0,1e-44,2)");
    if (fpjit_scaling_restore(saved, strlen(saved), &state, NULL) ||
        fpjit_scaling_quantize(context, state, &x, &q, NULL, NULL) ||
        fpjit_scaling_read(state, (float *)results + 6, NULL, NULL, NULL) ||
        fpjit_scaling_save(state, &after, NULL) || fpjit_dge(context, &x, table, &y, NULL, NULL) ||
        fpjit_best_log2_scale(context, &x, table, NULL, (int *)results + 7, NULL))
        abort();
    digest all =
        digest_extend(digest_extend((digest){0}, results, sizeof results), after, strlen(after));
    fpjit_free(after);
    fpjit_scaling_free(state);
    return all.low ^
           do_job(context,
                  "table:values=(-1,1e-44,0.3),block=16,peak=(0.3,1e-40),min_scale=1e-39") ^
           do_job(context, "nvfp4_torchao:rotate=8") ^ do_job(context, "razer") ^
           do_job(context, "uint4:block=32,rule=minmax");
}

/* Products of subnormals by each kind of sum, in a batch, and then a short search. */
static uint64_t do_products(fpjit_context *context)
{
    enum { ROWS = 64, COLUMNS = 2 };
    static const char *const accumulators[] = {NULL, "f32", "bf16:round=up", "h100-f16"};
    static uint32_t tiny[ROWS * SIDE], usual[COLUMNS * SIDE], sums[ROWS * COLUMNS];
    dice d = {2};
    for (int i = 0; i < ROWS * SIDE; i++) {
        tiny[i] = (uint32_t)roll_bits(&d) & 0x800fffff;
        usual[i % (COLUMNS * SIDE)] = 0x3f000000 | tiny[i];
    }
    fpjit_tensor inputs[2] = {tensor_on("f32", ROWS, SIDE, tiny, NULL),
                              tensor_on("f32", COLUMNS, SIDE, usual, NULL)},
                 c = tensor_on("f32", ROWS, COLUMNS, sums, NULL);
    inputs[1].transposed = true;
    digest all = {0};
    for (size_t i = 0; i < 2 * COUNT_OF(accumulators); i++) {
        fpjit_matmul_options o = {sizeof o, .accumulator = accumulators[i / 2],
                                  .batch = i % 2 ? ROWS : 0, .shares_b = true};
        if (fpjit_matmul(context, inputs, inputs + 1, &c, &o, NULL) || sums[0] << 1 == 0)
            abort();
        all = digest_extend(all, sums, sizeof sums);
    }
    fpjit_graph *graph =
        must_parse_graph("%a = input f32\n%b = input f32\n%c = gemm %a, %b\noutput %c");
    fpjit_prepare_options shapes = {sizeof shapes, .inputs = inputs, .input_count = 2};
    if (fpjit_tune(context, graph, &(fpjit_tune_options){sizeof(fpjit_tune_options), &shapes, 0.5},
                   NULL))
        abort();
    fpjit_graph_free(graph);
    return all.low;
}

Test(host, its_floating_point_mode_changes_no_bit_and_is_kept)
{
    fpjit_context *plain = must_create_context(NULL, 1);
    uint64_t expected = plain_result(), expected_training = do_training(plain);
    uint64_t expected_products = do_products(plain);
    fpjit_context_free(plain);
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    enum { FLUSH_AND_READ_AS_ZERO = 0x8040 };
    _mm_setcsr(_mm_getcsr() | FLUSH_AND_READ_AS_ZERO);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW | FE_DIVBYZERO);
    unsigned before = _mm_getcsr();
#endif
    fpjit_context *context = must_create_context(NULL, 3);
    uint64_t found = do_job(context, JOB), found_training = do_training(context);
    uint64_t found_products = do_products(context);
#if defined(__x86_64__)
    unsigned after = _mm_getcsr();
    fedisableexcept(FE_ALL_EXCEPT);
    cr_expect_eq(after, before);
#endif
    cr_expect_eq(fegetround(), FE_UPWARD);
    cr_expect_eq(found, expected);
    cr_expect_eq(found_training, expected_training);
    cr_expect_eq(found_products, expected_products);
    fpjit_context_free(context);
}

static void *do_every_job(void *hash)
{
    fpjit_context *context = must_create_context(NULL, 1);
    *(uint64_t *)hash = do_job(context, JOB) ^ do_training(context) ^ do_products(context);
    fpjit_context_free(context);
    return NULL;
}

Test(host, a_stack_of_128_kib_is_enough)
{
#ifdef SANITIZED
    cr_skip_test("a sanitizer's frames are larger");
#endif
    uint64_t expected = 0, found = 1;
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    cr_assert_eq(pthread_attr_setstacksize(&small, 128 << 10), 0);
    cr_assert_eq(pthread_create(&thread, &small, do_every_job, &found), 0);
    pthread_join(thread, NULL);
    do_every_job(&expected);
    cr_expect_eq(found, expected);
}

static void run_backward(void *most_tasks, int count, fpjit_task *task, void *argument)
{
    *(int *)most_tasks = (int)max64(*(int *)most_tasks, count);
    while (count-- > 0)
        task(argument, count);
}

static fpjit_context *counting_context(int threads, void *most_tasks)
{
    fpjit_context_options options = {.size = sizeof options,
                                     .threads = threads,
                                     .no_disk_cache = true,
                                     .parallel_for = run_backward,
                                     .user = most_tasks};
    fpjit_context *context = NULL;
    fpjit_error error;
    OK(fpjit_context_create(&options, &context, &error));
    return context;
}

Test(host, may_bring_its_own_threads)
{
    int most_tasks = 0;
    fpjit_context *context = counting_context(3, &most_tasks);
    cr_expect_eq(do_job(context, JOB), plain_result());
    cr_expect_eq(most_tasks, 3);
    fpjit_context_free(context);
}

Test(host, a_small_product_is_shared_among_many_threads)
{
    int most_tasks = 0;
    fpjit_context *context = counting_context(16, &most_tasks);
    fpjit_error error;
    dice d = {1};
    fpjit_tensor x = tensor_normal(&d, 1, 960), w = tensor_normal(&d, 960, 960),
                 y = tensor_new("f32", 1, 960);
    w.transposed = true;
    OK(fpjit_matmul(context, &x, &w, &y, NULL, &error));
    cr_expect_geq(most_tasks, 15);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&w);
    fpjit_tensor_free(&y);
    fpjit_context_free(context);
}

static int64_t longest_loop;

static int32_t loop_in_two_ranges(int64_t begin, int64_t end, int64_t grain, fpjit_range_task *task,
                                  void *argument)
{
    longest_loop = end - begin > longest_loop ? end - begin : longest_loop;
    task(begin + grain, end, argument);
    task(begin, begin + grain, argument);
    return 0;
}

Test(host, may_bring_a_loop_over_ranges)
{
    fpjit_range_loop *loop = loop_in_two_ranges;
    fpjit_context_options options = {.size = sizeof options,
                                     .threads = 3,
                                     .no_disk_cache = true,
                                     .parallel_for = fpjit_parallel_for_ranges,
                                     .user = (void *)&loop};
    fpjit_context *context = NULL;
    fpjit_error error;
    OK(fpjit_context_create(&options, &context, &error));
    cr_expect_eq(do_job(context, JOB), plain_result());
    cr_expect_eq(longest_loop, 3);
    fpjit_context_free(context);
    options.user = NULL;
    FAILS(fpjit_context_create(&options, &context, &error), FPJIT_ERROR_ARGUMENT, "`user`");
}

static void meet_the_others(void *arrived, int index)
{
    (void)index;
    atomic_fetch_add((atomic_int *)arrived, 1);
    while (atomic_load((atomic_int *)arrived) < 4)
        sched_yield();
}

static void do_nothing(void *argument, int index)
{
    (void)argument, (void)index;
}

static long count_sleeps(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

Test(host, workers_stay_awake_between_calls_and_sleep_when_idle)
{
    enum { CALLS = 1000 };
    pool *p = pool_create(2, NULL, NULL);
    /* On a busy machine some gaps are long, and those allow a sleep. */
    long before = count_sleeps(), long_gaps = 0;
    double last = monotonic_seconds();
    for (int i = 0; i < CALLS; i++) {
        double start = monotonic_seconds();
        pool_run(p, 2, do_nothing, NULL);
        while (monotonic_seconds() < start + 2e-4)
            continue;
        long_gaps += monotonic_seconds() - last > 9e-4;
        last = start;
    }
    cr_expect_lt(count_sleeps() - before, CALLS / 10 + 4 * long_gaps);
    usleep(100000);
    clock_t used = clock();
    usleep(300000);
    cr_expect_lt(clock() - used, CLOCKS_PER_SEC / 50);
    pool_release(p);
}

Test(host, the_pool_runs_its_tasks_at_once)
{
    pool *threads = pool_create(4, NULL, NULL);
    for (int round = 0; round < 50; round++) {
        atomic_int arrived = 0;
        pool_run(threads, 4, meet_the_others, &arrived);
        cr_assert_eq(arrived, 4);
    }
    pool_release(threads);
}

typedef struct worker {
    fpjit_context *context;
    uint64_t expected;
    int number, wrong;
} worker;

static void *work_and_compile(void *argument)
{
    worker *w = argument;
    for (int round = 0; round < 6; round++) {
        char fresh[40];
        snprintf(fresh, sizeof fresh, "e3m2:bias=%d", 6 * w->number + round);
        do_job(w->context, fresh);
        w->wrong += do_job(w->context, JOB) != w->expected;
    }
    return NULL;
}

Test(host, threads_share_a_context_while_another_forks)
{
    fpjit_context *context = must_create_context(NULL, 2);
    uint64_t expected = plain_result();
    pthread_t threads[3];
    worker workers[3];
    for (int i = 0; i < 3; i++) {
        workers[i] = (worker){context, expected, i, 0};
        cr_assert_eq(pthread_create(&threads[i], NULL, work_and_compile, &workers[i]), 0);
    }
    for (int i = 0; i < 6; i++) {
        pid_t child = fork();
        if (child == 0) {
            do_job(context, "e2m4:bias=-9");
            _exit(do_job(context, JOB) != expected);
        }
        int status = -1;
        cr_expect(waitpid(child, &status, 0) == child && status == 0);
    }
    for (int i = 0; i < 3; i++) {
        pthread_join(threads[i], NULL);
        cr_expect_eq(workers[i].wrong, 0);
    }
    fpjit_context_free(context);
}

Test(host, sets_threads_and_instruction_set_by_the_environment)
{
    fpjit_context *context = NULL;
    fpjit_error error;
    setenv("FPJIT_THREADS", "two", 1);
    FAILS(fpjit_context_create(NULL, &context, &error), FPJIT_ERROR_ARGUMENT,
          "FPJIT_THREADS must be from 1");
    setenv("FPJIT_THREADS", "7", 1);
    setenv("FPJIT_CPU", "avx2", 1);
    FAILS(fpjit_context_create(NULL, &context, &error), FPJIT_ERROR_ARGUMENT,
          "FPJIT_CPU: unknown instruction set 'avx2'");
    bool runs_here = false;
    for (size_t i = 0; fpjit_cpu_name(i, &runs_here); i++) {
        setenv("FPJIT_CPU", fpjit_cpu_name(i, NULL), 1);
        if (!runs_here) {
            FAILS(fpjit_context_create(NULL, &context, &error), FPJIT_ERROR_UNSUPPORTED,
                  "cannot run");
            continue;
        }
        OK(fpjit_context_create(NULL, &context, &error));
        cr_expect_str_eq(context_facts(context).cpu, fpjit_cpu_name(i, NULL));
        cr_expect_eq(context_facts(context).threads, 7);
        fpjit_context_free(context);
    }
}

static void write_file(const char *path, const char *contents)
{
    FILE *file = fopen(path, "w");
    cr_assert(file && fputs(contents, file) >= 0 && fclose(file) == 0);
}

Test(host, the_pool_follows_the_affinity_mask_and_the_quota)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    cr_expect_eq(usable_cores(), 1);

    enter_scratch_directory();
    cr_assert(mkdir("a", 0700) == 0 && mkdir("a/b", 0700) == 0 && mkdir("cpu,cpuacct", 0700) == 0);
    write_file("membership", "0::/a/b\n");
    write_file("a/b/cpu.max", "max 100000\n");
    cr_expect_eq(cgroup_cores("membership", "."), INT64_MAX);
    write_file("a/cpu.max", "250000 100000\n");
    cr_expect_eq(cgroup_cores("membership", "."), 3);
    write_file("membership", "5:memory:/a\n4:cpu,cpuacct:/docker/1\n");
    write_file("cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
    write_file("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    cr_expect_eq(cgroup_cores("membership", "."), 2);
    leave_scratch_directory();
}
