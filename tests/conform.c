/* Runs conformance checks by number: under qemu, or to repeat a failure in a debugger.
 *
 *     fpjit-conform formats|tables|graphs|recipes|gemms|accumulators|schedules|mma FIRST COUNT
 * [TARGET]
 */
#include "support/support.h"

#include <stdio.h>
#include <stdlib.h>

static verdict check(fpjit_context *context, const char *kind, int number)
{
    if (strcmp(kind, "graphs") == 0)
        return check_random_graph(context, (uint64_t)number);
    if (strcmp(kind, "gemms") == 0)
        return check_random_gemm(context, (uint64_t)number);
    if (strcmp(kind, "accumulators") == 0)
        return check_random_accumulator(context, (uint64_t)number);
    if (strcmp(kind, "schedules") == 0)
        return check_random_schedules(context, (uint64_t)number);
    if (strcmp(kind, "mma") == 0)
        return check_random_mma(context, (uint64_t)number);
    if (strcmp(kind, "recipes") == 0)
        return check_random_recipe(context, (uint64_t)number);
    if (strcmp(kind, "tables") == 0)
        return check_random_table(context, number);
    spec type = conformance_format(number);
    return strcmp(kind, "formats") == 0 ? check_format(context, &type, (uint64_t)number)
                                        : "unknown kind";
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(
            stderr,
            "usage: fpjit-conform formats|tables|graphs|recipes|gemms|accumulators|schedules|mma "
            "FIRST COUNT [TARGET]\n");
        return 2;
    }
    int first = (int)strtol(argv[2], NULL, 10), count = (int)strtol(argv[3], NULL, 10), failed = 0;
    fpjit_context *context = must_create_context(argc > 4 ? argv[4] : NULL, 3);
    for (int number = first; number < first + count; number++) {
        verdict result = check(context, argv[1], number);
        if (result)
            fprintf(stderr, "%s %d: %s\n", argv[1], number, result);
        failed += result != NULL;
    }
    fpjit_context_free(context);
    printf("%s: %d passed, %d failed\n", argv[1], count - failed, failed);
    return failed || count < 1;
}
