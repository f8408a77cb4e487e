/* Names and numbers as they appear in reports. */
#ifndef FPJIT_FILES_SPELL_H
#define FPJIT_FILES_SPELL_H

#include "files/tensor_file.h"

/* The length of the character at `text` if it is valid UTF-8 and only shows itself; else 0. */
size_t harmless_length(const unsigned char *text);
/* Escapes whatever a terminal would act on. Returns the width that it printed. */
int print_text(FILE *stream, const char *text);

typedef struct short_text {
    char text[64];
} short_text;

/* A decimal that reads back as the same double, or as the same f32. */
short_text number_text(double number, bool is_f32);
short_text shape_text(const shape *s);
/* JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf". */
json_t *json_number(double number);
/* JSON strings must be UTF-8, and a path need not be. */
json_t *json_text(const char *text);

#endif
