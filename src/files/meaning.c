/* Whether codes mean the same under two specs. Keys that only steer rounding do not count. */
#include "files/tensor_file.h"

static bool elements_agree(const fpjit_spec_info *a, const fpjit_spec_info *b)
{
    return a->bits == b->bits && a->exponent_bits == b->exponent_bits &&
           a->mantissa_bits == b->mantissa_bits && a->is_integer == b->is_integer &&
           a->nan == b->nan && a->largest == b->largest && a->lowest == b->lowest &&
           a->table_size == b->table_size &&
           (!a->table_size ||
            memcmp(a->table, b->table, (size_t)a->table_size * sizeof *a->table) == 0);
}

bool element_is(const char *element, const char *wanted)
{
    fpjit_spec *a = NULL, *b = NULL;
    bool agree = !fpjit_spec_parse(element, &a, NULL) && !fpjit_spec_parse(wanted, &b, NULL);
    if (agree) {
        fpjit_spec_info first = spec_info(a), second = spec_info(b);
        agree = elements_agree(&first, &second);
    }
    fpjit_spec_free(a);
    fpjit_spec_free(b);
    return agree;
}

bool tensor_decodes_like(const named_tensor *t, const fpjit_spec *spec)
{
    fpjit_spec_info a = spec_info(t->spec), b = spec_info(spec);
    if (a.rotate_rows != b.rotate_rows || a.rotate_columns != b.rotate_columns)
        return false;
    if (a.definition || b.definition)
        return a.definition && b.definition && strcmp(a.definition, b.definition) == 0 &&
               a.is_transposed == b.is_transposed;
    return elements_agree(&a, &b) && a.block_rows == b.block_rows &&
           a.block_columns == b.block_columns &&
           (parts_needed(t->spec) | t->parts) == parts_needed(spec) &&
           (!a.scale || element_is(a.scale, b.scale));
}

bool tensor_decodes_as(const named_tensor *t, const char *text)
{
    fpjit_spec *spec = NULL;
    /* Parsing a written format takes long, and its name rules most out. */
    const char *name = NULL;
    for (size_t i = 0; text && (name = fpjit_format_name(i, NULL)) && strcmp(name, text) != 0;)
        i++;
    bool is_alike = t->spec && text && (!name || strcmp(fpjit_spec_name(t->spec), name) == 0) &&
                    !fpjit_spec_parse(text, &spec, NULL) && tensor_decodes_like(t, spec);
    fpjit_spec_free(spec);
    return is_alike;
}
