/* The graph IR, which alone decides a kernel's result.
 *
 * Nodes come after their operands, and node 0 stands for "no value". Each node is checked as it is
 * added, so a graph with no error is well typed. Shapes are known only at run time. Nodes own no
 * memory and have no padding: they are copied and hashed as bytes. */
#ifndef FPJIT_IR_GRAPH_H
#define FPJIT_IR_GRAPH_H

#include "base/text.h"
#include "ir/accumulator.h"

typedef enum op_class {
    CLASS_INPUT,
    CLASS_OUTPUT,
    CLASS_SCALAR,
    CLASS_TRANSPOSE,
    CLASS_CAST,
    CLASS_ELEMENTWISE,
    CLASS_SPREAD,    /* An entry for each of `like`'s, from the block that holds it. */
    CLASS_REDUCTION, /* One result a block. */
    CLASS_GEMM,
    CLASS_MADE /* Whoever makes it gives its type. */
} op_class;

/* clang-format off */
#define GRAPH_OPS(X)                                                                              \
    /* op               word             class              operands */                          \
    X(OP_INPUT,         "input",         CLASS_INPUT,       0)                                    \
    X(OP_OUTPUT,        "output",        CLASS_OUTPUT,      1)                                    \
    X(OP_PARAMETER,     "parameter",     CLASS_SCALAR,      0)                                    \
    X(OP_CONSTANT,      "constant",      CLASS_SCALAR,      0)                                    \
    X(OP_TRANSPOSE,     "transpose",     CLASS_TRANSPOSE,   1)                                    \
    X(OP_SCALE,         "scale",         CLASS_REDUCTION,   1)                                    \
    X(OP_CAST,          "cast",          CLASS_CAST,        1)                                    \
    X(OP_GEMM,          "gemm",          CLASS_GEMM,        2)                                    \
    X(OP_NEG,           "neg",           CLASS_ELEMENTWISE, 1)                                    \
    X(OP_ABS,           "abs",           CLASS_ELEMENTWISE, 1)                                    \
    X(OP_FLOOR,         "floor",         CLASS_ELEMENTWISE, 1)                                    \
    X(OP_SQRT,          "sqrt",          CLASS_ELEMENTWISE, 1)                                    \
    X(OP_ADD,           "add",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_SUB,           "sub",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_MUL,           "mul",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_DIV,           "div",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_MIN,           "min",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_MAX,           "max",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_COPYSIGN,      "copysign",      CLASS_ELEMENTWISE, 2)                                    \
    X(OP_SELECT,        "select",        CLASS_ELEMENTWISE, 3)                                    \
    /* From here to OP_BITS, the result is an f32 even if an operand is wider. */                 \
    X(OP_LESS,          "less",          CLASS_ELEMENTWISE, 2)                                    \
    X(OP_LESS_EQUAL,    "less_equal",    CLASS_ELEMENTWISE, 2)                                    \
    X(OP_EQUAL,         "equal",         CLASS_ELEMENTWISE, 2)                                    \
    X(OP_NOT_EQUAL,     "not_equal",     CLASS_ELEMENTWISE, 2)                                    \
    X(OP_EXP,           "exp",           CLASS_ELEMENTWISE, 1)                                    \
    X(OP_LOG2,          "log2",          CLASS_ELEMENTWISE, 1)                                    \
    X(OP_TANH,          "tanh",          CLASS_ELEMENTWISE, 1)                                    \
    X(OP_ERF,           "erf",           CLASS_ELEMENTWISE, 1)                                    \
    X(OP_EXPONENT,      "exponent",      CLASS_ELEMENTWISE, 1)                                    \
    X(OP_LDEXP,         "ldexp",         CLASS_ELEMENTWISE, 2)                                    \
    X(OP_AND,           "and",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_OR,            "or",            CLASS_ELEMENTWISE, 2)                                    \
    X(OP_XOR,           "xor",           CLASS_ELEMENTWISE, 2)                                    \
    X(OP_SHIFT_LEFT,    "shift_left",    CLASS_ELEMENTWISE, 2)                                    \
    X(OP_SHIFT_RIGHT,   "shift_right",   CLASS_ELEMENTWISE, 2)                                    \
    X(OP_BITS,          "bits",          CLASS_ELEMENTWISE, 1)                                    \
    X(OP_SPREAD,        "spread",        CLASS_SPREAD,      1)                                    \
    X(OP_INDEX,         "index",         CLASS_SPREAD,      0)                                    \
    X(OP_BLOCK_AMAX,    "block_amax",    CLASS_REDUCTION,   1)                                    \
    X(OP_BLOCK_MIN,     "block_min",     CLASS_REDUCTION,   1)                                    \
    X(OP_BLOCK_MAX,     "block_max",     CLASS_REDUCTION,   1)                                    \
    X(OP_BLOCK_SUM,     "block_sum",     CLASS_REDUCTION,   1)                                    \
    X(OP_BLOCK_EXTREME, "block_extreme", CLASS_REDUCTION,   1)                                    \
    X(OP_TENSOR_SCALE,  "tensor_scale",  CLASS_REDUCTION,   1)                                    \
    X(OP_ZEROS,         "zeros",         CLASS_REDUCTION,   1)                                    \
    /* The rest have no text form. Only the library makes them. */                                \
    /* The f64 sum of values that are not negative, in any order. It is for measuring. */         \
    X(OP_TOTAL,         "total",         CLASS_REDUCTION,   1)                                    \
    /* What its operand, a cast, rounds: rotated, over its scale, plus its zero point. */         \
    X(OP_QUOTIENT,      "quotient",      CLASS_MADE,        1)                                    \
    /* Its operand's values as they are stored: still rotated. */                                 \
    X(OP_AS_STORED,     "as_stored",     CLASS_MADE,        1)                                    \
    /* Plane `number` of the written tensor `like`; and the mere shape of such a plane. */        \
    X(OP_PLANE,         "plane",         CLASS_MADE,        0)                                    \
    X(OP_GRID,          "grid",          CLASS_MADE,        0)                                    \
    /* From a plane of tables, by an index. */                                                    \
    X(OP_LOOKUP,        "lookup",        CLASS_MADE,        2)                                    \
    /* The rest come from expansion. */                                                           \
    /* From a block's largest magnitude, or its minimum and maximum; and the tensor scale. */     \
    X(OP_SCALE_OF,      "scale",         CLASS_MADE,        1)                                    \
    /* From a block's minimum and its scale. */                                                   \
    X(OP_ZERO_OF,       "zeros",         CLASS_MADE,        2)                                    \
    X(OP_ROTATE,        "rotate",        CLASS_MADE,        1)                                    \
    /* These two store their operand from a pass over `like`, if it needs those elements: in the  \
     * workspace, or in part `number % PARTS` of output `number / PARTS`. */                      \
    X(OP_KEEP,          "keep",          CLASS_MADE,        1)                                    \
    X(OP_WRITE,         "write",         CLASS_MADE,        1)                                    \
    /* A written tensor as a product's operand. ir/definition.h has its operands. */              \
    X(OP_FACTORED,      "factored",      CLASS_MADE,        0)
/* clang-format on */

typedef enum graph_op { GRAPH_OPS(AS_ENUMERATOR) } graph_op;

typedef struct op_facts {
    const char *word;
    op_class class;
    int operands; /* That it always has. */
} op_facts;

extern const op_facts graph_ops[];
enum { PUBLIC_OPS = OP_TOTAL };

/* A cast's other operands are the parts of its spec. Ops that choose one part have those that it
 * depends on, in the same places, and perhaps a weight for each squared error. */
enum { CAST_SOURCE = PART_CODES, CAST_IMPORTANCE = BUILT_IN_PARTS, CAST_OPERANDS };
/* Bits of an expanded cast's `number`. */
enum {
    /* It keeps a value finite that was rounded up past the largest. docs/numerics.md says when. */
    CAST_ENDS_ROUND_TRIP = 1,
    CAST_HAS_RULE = 2,   /* Its scales were chosen, and `target` is the spec that chose them. */
    CAST_FITS_SOURCE = 4 /* They and its tensor scale were chosen for its own source. */
};
enum { GEMM_A, GEMM_B, GEMM_ALPHA, GEMM_BETA, GEMM_C, GEMM_BIAS, GEMM_OPERANDS, MOST_OPERANDS = 8 };
enum { MOST_NODES = 1024, MOST_EXPANDED_NODES = 8192 };
enum { MOST_PORTS = 64, NAME_BYTES = 60, PORT_KINDS = 3, LONGEST_LIST = LARGEST_TABLE };

#define MOST_ELEMENTS (INT64_C(1) << 53)

/* The keyword of each optional operand of a GEMM or a cast, or NULL. */
extern const char *const gemm_operand_words[GEMM_OPERANDS], *const part_words[CAST_OPERANDS];
/* For messages. */
extern const char *const part_roles[BUILT_IN_PARTS];

/* What is known of a value that is always a whole number. An f32 holds all of them. */
typedef struct whole_range {
    int32_t least, most;
} whole_range;

enum { LARGEST_WHOLE = 1 << 24 };

static inline bool is_whole_within(whole_range range, int64_t least, int64_t most)
{
    return range.most <= LARGEST_WHOLE && range.least >= least && range.most <= most;
}

static inline bool is_whole(whole_range range)
{
    return is_whole_within(range, -LARGEST_WHOLE, LARGEST_WHOLE);
}

typedef struct node {
    spec type; /* Of the result. */
    /* Its block is that of a reduction, a spread or a plane, counted in entries; or the grain that
     * an input declares. For an op that chooses a part, it is the whole spec. */
    spec target;
    graph_op op;
    fpjit_value operands[MOST_OPERANDS];
    uint32_t number;         /* A constant's bits as an f32, a port's index, or what its op says. */
    accumulator accumulator; /* Of a GEMM. */
    uint64_t wide_number;    /* A constant's bits as an f64. */
    uint16_t entries[2];     /* If set, the rows and columns that it has for each block. */
    fpjit_value like;        /* A value of which it needs only the shape. */
    /* The checker sets these two. The grain is the block of elements that one entry stands for. A
     * number has none. */
    extent grain;
    whole_range whole;
    uint32_t line; /* In IR text, for messages. */
    char name[NAME_BYTES];
} node;

/* The shape of an expanded node, in terms of a node of the caller's graph. Nodes whose shapes are
 * sure to be equal have one root. */
typedef struct frame {
    fpjit_value root;
    bool flipped;
    bool is_one_block; /* Even if the root is empty. */
    extent block, entries;
} frame;

struct fpjit_graph {
    node *nodes;
    uint32_t count, capacity, most_nodes;
    uint32_t port_counts[PORT_KINDS];
    bool shares_nodes; /* One that equals an earlier one is not added again. */
    uint32_t shared;   /* So many were not. */
    uint32_t line;     /* For the next nodes. */
    frame *frames;     /* Only once it is expanded. */
    fpjit_error error;
};

/* A value with the transposes around it taken off. */
typedef struct peeled {
    fpjit_value value;
    bool flipped;
} peeled;

peeled graph_peel(const fpjit_graph *graph, fpjit_value value);

static inline op_class node_class(const node *n)
{
    return graph_ops[n->op].class;
}

/* Checks a node, gives it its type, and adds it. On failure the graph keeps the error. */
fpjit_value graph_add(fpjit_graph *graph, node n, const char *name);
/* Adds a cast or an op that chooses a part, after those that choose the parts that it lacks. */
fpjit_value graph_add_with_parts(fpjit_graph *graph, node n, const char *name);
/* Whether it is such a node, and has that part among its operands. */
bool node_takes_part(const node *n, part which);
fpjit_status node_take_name(const fpjit_graph *graph, node *n, const char *name,
                            fpjit_error *error);
/* Outputs have names of their own. Returns 0 if there is no such node. */
fpjit_value graph_find(const fpjit_graph *graph, const char *name, bool among_outputs);
fpjit_value graph_port(const fpjit_graph *graph, fpjit_port port, size_t index);
/* Sets the node's type, or says what is wrong with its operands. */
fpjit_status graph_check_node(const fpjit_graph *graph, node *n, fpjit_error *error);

/* NULL if memory runs out. */
fpjit_graph *graph_copy(const fpjit_graph *graph);
/* Gives the graph this error, unless it has one. Returns 0. */
fpjit_value graph_refuse(fpjit_graph *graph, fpjit_status status, const char *pattern, ...)
    PRINTF_LIKE(3, 4);

static inline bool graph_is_open(const fpjit_graph *graph)
{
    return graph && graph->error.status == FPJIT_OK;
}

whole_range whole_range_of(const fpjit_graph *graph, const node *n);
/* Whether an elementwise op, or the last steps of a GEMM, are in f64. */
bool node_computes_in_f64(const fpjit_graph *graph, const node *n);
bool node_is_stochastic(const node *n);
extent reduction_block(const node *n);
/* Whether a cast gives each code of its source that same code. */
bool cast_keeps_codes(const fpjit_graph *graph, const node *cast);

static inline bool node_chooses_part(const node *n)
{
    return n->op == OP_SCALE || n->op == OP_ZEROS || n->op == OP_TENSOR_SCALE;
}

/* Whether it chooses a part by the errors of several candidates. */
static inline bool node_compares_errors(const node *n)
{
    return n->op == OP_SCALE
               ? spec_compares_errors(&n->target)
               : n->op == OP_ZEROS && n->target.searches && n->target.rule == RULE_MINMAX;
}

static inline bool node_is_number(const node *n)
{
    return n->grain.rows == 0;
}

/* Whether each entry follows from its operands' entries in the same place, wherever that is. */
static inline bool node_is_pointwise(const node *n)
{
    return node_class(n) == CLASS_ELEMENTWISE || n->op == OP_SCALE_OF || n->op == OP_ZERO_OF ||
           (n->op == OP_CAST && !n->type.scaled && !n->type.written && !node_is_stochastic(n));
}

static inline extent node_entries(const node *n)
{
    return n->entries[0] ? (extent){n->entries[0], n->entries[1]} : one_by_one;
}

/* Marks what the marked nodes read. `cut` is marked, but not followed. */
void graph_mark_cone(const fpjit_graph *graph, bool *is_marked, fpjit_value cut);

/* The same graph in the ops that the fuser fuses: with written formats, rotations and scale rules
 * written out. It has the same ports. The caller frees it, even after a failure. */
fpjit_status graph_expand(const fpjit_graph *graph, fpjit_graph **expanded, arena *memory,
                          fpjit_error *error);
/* `origins` has the caller's node that each one came from. */
void graph_find_frames(fpjit_graph *expanded, const fpjit_value *origins, arena *memory);
frame frame_of(const fpjit_graph *expanded, fpjit_value value, bool flipped);
/* Of the entries that stand for such blocks of its own. */
frame frame_in_blocks(frame f, extent block);
/* `shapes` are those of the caller's graph. */
extent frame_shape(const frame *f, const extent *shapes);

/* Fills in the shape of every node, given those of the inputs. An input with one row or one column
 * that spreads over another operand gets that one's shape. */
fpjit_status graph_shapes(const fpjit_graph *graph, extent *shapes, fpjit_error *error);

/* The name under which each node is printed. It is empty for those that are printed in place. */
const char **graph_labels(const fpjit_graph *graph, arena *memory);
void graph_print(const fpjit_graph *graph, text *out);

#endif
