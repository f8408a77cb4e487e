/* XXH3-128 hashes, which name cache entries. */
#ifndef FPJIT_BASE_DIGEST_H
#define FPJIT_BASE_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct digest {
    uint64_t high, low;
} digest;

typedef struct digest_text {
    char digits[33];
} digest_text;

/* The hash of `before` followed by the bytes. Start a chain with a zero digest. */
digest digest_extend(digest before, const void *data, size_t length);
digest digest_extend_string(digest before, const char *string);
#define DIGEST_EXTEND_BY(before, ...) \
    digest_extend(before, (const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}))
digest_text digest_spell(digest hash);

static inline bool digest_equal(digest a, digest b)
{
    return a.high == b.high && a.low == b.low;
}

#endif
