/* Runs a model on some tokens at a time, and keeps their keys and values. */
#ifndef DECODER_H
#define DECODER_H

#include "model.h"

enum { MOST_TOKENS = 256 };

typedef struct decoder decoder;

/* It prepares all kernels, so nothing is compiled or allocated later. */
decoder *decoder_create(const model *m, const fpjit_spec *activations, const fpjit_spec *cache,
                        int64_t capacity);
/* Goes on from the tokens before. Row i of the logits is for the i-th of the last so many tokens.
 */
void decoder_feed(decoder *d, const int32_t *tokens, int64_t count, const fpjit_tensor *logits);

#endif
