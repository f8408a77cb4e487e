/* Long use, and large tensors. */
#include "harness.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(endurance, .init = enter_scratch_directory, .fini = leave_scratch_directory);

static fpjit_error error;

/* The heap in use, and all mappings. Resident memory would also move with huge pages. */
static long kilobytes_held(void)
{
    char line[200] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    cr_assert(file && fgets(line, sizeof line, file));
    fclose(file);
    struct mallinfo2 heap = mallinfo2();
    long mapped = strtol(line, NULL, 10) * sysconf(_SC_PAGESIZE) - (long)heap.arena;
    return (mapped + (long)heap.uordblks) / 1024;
}

/* Each cycle has a context of its own, so its code is really loaded and unloaded. */
Test(endurance, memory_stays_flat_over_10000_kernels)
{
    enum { CYCLES = 10000, WARM = 1000 };
    fpjit_graph *graph = must_parse_graph("%x = input f32\n%y = cast %x to e4m3\noutput %y");
    fpjit_context_options options = {sizeof options, .threads = 1, .cache_directory = "cache"};
    long before = 0;
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        fpjit_context *context = NULL;
        fpjit_kernel *kernel = NULL;
        if (fpjit_context_create(&options, &context, &error) ||
            fpjit_prepare(context, graph, NULL, &kernel, &error))
            cr_assert_fail("cycle %d: %s", cycle, error.message);
        fpjit_kernel_free(kernel);
        fpjit_context_free(context);
        before = cycle == WARM ? kilobytes_held() : before;
    }
    long growth = kilobytes_held() - before;
    cr_expect_lt(growth, 256, "it grew by %ld kB", growth);
    fpjit_graph_free(graph);
}

/* Each table goes through a handle, a parsed graph, an accumulator, a refusal and a kernel's code.
 */
Test(endurance, tables_are_freed_with_their_last_user)
{
    enum { TABLES = 12000, WARM = 1000, VALUES = 32 };
    fpjit_context *context = must_create_context(NULL, 1);
    long before = 0;
    for (int n = 0; n < TABLES; n++) {
        char table[8 * VALUES + 40] = "table:values=(0", program[4 * sizeof table];
        for (int i = 1; i < VALUES; i++)
            sprintf(table + strlen(table), ",%d%s", n + i, i + 1 < VALUES ? "" : ")");
        sprintf(program, "type t = %s\n%%x = input t\n%%y = gemm %%x, %%x, acc=(%s)\noutput %%y",
                table, table);
        fpjit_graph *graph = must_parse_graph(program);
        fpjit_spec *handle = NULL;
        fpjit_kernel *kernel = NULL;
        bool is_right = fpjit_spec_parse(table, &handle, NULL) == FPJIT_OK;
        fpjit_spec_free(handle);
        sprintf(program, "%s,block=2,scale=(%s)", table, table);
        is_right = is_right && fpjit_spec_parse(program, &handle, NULL) == FPJIT_ERROR_SPEC;
        if (!is_right || (n == 0 && fpjit_prepare(context, graph, NULL, &kernel, &error)))
            cr_assert_fail("table %d", n);
        fpjit_graph_free(graph);
        fpjit_kernel_free(kernel);
        before = n == WARM ? kilobytes_held() : before;
    }
    long growth = kilobytes_held() - before;
    cr_expect_lt(growth, 256, "it grew by %ld kB", growth);
    fpjit_context_free(context);
}

Test(endurance, a_tensor_may_have_more_than_2_to_the_31_elements)
{
    static const int64_t columns[] = {INT64_C(33) << 26, 1 << 16};
    size_t count = (size_t)columns[0], bytes = count / 4;
    uint8_t *from = mmap(NULL, count, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uint8_t *to = must_allocate(bytes, 1);
    cr_assert_neq(from, MAP_FAILED);
    from[count - 1] = 9, from[(size_t)1 << 31] = 2, from[1] = 1;
    fpjit_context *context = must_create_context(NULL, 2);
    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        float largest = 0;
        fpjit_tensor x = tensor_on("uint8", columns[0] / columns[i], columns[i], from, NULL),
                     q = tensor_on("uint2", x.rows, x.columns, memset(to, 0xff, bytes), NULL),
                     amax = tensor_on("f32", 1, 1, &largest, NULL);
        OK(fpjit_quantize(context, &x, &q,
                          &(fpjit_cast_options){sizeof(fpjit_cast_options), .amax = &amax},
                          &error));
        size_t nonzero = 0;
        for (size_t at = 0; at < bytes; at++)
            nonzero += to[at] != 0;
        cr_expect(largest == 9 && nonzero == 3 && to[0] == 1 << 2 && to[(size_t)1 << 29] == 2 &&
                  to[bytes - 1] == 3 << 6);
    }
    fpjit_context_free(context);
    munmap(from, count);
    free(to);
}
