/* Runs conformance checks by number: under qemu, or to repeat a failure in a debugger.
 *
 *     fpjit-conform KIND FIRST COUNT [TARGET]
 *
 * The kind "sources" only prints the random definitions. */
#include "support/support.h"

#include "ir/definition.h"

#include <stdio.h>
#include <stdlib.h>

static verdict check_numbered_format(fpjit_context *context, uint64_t number)
{
    spec type = conformance_format((int)number);
    return check_format(context, &type, number);
}

static verdict check_numbered_table(fpjit_context *context, uint64_t number)
{
    return check_random_table(context, (int)number);
}

static verdict print_definition(fpjit_context *context, uint64_t number)
{
    (void)context;
    spec type = roll_definition(number);
    puts(type.written->text);
    spec_drop(&type);
    return NULL;
}

static const struct kind {
    const char *name;
    verdict (*check)(fpjit_context *context, uint64_t number);
} kinds[] = {{"formats", check_numbered_format},
             {"tables", check_numbered_table},
             {"graphs", check_random_graph},
             {"recipes", check_random_recipe},
             {"gemms", check_random_gemm},
             {"accumulators", check_random_accumulator},
             {"schedules", check_random_schedules},
             {"mma", check_random_mma},
             {"definitions", check_random_definition},
             {"expressions", check_random_expression},
             {"shipped", check_shipped_format},
             {"sources", print_definition}};

int main(int argc, char **argv)
{
    const struct kind *chosen = NULL;
    for (size_t i = 0; i < COUNT_OF(kinds) && argc >= 4; i++)
        chosen = strcmp(argv[1], kinds[i].name) == 0 ? &kinds[i] : chosen;
    if (!chosen) {
        fprintf(stderr, "usage: fpjit-conform KIND FIRST COUNT [TARGET]\nThe kinds are:");
        for (size_t i = 0; i < COUNT_OF(kinds); i++)
            fprintf(stderr, " %s", kinds[i].name);
        fprintf(stderr, "\n");
        return 2;
    }
    int first = (int)strtol(argv[2], NULL, 10), count = (int)strtol(argv[3], NULL, 10), failed = 0;
    fpjit_context *context = must_create_context(argc > 4 ? argv[4] : NULL, 3);
    for (int number = first; number < first + count; number++) {
        verdict result = chosen->check(context, (uint64_t)number);
        if (result)
            fprintf(stderr, "%s %d: %s\n", argv[1], number, result);
        failed += result != NULL;
    }
    fpjit_context_free(context);
    printf("%s: %d passed, %d failed\n", argv[1], count - failed, failed);
    return failed || count < 1;
}
