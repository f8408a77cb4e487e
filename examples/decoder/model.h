/* A Llama-family model, with its weights prepacked. */
#ifndef MODEL_H
#define MODEL_H

#include <fpjit_files.h>

/* A layer's weights. The last four are the model's own, and are kept with the first layer's. */
enum { ATTENTION_NORM, QUERY, KEY, VALUE, OUT, MLP_NORM, GATE, UP, DOWN };
enum { EMBEDDING = DOWN + 1, FINAL_NORM, HEAD, ROPE_DIVISORS, KINDS };

typedef struct model {
    fpjit_context *context;
    const fpjit_spec *layer_spec, *head_spec; /* NULL keeps what the file has. */
    fpjit_file *file;
    bool is_gguf;
    int64_t layers, width, heads, kv_heads, head_size, longest_context;
    double epsilon;
    float frequencies[256]; /* Of the rotary embedding. */
    fpjit_tensor (*weights)[KINDS];
} model;

void model_load(model *m, const char *path);

/* This program ends at its first error, and leaves it to the system to free what it keeps. */
_Noreturn void fail(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
extern _Thread_local fpjit_error error;
#define CHECK(call) ((call) == FPJIT_OK ? (void)0 : fail("%s", error.message))

fpjit_tensor allocate(const fpjit_spec *spec, int64_t rows, int64_t columns);
const fpjit_spec *spec_named(const char *text);

#endif
