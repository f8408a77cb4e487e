/* The loader, on a real kernel's object with each of its parts damaged in turn. */
#include "harness.h"

#include "os/object.h"

#include <elf.h>
#include <stdlib.h>

static fpjit_error error;
static char *bundle_bytes, *object;
static const char *table;
static size_t length;
static Elf64_Ehdr *header;
static Elf64_Shdr *sections;

/* A bundle ends with its last kernel's object. */
static void compile_object(void)
{
    static const char program[] = "%x = input f32; %y = cast %x to nf4; output %y";
    fpjit_context *context = must_create_context(NULL, 1), *exporting = NULL;
    fpjit_context_options o = {sizeof o, 1, .no_disk_cache = true,
                               .export_targets = context_facts(context).cpu};
    OK(fpjit_context_create(&o, &exporting, &error));
    OK(fpjit_export_program(exporting, "cast", program, sizeof program - 1, NULL, &error));
    OK(fpjit_export(exporting, "made", FPJIT_EXPORT_BUNDLE, &bundle_bytes, &length, &error));
    const char *start = memmem(bundle_bytes, length, ELFMAG, SELFMAG);
    length -= (size_t)(start - bundle_bytes);
    object = memcpy(must_allocate(length, 1), start, length);
    table = memmem(object, length, "fpjit_", strlen("fpjit_"));
    header = (Elf64_Ehdr *)object;
    sections = (Elf64_Shdr *)(object + header->e_shoff);
    fpjit_free(bundle_bytes);
    fpjit_context_free(exporting);
    fpjit_context_free(context);
}

static void free_object(void)
{
    free(object);
}

TestSuite(object, .init = compile_object, .fini = free_object);

static fpjit_status try_loading(size_t bytes, size_t functions)
{
    loaded_object loaded = {0};
    fpjit_status status = object_load(object, bytes, table, functions, &loaded, &error);
    object_unload(&loaded);
    return status;
}

static Elf64_Shdr *first_section(uint32_t type)
{
    Elf64_Shdr *s = sections;
    while (s->sh_type != type)
        s++;
    return s;
}

#define REFUSES(field, value, words)                                    \
    do {                                                                \
        __typeof__(field) kept = (field);                               \
        (field) = (value);                                              \
        FAILS(try_loading(length, functions), FPJIT_ERROR_FILE, words); \
        (field) = kept;                                                 \
    } while (0)

Test(object, each_kind_of_damage_is_named)
{
    size_t functions = 1;
    while (try_loading(length, functions) != FPJIT_OK)
        cr_assert_lt(++functions, 100, "%s", error.message);
    FAILS(try_loading(length, functions + 1), FPJIT_ERROR_FILE, "lacks the table");
    for (size_t bytes = 0; bytes < length; bytes += 13)
        FAILS(try_loading(bytes, functions), FPJIT_ERROR_FILE, "the object is damaged");
    REFUSES(header->e_machine, EM_RISCV, "for this architecture");
    REFUSES(header->e_shoff, UINT64_MAX - 8, "does not fit");
    Elf64_Shdr *code = first_section(SHT_PROGBITS), *relocations = first_section(SHT_RELA);
    REFUSES(code->sh_size, length, "lies outside it");
    REFUSES(code->sh_addralign, 48, "not plain code");
    REFUSES(first_section(SHT_SYMTAB)->sh_link, 1000, "no symbols");
    REFUSES(relocations->sh_info, 0, "a section that it lacks");
    Elf64_Rela *r = (Elf64_Rela *)(object + relocations->sh_offset);
    REFUSES(r->r_offset, sections[relocations->sh_info].sh_size - 1, "a relocation lies outside");
    REFUSES(r->r_addend, INT64_MIN, "outside itself");
    REFUSES(r->r_info, ELF64_R_INFO(0, ELF64_R_TYPE(r->r_info)), "outside itself");
    REFUSES(r->r_info, ELF64_R_INFO(1, 9999), "of type 9999");
    OK(try_loading(length, functions));
}
