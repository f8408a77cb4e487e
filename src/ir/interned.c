#include "ir/interned.h"

#include "base/digest.h"

#include <pthread.h>
#include <string.h>

enum { LISTS = 256 };

/* It guards the lists and the counts of references. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static interned *lists[LISTS];

void interned_lock(void)
{
    pthread_mutex_lock(&lock);
}

void interned_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

/* The link that leads to an equal one, or that ends its list. */
static interned **link_to(const interned *like)
{
    interned **link = &lists[digest_extend((digest){0}, like->key, like->key_bytes).low % LISTS];
    while (*link && ((*link)->destroy != like->destroy || (*link)->key_bytes != like->key_bytes ||
                     memcmp((*link)->key, like->key, like->key_bytes) != 0))
        link = &(*link)->next;
    return link;
}

const void *interned_find(const void *key, size_t key_bytes, void (*destroy)(void *self))
{
    interned_lock();
    interned *found = *link_to(&(interned){key, key_bytes, destroy});
    if (found)
        found->references++;
    interned_unlock();
    return found;
}

const void *intern(interned *made)
{
    interned_lock();
    interned **link = link_to(made);
    interned *found = *link = *link ? *link : made;
    found->references++;
    interned_unlock();
    if (found != made)
        made->destroy(made);
    return found;
}

void interned_retain(const void *constant)
{
    if (!constant)
        return;
    interned_lock();
    ((interned *)constant)->references++;
    interned_unlock();
}

void interned_release(const void *constant)
{
    if (!constant)
        return;
    interned *held = (interned *)constant;
    interned_lock();
    bool was_last = --held->references == 0;
    if (was_last)
        *link_to(held) = held->next;
    interned_unlock();
    if (was_last)
        held->destroy(held);
}
