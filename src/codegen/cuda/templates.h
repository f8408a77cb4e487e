/* The files of templates/, embedded by cmake/embed.cmake. */
#ifndef FPJIT_CODEGEN_CUDA_TEMPLATES_H
#define FPJIT_CODEGEN_CUDA_TEMPLATES_H

extern const char template_basics[], template_ptx[], template_pairs[], template_patch[],
    template_runs[], template_blocks[], template_rotate[], template_gemm[],
    template_gemm_modelled[], template_prepacked[], template_ptx_mma[], template_tiles[],
    template_tables[], template_feed[], template_sums[], template_mma[], template_narrow[],
    template_wgmma[], template_write[], template_batch[];

/* What all tensor-core skeletons start with, in order. */
#define MMA_TEMPLATES \
    template_ptx_mma, template_tiles, template_tables, template_feed, template_sums

#endif
