/* f32 constants in IR text, read and written alike in every locale and rounding mode. */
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

#endif
