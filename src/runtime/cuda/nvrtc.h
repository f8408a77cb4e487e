/* NVRTC, found and opened at run time. These declarations stand in for nvrtc.h. */
#ifndef FPJIT_RUNTIME_CUDA_NVRTC_H
#define FPJIT_RUNTIME_CUDA_NVRTC_H

#include "codegen/cuda/target.h"
#include "runtime/cuda/driver.h"
#include "runtime/kernel.h"

#define NVRTC_CONSTANTS(X) \
    X(NVRTC_SUCCESS, 0) X(NVRTC_ERROR_OUT_OF_MEMORY, 1) X(NVRTC_ERROR_INVALID_OPTION, 5)

/* A test includes this after nvrtc.h, to hold the one against the other. */
#ifndef __NVRTC_H__
typedef int nvrtcResult;
typedef struct nvrtc_program *nvrtcProgram;
enum { NVRTC_CONSTANTS(AS_CONSTANT) };
#endif

#define NVRTC_FUNCTIONS(X)                                                                      \
    X(nvrtcVersion, int *, int *)                                                               \
    X(nvrtcCreateProgram, nvrtcProgram *, const char *, const char *, int, const char *const *, \
      const char *const *)                                                                      \
    X(nvrtcCompileProgram, nvrtcProgram, int, const char *const *)                              \
    X(nvrtcDestroyProgram, nvrtcProgram *)                                                      \
    X(nvrtcGetProgramLogSize, nvrtcProgram, size_t *)                                           \
    X(nvrtcGetProgramLog, nvrtcProgram, char *)                                                 \
    X(nvrtcGetPTXSize, nvrtcProgram, size_t *)                                                  \
    X(nvrtcGetPTX, nvrtcProgram, char *)                                                        \
    X(nvrtcGetCUBINSize, nvrtcProgram, size_t *)                                                \
    X(nvrtcGetCUBIN, nvrtcProgram, char *)

#define AS_NVRTC_MEMBER(name, ...) nvrtcResult (*name)(__VA_ARGS__);

typedef struct nvrtc {
    NVRTC_FUNCTIONS(AS_NVRTC_MEMBER)
    int major, minor;
    char version[32];
    char *path;
} nvrtc;

/* 1204 for version 12.4. */
static inline int nvrtc_number(const nvrtc *compiler)
{
    return 100 * compiler->major + compiler->minor;
}

/* All that goes to the compiler besides the target, for the cache's key. */
extern const char nvrtc_options[];

/* The newest whose cubins a driver of this version can load; with 0, any. It is never closed. */
fpjit_status nvrtc_open(int driver_version, const nvrtc **compiler, fpjit_error *error);

/* The largest figures among a module's kernels. */
typedef struct cubin_facts {
    long registers, spilled_bytes;
    char slowdown[160]; /* The assembler's first note that a wgmma kernel lost its speed, if any. */
} cubin_facts;

fpjit_status nvrtc_compile(const nvrtc *compiler, const char *source, const cuda_target *target,
                           bool wants_ptx, object_code *code, cubin_facts *facts,
                           fpjit_error *error);

#endif
