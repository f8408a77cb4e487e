/* The instructions that the machine knows, and the suffixes that each may have. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"

#include <stdarg.h>
#include <stdio.h>

#define ACCESS (SPACE_FLAGS | FLAG(VOLATILE) | FLAG(V2) | FLAG(V4))
#define HALVES (FLAG(LO) | FLAG(HI) | FLAG(WIDE))
#define COMPARISONS (2 * FLAG(UNORDERED) - FLAG(EQ))

static const form forms[] = {
    {"mov", run_mov},
    {"add", run_add, .allowed_flags = FLAG(RN)},
    {"sub", run_sub, .allowed_flags = FLAG(RN)},
    {"mul", run_mul, .allowed_flags = FLAG(RN) | HALVES},
    {"mad", run_mad, .allowed_flags = HALVES},
    {"div", run_div, .allowed_flags = FLAG(RN)},
    {"rem", run_rem},
    {"rcp", run_rcp, .allowed_flags = FLAG(RN)},
    {"fma", run_fma, .allowed_flags = FLAG(RN)},
    {"neg", run_neg},
    {"abs", run_abs},
    {"copysign", run_copysign},
    {"min", run_min},
    {"max", run_max},
    {"and", run_and},
    {"or", run_or},
    {"xor", run_xor},
    {"not", run_not},
    {"shl", run_shl},
    {"shr", run_shr},
    {"shf", run_shf, .allowed_flags = FLAG(LEFT) | FLAG(RIGHT) | FLAG(WRAP) | FLAG(CLAMP)},
    {"bfe", run_bfe},
    {"bfi", run_bfi},
    {"prmt", run_prmt},
    {"setp", run_setp, .allowed_flags = COMPARISONS},
    {"selp", run_selp},
    {"cvt", run_cvt, .allowed_flags = FLAG(RN) | FLAG(SATFINITE)},
    {"cvta", run_cvta, .allowed_flags = SPACE_FLAGS | FLAG(TO)},
    {"ld", run_ld, .allowed_flags = ACCESS | FLAG(NC)},
    {"st", run_st, .has_no_output = true, .allowed_flags = ACCESS},
    {"atom", run_atom, .allowed_flags = SPACE_FLAGS | FLAG(MAX) | FLAG(ADD)},
    {"red", run_atom, .has_no_output = true, .allowed_flags = SPACE_FLAGS | FLAG(MAX) | FLAG(ADD)},
    {"shfl", run_shfl, COLLECTIVE, .allowed_flags = FLAG(SYNC) | FLAG(BFLY) | FLAG(DOWN)},
    {"vote", run_vote, COLLECTIVE, .allowed_flags = FLAG(SYNC) | FLAG(ANY)},
    {"bar", NULL, BARRIER, true, FLAG(SYNC)},
    {"bra", NULL, BRANCH, true, FLAG(UNI)},
    {"call", NULL, CALL, true, FLAG(UNI)},
    {"ret", NULL, RETURN, true},
};

#define INTEGERS(bits)                                        \
    {"b" #bits, UNSIGNED, bits}, {"u" #bits, UNSIGNED, bits}, \
    {                                                         \
        "s" #bits, SIGNED, bits                               \
    }

static const ptx_type types[] = {INTEGERS(8),
                                 INTEGERS(16),
                                 INTEGERS(32),
                                 INTEGERS(64),
                                 {"pred", PREDICATE, 1},
                                 {"f32", FLOAT, 32},
                                 {"f64", FLOAT, 64},
                                 {"f16", FLOAT, 16, 5, 10},
                                 {"bf16", FLOAT, 16, 8, 7},
                                 {"f16x2", FLOAT, 32, 5, 10, true},
                                 {"e4m3x2", FLOAT, 16, 4, 3, true},
                                 {"e5m2x2", FLOAT, 16, 5, 2, true},
                                 {"e2m3x2", FLOAT, 16, 2, 3, true},
                                 {"e3m2x2", FLOAT, 16, 3, 2, true},
                                 {"e2m1x2", FLOAT, 8, 2, 1, true}};

void trap_spring(trap *t, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(t->message, sizeof t->message, pattern, arguments);
    va_end(arguments);
    longjmp(t->exit, 1);
}

static bool is_word(const char *word, const char *start, size_t length)
{
    return strncmp(word, start, length) == 0 && !word[length];
}

const ptx_type *type_named(const char *word, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (is_word(types[i].word, word, length))
            return &types[i];
    return NULL;
}

static uint64_t flag_named(const char *word, size_t length)
{
#define AS_FLAG_WORD(name, spelling) spelling,
    static const char *const words[] = {PTX_FLAGS(AS_FLAG_WORD)};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (is_word(words[i], word, length))
            return UINT64_C(1) << i;
    return 0;
}

const form *instruction_decode(const char *opcode, instruction *in, trap *t)
{
    size_t length = strcspn(opcode, ".");
    const form *f = forms;
    while (f < forms + COUNT_OF(forms) && !is_word(f->name, opcode, length))
        f++;
    if (f == forms + COUNT_OF(forms))
        trap_spring(t, "unknown instruction: %s", in->text);
    in->execute = f->execute;
    in->control = f->control;
    for (const char *suffix = opcode + length; *suffix++; suffix += length) {
        length = strcspn(suffix, ".");
        const ptx_type *type = type_named(suffix, length);
        uint64_t flag = flag_named(suffix, length);
        if (type ? (type->exponent_bits || in->type) && f->execute != run_cvt
                 : !(flag & f->allowed_flags))
            trap_spring(t, "unknown suffix '%.*s' in: %s", (int)length, suffix, in->text);
        in->flags |= flag;
        if (type)
            *(in->type ? &in->source_type : &in->type) = type;
    }
    if (f->execute && !in->type)
        trap_spring(t, "no type in: %s", in->text);
    /* The assembler may fuse arithmetic that names no rounding. */
    if (f->execute && f->execute != run_cvt && (f->allowed_flags & FLAG(RN)) &&
        in->type->class == FLOAT && !(in->flags & FLAG(RN)))
        trap_spring(t, "the rounding is left open in: %s", in->text);
    return f;
}
