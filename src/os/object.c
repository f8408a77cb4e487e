/* The image has the code first and the constants on later pages. No page is ever both writable and
 * executable. */
#include "os/object.h"

#include "base/numbers.h"

#include <elf.h>
#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_SECTIONS = 64, MOST_ALIGNMENT = 4096, LARGEST_IMAGE = 64 << 20 };

#if defined(__x86_64__)
enum { OWN_MACHINE = EM_X86_64 };
#else
enum { OWN_MACHINE = EM_AARCH64 };
#endif

#define DAMAGED(error, ...) FAIL(error, FPJIT_ERROR_FILE, "the object is damaged: " __VA_ARGS__)

typedef struct linker {
    const char *data;
    size_t length;
    Elf64_Shdr sections[MOST_SECTIONS];
    size_t count;
    size_t places[MOST_SECTIONS]; /* In the image. */
    const Elf64_Shdr *symbols;
    size_t code_bytes, code_pages_bytes;
    loaded_object image;
} linker;

static bool lies_within(uint64_t offset, uint64_t bytes, uint64_t size)
{
    return offset <= size && bytes <= size - offset;
}

static bool is_loaded(const linker *l, size_t index)
{
    return index < l->count && l->sections[index].sh_flags & SHF_ALLOC;
}

static fpjit_status read_sections(linker *l, fpjit_error *error)
{
    Elf64_Ehdr header;
    if (l->length < sizeof header || memcmp(l->data, ELFMAG, SELFMAG) != 0)
        return DAMAGED(error, "it is not an ELF file");
    memcpy(&header, l->data, sizeof header);
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_ident[EI_DATA] != ELFDATA2LSB ||
        header.e_type != ET_REL || header.e_machine != OWN_MACHINE)
        return DAMAGED(error, "it is not relocatable code for this architecture");
    l->count = header.e_shnum;
    if (header.e_shentsize != sizeof(Elf64_Shdr) || l->count > MOST_SECTIONS ||
        !lies_within(header.e_shoff, l->count * sizeof(Elf64_Shdr), l->length))
        return DAMAGED(error, "its table of sections does not fit");
    memcpy(l->sections, l->data + header.e_shoff, l->count * sizeof(Elf64_Shdr));

    for (size_t i = 0; i < l->count; i++) {
        const Elf64_Shdr *s = &l->sections[i];
        if (!lies_within(s->sh_offset, s->sh_size, l->length))
            return DAMAGED(error, "section %zu lies outside it", i);
        bool is_aligned =
            s->sh_addralign <= MOST_ALIGNMENT && !(s->sh_addralign & (s->sh_addralign - 1));
        if (s->sh_type == SHT_REL || (is_loaded(l, i) && (s->sh_type != SHT_PROGBITS ||
                                                          s->sh_flags & SHF_TLS || !is_aligned)))
            return DAMAGED(error, "section %zu is not plain code or constants", i);
        l->symbols = s->sh_type == SHT_SYMTAB ? s : l->symbols;
    }
    return l->symbols && l->symbols->sh_link < l->count ? FPJIT_OK
                                                        : DAMAGED(error, "it has no symbols");
}

static size_t place_sections(linker *l, bool of_code, size_t used)
{
    for (size_t i = 0; i < l->count; i++) {
        const Elf64_Shdr *s = &l->sections[i];
        if (!is_loaded(l, i) || of_code != ((s->sh_flags & SHF_EXECINSTR) != 0))
            continue;
        l->places[i] = (size_t)round_up((int64_t)used, max64((int64_t)s->sh_addralign, 1));
        used = l->places[i] + s->sh_size;
    }
    return used;
}

static fpjit_status copy_sections(linker *l, fpjit_error *error)
{
    /* A caller built with -fsanitize=function reads the bytes before a function. */
    enum { LEADING_BYTES = 64 };
    l->code_bytes = place_sections(l, true, LEADING_BYTES);
    l->code_pages_bytes = (size_t)round_up((int64_t)l->code_bytes, sysconf(_SC_PAGESIZE));
    size_t bytes = place_sections(l, false, l->code_pages_bytes);
    if (bytes > LARGEST_IMAGE)
        return DAMAGED(error, "it would take %zu bytes of memory", bytes);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return FAIL_MEMORY(error);
    l->image = (loaded_object){memory, bytes};
    for (size_t i = 0; i < l->count; i++)
        if (is_loaded(l, i))
            memcpy(l->image.memory + l->places[i], l->data + l->sections[i].sh_offset,
                   l->sections[i].sh_size);
    return FPJIT_OK;
}

/* ---- Symbols ---- */

static bool read_symbol(const linker *l, size_t index, Elf64_Sym *symbol)
{
    if (index >= l->symbols->sh_size / sizeof *symbol)
        return false;
    memcpy(symbol, l->data + l->symbols->sh_offset + index * sizeof *symbol, sizeof *symbol);
    return true;
}

/* NULL if it is not in the image. */
static char *address_of(const linker *l, const Elf64_Sym *symbol)
{
    return symbol->st_shndx != SHN_UNDEF && is_loaded(l, symbol->st_shndx) &&
                   lies_within(symbol->st_value, symbol->st_size,
                               l->sections[symbol->st_shndx].sh_size)
               ? l->image.memory + l->places[symbol->st_shndx] + symbol->st_value
               : NULL;
}

static bool is_named(const linker *l, const Elf64_Sym *symbol, const char *name)
{
    if (!name)
        return symbol->st_info == ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT);
    const Elf64_Shdr *names = &l->sections[l->symbols->sh_link];
    return lies_within(symbol->st_name, strlen(name) + 1, names->sh_size) &&
           memcmp(l->data + names->sh_offset + symbol->st_name, name, strlen(name) + 1) == 0;
}

static fpjit_status find_table(linker *l, const char *name, size_t functions, fpjit_error *error)
{
    Elf64_Sym symbol = {0};
    for (size_t i = 0; !l->image.table && read_symbol(l, i, &symbol); i++)
        l->image.table = is_named(l, &symbol, name) ? address_of(l, &symbol) : NULL;
    if (!l->image.table || symbol.st_size != functions * sizeof(uintptr_t) ||
        (uintptr_t)l->image.table % sizeof(uintptr_t) != 0)
        return DAMAGED(error, "it lacks the table of this kernel's functions");
    for (size_t i = 0; i < functions; i++)
        if (((const uintptr_t *)l->image.table)[i] - (uintptr_t)l->image.memory >= l->code_bytes)
            return DAMAGED(error, "function %zu lies outside its code", i);
    return FPJIT_OK;
}

/* ---- Relocations ---- */

typedef enum origin { FROM_ZERO, FROM_HERE, FROM_THIS_PAGE, FROM_ITS_PAGE } origin;

/* The address, counted from an origin and without so many low bits, goes into a field of a word. */
typedef struct relocation_kind {
    uint32_t type;
    origin origin;
    int dropped, first, bits;
} relocation_kind;

enum { ADRP_BITS = 21, ADRP_PAGE = 4096 };

static const relocation_kind kinds[] = {
#if defined(__x86_64__)
    {R_X86_64_64, FROM_ZERO, .bits = 64},
    {R_X86_64_PC32, FROM_HERE, .bits = 32},
    {R_X86_64_PLT32, FROM_HERE, .bits = 32},
#else
    {R_AARCH64_ABS64, FROM_ZERO, .bits = 64},
    {R_AARCH64_ADR_PREL_PG_HI21, FROM_THIS_PAGE, .dropped = 12, .bits = ADRP_BITS},
    {R_AARCH64_ADD_ABS_LO12_NC, FROM_ITS_PAGE, .first = 10, .bits = 12},
    {R_AARCH64_LDST8_ABS_LO12_NC, FROM_ITS_PAGE, .first = 10, .bits = 12},
    {R_AARCH64_LDST16_ABS_LO12_NC, FROM_ITS_PAGE, .dropped = 1, .first = 10, .bits = 12},
    {R_AARCH64_LDST32_ABS_LO12_NC, FROM_ITS_PAGE, .dropped = 2, .first = 10, .bits = 12},
    {R_AARCH64_LDST64_ABS_LO12_NC, FROM_ITS_PAGE, .dropped = 3, .first = 10, .bits = 12},
    {R_AARCH64_LDST128_ABS_LO12_NC, FROM_ITS_PAGE, .dropped = 4, .first = 10, .bits = 12},
#endif
};

static size_t word_bytes(const relocation_kind *kind)
{
    return kind->bits == 64 ? 8 : 4;
}

/* No image is so large that a distance within it could overflow its field. */
static void patch(const relocation_kind *kind, char *place, uint64_t target)
{
    uint64_t here = (uintptr_t)place;
    uint64_t value = kind->origin == FROM_HERE        ? target - here
                     : kind->origin == FROM_THIS_PAGE ? target - (here - here % ADRP_PAGE)
                     : kind->origin == FROM_ITS_PAGE  ? target % ADRP_PAGE
                                                      : target;
    uint64_t word = 0, mask = low_bits(kind->bits);
    value = value >> kind->dropped & mask;
    /* This instruction keeps its two lowest bits apart. */
    if (kind->bits == ADRP_BITS) {
        value = value % 4 << 29 | value / 4 << 5;
        mask = mask % 4 << 29 | mask / 4 << 5;
    }
    memcpy(&word, place, word_bytes(kind));
    word = (word & ~(mask << kind->first)) | value << kind->first;
    memcpy(place, &word, word_bytes(kind));
}

static fpjit_status relocate(const linker *l, size_t section, const Elf64_Rela *r,
                             fpjit_error *error)
{
    const relocation_kind *kind = kinds;
    while (kind < kinds + COUNT_OF(kinds) && kind->type != ELF64_R_TYPE(r->r_info))
        kind++;
    if (kind == kinds + COUNT_OF(kinds))
        return DAMAGED(error, "it has a relocation of type %u", (unsigned)ELF64_R_TYPE(r->r_info));
    Elf64_Sym symbol;
    const char *target =
        read_symbol(l, ELF64_R_SYM(r->r_info), &symbol) ? address_of(l, &symbol) : NULL;
    if (!target || magnitude_of(r->r_addend) > l->image.bytes)
        return DAMAGED(error, "it refers to something outside itself");
    if (!lies_within(r->r_offset, word_bytes(kind), l->sections[section].sh_size))
        return DAMAGED(error, "a relocation lies outside section %zu", section);
    patch(kind, l->image.memory + l->places[section] + r->r_offset,
          (uintptr_t)target + (uint64_t)r->r_addend);
    return FPJIT_OK;
}

static fpjit_status relocate_all(const linker *l, fpjit_error *error)
{
    for (const Elf64_Shdr *s = l->sections; s < l->sections + l->count; s++) {
        if (s->sh_type != SHT_RELA)
            continue;
        if (!is_loaded(l, s->sh_info))
            return DAMAGED(error, "it has relocations for a section that it lacks");
        Elf64_Rela r;
        for (size_t i = 0; i < s->sh_size / sizeof r; i++) {
            memcpy(&r, l->data + s->sh_offset + i * sizeof r, sizeof r);
            TRY(relocate(l, s->sh_info, &r, error));
        }
    }
    return FPJIT_OK;
}

static fpjit_status protect(const linker *l, fpjit_error *error)
{
    char *code = l->image.memory;
    __builtin___clear_cache(code, code + l->code_bytes);
    if (mprotect(code, l->image.bytes, PROT_READ) == 0 &&
        mprotect(code, l->code_pages_bytes, PROT_READ | PROT_EXEC) == 0)
        return FPJIT_OK;
    error_of_system(error, errno, "cannot make a kernel's memory executable");
    return FPJIT_ERROR_SYSTEM;
}

static fpjit_status link_image(linker *l, const char *table, size_t functions, fpjit_error *error)
{
    TRY(read_sections(l, error));
    TRY(copy_sections(l, error));
    TRY(relocate_all(l, error));
    TRY(find_table(l, table, functions, error));
    return protect(l, error);
}

fpjit_status object_load(const void *data, size_t length, const char *table, size_t functions,
                         loaded_object *object, fpjit_error *error)
{
    linker l = {data, length};
    fpjit_status status = link_image(&l, table, functions, error);
    if (status == FPJIT_OK)
        *object = l.image;
    else
        object_unload(&l.image);
    return status;
}

void object_unload(const loaded_object *object)
{
    if (object->memory)
        munmap(object->memory, object->bytes);
}
