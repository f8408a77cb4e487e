#include "base/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

digest digest_extend(digest before, const void *data, size_t length)
{
    XXH128_hash_t own = XXH3_128bits(data, length);
    uint64_t both[4] = {before.high, before.low, own.high64, own.low64};
    XXH128_hash_t joined = XXH3_128bits(both, sizeof both);
    return (digest){joined.high64, joined.low64};
}

digest digest_extend_string(digest before, const char *string)
{
    return digest_extend(before, string, strlen(string));
}

digest_text digest_spell(digest hash)
{
    digest_text spelled;
    snprintf(spelled.digits, sizeof spelled.digits, "%016" PRIx64 "%016" PRIx64, hash.high,
             hash.low);
    return spelled;
}
