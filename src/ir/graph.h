/* The graph IR, which alone decides a kernel's result.
 *
 * Nodes come after their operands, and node 0 stands for "no value". Each node is checked as it is
 * added, so a graph with no error is well typed. Shapes are known only at run time. Nodes hold no
 * pointers and no padding: they are copied and hashed as bytes. */
#ifndef FPJIT_IR_GRAPH_H
#define FPJIT_IR_GRAPH_H

#include "base/text.h"
#include "ir/spec.h"

typedef enum op_class {
    CLASS_INPUT,
    CLASS_OUTPUT,
    CLASS_SCALAR,
    CLASS_TRANSPOSE,
    CLASS_CAST,
    CLASS_UNARY,
    CLASS_BINARY,
    CLASS_REDUCTION, /* One result a block. */
    CLASS_GEMM
} op_class;

#define GRAPH_OPS(X)                                \
    /* op           word         class */           \
    X(OP_INPUT, "input", CLASS_INPUT)               \
    X(OP_OUTPUT, "output", CLASS_OUTPUT)            \
    X(OP_PARAMETER, "parameter", CLASS_SCALAR)      \
    X(OP_CONSTANT, "constant", CLASS_SCALAR)        \
    X(OP_TRANSPOSE, "transpose", CLASS_TRANSPOSE)   \
    X(OP_SCALE, "scale", CLASS_REDUCTION)           \
    X(OP_CAST, "cast", CLASS_CAST)                  \
    X(OP_GEMM, "gemm", CLASS_GEMM)                  \
    X(OP_NEG, "neg", CLASS_UNARY)                   \
    X(OP_ABS, "abs", CLASS_UNARY)                   \
    X(OP_ADD, "add", CLASS_BINARY)                  \
    X(OP_SUB, "sub", CLASS_BINARY)                  \
    X(OP_MUL, "mul", CLASS_BINARY)                  \
    X(OP_DIV, "div", CLASS_BINARY)                  \
    X(OP_MIN, "min", CLASS_BINARY)                  \
    X(OP_MAX, "max", CLASS_BINARY)                  \
    X(OP_BLOCK_AMAX, "block_amax", CLASS_REDUCTION) \
    X(OP_BLOCK_MIN, "block_min", CLASS_REDUCTION)   \
    X(OP_BLOCK_MAX, "block_max", CLASS_REDUCTION)

typedef enum graph_op { GRAPH_OPS(AS_ENUMERATOR) } graph_op;

typedef struct op_facts {
    const char *word;
    op_class class;
} op_facts;

extern const op_facts graph_ops[];
extern const int graph_op_count;

enum { CAST_SOURCE, CAST_SCALES };
enum { GEMM_A, GEMM_B, GEMM_ALPHA, GEMM_BETA, GEMM_C, GEMM_BIAS, MOST_OPERANDS };
enum { MOST_NODES = 1024, MOST_PORTS = 64, NAME_BYTES = 60, PORT_KINDS = 3 };

#define MOST_ELEMENTS (INT64_C(1) << 53)

/* The keyword of each optional operand of a GEMM, or NULL. */
extern const char *const gemm_operand_words[MOST_OPERANDS];

typedef struct node {
    spec type;   /* Of the result. */
    spec target; /* Of a reduction: its block, and for `scale` the whole spec. */
    graph_op op;
    fpjit_value operands[MOST_OPERANDS];
    uint32_t number; /* A constant's bits, or a port's index. */
    uint32_t line;   /* In IR text, for messages. */
    char name[NAME_BYTES];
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
/* Outputs have names of their own. Returns 0 if there is no such node. */
fpjit_value graph_find(const fpjit_graph *graph, const char *name, bool among_outputs);
fpjit_value graph_port(const fpjit_graph *graph, fpjit_port port, size_t index);
/* Sets the node's type, or says what is wrong with its operands. */
fpjit_status graph_check_node(const fpjit_graph *graph, node *n, fpjit_error *error);

bool node_is_stochastic(const node *n);

/* Fills in the shape of every node, given those of the inputs. */
fpjit_status graph_shapes(const fpjit_graph *graph, extent *shapes, fpjit_error *error);

/* The name under which each node is printed. It is empty for those that are printed in place. */
const char **graph_labels(const fpjit_graph *graph, arena *memory);
void graph_print(const fpjit_graph *graph, text *out);

#endif
