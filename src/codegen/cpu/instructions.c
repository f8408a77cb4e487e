/* Each architecture's own instructions, and the traits that they give a target. */
#include "codegen/cpu/target.h"

#include "base/numbers.h"

/* clang-format off */
static const cpu_instruction instructions[] = {
    /* operation           needs        register  result  intrinsic */
    {MULTIPLY_PAIRS,       X86_V3,      256,      32,     "x86.avx2.pmadd.wd"},
    {MULTIPLY_BYTES,       X86_V3,      256,      16,     "x86.avx2.pmadd.ub.sw"},
    {PICK_BYTES,           X86_V3,      256,      8,      "x86.avx2.pshuf.b"},
    {PICK_WORDS,           X86_V3,      256,      32,     "x86.avx2.permd"},
    {PACK_WORDS,           X86_V3,      256,      16,     "x86.avx2.packssdw"},
    {PACK_HALVES,          X86_V3,      256,      8,      "x86.avx2.packsswb"},
    {PACK_HALVES_UNSIGNED, X86_V3,      256,      8,      "x86.avx2.packuswb"},
    {ADD_PAIRS,            AVX_VNNI,    256,      32,     "x86.avx512.vpdpwssd.256"},
    {ADD_MIXED_QUADS,      AVX_VNNI,    256,      32,     "x86.avx512.vpdpbusd.256"},

    {MULTIPLY_PAIRS,       X86_V4,      512,      32,     "x86.avx512.pmaddw.d.512"},
    {MULTIPLY_BYTES,       X86_V4,      512,      16,     "x86.avx512.pmaddubs.w.512"},
    {PICK_BYTES,           X86_V4,      512,      8,      "x86.avx512.pshuf.b.512"},
    {PICK_WORDS,           X86_V4,      512,      32,     "x86.avx512.permvar.si.512"},
    {ADD_PAIRS,            AVX512_VNNI, 512,      32,     "x86.avx512.vpdpwssd.512"},
    {ADD_MIXED_QUADS,      AVX512_VNNI, 512,      32,     "x86.avx512.vpdpbusd.512"},
    {PACK_WORDS,           X86_V4,      512,      16,     "x86.avx512.packssdw.512"},
    {PACK_HALVES,          X86_V4,      512,      8,      "x86.avx512.packsswb.512"},
    {PACK_HALVES_UNSIGNED, X86_V4,      512,      8,      "x86.avx512.packuswb.512"},
    {PICK_WORDS_OF_TWO,    X86_V4,      512,      32,     "x86.avx512.vpermi2var.d.512"},
    {PERMUTE_BYTES,        AVX512_VBMI, 512,      8,      "x86.avx512.permvar.qi.512"},
    {PERMUTE_BYTES_OF_TWO, AVX512_VBMI, 512,      8,      "x86.avx512.vpermi2var.qi.512"},
    {SHIFT_TO_BYTES,       AVX512_VBMI, 512,      8,      "x86.avx512.pmultishift.qb.512"},
    {MAP_BITS,             AVX512_VBMI, 512,      8,      "x86.vgf2p8affineqb.512"},
    {ADD_BF16_PAIRS,       AVX512_BF16, 512,      32,     "x86.avx512bf16.dpbf16ps.512"},

    {PICK_BYTES,           NEON,        128,      8,      "aarch64.neon.tbl1.v16i8"},
    {ADD_SIGNED_QUADS,     NEON_DOT,    128,      32,     "aarch64.neon.sdot.v4i32.v16i8"},
};
/* clang-format on */

static const cpu_instruction *find(cpu_operation operation, unsigned features, int register_bits)
{
    for (const cpu_instruction *at = instructions; at < instructions + COUNT_OF(instructions); at++)
        if (at->operation == operation && at->register_bits == register_bits &&
            (at->needs & ~features) == 0)
            return at;
    return NULL;
}

const cpu_instruction *cpu_instruction_for(const cpu_target *target, cpu_operation operation)
{
    return find(operation, target->features, cpu_target_native_bits(target));
}

static bool lowers_to(const cpu_target *target, cpu_operation operation)
{
    return find(operation, target->features | target->emulated, target->register_bits);
}

lane_traits cpu_target_traits(const cpu_target *target)
{
    bool is_modern = target->features & (X86_V3 | NEON);
    unsigned quads = lowers_to(target, ADD_SIGNED_QUADS)  ? DOT_SIGNED_QUADS
                     : lowers_to(target, ADD_MIXED_QUADS) ? DOT_MIXED_QUADS
                     : lowers_to(target, MULTIPLY_BYTES)  ? DOT_SHORT_QUADS
                                                          : DOT_NONE;
    return (lane_traits){.has_halves = is_modern,
                         .has_packed_bytes = lowers_to(target, PACK_WORDS),
                         .has_fma = is_modern,
                         .dots =
                             quads | (lowers_to(target, MULTIPLY_PAIRS) ? DOT_PAIRS : DOT_NONE)};
}
