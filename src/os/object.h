/* Loads the ELF objects that our code generator makes: code and constants that need no outside
 * symbol, with one table of functions. */
#ifndef FPJIT_OS_OBJECT_H
#define FPJIT_OS_OBJECT_H

#include "base/error.h"

typedef struct loaded_object {
    char *memory;
    size_t bytes;
    const void *table;
} loaded_object;

/* The table must have so many functions, and that name unless it is NULL. Nothing that the bytes
 * say is trusted, but for what the code does once it is called. */
fpjit_status object_load(const void *data, size_t length, const char *table, size_t functions,
                         loaded_object *object, fpjit_error *error);
/* Also takes one that is all zeros. */
void object_unload(const loaded_object *object);

#endif
