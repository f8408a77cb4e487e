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
    CLASS_UNARY,
    CLASS_BINARY,
    CLASS_REDUCTION, /* One result a block. */
    CLASS_GEMM,
    CLASS_FORMULA, /* Elementwise on up to four operands, with a spec for its constants. */
    CLASS_ROTATION
} op_class;

#define GRAPH_OPS(X)                                                                              \
    /* op           word         class */                                                         \
    X(OP_INPUT, "input", CLASS_INPUT)                                                             \
    X(OP_OUTPUT, "output", CLASS_OUTPUT)                                                          \
    X(OP_PARAMETER, "parameter", CLASS_SCALAR)                                                    \
    X(OP_CONSTANT, "constant", CLASS_SCALAR)                                                      \
    X(OP_TRANSPOSE, "transpose", CLASS_TRANSPOSE)                                                 \
    X(OP_SCALE, "scale", CLASS_REDUCTION)                                                         \
    X(OP_CAST, "cast", CLASS_CAST)                                                                \
    X(OP_GEMM, "gemm", CLASS_GEMM)                                                                \
    X(OP_NEG, "neg", CLASS_UNARY)                                                                 \
    X(OP_ABS, "abs", CLASS_UNARY)                                                                 \
    X(OP_ADD, "add", CLASS_BINARY)                                                                \
    X(OP_SUB, "sub", CLASS_BINARY)                                                                \
    X(OP_MUL, "mul", CLASS_BINARY)                                                                \
    X(OP_DIV, "div", CLASS_BINARY)                                                                \
    X(OP_MIN, "min", CLASS_BINARY)                                                                \
    X(OP_MAX, "max", CLASS_BINARY)                                                                \
    X(OP_BLOCK_AMAX, "block_amax", CLASS_REDUCTION)                                               \
    X(OP_BLOCK_MIN, "block_min", CLASS_REDUCTION)                                                 \
    X(OP_BLOCK_MAX, "block_max", CLASS_REDUCTION)                                                 \
    X(OP_TENSOR_SCALE, "tensor_scale", CLASS_REDUCTION)                                           \
    X(OP_ZEROS, "zeros", CLASS_REDUCTION)                                                         \
    /* The rest have no text form. Only the library makes them. */                                \
    /* The f64 sum of squares, in any order. */                                                   \
    X(OP_BLOCK_SQUARES, "block_squares", CLASS_REDUCTION)                                         \
    /* The f64 sum of magnitudes, in any order. */                                                \
    X(OP_BLOCK_SUM, "block_sum", CLASS_REDUCTION)                                                 \
    /* The answer to `number`, a `question` about a value. */                                     \
    X(OP_ASK, "ask", CLASS_UNARY)                                                                 \
    /* From a block's largest magnitude, or its minimum and maximum; and the tensor scale. */     \
    X(OP_SCALE_OF, "scale", CLASS_FORMULA)                                                        \
    /* From a block's minimum and its scale. */                                                   \
    X(OP_ZERO_OF, "zeros", CLASS_FORMULA)                                                         \
    /* The second if the fourth is less than the third, or only the third is NaN. Else the first. \
     */                                                                                           \
    X(OP_PICK, "pick", CLASS_FORMULA)                                                             \
    /* A scaling state's scale_inv, from a maximum, the old one and the margin. */                \
    X(OP_NEXT_SCALE, "next_scale", CLASS_FORMULA)                                                 \
    /* From x, k and the limit. */                                                                \
    X(OP_DGE, "dge", CLASS_FORMULA)                                                               \
    X(OP_ROTATE, "rotate", CLASS_ROTATION)

typedef enum graph_op { GRAPH_OPS(AS_ENUMERATOR) } graph_op;

/* All but the first look inside a cast, and so see rotated values. All but the last give 0 or 1. */
typedef enum question { ASK_NOT_FINITE, ASK_CLIPPED, ASK_FLUSHED, ASK_QUOTIENT } question;

typedef struct op_facts {
    const char *word;
    op_class class;
} op_facts;

extern const op_facts graph_ops[];
enum { PUBLIC_OPS = OP_BLOCK_SQUARES };

/* A cast's other operands are the parts of its spec. Ops that choose one part have those that it
 * depends on, in the same places. */
enum { CAST_SOURCE = PART_CODES };
/* The `number` of an expanded cast that may end a round trip, and so keeps a value finite that was
 * rounded up past its format's largest. docs/numerics.md has the rule. */
enum { CAST_ENDS_ROUND_TRIP = 1 };
/* The `number` of a reduction that takes NaN and infinity for zero. */
enum { FINITE_ONLY = 1 };
enum { GEMM_A, GEMM_B, GEMM_ALPHA, GEMM_BETA, GEMM_C, GEMM_BIAS, MOST_OPERANDS };
enum { MOST_NODES = 1024, MOST_PORTS = 64, NAME_BYTES = 60, PORT_KINDS = 3 };

#define MOST_ELEMENTS (INT64_C(1) << 53)

/* The keyword of each optional operand of a GEMM or a cast, or NULL. */
extern const char *const gemm_operand_words[MOST_OPERANDS], *const part_words[PARTS];

typedef struct node {
    spec type;   /* Of the result. */
    spec target; /* Of a reduction: its block, and for one that chooses a part the whole spec. */
    graph_op op;
    fpjit_value operands[MOST_OPERANDS];
    uint32_t number; /* A constant's bits as an f32, a port's index, or what its op says. */
    uint32_t line;   /* In IR text, for messages. */
    char name[NAME_BYTES];
    accumulator accumulator; /* Of a GEMM. */
    uint64_t wide_number;    /* A constant's bits as an f64. */
} node;

struct fpjit_graph {
    node *nodes;
    uint32_t count, capacity;
    uint32_t port_counts[PORT_KINDS];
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
/* Outputs have names of their own. Returns 0 if there is no such node. */
fpjit_value graph_find(const fpjit_graph *graph, const char *name, bool among_outputs);
fpjit_value graph_port(const fpjit_graph *graph, fpjit_port port, size_t index);
/* Sets the node's type, or says what is wrong with its operands. */
fpjit_status graph_check_node(const fpjit_graph *graph, node *n, fpjit_error *error);

/* Calls table_retain or table_release on the tables of all its nodes. */
void graph_visit_tables(const fpjit_graph *graph, void (*visit)(const value_table *table));

/* Whether an elementwise op, or the last steps of a GEMM, are in f64. */
bool node_computes_in_f64(const fpjit_graph *graph, const node *n);
bool node_is_stochastic(const node *n);
extent reduction_block(const node *n);

static inline bool node_chooses_part(const node *n)
{
    return n->op == OP_SCALE || n->op == OP_ZEROS || n->op == OP_TENSOR_SCALE;
}

/* Whether it adds its keys as f64, where other reductions take the largest. */
static inline bool reduction_sums(const node *n)
{
    return n->op == OP_BLOCK_SQUARES || n->op == OP_BLOCK_SUM;
}

/* Whether its entries each belong to a block of some tensor. */
static inline bool node_is_grid(const node *n)
{
    return node_class(n) == CLASS_REDUCTION || (node_class(n) == CLASS_FORMULA && n->op != OP_DGE);
}

/* Whether one entry of that operand serves all of the formula's. */
static inline bool formula_broadcasts(const node *n, int operand)
{
    return n->op == OP_SCALE_OF && operand == PART_TENSOR_SCALE;
}

/* The same graph with its rotations written out, and with plain reductions and formulas in place
 * of the parts that depend on more than one number a block. It has the same ports. */
fpjit_status graph_expand(const fpjit_graph *graph, fpjit_graph *expanded, arena *memory,
                          fpjit_error *error);

/* Fills in the shape of every node, given those of the inputs. */
fpjit_status graph_shapes(const fpjit_graph *graph, extent *shapes, fpjit_error *error);

/* The name under which each node is printed. It is empty for those that are printed in place. */
const char **graph_labels(const fpjit_graph *graph, arena *memory);
void graph_print(const fpjit_graph *graph, text *out);

#endif
