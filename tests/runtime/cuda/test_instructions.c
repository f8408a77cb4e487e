/* Single tensor-core instructions, against dot products that were recorded on GPUs. The operands
 * are placed by the formulas of the PTX manual, and the test driver has CUTLASS's tables, so each
 * checks the other. On a real GPU these tests check both. */
#include "gpu/rig.h"
#include "recording.h"

#include <stdio.h>
#include <stdlib.h>

enum { MMA_WORDS = 10, TILE_BYTES = 128 * (64 + 16) };

static uint32_t code_of(const recording *r, int index, int side, int k)
{
    return (uint32_t)reference_encode(&r->format,
                                      float_of_bits(r->words[index][side * r->depth + k]), 0);
}

static gpu *gpu_with(int capability)
{
    gpu *device = NULL;
    for (int i = 0; gpu_open(i, &device, NULL) == FPJIT_OK; i++)
        if (device->target.capability == capability)
            return device;
    cr_skip_test("there is no sm_%d", capability);
    return NULL;
}

/* A block for each case. The body finds its own bytes at %rd0, and its thread's index in %r0. */
static void run_cases(gpu *device, const char *body, unsigned threads, void *memory,
                      size_t case_bytes)
{
    char source[3000];
    snprintf(source, sizeof source,
             ".version 8.0\n.target %s\n.address_size 64\n.extern .shared .align 1024 .b8 s[];\n"
             ".visible .entry k(.param .b64 p) { .reg .b32 %%r<12>; .reg .f32 %%f<8>; .reg .b64 "
             "%%rd<4>; .reg .pred %%p<1>;\n"
             "ld.param.b64 %%rd0, [p]; mov.u32 %%r0, %%ctaid.x; mad.wide.u32 %%rd0, %%r0, %zu, "
             "%%rd0; mov.u32 %%r0, %%tid.x;\n%s\nret; }",
             device->target.name, case_bytes, body);
    const cuda_driver *driver = device->driver;
    CUdeviceptr there = 0;
    CUmodule module = NULL;
    CUfunction function = NULL;
    CU(driver->cuCtxPushCurrent(device->context));
    CU(driver->cuMemAlloc(&there, CASES * case_bytes));
    CU(driver->cuMemcpyAsync(there, (CUdeviceptr)memory, CASES * case_bytes, NULL));
    CU(driver->cuModuleLoadData(&module, source));
    CU(driver->cuModuleGetFunction(&function, module, "k"));
    CU(driver->cuLaunchKernel(function, CASES, 1, 1, threads, 1, 1, TILE_BYTES, NULL,
                              (void *[]){&there}, NULL));
    CU(driver->cuMemcpyAsync((CUdeviceptr)memory, there, CASES * case_bytes, NULL));
    CU(driver->cuStreamSynchronize(NULL));
    CU(driver->cuMemFree(there));
    CU(driver->cuModuleUnload(module));
}

/* Each case has a row and a column of its own. The sums start as 0, but for that one. */
typedef struct sum_place {
    int row, column, thread, value;
} sum_place;

static sum_place place_of(int index, int rows, int columns)
{
    int row = index % rows, column = index / 7 % columns;
    return (sum_place){row, column, row / 16 * 32 + row % 8 * 4 + column % 8 / 2,
                       column / 8 * 4 + row % 16 / 8 * 2 + column % 2};
}

static void check_mma(int capability, const char *preset, const char *written, int depth)
{
    const recording *r = read_recording(preset, written, depth);
    static uint32_t words[CASES][32][MMA_WORDS];
    for (int i = 0; i < CASES; i++) {
        sum_place at = place_of(i, 16, 8);
        for (int k = 0; k < depth; k++) {
            words[i][at.row % 8 * 4 + k % 8 / 2][at.row / 8 + k / 8 * 2] |= code_of(r, i, 0, k)
                                                                            << k % 2 * 16;
            words[i][at.column * 4 + k % 8 / 2][4 + k / 8] |= code_of(r, i, 1, k) << k % 2 * 16;
        }
        words[i][at.thread][6 + at.value] = r->words[i][2L * depth];
    }
    char body[1000];
    snprintf(
        body, sizeof body,
        "mad.wide.u32 %%rd0, %%r0, 40, %%rd0; ld.global.v2.b32 {%%r1, %%r2}, [%%rd0]; "
        "ld.global.v2.b32 {%%r3, %%r4}, [%%rd0+8];"
        "ld.global.v2.b32 {%%r5, %%r6}, [%%rd0+16]; ld.global.v2.f32 {%%f0, %%f1}, [%%rd0+24]; "
        "ld.global.v2.f32 {%%f2, %%f3}, [%%rd0+32];"
        "mma.sync.aligned.m16n8k16.row.col.f32.%s.%s.f32 {%%f0, %%f1, %%f2, %%f3}, {%%r1, %%r2, "
        "%%r3, %%r4}, {%%r5, %%r6}, {%%f0, %%f1, %%f2, %%f3};"
        "st.global.v2.f32 [%%rd0+24], {%%f0, %%f1}; st.global.v2.f32 [%%rd0+32], {%%f2, %%f3};",
        written, written);
    run_cases(gpu_with(capability), body, 32, words, sizeof words[0]);
    for (int i = 0; i < CASES; i++) {
        sum_place at = place_of(i, 16, 8);
        cr_assert_eq(words[i][at.thread][6 + at.value], r->words[i][2 * depth + 1], "case %d", i);
    }
}

static void check_wgmma(const char *preset, const char *written, int depth)
{
    const recording *r = read_recording(preset, written, depth);
    static struct {
        uint8_t tiles[TILE_BYTES];
        uint32_t sums[128][8];
    } cases[CASES];
    for (int i = 0; i < CASES; i++) {
        sum_place at = place_of(i, 64, 16);
        for (int k = 0; k < 2 * depth; k++) {
            /* The second of a row's four steps. */
            int address =
                128 * (k < depth ? at.row : 64 + at.column) + 32 + k % depth * r->bits / 8;
            uint32_t code = code_of(r, i, k / depth, k % depth);
            memcpy(cases[i].tiles + (address ^ (address >> 7 & 7) << 4), &code,
                   (size_t)r->bits / 8);
        }
        cases[i].sums[at.thread][at.value] = r->words[i][2L * depth];
    }
    char body[2000];
    snprintf(body, sizeof body,
             "shl.b32 %%r1, %%r0, 4; mov.u32 %%r2, s; COPY: mad.wide.u32 %%rd1, %%r1, 1, %%rd0; "
             "add.u32 %%r3, %%r1, %%r2;"
             "ld.global.v4.b32 {%%r4, %%r5, %%r6, %%r7}, [%%rd1]; st.shared.v4.b32 [%%r3], {%%r4, "
             "%%r5, %%r6, %%r7};"
             "add.u32 %%r1, %%r1, 2048; setp.lt.u32 %%p0, %%r1, 10240; @%%p0 bra COPY; "
             "fence.proxy.async.shared::cta; bar.sync 0;"
             "mad.wide.u32 %%rd0, %%r0, 32, %%rd0; ld.global.v4.f32 {%%f0, %%f1, %%f2, %%f3}, "
             "[%%rd0+10240]; ld.global.v4.f32 {%%f4, %%f5, %%f6, %%f7}, [%%rd0+10256];"
             "shr.u32 %%r2, %%r2, 4; cvt.u64.u32 %%rd1, %%r2; add.u64 %%rd2, %%rd1, "
             "0x4000004000010002; add.u64 %%rd3, %%rd2, 512;"
             "setp.eq.u32 %%p0, %%r0, %%r0; wgmma.fence.sync.aligned;"
             "wgmma.mma_async.sync.aligned.m64n16k%d.f32.%s.%s {%%f0, %%f1, %%f2, %%f3, %%f4, "
             "%%f5, %%f6, %%f7}, %%rd2, %%rd3, %%p0, 1, 1%s;"
             "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
             "st.global.v4.f32 [%%rd0+10240], {%%f0, %%f1, %%f2, %%f3}; st.global.v4.f32 "
             "[%%rd0+10256], {%%f4, %%f5, %%f6, %%f7};",
             depth, written, written, r->bits == 16 ? ", 0, 0" : "");
    run_cases(gpu_with(90), body, 128, cases, sizeof cases[0]);
    for (int i = 0; i < CASES; i++) {
        sum_place at = place_of(i, 64, 16);
        cr_assert_eq(cases[i].sums[at.thread][at.value], r->words[i][2 * depth + 1], "case %d", i);
    }
}

#define MATCHES(name, check) \
    Test(instructions, name) \
    {                        \
        check;               \
    }

MATCHES(mma_on_an_a100_in_f16, check_mma(80, "a100-f16", "f16", 8))
MATCHES(mma_on_an_a100_in_bf16, check_mma(80, "a100-f16", "bf16", 8))
MATCHES(mma_on_an_h100_in_f16, check_mma(90, "h100-f16", "f16", 16))
MATCHES(mma_on_an_h100_in_bf16, check_mma(90, "h100-f16", "bf16", 16))
MATCHES(wgmma_in_f16, check_wgmma("h100-f16", "f16", 16))
MATCHES(wgmma_in_bf16, check_wgmma("h100-f16", "bf16", 16))
MATCHES(wgmma_in_e4m3, check_wgmma("h100-fp8", "e4m3", 32))
MATCHES(wgmma_in_e5m2, check_wgmma("h100-fp8", "e5m2", 32))
