/* How compressed-tensors describes a spec. */
#ifndef FPJIT_FILES_WRITING_COMPRESSED_SCHEME_H
#define FPJIT_FILES_WRITING_COMPRESSED_SCHEME_H

#include "files/layouts/layout.h"
#include "files/writing/writer.h"

typedef struct compressed_scheme {
    const char *format, *type, *strategy;
    compressed_packing packing;
    int bits;
    int64_t block_rows, block_columns;
    const char *scale_dtype; /* That its scales are stored in. */
    bool widens_scales, has_zeros, is_signed;
} compressed_scheme;

/* Its format is NULL if there is none. */
compressed_scheme compressed_scheme_of(const destination *to, const named_tensor *t);
/* Its entry in "config_groups", with no targets yet. */
json_t *compressed_group(const destination *to, const compressed_scheme *s);

#endif
