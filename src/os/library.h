/* Shared libraries that are opened at run time, and never closed. */
#ifndef FPJIT_OS_LIBRARY_H
#define FPJIT_OS_LIBRARY_H

#include <stdbool.h>

/* After a NULL from either, library_failure says why. It too may give NULL. */
void *library_open(const char *path);
void *library_symbol(void *library, const char *name);
const char *library_failure(void);
/* Of the library that holds this address, or NULL. */
const char *library_path(const void *address);

/* Offers the files under `root` that match a shell pattern, last name first, until one is taken.
 * The root may be NULL, and is no pattern. */
bool library_search(const char *root, const char *pattern,
                    bool (*take)(const char *path, void *argument), void *argument);

#endif
