/* The common work of quantize and dequantize: one file of tensors into another. */
#ifndef FPJIT_CLI_CONVERT_H
#define FPJIT_CLI_CONVERT_H

#include "cli/cli.h"

#define KEEP_OPTION \
    {"keep", "PATTERN", "copy the tensors that match unchanged; may be repeated", true}

typedef struct conversion_item {
    named_tensor *source;
    fpjit_spec *own_spec; /* If the result's spec was made for it. */
    bool is_cast;         /* Otherwise it is copied. */
    bool is_kept_by_rule;
} conversion_item;

typedef struct conversion {
    tensor_file input;
    output_file output;
    conversion_item *items;
    named_tensor *results; /* One for each item. Their specs are borrowed. */
    size_t count;
    selection chosen;
    const named_tensor *foreign_codes; /* The first of another tool's that are copied unasked. */
    uint64_t values_done, values_total;
    bool has_noted_bare_codes;
} conversion;

/* Opens the first operand, and plans to copy each of its tensors, or only the one named. */
bool conversion_open(invocation *call, conversion *c, output_kind kind, const char *only);
/* Plans to cast an item, unless it holds no real numbers or is part of another tool's layer. */
void conversion_cast(conversion *c, size_t item, fpjit_spec *to, bool is_quantized);
/* Tells of another tool's layers, which is an error if they left nothing to do. */
bool conversion_check_foreign(invocation *call, const conversion *c, bool has_other_work);
/* Creates the second operand. */
bool conversion_create(invocation *call, conversion *c);
bool conversion_write(invocation *call, conversion *c, size_t item, const uint64_t *seed);
/* Shows progress, and gives the item's pages back. */
void conversion_advance(invocation *call, conversion *c, size_t item);
void conversion_close(conversion *c);

#endif
