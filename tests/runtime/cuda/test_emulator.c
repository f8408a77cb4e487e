/* The test driver must notice faults, or passing through it would prove nothing. */
#include "gpu/rig.h"

#include <stdio.h>
#include <stdlib.h>

/* Runs the body with %rd0 at 256 bytes of memory and %r0 the thread's index. */
static const char *complaint_about(const char *body, unsigned threads, unsigned shared_bytes)
{
    static char source[2000];
    snprintf(source, sizeof source,
             ".version 8.0\n.target sm_90a\n.address_size 64\n.extern .shared .align 16 .b8 s[];\n"
             ".visible .entry k(.param .b64 p) { .reg .b32 %%r<11>; .reg .b64 %%rd<1>; .reg .pred "
             "%%p<1>;\n"
             "ld.param.b64 %%rd0, [p]; mov.u32 %%r0, %%tid.x; %s\nEND: ret; }",
             body);
    gpu *device = NULL;
    CUdeviceptr memory = 0;
    static CUmodule module; /* A ruined context cannot unload it. */
    CUfunction function = NULL;
    cr_assert_eq(gpu_open(0, &device, NULL), FPJIT_OK);
    const cuda_driver *driver = device->driver;
    CU(driver->cuCtxPushCurrent(device->context));
    CU(driver->cuMemAlloc(&memory, 256));
    CUresult result = driver->cuModuleLoadData(&module, source);
    if (result == CUDA_SUCCESS) {
        CU(driver->cuModuleGetFunction(&function, module, "k"));
        CU(driver->cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, shared_bytes, NULL,
                                  (void *[]){&memory}, NULL));
        result = driver->cuStreamSynchronize(NULL);
    }
    const char *reason = "";
    if (result == CUDA_SUCCESS)
        CU(driver->cuModuleUnload(module));
    else
        driver->cuGetErrorString(result, &reason);
    return reason;
}

/* A fault ruins the context, so each has a test, and with it a process, of its own. */
#define REFUSES_IN(threads, shared_bytes, name, body, words)                  \
    Test(emulator, refuses_##name)                                            \
    {                                                                         \
        const char *complaint = complaint_about(body, threads, shared_bytes); \
        cr_expect(strstr(complaint, words), "it said: %s", complaint);        \
    }

#define REFUSES(...) REFUSES_IN(64, 256, __VA_ARGS__)

#define OWN_WORD "shl.b32 %r1, %r0, 2; st.shared.u32 [%r1], %r0;"

REFUSES(an_unknown_instruction, "tanh.approx.f32 %r1, %r0;", "unknown instruction")
REFUSES(an_unknown_suffix, "add.rn.ftz.f32 %r1, %r0, %r0;", "unknown suffix 'ftz'")
REFUSES(arithmetic_that_could_be_fused, "mul.f32 %r1, %r0, %r0;", "the rounding is left open")
REFUSES(a_read_past_the_end, "ld.global.u8 %r1, [%rd0+256];", "out of bounds")
REFUSES(a_write_before_the_start, "st.global.u32 [%rd0+-4], %r0;", "out of bounds")
REFUSES(a_misaligned_access, "ld.global.v2.u32 {%r1, %r2}, [%rd0+4];", "misaligned")
REFUSES(shared_memory_past_the_end, "st.shared.u32 [s+256], %r0;", "out of bounds")
REFUSES(shared_memory_that_was_never_written, "ld.shared.u32 %r1, [s];", "never written")
REFUSES(a_race_within_a_warp, OWN_WORD "xor.b32 %r1, %r1, 4; ld.shared.u32 %r2, [%r1];", "a race")
REFUSES(a_write_over_what_others_still_read,
        OWN_WORD "bar.sync 0; ld.shared.u32 %r2, [s+252]; st.shared.u32 [%r1], %r2;", "a race")
REFUSES(a_shuffle_with_lanes_missing,
        "setp.eq.u32 %p0, %r0, 5; @%p0 bra END; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;",
        "a deadlock")
REFUSES(a_barrier_that_a_warp_misses, "setp.gt.u32 %p0, %r0, 31; @%p0 bra END; bar.sync 0;",
        "the same barrier")

Test(emulator, accepts_a_proper_exchange)
{
    cr_expect_str_eq(complaint_about(OWN_WORD
                                     "bar.sync 0; xor.b32 %r1, %r1, 128; ld.shared.u32 %r2, [%r1];",
                                     64, 256),
                     "");
}

#define UNLESS(comparison) "setp." comparison "; @!%p0 trap;"

REFUSES(a_trap, UNLESS("eq.u32 %p0, %r0, 0"), "the kernel trapped")

Test(emulator, makes_nan_the_integer_that_ptx_does)
{
    cr_expect_str_eq(
        complaint_about(
            "cvt.rzi.s32.f32 %r1, 0f7FC00000;" UNLESS(
                "eq.u32 %p0, %r1, 0") "cvt.rzi.s32.f64 %r1, "
                                      "0d7FF8000000000000"
                                      ";" UNLESS("eq.u32 "
                                                 "%p0, %r1, "
                                                 "0x80000000") "cvt.rzi.s64.f32 %rd0, "
                                                               "0f7FC00000;" UNLESS("eq.u64 %p0, "
                                                                                    "%rd0, "
                                                                                    "0x800000000000"
                                                                                    "000"
                                                                                    "0"),
            32, 0),
        "");
}

/* ---- What is asynchronous ---- */

#define OWN_COPY "shl.b32 %r1, %r0, 2; cp.async.ca.shared.global [%r1], [%rd0], 4, 4;"
#define READ_OWN "ld.shared.u32 %r2, [%r1];"
#define MBARRIER(count) \
    "setp.eq.u32 %p0, %r0, 0; @%p0 mbarrier.init.shared::cta.b64 [s], " #count "; bar.sync 0;"
#define ARRIVE "@%p0 mbarrier.arrive.shared::cta.b64 _, [s];"
#define WAIT "WAIT: mbarrier.try_wait.parity.shared::cta.b64 %p0, [s], 0; @!%p0 bra WAIT;"

REFUSES(a_read_before_its_copy, OWN_COPY READ_OWN, "awaits a copy")
REFUSES(a_wait_with_no_commit, OWN_COPY "cp.async.wait_group 0;" READ_OWN, "awaits a copy")
REFUSES(a_wait_that_spares_the_group,
        OWN_COPY "cp.async.commit_group; cp.async.wait_group 1;" READ_OWN, "awaits a copy")
REFUSES(anothers_copy_with_no_barrier,
        OWN_COPY "cp.async.commit_group; cp.async.wait_group 0; xor.b32 %r1, %r1, 4;" READ_OWN,
        "a race")
REFUSES(a_copy_from_past_the_end, "cp.async.cg.shared.global [s], [%rd0+256], 16, 1;",
        "out of bounds")
REFUSES(a_copy_from_a_misaligned_source, "cp.async.cg.shared.global [s], [%rd0+8], 16, 16;",
        "misaligned")
REFUSES(an_mbarrier_that_was_never_made, WAIT, "no mbarrier")
REFUSES(an_arrival_too_few, MBARRIER(2) ARRIVE WAIT, "never ends")
REFUSES(bytes_that_never_come,
        MBARRIER(1) "@%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [s], 16;" WAIT, "never ends")
REFUSES(a_store_over_an_mbarrier, MBARRIER(1) "@%p0 st.shared.u32 [s+4], %r0;", "awaits")

REFUSES(a_named_barrier_that_too_few_reach,
        "setp.gt.u32 %p0, %r0, 31; @%p0 bra END; barrier.sync.aligned 1, 64;", "never ends")
REFUSES_IN(384, 256, registers_that_nobody_gave_up, "setmaxnreg.inc.sync.aligned.u32 232;",
           "never ends")
REFUSES(a_counter_with_no_fence_before_it,
        "st.global.u32 [%rd0+8], %r0; atom.global.cas.b64 %rd0, [%rd0], 0, 1;", "no fence follows")

/* Of one warp, whose lanes each store so many bytes, so far apart. */
static long conflicts_of(const char *store, int stride)
{
    char body[200];
    test_driver_controls *driver = test_driver_open();
    driver->counts_conflicts = 1;
    driver->conflicts = 0;
    snprintf(body, sizeof body, "mul.lo.u32 %%r1, %%r0, %d; %s", stride, store);
    cr_expect_str_eq(complaint_about(body, 32, 4096), "");
    return driver->conflicts;
}

Test(emulator, counts_bank_conflicts)
{
    const char *word = "st.shared.u32 [%r1], %r0;",
               *piece = "st.shared.v4.u32 [%r1], {%r0, %r0, %r0, %r0};";
    cr_expect_eq(conflicts_of(word, 4), 0);
    cr_expect_eq(conflicts_of(word, 8), 1);
    cr_expect_eq(conflicts_of(word, 128), 31);
    cr_expect_eq(conflicts_of(piece, 16), 0);
    cr_expect_eq(conflicts_of(piece, 128), 4L * 7);
}

#define FILL_TILE "shl.b32 %r1, %r0, 3; st.shared.v2.u32 [%r1], {%r0, %r0};"
#define PROXY_FENCE "fence.proxy.async.shared::cta;"
#define WGMMA_FENCE "wgmma.fence.sync.aligned;"
#define WGMMA                                                                      \
    "setp.ne.u32 %p0, %r0, %r0; wgmma.mma_async.sync.aligned.m64n16k32.s32.s8.s8 " \
    "{%r3, %r4, %r5, %r6, %r7, %r8, %r9, %r10}, 0x4000000000010000, 0x4000000000010000, %p0;"
#define READY FILL_TILE PROXY_FENCE "bar.sync 0;"
#define FINISH "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

REFUSES_IN(128, 1024, a_wgmma_with_no_proxy_fence, FILL_TILE "bar.sync 0;" WGMMA_FENCE WGMMA,
           "no proxy fence")
REFUSES_IN(128, 1024, a_proxy_fence_after_the_barrier,
           FILL_TILE "bar.sync 0;" PROXY_FENCE WGMMA_FENCE WGMMA, "no proxy fence")
REFUSES_IN(128, 1024, a_wgmma_with_no_fence, READY WGMMA, "needs a wgmma.fence")
REFUSES_IN(128, 1024, a_store_under_a_wgmma, READY WGMMA_FENCE WGMMA FILL_TILE, "may still be read")
REFUSES_IN(128, 1024, a_wgmma_with_no_commit,
           READY WGMMA_FENCE WGMMA "wgmma.wait_group.sync.aligned 0;", "committed")

Test(emulator, accepts_proper_waits)
{
    cr_expect_str_eq(
        complaint_about(
            OWN_COPY
            "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;" READ_OWN,
            64, 256),
        "");
    cr_expect_str_eq(complaint_about(MBARRIER(1) ARRIVE WAIT, 64, 256), "");
    cr_expect_str_eq(
        complaint_about(READY WGMMA_FENCE WGMMA FINISH "bar.sync 0;" FILL_TILE, 128, 1024), "");
}

/* ---- Faults planted in the kernels' source ---- */

typedef struct planted {
    const char *fault, *program;
    extent shape;
} planted;

static verdict check_planted(const planted *p)
{
    fpjit_context *context = must_create_context("cuda", 1);
    fpjit_graph *graph = must_parse_graph(p->program);
    dice d = {1};
    matrix x = matrix_random(&d, &graph->nodes[1].type, p->shape, false);
    const char *schedule = strstr(p->program, "gemm") ? "tiled" : NULL;
    verdict result = trial_check(context, &(trial){graph, &x, .schedule = schedule}, NULL);
    matrix_free(&x);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
    return result;
}

/* The conformance check passes, and with the fault it fails, though the source still compiles. */
static void expect_caught(planted p)
{
    assert_passes(check_planted(&p), p.program);
    setenv("TEST_NVRTC_FAULT", p.fault, 1);
    verdict result = check_planted(&p);
    cr_expect(result && !strstr(result, "prepare:"), "%s: %s", p.fault,
              result ? result : "not caught");
}

#define CAST(from, to) "%x = input " from "\n%q = cast %x to " to "\noutput %q"
#define SQUARE(type) "%x = input " type "\n%y = gemm %x, %x.T\noutput %y"

#define CATCHES(name, fault, program, rows, columns)               \
    Test(emulator, catches_##name)                                 \
    {                                                              \
        expect_caught((planted){fault, program, {rows, columns}}); \
    }

CATCHES(swapped_sources_in_ptx,
        "satfinite.\" #NAME \"x2.f32 %0, %1, %2;=>satfinite.\" #NAME \"x2.f32 %0, %2, %1;",
        CAST("f32", "e4m3"), 8, 64)
CATCHES(a_wrong_type_in_ptx, "\"cvt.rn.\" #NAME \"x2.f32=>\"cvt.rn.f16x2.f32", CAST("f32", "bf16"),
        8, 64)
CATCHES(a_wrong_source_in_ptx, "cvt.f32.f16 %0=>cvt.f32.bf16 %0", CAST("e5m2", "f32"), 8, 64)
CATCHES(a_short_shuffle, "step < ACROSS;=>step < ACROSS / 2;", CAST("f32", "e4m3:block=128"), 16,
        256)
CATCHES(a_row_too_many, "if (run >= at.rows)=>if (run > at.rows)", CAST("f32", "e4m3"), 3, 256)
CATCHES(unmasked_keys, "at.holds(h, w) ? keys.at(h, w) : 0=>keys.at(h, w)",
        "%x = input f32\n%a = abs %x\n%m = block_min %a over 16\noutput %m", 5, 21)
CATCHES(a_wrong_neighbour, "words[run][0], ACROSS=>words[0][1], ACROSS", CAST("f32", "e3m3"), 32,
        256)
CATCHES(a_lost_tail, "? size.tail_columns : 0=>? 0 : 0", CAST("f32", "e2m1"), 1, 1000)
CATCHES(dirty_last_bits, "? spare_bits : 0=>? 0 : 0",
        "%x = input f32\n%y = add %x, 1\n%q = cast %y to e2m0\noutput %q", 3, 5)
CATCHES(a_table_that_is_not_cleared, "entries[i] = 0;=>;", CAST("f32", "e4m3:block=7x5"), 20, 30)
CATCHES(a_butterfly_with_no_difference, "is_upper ? -mine : mine=>mine",
        CAST("f32", "e4m3:rotate=16"), 4, 64)
CATCHES(a_missing_barrier,
        "right.decode(a, k);\n                __syncthreads();=>right.decode(a, k);",
        SQUARE("e4m3"), 20, 40)
CATCHES(a_late_promotion, "promote(end - 1);=>promote(end % depth);", SQUARE("int8:block=8"), 20,
        40)
