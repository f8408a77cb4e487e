/* The machine code of products, for instruction sets that this CPU may lack. */
#include "products.h"

#include <elf.h>

static char *emit(const char *target, const char *const *operands, const char *schedule,
                  fpjit_stage stage)
{
    fpjit_context *context = must_create_context(NULL, 1);
    example *e =
        example_create(context, operands[0], operands[1], operands[2], (extent){2, 512}, 512);
    e->options.schedule = schedule;
    fpjit_emit_options options = {sizeof options, target, stage, &e->options};
    char *output = NULL;
    fpjit_error error;
    OK(fpjit_emit(context, e->graph, &options, &output, NULL, &error));
    example_free(e);
    fpjit_context_free(context);
    return output;
}

static bool has_instruction(const char *assembly, const char *name, const char *registers)
{
    for (const char *at = strstr(assembly, name); at; at = strstr(at + 1, name))
        if (memmem(at, strcspn(at, "\n"), registers, strlen(registers)))
            return true;
    return false;
}

Test(product_code, has_each_instruction_sets_dot_products)
{
    static const struct {
        const char *target, *operands[3], *instruction, *registers;
    } cases[] = {
        {"x86-64-v3-vnni", {"int8", "int8", ""}, "vpdpbusd", "ymm"},
        {"x86-64-v3-vnni", {"mxfp4", "mxfp4", ""}, "vpdpbusd", "ymm"},
        {"x86-64-v3-vnni", {"int12", "int8", ""}, "vpdpwssd", "ymm"},
        {"x86-64-v4-vnni", {"int8", "int8", ""}, "vpdpbusd", "zmm"},
        {"x86-64-v4-vnni", {"int12", "int8", ""}, "vpdpwssd", "zmm"},
        {"x86-64-v4", {"int8", "int4", ""}, "vpmaddubsw", "zmm"},
        {"x86-64-v4", {"int8", "int8", ""}, "vpmaddwd", "zmm"},
        {"x86-64-v4", {"mxint8", "mxfp4", ""}, "vpshufb", "zmm"},
        {"x86-64-v4-vnni",
         {"uint8:block=row,rule=minmax", "int8:block=row,rule=minmax", ""},
         "vpdpbusd",
         "zmm"},
        {"x86-64-v3", {"int8:block=32", "uint4:block=32,rule=minmax", ""}, "vpmaddubsw", "ymm"},
        {"x86-64-v4-vbmi", {"mxint8", "mxfp6", ""}, "vpermb", "zmm"},
        {"x86-64-v4-vbmi", {"mxint8", "mxfp6", ""}, "vpmultishiftqb", "zmm"},
        {"x86-64-v4-vbmi", {"int8", "int4", ""}, "vgf2p8affineqb", "zmm"},
        {"aarch64-dot", {"int8", "int8", ""}, "sdot", ".16b"},
        {"aarch64-dot", {"mxfp4", "mxfp4", ""}, "sdot", ".16b"}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        const char *schedule = i % 2 ? "narrow" : "wide";
        char *assembly =
            emit(cases[i / 2].target, cases[i / 2].operands, schedule, FPJIT_STAGE_ASM);
        cr_expect(has_instruction(assembly, cases[i / 2].instruction, cases[i / 2].registers),
                  "%s on %s, %s", cases[i / 2].instruction, cases[i / 2].target, schedule);
        fpjit_free(assembly);
    }
}

Test(product_code, pairs_of_bf16_have_their_instruction)
{
    char *assembly =
        emit("x86-64-v4-bf16", (const char *[]){"bf16", "mxfp4", ""}, "bf16", FPJIT_STAGE_ASM);
    cr_expect(has_instruction(assembly, "vdpbf16ps", "zmm"));
    fpjit_free(assembly);
}

Test(product_code, values_from_f16_are_compared_in_vectors)
{
    static const char listing[] = "%x = input f16; %q = cast %x to q4_0; output %q";
    fpjit_graph *graph = NULL;
    cr_assert_eq(fpjit_graph_parse(listing, sizeof listing - 1, &graph, NULL), FPJIT_OK);
    fpjit_context *context = must_create_context(NULL, 1);
    static const char *const targets[] = {"x86-64-v3", "x86-64-v4"};
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        fpjit_emit_options options = {sizeof options, targets[i], FPJIT_STAGE_ASM};
        char *assembly = NULL;
        cr_assert_eq(fpjit_emit(context, graph, &options, &assembly, NULL, NULL), FPJIT_OK);
        cr_expect(strstr(assembly, "vcvtph2ps") && !strstr(assembly, "ucomiss"));
        fpjit_free(assembly);
    }
    fpjit_context_free(context);
    fpjit_graph_free(graph);
}

static const char *find_undefined_symbol(const char *object)
{
    const Elf64_Ehdr *header = (const void *)object;
    const Elf64_Shdr *sections = (const void *)(object + header->e_shoff);
    for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
        if (s->sh_type != SHT_SYMTAB)
            continue;
        const Elf64_Sym *symbols = (const void *)(object + s->sh_offset);
        for (size_t i = 1; i < s->sh_size / sizeof *symbols; i++)
            if (symbols[i].st_shndx == SHN_UNDEF)
                return object + sections[s->sh_link].sh_offset + symbols[i].st_name;
    }
    return NULL;
}

Test(product_code, needs_no_outside_symbol)
{
    static const char *const products[][4] = {
        {"f32", "mxfp4", "", "narrow"},
        {"f16", "mxfp8", "", "narrow"},
        {"mxint8", "mxfp4", "", "narrow"},
        {"int8:block=row", "int8:block=row", "", "wide"},
        {"f32", "f32", ", acc=f32"},
        {"f32", "f32", ", acc=(f16:round=stochastic), promote=8"},
        {"mxfp8", "mxfp8", ", acc=v100-f16, promote=32"},
        {"f32", "bf16", ", acc=(fused:group=2,bits=40)"}};
    for (size_t i = 0; fpjit_cpu_name(i, NULL); i++) {
        for (size_t j = 0; j < COUNT_OF(products); j++) {
            char *object =
                emit(fpjit_cpu_name(i, NULL), products[j], products[j][3], FPJIT_STAGE_OBJECT);
            const char *symbol = find_undefined_symbol(object);
            cr_expect_null(symbol, "product %zu on %s needs %s", j, fpjit_cpu_name(i, NULL),
                           symbol);
            fpjit_free(object);
        }
    }
}
