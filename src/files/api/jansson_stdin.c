/* Debian builds libjansson.a for executables, and its one use of libc's `stdin` cannot be linked
 * into a shared library. The linker points it here. Only json_loadf reads it, to word an error, and
 * we never call that. */
#include <stdio.h>

FILE *__wrap_stdin; // NOLINT(bugprone-reserved-identifier,misc-use-internal-linkage)
