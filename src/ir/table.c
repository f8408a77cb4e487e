/* The value tables of this process. Specs hold their addresses, and so stay small. */
#include "ir/spec.h"

#include "base/digest.h"

#include <pthread.h>
#include <stdlib.h>

enum { LISTS = 256 };

/* It guards the lists and the counts of references. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static value_table *lists[LISTS];

void tables_lock(void)
{
    pthread_mutex_lock(&lock);
}

void tables_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

/* The link that leads to these values, or that ends their list. */
static value_table **link_to(const float *values, int count)
{
    size_t bytes = (size_t)count * sizeof *values;
    value_table **link = &lists[digest_extend((digest){0}, values, bytes).low % LISTS];
    while (*link && ((*link)->count != count || memcmp((*link)->values, values, bytes) != 0))
        link = &(*link)->next;
    return link;
}

const value_table *table_intern(const float *values, int count)
{
    size_t bytes = (size_t)count * sizeof *values;
    tables_lock();
    value_table **link = link_to(values, count), *found = *link;
    bool is_new = !found;
    if (is_new)
        found = *link = malloc(sizeof *found + bytes);
    if (is_new && found) {
        *found = (value_table){.count = count};
        memcpy(found->values, values, bytes);
    }
    if (found)
        found->references++;
    tables_unlock();
    return found;
}

void table_retain(const value_table *table)
{
    if (!table)
        return;
    tables_lock();
    ((value_table *)table)->references++;
    tables_unlock();
}

void table_release(const value_table *table)
{
    if (!table)
        return;
    value_table *held = (value_table *)table;
    tables_lock();
    if (--held->references == 0) {
        *link_to(held->values, held->count) = held->next;
        free(held);
    }
    tables_unlock();
}
