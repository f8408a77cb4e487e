/* A race that ThreadSanitizer must report, or a clean run would prove nothing. */
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

static volatile int number;
/* Relaxed, so it puts the two writes in turn and yet orders nothing. */
static atomic_bool is_written;

static void *write_first(void *unused)
{
    number = 1;
    atomic_store_explicit(&is_written, 1, memory_order_relaxed);
    return unused;
}

int main(void)
{
    pthread_t other;
    if (pthread_create(&other, NULL, write_first, NULL) != 0)
        return 1;
    while (!atomic_load_explicit(&is_written, memory_order_relaxed)) {
    }
    number = 2;
    return pthread_join(other, NULL);
}
