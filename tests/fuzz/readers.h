#ifndef FPJIT_TESTS_FUZZ_READERS_H
#define FPJIT_TESTS_FUZZ_READERS_H

#include <stdbool.h>
#include <stdlib.h>

static inline void require(bool holds)
{
    if (!holds)
        abort();
}

void read_object(const char *data, size_t length);
void read_bundle(const char *data, size_t length);

#endif
