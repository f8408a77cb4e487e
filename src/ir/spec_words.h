/* A spec string cut into its name and its keys' values, and the readers of those values. */
#ifndef FPJIT_IR_SPEC_WORDS_H
#define FPJIT_IR_SPEC_WORDS_H

#include "ir/spec.h"

#define SPEC_FAIL(error, ...) FAIL(error, FPJIT_ERROR_SPEC, __VA_ARGS__)

/* Those of the format come first. */
#define KEYS(X)                         \
    X(KEY_BIAS, "bias")                 \
    X(KEY_NAN, "nan")                   \
    X(KEY_VALUES, "values")             \
    X(KEY_ES, "es")                     \
    X(KEY_ROUND, "round")               \
    X(KEY_RBITS, "rbits")               \
    X(KEY_OVERFLOW, "overflow")         \
    X(KEY_SUBNORMALS, "subnormals")     \
    X(KEY_TRANSPOSED, "transposed")     \
    X(KEY_ROTATE, "rotate")             \
    X(KEY_BLOCK, "block")               \
    X(KEY_SCALE, "scale")               \
    X(KEY_RULE, "rule")                 \
    X(KEY_ZEROS, "zeros")               \
    X(KEY_TENSOR_SCALE, "tensor_scale") \
    X(KEY_PEAK, "peak")                 \
    X(KEY_MIN_SCALE, "min_scale")       \
    X(KEY_RECIPROCAL, "reciprocal")

enum { KEYS(AS_ENUMERATOR) KEY_COUNT };

/* Pieces of strings that were cut up in place. */
typedef struct words {
    const char *name;
    char *values[KEY_COUNT];
    char expansion[320];
} words;

enum { LONGEST_SPEC = 16384 };

/* Copies the text in lower case and without its spaces, to room for LONGEST_SPEC bytes. */
fpjit_status spec_clean(const char *source, size_t length, char *out, fpjit_error *error);
fpjit_status words_split(char *source, words *out, fpjit_error *error);
/* In the pattern, '#' stands for a number. Huge numbers read as LARGEST_BLOCK + 1. */
bool word_matches(const char *word, const char *pattern, int64_t *numbers);

/* These leave their result alone if the key was not given. */
fpjit_status words_choose(const words *given, int key, const char *what, const char *const *choices,
                          int *chosen, fpjit_error *error);
fpjit_status words_answer(const words *given, int key, uint8_t *is_yes, fpjit_error *error);
fpjit_status words_integer(const words *given, int key, int least, int most, int *value,
                           fpjit_error *error);
/* A list of f32s. Only a table's may be other than finite. */
fpjit_status words_numbers(const words *given, int key, int most, float *numbers, int *count,
                           fpjit_error *error);
/* Fails if the key was given. */
fpjit_status words_refuse(const words *given, int key, const char *reason, fpjit_error *error);

fpjit_status words_read_element(char *source, words *given, format *f, fpjit_error *error);
/* Whether a spec that is not written has this name. */
bool spec_name_is_built_in(const char *name);
/* Those of a written format. The source starts with `name`. */
fpjit_status spec_read_keys(const char *name, const char *source, size_t length, spec *written,
                            fpjit_error *error);
/* All the keys from KEY_ROTATE on. */
fpjit_status words_read_scaling(const words *given, spec *out, fpjit_error *error);

#endif
