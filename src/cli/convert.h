/* The common work of quantize and dequantize: one file of tensors into another. */
#ifndef FPJIT_CLI_CONVERT_H
#define FPJIT_CLI_CONVERT_H

#include "cli/cli.h"

#define KEEP_OPTION \
    {"keep", "PATTERN", "copy the tensors that match unchanged; may be repeated", true}

typedef struct conversion_item {
    const named_tensor *source;
    bool is_cast; /* Otherwise it is copied. */
} conversion_item;

typedef struct conversion {
    tensor_file input;
    output_file output;
    conversion_item *items;
    named_tensor *results; /* One for each item. Their specs are borrowed. */
    size_t count;
    const named_tensor **copied_owners; /* For each input, any copied codes that it scales. */
    uint64_t values_done, values_total;
    bool has_noted_bare_codes, has_noted_copied_scales;
} conversion;

/* Opens the first operand, and plans to copy each of its tensors, or only the one named. */
bool conversion_open(invocation *call, conversion *c, const char *only);
/* Plans to cast an item, unless it holds no real numbers or the user keeps it. */
bool conversion_choose(invocation *call, conversion *c, size_t item, fpjit_spec *to,
                       bool is_quantized);
/* Creates the second operand. */
bool conversion_create(invocation *call, conversion *c);
bool conversion_write(invocation *call, conversion *c, size_t item, const uint64_t *seed);
/* Shows progress, and gives the item's pages back. */
void conversion_advance(invocation *call, conversion *c, size_t item);
void conversion_close(conversion *c);

#endif
