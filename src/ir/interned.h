/* Constants that a process keeps once: value tables and format definitions. Specs hold their
 * addresses, and so stay small and compare as bytes. Handles and graphs hold references, and any
 * other spec borrows from one of them. */
#ifndef FPJIT_IR_INTERNED_H
#define FPJIT_IR_INTERNED_H

#include <stddef.h>

/* The first member of such a constant. */
typedef struct interned {
    const void *key; /* Equal constants have equal keys. */
    size_t key_bytes;
    void (*destroy)(void *self);
    struct interned *next;
    size_t references;
} interned;

/* These two give a reference. The first is NULL if there is none. The second destroys `made` if an
 * equal one is there already. */
const void *interned_find(const void *key, size_t key_bytes, void (*destroy)(void *self));
const void *intern(interned *made);

/* Both accept NULL. */
void interned_retain(const void *constant);
void interned_release(const void *constant);

/* For fork. */
void interned_lock(void);
void interned_unlock(void);

#endif
