/* Memory for weights, which are kept long and read as streams. A stream through small pages waits
 * for their translation, so many small weights share huge ones. */
#ifndef FPJIT_OS_LASTING_H
#define FPJIT_OS_LASTING_H

#include <stddef.h>

/* It starts on a cache line, and is all zeros. NULL if memory runs out. */
void *lasting_allocate(size_t bytes);
void lasting_free(void *memory);

#endif
