/* Faults that each sanitizer must report, or a clean run would prove nothing. */
#include <criterion/criterion.h>
#include <limits.h>
#include <pthread.h>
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

static void *count_down(void *unused)
{
    for (int i = 0; i < 1000; i++)
        number--;
    return unused;
}

Test(planted, race)
{
    pthread_t other;
    pthread_create(&other, NULL, count_down, NULL);
    count_down(NULL);
    pthread_join(other, NULL);
}
