/* The parts of a tensor's name, as in `model.layers.0.mlp.weight`. Case never matters. */
#ifndef FPJIT_FILES_NAMES_H
#define FPJIT_FILES_NAMES_H

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Flax and Keras part their names with slashes. */
static inline bool parts_names(char letter)
{
    return letter == '.' || letter == '/';
}

/* The start of the part that ends at `end`. */
static inline const char *part_before(const char *name, const char *end)
{
    while (end > name && !parts_names(end[-1]))
        end--;
    return end;
}

static inline const char *leaf_of(const char *name)
{
    return part_before(name, name + strlen(name));
}

static inline bool has_any(const char *text, const char *const *words)
{
    while (*words && !strcasestr(text, *words))
        words++;
    return *words != NULL;
}

static inline bool is_any(const char *text, const char *const *words)
{
    while (*words && strcasecmp(text, *words) != 0)
        words++;
    return *words != NULL;
}

#endif
