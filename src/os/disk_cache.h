/* Compiled objects on disk. cache/README.md gives the format and the rules. */
#ifndef FPJIT_RUNTIME_DISK_CACHE_H
#define FPJIT_RUNTIME_DISK_CACHE_H

#include "base/digest.h"
#include "base/error.h"

typedef struct disk_cache {
    char *directory; /* NULL if there is no disk cache. */
    uint64_t cap_bytes;
} disk_cache;

/* Any failure is a miss, and leaves its reason. The object comes from malloc. */
bool disk_cache_read(const disk_cache *cache, digest key, char **object, size_t *length,
                     fpjit_error *reason);
bool disk_cache_publish(const disk_cache *cache, digest key, const char *object, size_t length,
                        fpjit_error *reason);

fpjit_status disk_cache_measure(const disk_cache *cache, fpjit_cache_info *info,
                                fpjit_error *error);
fpjit_status disk_cache_clear(const disk_cache *cache, fpjit_error *error);

/* Notes are short texts. No cap removes them, and neither does disk_cache_clear. */
typedef void note_visitor(void *argument, const char *note, size_t length);

fpjit_status disk_note_write(const disk_cache *cache, digest key, const char *note,
                             fpjit_error *error);
/* The note with this key, if there is one; or with NULL, all. */
fpjit_status disk_notes_visit(const disk_cache *cache, const digest *key, note_visitor *visit,
                              void *argument, fpjit_error *error);
fpjit_status disk_notes_clear(const disk_cache *cache, fpjit_error *error);

#endif
