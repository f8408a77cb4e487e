/* Faults that AddressSanitizer and UBSan must report, or a clean run would prove nothing. */
#include <criterion/criterion.h>
#include <limits.h>
#include <stdlib.h>

static int *volatile pointer;
static volatile int number = INT_MAX;

Test(planted, leak)
{
    for (int i = 0; i < 100; i++)
        pointer = malloc(sizeof *pointer);
}

Test(planted, use_after_free)
{
    pointer = malloc(sizeof *pointer);
    free(pointer);
    number = *pointer; // NOLINT(clang-analyzer-unix.Malloc)
}

Test(planted, overflow)
{
    number++;
}
