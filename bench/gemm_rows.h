/* The products that have speed targets. */
#ifndef FPJIT_BENCH_GEMM_ROWS_H
#define FPJIT_BENCH_GEMM_ROWS_H

#include "product.h"

typedef struct gemm_row {
    double target;      /* Beside the faster BLAS. 0 for none. */
    product_kind kind;  /* Its `a` is NULL after a table's last row. */
    double ggml_target; /* If set, it takes the place of the other where ggml repacks. */
    double onednn_target, reading_target; /* Beside its int8; and prepacked, beside reading. */
} gemm_row;

typedef struct gemm_table {
    const char *title, *prefix; /* The prefix starts each row's label. */
    product_size size;
    const gemm_row *rows;
} gemm_table;

/* The last has no title. */
extern const gemm_table gemm_tables[];

#endif
