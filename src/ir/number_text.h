/* Numbers in specs and IR text, read and written alike in every locale and rounding mode. */
#ifndef FPJIT_IR_NUMBER_TEXT_H
#define FPJIT_IR_NUMBER_TEXT_H

#include <stdbool.h>

typedef struct number_text {
    char text[32];
} number_text;

/* The shortest decimal that reads back as the same number. */
number_text number_spell(float number);
/* Fails unless the whole word is a number in f32's range. */
bool number_parse(const char *word, float *number);

/* The same for f64. The f32 is rounded straight from the word too, and may be 0 or infinite. */
number_text wide_number_spell(double number);
bool wide_number_parse(const char *word, double *number, float *narrow);

#endif
