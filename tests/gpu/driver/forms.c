/* The instructions that the machine knows, and the suffixes that each may have. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define ACCESS (SPACE_FLAGS | FLAG(VOLATILE) | FLAG(V2) | FLAG(V4))
#define UPDATES (SPACE_FLAGS | FLAG(MAX) | FLAG(ADD) | FLAG(OR) | FLAG(CAS) | FLAG(RELAXED))
#define HALVES (FLAG(LO) | FLAG(HI) | FLAG(WIDE))
#define COMPARISONS (2 * FLAG(UNORDERED) - FLAG(EQ))

/* These are known in one spelling, and have no type. */
#define FIXED(name, run, control, has_no_output, capability) \
    {name, run, control, has_no_output, .most_types = -1, .least_capability = (capability)}

/* The first name that fits is taken. */
static const form forms[] = {
    {"mov", run_mov},
    {"add", run_add, .allowed_flags = FLAG(RN)},
    {"sub", run_sub, .allowed_flags = FLAG(RN)},
    {"mul", run_mul, .allowed_flags = FLAG(RN) | HALVES},
    {"mad", run_mad, .allowed_flags = HALVES},
    {"div", run_div, .allowed_flags = FLAG(RN)},
    {"rem", run_rem},
    {"rcp", run_rcp, .allowed_flags = FLAG(RN)},
    {"sqrt", run_sqrt, .allowed_flags = FLAG(RN)},
    {"fma.rn.f16x2", run_fma_f16x2, .most_types = -1},
    {"fma.rn.bf16x2", run_fma_bf16x2, .most_types = -1, .least_capability = 80},
    {"fma", run_fma, .allowed_flags = FLAG(RN)},
    {"neg", run_neg},
    {"abs", run_abs},
    {"copysign", run_copysign},
    FIXED("min.u16x2", run_min_halves, STRAIGHT, false, 90),
    FIXED("max.u16x2", run_max_halves, STRAIGHT, false, 90),
    {"dp4a", run_dp4a, .most_types = 2},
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
    {"cvt", run_cvt, .allowed_flags = FLAG(RN) | FLAG(RZI) | FLAG(SATFINITE), .most_types = 2},
    {"cvta", run_cvta, .allowed_flags = SPACE_FLAGS | FLAG(TO)},
    {"ld", run_ld, .allowed_flags = ACCESS | FLAG(NC)},
    {"st", run_st, .has_no_output = true, .allowed_flags = ACCESS},
    {"atom", run_atom, .allowed_flags = UPDATES},
    {"red", run_atom, .has_no_output = true, .allowed_flags = UPDATES},
    {"shfl", run_shfl, COLLECTIVE,
     .allowed_flags = FLAG(SYNC) | FLAG(BFLY) | FLAG(DOWN) | FLAG(IDX)},
    {"vote", run_vote, COLLECTIVE, .allowed_flags = FLAG(SYNC) | FLAG(ANY)},
    FIXED("ldmatrix.sync.aligned.m8n8.x4.shared.b16", run_ldmatrix, ALIGNED, false, 75),
    FIXED("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", run_ldmatrix_trans, ALIGNED, false, 75),
    {"mma.sync.aligned", run_mma, ALIGNED, .most_types = 4, .least_capability = 80},
    FIXED("cp.async.ca.shared.global", run_cp_async, STRAIGHT, true, 80),
    FIXED("cp.async.cg.shared.global", run_cp_async_past_l1, STRAIGHT, true, 80),
    FIXED("cp.async.mbarrier.arrive.noinc.shared::cta.b64", run_cp_arrive, STRAIGHT, true, 80),
    FIXED("cp.async.commit_group", run_cp_commit, STRAIGHT, true, 80),
    FIXED("cp.async.wait_group", run_cp_wait, STRAIGHT, true, 80),
    FIXED("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
          run_cp_tensor, STRAIGHT, true, 90),
    FIXED("mbarrier.init.shared::cta.b64", run_mbarrier_init, STRAIGHT, true, 80),
    FIXED("mbarrier.arrive.shared::cta.b64", run_mbarrier_arrive, STRAIGHT, false, 90),
    FIXED("mbarrier.arrive.expect_tx.shared::cta.b64", run_mbarrier_arrive, STRAIGHT, false, 90),
    FIXED("mbarrier.try_wait.parity.shared::cta.b64", run_mbarrier_try_wait, POLL, false, 90),
    FIXED("fence.proxy.async.shared::cta", run_proxy_fence, STRAIGHT, true, 90),
    FIXED("wgmma.fence.sync.aligned", run_wgmma_fence, ALIGNED, true, 90),
    FIXED("wgmma.commit_group.sync.aligned", run_wgmma_commit, ALIGNED, true, 90),
    FIXED("wgmma.wait_group.sync.aligned", run_wgmma_wait, ALIGNED, true, 90),
    {"wgmma.mma_async.sync.aligned", run_wgmma, ALIGNED, .most_types = 3, .least_capability = 90},
    FIXED("setmaxnreg.inc.sync.aligned.u32", run_setmaxnreg, ALIGNED, true, 90),
    FIXED("setmaxnreg.dec.sync.aligned.u32", run_setmaxnreg, ALIGNED, true, 90),
    FIXED("barrier.sync.aligned", run_named_barrier, ALIGNED, true, 70),
    FIXED("membar.gl", run_device_fence, STRAIGHT, true, 70),
    FIXED("fence.sc.gpu", run_device_fence, STRAIGHT, true, 70),
    FIXED("pmevent", run_event, STRAIGHT, true, 70),
    FIXED("bar.warp.sync", run_nothing, COLLECTIVE, true, 70),
    FIXED("trap", run_trap, STRAIGHT, true, 70),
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
                                 {"bf16x2", FLOAT, 32, 8, 7, true},
                                 {"e4m3", FLOAT, 8, 4, 3},
                                 {"e5m2", FLOAT, 8, 5, 2},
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

static const form *form_of(const char *opcode)
{
    for (const form *f = forms; f < forms + COUNT_OF(forms); f++) {
        size_t length = strlen(f->name);
        if (strncmp(f->name, opcode, length) == 0 && (!opcode[length] || opcode[length] == '.'))
            return f;
    }
    return NULL;
}

/* Reads .m16n8k16 and, where the instruction has layouts, the only ones that it may have. */
static const char *read_shape(const char *suffixes, instruction *in, trap *t)
{
    int *sides[] = {&in->m, &in->n, &in->k};
    char *next = (char *)suffixes + (*suffixes == '.');
    for (int i = 0; i < 3; i++)
        *sides[i] = *next == "mnk"[i] ? (int)strtol(next + 1, &next, 10) : 0;
    const char *layouts = in->execute == run_mma ? ".row.col" : "";
    if (!in->k || strncmp(next, layouts, strlen(layouts)) != 0)
        trap_spring(t, "unknown shape in: %s", in->text);
    return next + strlen(layouts);
}

/* Only instructions with several types know the narrow floats. */
static void read_suffixes(const form *f, const char *suffix, instruction *in, trap *t)
{
    const ptx_type *accumulator = NULL;
    const ptx_type **places[] = {&in->type, &in->source_type, &in->second_source_type,
                                 &accumulator};
    int count = 0, most = f->most_types ? f->most_types : 1;
    for (size_t length = 0; *suffix++; suffix += length) {
        length = strcspn(suffix, ".");
        const ptx_type *type = type_named(suffix, length);
        uint64_t flag = flag_named(suffix, length);
        if (type ? count >= most || (type->exponent_bits && most == 1) : !(flag & f->allowed_flags))
            trap_spring(t, "unknown suffix '%.*s' in: %s", (int)length, suffix, in->text);
        in->flags |= flag;
        if (type)
            *places[count++] = type;
    }
    if (f->execute && (count < most || (accumulator && accumulator != in->type)))
        trap_spring(t, "a type is missing or wrong in: %s", in->text);
}

const form *instruction_decode(const char *opcode, int capability, instruction *in, trap *t)
{
    const form *f = form_of(opcode);
    if (!f)
        trap_spring(t, "unknown instruction: %s", in->text);
    if (capability < f->least_capability || (f->execute == run_wgmma && capability != 90))
        trap_spring(t, "sm_%d lacks: %s", capability, in->text);
    in->execute = f->execute;
    in->control = f->control;
    const char *suffixes = opcode + strlen(f->name);
    read_suffixes(f, f->most_types > 2 ? read_shape(suffixes, in, t) : suffixes, in, t);
    /* The assembler may fuse arithmetic that names no rounding. */
    if (f->execute && f->execute != run_cvt && (f->allowed_flags & FLAG(RN)) &&
        in->type->class == FLOAT && !(in->flags & FLAG(RN)))
        trap_spring(t, "the rounding is left open in: %s", in->text);
    return f;
}
