/* The GPU architectures that CUDA code is generated for. */
#ifndef FPJIT_CODEGEN_CUDA_TARGET_H
#define FPJIT_CODEGEN_CUDA_TARGET_H

#include "ir/lane.h"

enum { OLDEST_CAPABILITY = 75, FIRST_WITH_MMA = 80 };

typedef struct cuda_target {
    char name[16];                   /* As NVRTC takes it, such as sm_90a. */
    int capability;                  /* 90 for compute capability 9.0. */
    int shared_bytes;                /* That a thread block is sure to get. */
    bool has_wgmma, has_mixed_wgmma; /* The second multiplies signed by unsigned bytes. */
    lane_traits traits;
    unsigned failed_variants; /* Of a real GPU: a bit for each mma_variant that it got wrong. */
} cuda_target;

/* With all of that architecture's own instructions. */
cuda_target cuda_target_for(int capability);
/* Takes away what that NVRTC cannot compile for it. 1204 is version 12.4. */
void cuda_target_limit(cuda_target *target, int nvrtc_version);
bool cuda_target_is_meant(const char *name);
fpjit_status cuda_target_parse(const char *name, cuda_target *target, fpjit_error *error);

#endif
