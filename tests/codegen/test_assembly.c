/* Code for hardware that few machines have: it must at least assemble, and look as intended. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

/* Few machines run it, so at least LLVM must accept all that we would ask of it there. */
Test(assembly, avx512_code_compiles)
{
    fpjit_context *context = must_create_context(NULL, 1);
    fpjit_emit_options options = {
        .size = sizeof options, .target = "x86-64-v4", .stage = FPJIT_STAGE_OBJECT};
    dice d = {7};
    for (int number = 0; number < 96; number++) {
        spec element = conformance_format(4 * number + number % 4),
             type = roll_scaled(&d, &element);
        char program[800], *object = NULL;
        snprintf(program, sizeof program,
                 "%%x = input %s\n%%y = %s\n%%q = cast %%y to %s\noutput %%q",
                 spec_spell(&element).text, number % 3 ? "neg %x.T" : "gemm %x, %x.T",
                 spec_spell(&type).text);
        fpjit_graph *graph = must_parse_graph(program);
        fpjit_error error;
        OK(fpjit_emit(context, graph, &options, &object, NULL, &error));
        cr_expect_arr_eq(object, "\177ELF", 4);
        fpjit_free(object);
        fpjit_graph_free(graph);
    }
    fpjit_context_free(context);
}

static void keep_message(void *last, const char *message)
{
    snprintf(last, 200, "%s", message);
}

/* The caller frees it. `report` gets the compiler's figures. */
static char *emit(const char *program, const char *target, fpjit_stage stage, char report[200])
{
    fpjit_context_options logged = {
        .size = sizeof logged, .no_disk_cache = true, .log = keep_message};
    logged.user = report;
    fpjit_emit_options options = {.size = sizeof options, .target = target, .stage = stage};
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_context *context = NULL;
    fpjit_error error;
    char *output = NULL;
    OK(fpjit_context_create(&logged, &context, &error));
    OK(fpjit_emit(context, graph, &options, &output, NULL, &error));
    fpjit_context_free(context);
    fpjit_graph_free(graph);
    return output;
}

static const char *cast_program(const char *from, const char *source, const char *to)
{
    static char program[300];
    snprintf(program, sizeof program, "%%x = input %s\n%%q = cast %s to %s\noutput %%q", from,
             source, to);
    return program;
}

/* A load for each lane would take three times as long. */
Test(assembly, small_tables_are_searched_in_registers)
{
    static const char *const targets[] = {"x86-64-v3", "x86-64-v4", "x86-64-v4-vnni"};
    for (size_t i = 0; i < 2 * COUNT_OF(targets); i++) {
        const char *program =
            i % 2 ? cast_program("f32", "%x", "nf4") : cast_program("nf4", "%x", "f32");
        char report[200], *source = emit(program, targets[i / 2], FPJIT_STAGE_SOURCE, report);
        cr_expect(strstr(source, ".perm") && !strstr(source, "@entries"), "%s\n%s", targets[i / 2],
                  program);
        fpjit_free(source);
    }
}

static void assemble(const char *program, const char *target)
{
    char report[200] = "", *cubin = emit(program, target, FPJIT_STAGE_OBJECT, report);
    cr_expect_arr_eq(cubin, "\177ELF", 4);
    cr_expect(strstr(report, target) && strstr(report, ", 0 bytes spilled") &&
                  !strstr(report, ": 0 registers"),
              "%s\n%s", report, program);
    fpjit_free(cubin);
}

static void assemble_all(const char *target)
{
    static const char *const casts[][3] = {{"f32", "%x", "e4m3"},
                                           {"bf16", "%x", "e5m2"},
                                           {"f32", "%x", "e2m1"},
                                           {"bf16", "%x", "e3m1:bias=5"},
                                           {"f16", "%x", "e3m2"},
                                           {"f64", "%x", "e4m3:round=odd"},
                                           {"bf16", "%x", "mxfp8"},
                                           {"f32", "%x", "mxfp6"},
                                           {"bf16", "%x", "mxfp4:round=stochastic"},
                                           {"mxfp4", "%x", "bf16"},
                                           {"mxfp6", "%x", "f32"},
                                           {"bf16", "%x.T", "e4m3"},
                                           {"f32", "%x.T", "e3m3"},
                                           {"bf16", "%x.T", "mxfp4"},
                                           {"bf16", "%x", "e4m3:block=128"},
                                           {"bf16", "%x", "e4m3:block=128x128"},
                                           {"bf16", "%x", "int8:block=row"},
                                           {"f32", "%x", "int4:block=col"},
                                           {"bf16", "%x", "e4m3:block=tensor"},
                                           {"f32", "%x", "int3:block=7x5,scale=e4m3"},
                                           {"bf16", "%x", "nf4"},
                                           {"nf4", "%x", "bf16"},
                                           {"bf16", "%x", "nvfp4"},
                                           {"nvfp4", "%x", "bf16"},
                                           {"bf16", "%x", "nvfp4_torchao:peak=(6,4)"},
                                           {"f32", "%x", "uint4:block=32,rule=minmax"},
                                           {"bf16", "%x", "mxfp4:rule=even,rotate=32"},
                                           {"f32", "%x", "mxfp8:rotate=8192"}};
    for (size_t i = 0; i < COUNT_OF(casts); i++)
        assemble(cast_program(casts[i][0], casts[i][1], casts[i][2]), target);
    assemble(
        "%x = input bf16\n%q = cast %x to mxfp8\n%t = cast %x.T to mxfp8\noutput %q\noutput %t",
        target);
    assemble(
        "%a = input bf16\n%b = input mxfp4\n%c = gemm %a, %b.T\n%q = cast %c to mxfp8\noutput %q",
        target);
    assemble("%a = input int8:block=32\n%b = input int4:block=128\n%c = gemm %a, %b.T\noutput %c",
             target);
}

#define ASSEMBLES(target)                 \
    Test(assembly, no_spills_on_##target) \
    {                                     \
        assemble_all(#target);            \
    }

ASSEMBLES(sm_75)
ASSEMBLES(sm_80)
ASSEMBLES(sm_89)
ASSEMBLES(sm_90a)
ASSEMBLES(sm_100a)
ASSEMBLES(sm_120a)

Test(assembly, casts_have_wide_accesses_and_the_targets_own_conversions)
{
    static const struct {
        const char *from, *to, *target, *instruction;
        bool is_there;
    } cases[] = {{"f32", "e2m1", "sm_80", "ld.global.v4", true},
                 {"bf16", "mxfp8", "sm_90a", "ld.global.v4", true},
                 {"mxfp4", "f32", "sm_90a", "st.global.v4", true},
                 {"f32", "e3m3", "sm_90a", "st.global.u32", true},
                 {"f32", "e3m3", "sm_90a", "shfl.sync.down", true},
                 {"f32", "e4m3", "sm_80", "e4m3x2", false},
                 {"f32", "e4m3", "sm_89", "cvt.rn.satfinite.e4m3x2.f32", true},
                 {"f32", "e3m3:bias=9", "sm_90a", "cvt.rn.satfinite.e4m3x2.f32", true},
                 {"f32", "e4m3:round=up", "sm_90a", "e4m3x2", false},
                 {"e5m2", "f32", "sm_90a", "cvt.rn.f16x2.e5m2x2", true},
                 {"f32", "e6m23:block=row", "sm_90a", "fma.rn.f32", true},
                 {"f32", "e4m3:block=row,round=up", "sm_90a", "fma.rn.f32", false},
                 {"f32", "bf16", "sm_80", "cvt.rn.bf16x2.f32", true},
                 {"f32", "e2m1", "sm_100", "e2m1x2", false},
                 {"f32", "e2m1", "sm_100a", "cvt.rn.satfinite.e2m1x2.f32", true},
                 {"mxfp6_e3m2", "f32", "sm_120a", "cvt.rn.f16x2.e3m2x2", true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char report[200], *ptx = emit(cast_program(cases[i].from, "%x", cases[i].to),
                                      cases[i].target, FPJIT_STAGE_ASM, report);
        cr_expect_eq(strstr(ptx, cases[i].instruction) != NULL, cases[i].is_there,
                     "%s, from %s to %s on %s", cases[i].instruction, cases[i].from, cases[i].to,
                     cases[i].target);
        fpjit_free(ptx);
    }
}

Test(assembly, the_source_has_no_header_and_needs_no_compiler)
{
    setenv("FPJIT_NVRTC", "/nowhere/libnvrtc.so", 1);
    char report[200], *source = emit("%a = input mxfp4\n%c = gemm %a, %a.T\noutput %c", "sm_90",
                                     FPJIT_STAGE_SOURCE, report);
    cr_expect(strstr(source, "__global__") && !strstr(source, "#include"));
    fpjit_free(source);
}
