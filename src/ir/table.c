/* The value tables of this process. Specs hold their addresses, and so stay small. Lists only grow
 * at the head, so they need no lock. */
#include "ir/spec.h"

#include "base/digest.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { LISTS = 256 };

static _Atomic(const value_table *) lists[LISTS];

const value_table *table_intern(const float *values, int count)
{
    size_t bytes = (size_t)count * sizeof *values;
    _Atomic(const value_table *) *list =
        &lists[digest_extend((digest){0}, values, bytes).low % LISTS];
    value_table *made = NULL;
    for (const value_table *head = *list;;) {
        for (const value_table *known = head; known; known = known->next) {
            if (known->count == count && memcmp(known->values, values, bytes) == 0) {
                free(made);
                return known;
            }
        }
        made = made ? made : malloc(sizeof *made + bytes);
        if (!made)
            return NULL;
        *made = (value_table){head, count};
        memcpy(made->values, values, bytes);
        if (atomic_compare_exchange_strong(list, &head, made))
            return made;
    }
}
