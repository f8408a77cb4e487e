/* Written formats: planes, a graph that decodes them, and one that encodes. */
#ifndef FPJIT_IR_DEFINITION_H
#define FPJIT_IR_DEFINITION_H

#include "ir/graph.h"

enum { LONGEST_DEFINITION = 1 << 16, MOST_DEFINITION_NODES = 4096, LARGEST_PLANE_TABLE = 32 };

/* The first node of either graph: the tensor. A decoder uses only its shape. */
enum { THE_TENSOR = 1 };

typedef struct written_plane {
    char name[NAME_BYTES];
    format format;
    extent block;
    int entries;                               /* For each block. */
    fpjit_value assigned[LARGEST_PLANE_TABLE]; /* In the encoder. */
} written_plane;

/* What a decoder was found to be made of. These are also the operands of OP_FACTORED, whose type
 * says what the elements may be, and how large the blocks of the scales are. With one,
 *
 *     value = (element - zero) * scale + remainder
 *
 * but for rounding, and no value of a block lies nearer to 0 than its remainder. */
typedef enum factor {
    FACTOR_ELEMENTS = PART_CODES,
    FACTOR_SCALES = PART_SCALES,
    FACTOR_ZEROS = PART_ZEROS, /* In the elements' units. */
    FACTOR_REMAINDERS,
    FACTOR_VALUES, /* Exactly as the decoder gives them. */
    FACTOR_CODES,  /* The plane that has an entry for each element, if there is just one. */
    /* A step of the decoder that small tables give, from the codes and the selector, if that is
     * set. No other step reads the codes. */
    FACTOR_TABULATED,
    FACTOR_SELECTOR,
    FACTORS
} factor;

enum { MOST_SELECTED_TABLES = 4, WIDEST_TABULATED_CODE = 6 };

typedef float code_tables[MOST_SELECTED_TABLES][1 << WIDEST_TABULATED_CODE];

typedef struct factoring {
    fpjit_value nodes[FACTORS]; /* In the decoder. */
    fpjit_value offsets;        /* If set, value = element * scale + offset. */
    spec found;                 /* The elements, with the block and the format of the scales. */
    spec type;                  /* The same, or f32 if an offset would cost a product its bound. */
    bool codes_are_elements;    /* The type's elements have that plane's very codes. */
    int table_count;            /* One for each value of the selector, from its least. */
    bool has_element_tables;
    code_tables tables, element_tables; /* Of FACTOR_TABULATED, and of FACTOR_ELEMENTS. */
} factoring;

typedef struct definition {
    interned shared;
    char *text; /* On one line, and without comments. */
    char name[NAME_BYTES];
    bool is_shipped, is_stochastic;
    int plane_count;
    written_plane planes[PARTS];
    fpjit_graph *decoder, *encoder; /* The second may be NULL. */
    /* Pieces of these shapes decode, and encode, as they do in the whole tensor. */
    extent decoder_unit, encoder_unit;
    extent period; /* Of the decoder's indexes. */
    factoring form;
} definition;

/* Whether it is a definition, or names a format that ships. */
bool spec_text_is_written(const char *source, size_t length);
bool spec_text_is_definition(const char *source, size_t length);
/* Keys may follow either. The caller drops the result, even after a failure. The first takes only
 * a definition. */
fpjit_status spec_define(const char *source, size_t length, spec *out, fpjit_error *error);
fpjit_status spec_parse_written(const char *source, size_t length, spec *out, fpjit_error *error);

/* Fills in the form, given its values. It allocates under an arena guard. */
fpjit_status definition_factor(definition *d, arena *memory, fpjit_error *error);
/* The form, in a sentence. */
spec_text definition_describe(const definition *d);

/* The files of formats/. The last has no name. */
typedef struct shipped_format {
    const char *name, *source;
} shipped_format;

extern const shipped_format shipped_formats[];

#endif
