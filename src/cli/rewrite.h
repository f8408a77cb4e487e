/* The common work of quantize and dequantize: one checkpoint into another. */
#ifndef FPJIT_CLI_REWRITE_H
#define FPJIT_CLI_REWRITE_H

#include "cli/cli.h"
#include "files/writing/writer.h"

#define KEEP_OPTION \
    {"keep", "PATTERN", "copy the tensors that match unchanged; may be repeated", true}
#define LAYOUT_OPTION {"layout", "NAME", "fpjit (the default), compressed-tensors, or gguf"}
#define ACTIVATIONS_OPTION \
    {"activations", "SPEC", "what a folder's config rounds layers' inputs to, or none"}
#define SHARD_OPTION {"shard-size", "MB", "the most for one of a folder's shards (default: 5000)"}

/* From the second operand and those three options. */
bool read_destination(invocation *call, const tensor_file *input, destination *to);

typedef struct rewrite_item {
    named_tensor *source;
    fpjit_spec *own_spec; /* If the result's spec was made for it. */
    bool is_cast;         /* Otherwise it is copied. */
    bool is_kept_by_rule, is_fallback;
    bool keeps_codes;   /* It is in the result's format already, so a cast could only lose. */
    float tensor_scale; /* In place of the rule's, unless it is 0. */
} rewrite_item;

typedef struct rewrite {
    tensor_file input;
    destination to;
    writer writer;
    fpjit_spec *f32;
    rewrite_item *items;
    named_tensor *results; /* One for each item. Their specs are borrowed. */
    size_t count;
    selection chosen;
    const named_tensor *foreign_codes; /* The first of another tool's that are copied unasked. */
    uint64_t values_done, values_total;
    bool has_noted_bare_codes;
} rewrite;

/* Opens the first operand, and plans to copy each of its tensors, or only the one named. */
bool rewrite_open(invocation *call, rewrite *c, output_kind kind, const char *only);
/* Plans to cast an item, unless it holds no real numbers or is part of another tool's layer. */
void rewrite_cast(rewrite *c, size_t item, fpjit_spec *to, bool is_quantized);
/* Tells of another tool's layers, which is an error if they left nothing to do. */
bool rewrite_check_foreign(invocation *call, const rewrite *c, bool has_other_work);
bool share_tensor_scales(invocation *call, rewrite *c);
/* Creates the second operand. */
bool rewrite_create(invocation *call, rewrite *c);
bool rewrite_write(invocation *call, rewrite *c, size_t item, const uint64_t *seed);
/* Stores the item, shows progress, and gives its memory back. */
bool rewrite_advance(invocation *call, rewrite *c, size_t item);
void rewrite_close(rewrite *c);

#endif
