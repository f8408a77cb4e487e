/* The tensor-core skeletons as NVIDIA's assembler leaves them, and the choice among them. None of
 * this needs a GPU. */
#include "harness.h"

#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(cubins, .init = enter_scratch_directory, .fini = leave_scratch_directory);

typedef struct product {
    const char *a, *b; /* B is N x K. */
    int rows;          /* N and K are 8192. */
    bool is_prepacked;
    const char *options;
} product;

static char report[400];

static void keep_message(void *unused, const char *message)
{
    (void)unused;
    snprintf(report, sizeof report, "%s", message);
}

static fpjit_status emit(product p, const char *target, const char *schedule, fpjit_stage stage,
                         char **output, size_t *length, fpjit_error *error)
{
    char program[400];
    snprintf(program, sizeof program,
             "%%a = input %s\n%%b = input %s\n%%c = gemm %%a, %%b.T%s to bf16\noutput %%c", p.a,
             p.b, p.options ? p.options : "");
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_tensor inputs[2] = {tensor_on(p.a, p.rows, 8192, NULL, NULL),
                              tensor_on(p.b, 8192, 8192, NULL, NULL)};
    inputs[1].codes.layout = p.is_prepacked ? FPJIT_LAYOUT_PREPACKED : FPJIT_LAYOUT_DENSE;
    fpjit_prepare_options prepare = {sizeof prepare, .inputs = inputs, .input_count = 2,
                                     .schedule = schedule};
    fpjit_context *context = NULL;
    TRY(fpjit_context_create(&(fpjit_context_options){sizeof(fpjit_context_options),
                                                      .no_disk_cache = true, .log = keep_message},
                             &context, error));
    fpjit_status status = fpjit_emit(
        context, graph, &(fpjit_emit_options){sizeof(fpjit_emit_options), target, stage, &prepare},
        output, length, error);
    fpjit_context_free(context);
    fpjit_graph_free(graph);
    return status;
}

/* $TEST_NVDISASM is a pattern, since pip may install the program after CMake has run. */
static const char *disassemble(const char *cubin, size_t length)
{
    static char listing[4 << 20];
    FILE *file = fopen("kernel.cubin", "wb");
    cr_assert(file && fwrite(cubin, 1, length, file) == length && fclose(file) == 0);
    glob_t found = {0};
    const char *pattern = getenv("TEST_NVDISASM");
    char *program = pattern && glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathv[0] : "nvdisasm";
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "kernel.sass",
                                     O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child = 0;
    int status = -1;
    if (posix_spawnp(&child, program, &actions, NULL,
                     (char *[]){program, "-c", "kernel.cubin", NULL}, environ) == 0)
        waitpid(child, &status, 0);
    cr_assert_eq(status, 0, "%s did not run; ./dev test installs it", program);
    posix_spawn_file_actions_destroy(&actions);
    globfree(&found);
    file = fopen("kernel.sass", "r");
    cr_assert_not_null(file);
    listing[fread(listing, 1, sizeof listing - 1, file)] = '\0';
    fclose(file);
    return listing;
}

/* `words` are the beginnings of instructions, with spaces between. */
static void expect_code(product p, const char *target, const char *words)
{
    char *cubin = NULL, wanted[200], *rest = NULL;
    size_t length = 0;
    fpjit_error error;
    OK(emit(p, target, NULL, FPJIT_STAGE_OBJECT, &cubin, &length, &error));
    cr_expect(strstr(report, ", 0 bytes spilled") && !strstr(report, "(C75"), "%s x %s: %s", p.a,
              p.b, report);
    const char *listing = disassemble(cubin, length);
    snprintf(wanted, sizeof wanted, "%s", words);
    for (const char *word = strtok_r(wanted, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        cr_expect(strstr(listing, word), "%s x %s on %s has no %s", p.a, p.b, target, word);
    fpjit_free(cubin);
}

#define WIDE_COPIES " LDGSTS.E.BYPASS.128"
#define BF16_MMA "HMMA.16816.F32.BF16 LDSM.16.M88.4" WIDE_COPIES
#define F16_MMA "HMMA.16816.F32 LDSM.16.M88.4" WIDE_COPIES

static const product bf16_by_bf16 = {"bf16", "bf16", 2048}, bf16_by_mxfp4 = {"bf16", "mxfp4", 2048},
                     bf16_by_int4 = {"bf16", "int4:block=128", 2048},
                     mx_by_mx = {"mxfp8", "mxfp4", 2048},
                     scaled_fp8 = {"e4m3:block=128", "e4m3:block=128x128", 4096},
                     int8_with_zeros = {"int8:block=row,rule=minmax", "int8:block=row,rule=minmax",
                                        4096};

static void expect_mma_and_narrow(const char *target)
{
    expect_code(bf16_by_mxfp4, target, BF16_MMA " LDS.128 STS.128");
    expect_code(scaled_fp8, target, F16_MMA);
    expect_code(int8_with_zeros, target, "IMMA.16832.S8.S8" WIDE_COPIES);
    expect_code((product){"bf16", "e3m2", 16, true}, target, BF16_MMA " LDS.128");
}

#define ON_TARGET(target)                    \
    Test(cubins, mma_and_narrow_on_##target) \
    {                                        \
        expect_mma_and_narrow(#target);      \
    }

ON_TARGET(sm_80)
ON_TARGET(sm_89)
ON_TARGET(sm_100a)
ON_TARGET(sm_120a)

Test(cubins, wgmma_on_sm_90a)
{
    product fast = scaled_fp8;
    fast.options = ", acc=fast";
    expect_code(bf16_by_bf16, "sm_90a", "HGMMA.64x256x16.F32.BF16 UTMALDG.2D USETMAXREG");
    expect_code(bf16_by_mxfp4, "sm_90a",
                "HGMMA.64x256x16.F32.BF16 UTMALDG.2D USETMAXREG" WIDE_COPIES);
    expect_code(bf16_by_int4, "sm_90a", "HGMMA.64x128x16.F32.BF16 UTMALDG.2D" WIDE_COPIES);
    expect_code(mx_by_mx, "sm_90a", "HGMMA.64x128x16.F32.BF16" WIDE_COPIES);
    expect_code(scaled_fp8, "sm_90a", "HGMMA.64x128x16.F32 F2FP.F16.E4M3.UNPACK_B" WIDE_COPIES);
    expect_code(fast, "sm_90a", "QGMMA.64x128x32.F32.E4M3.E4M3 UTMALDG.2D");
    expect_code((product){"int8:block=row", "uint8:block=row", 4096}, "sm_90a",
                "IGMMA.64x256x32.S8.U8 UTMALDG.2D");
    expect_code(int8_with_zeros, "sm_90a", "IGMMA.64x256x32.S8.S8 IDP.4A UTMALDG.2D");
    /* setmaxnreg shares out what a block of 384 threads starts with. */
    cr_expect(strstr(report, "168 registers"), "%s", report);
}

Test(cubins, mma_and_narrow_on_sm_90a)
{
    static const char *const weights[] = {
        "int2", "uint3:block=64,rule=minmax", "mxfp4", "e3m1:bias=5", "e3m2", "int7:block=row",
        "e4m3"};
    for (size_t i = 0; i < COUNT_OF(weights); i++)
        expect_code((product){"bf16", weights[i], 16, true}, "sm_90a",
                    BF16_MMA " LDS.128 .BF16_V2");
    expect_code((product){"bf16", "if4", 16, true}, "sm_90a", BF16_MMA " SHFL.IDX");
    expect_code((product){"bf16", "mxfp4", 16}, "sm_90a", BF16_MMA);
}

/* ---- The choice ---- */

static void expect_choice(product p, const char *target, const char *words)
{
    char *graph = NULL;
    fpjit_error error;
    OK(emit(p, target, NULL, FPJIT_STAGE_GRAPH, &graph, NULL, &error));
    char line[100];
    snprintf(line, sizeof line, "by the schedule %s", words);
    cr_expect(graph && strstr(graph, line), "on %s: %s", target, graph);
    fpjit_free(graph);
}

Test(cubins, only_pairs_that_need_no_rounding_get_the_tensor_cores)
{
    static const char *const exact[][2] = {{"f16", "int11"},
                                           {"bf16", "e7m0:nan=none"},
                                           {"e3m1:bias=60", "e8m7"},
                                           {"f16", "mxfp8"},
                                           {"int8:block=33", "int2"},
                                           {"nvfp4", "nvfp4"},
                                           {"mxint8", "table:values=(-1,0.75)"}};
    static const char *const others[][2] = {
        {"f32", "bf16"},   {"tf32", "e2m1"}, {"f16", "bf16"},  {"bf16", "nf4"},
        {"bf16", "int10"}, {"f64", "e4m3"},  {"int9", "int8"}, {"bf16:block=32", "e4m3"}};
    for (size_t i = 0; i < COUNT_OF(exact); i++)
        expect_choice((product){exact[i][0], exact[i][1], 512}, "sm_80", "mma");
    for (size_t i = 0; i < COUNT_OF(others); i++)
        expect_choice((product){others[i][0], others[i][1], 512}, "sm_90a", "tiled");
    expect_choice((product){"f32", "nf4", 512, false, ", acc=fast"}, "sm_90a", "wgmma");
    expect_choice((product){"e4m3", "e4m3", 512, false, ", acc=h100-fp8"}, "sm_90a", "tiled");
    expect_choice(bf16_by_bf16, "sm_75", "tiled");
    expect_choice(bf16_by_bf16, "sm_90", "mma");
    expect_choice((product){"bf16", "mxfp4", 1}, "sm_90a", "mma:tile=16x");
    static const char *const narrow[] = {"mxfp4", "if4", "q4_0", "iq4_nl",
                                         "table:values=(-1,0,0.375,2),block=64"};
    for (size_t i = 0; i < COUNT_OF(narrow); i++)
        expect_choice((product){"bf16", narrow[i], 1, true}, "sm_90a", "narrow:tile=16x");
    expect_choice((product){"bf16", "nf4", 1, true, ", acc=fast"}, "sm_90a", "narrow:tile=16x");
}

Test(cubins, an_illegal_schedule_gets_its_limit_named)
{
    const struct {
        product p;
        const char *target, *schedule, *words;
    } cases[] = {
        {bf16_by_bf16, "sm_75", "mma", "needs sm_80 or newer"},
        {bf16_by_bf16, "sm_120a", "wgmma", "needs sm_90a"},
        {bf16_by_bf16, "sm_80", "mma:tile=96x64", "rows must be a power of two"},
        {bf16_by_bf16, "sm_80", "mma:tile=16x64,warps=2x2", "warps down must be"},
        {bf16_by_bf16, "sm_80", "mma:warps=1048576x1048576", "warps down must be"},
        {bf16_by_bf16, "sm_80", "mma:stages=9", "stages must be from 2 to 8"},
        {bf16_by_bf16, "sm_80", "mma:tile=256x256,warps=2x4", "need 256 registers"},
        {bf16_by_bf16, "sm_80", "mma:tile=128x128,warps=8x4", "has 32 warps"},
        {bf16_by_bf16, "sm_89", "mma:tile=128x128,stages=4", "bytes of shared memory"},
        {bf16_by_bf16, "sm_90a", "wgmma:feeders=5", "feeders must be"},
        {bf16_by_mxfp4, "sm_80", "narrow", "fpjit_prepack"},
        {{"bf16", "e2m1", 1, true}, "sm_80", "narrow:split=3", "split must be"},
        {{"int8", "int4:block=256", 1, true}, "sm_80", "narrow", "must divide 128"},
        {{"int8", "int8:block=64,rule=minmax", 512}, "sm_90a", "wgmma", "multiples of 128"},
        {bf16_by_bf16, "sm_90a", "wgmma:tile=64x128", "needs a tile of 128 rows"},
        {{"f16", "e4m3:block=24", 512}, "sm_90a", "wgmma", "multiples of 16"},
        {{"f32", "e4m3", 512}, "sm_80", "mma", "acc=fast would round them"},
        {{"int16", "int8", 512}, "sm_80", "mma", "only up to 8 bits"},
        {{"e4m3", "e4m3", 512, false, ", acc=f32"}, "sm_80", "mma", "bit-defined"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *graph = NULL;
        fpjit_error error;
        FAILS(emit(cases[i].p, cases[i].target, cases[i].schedule, FPJIT_STAGE_GRAPH, &graph, NULL,
                   &error),
              FPJIT_ERROR_ARGUMENT, cases[i].words);
    }
}
