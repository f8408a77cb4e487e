/* The instructions that work on registers alone. Each computes every lane, active or not. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"

#include <math.h>

/* The expression has the lane's first three inputs as a, b and c. */
#define EACH(expression)                                                                    \
    do {                                                                                    \
        const uint64_t *as = input(w, in, 0), *bs = input(w, in, 1), *cs = input(w, in, 2); \
        lanes result;                                                                       \
        for (int i = 0; i < LANES; i++) {                                                   \
            uint64_t a = as[i], b = bs[i], c = cs[i];                                       \
            (void)a, (void)b, (void)c;                                                      \
            result.of[i] = (uint64_t)(expression);                                          \
        }                                                                                   \
        output(w, in, 0, &result);                                                          \
    } while (0)

static inline float f32(uint64_t bits)
{
    return float_of_bits((uint32_t)bits);
}

/* The hardware has one f32 NaN, and keeps no sign or payload. */
static inline uint64_t of_f32(float value)
{
    return isnan(value) ? 0x7fffffff : bits_of_float(value);
}

#define F32_FORM(operator) of_f32(f32(a) operator f32(b))
#define F64_FORM(operator) bits_of_double(double_of_bits(a) operator double_of_bits(b))

#define BY_TYPE(integers, singles, doubles) \
    do {                                    \
        const ptx_type type = *in->type;    \
        if (type.class != FLOAT)            \
            EACH(integers);                 \
        else if (type.bits == 32)           \
            EACH(singles);                  \
        else                                \
            EACH(doubles);                  \
    } while (0)

#define ON_INTEGERS(name, expression)                \
    void run_##name(warp *w, const instruction *in)  \
    {                                                \
        const ptx_type type = *in->type;             \
        if (type.class == FLOAT)                     \
            fault(w, in, 0, "not known for floats"); \
        EACH(expression);                            \
    }

/* As a signed number that sorts the way the type does. */
static inline int64_t rank(const ptx_type *type, uint64_t bits)
{
    return (int64_t)(bits << (64 - type->bits) ^ (uint64_t)(type->class != SIGNED) << 63);
}

void run_mov(warp *w, const instruction *in)
{
    int width = in->type->bits / (in->input_count * in->output_count);
    if (width == in->type->bits) {
        EACH(a);
        return;
    }
    lanes whole = {0}, part;
    for (int k = 0; k < in->input_count; k++)
        for (int i = 0; i < LANES; i++)
            whole.of[i] |= (input(w, in, k)[i] & low_bits(in->type->bits / in->input_count))
                           << k * width;
    for (int k = 0; k < in->output_count; k++) {
        for (int i = 0; i < LANES; i++)
            part.of[i] = whole.of[i] >> k * width;
        output(w, in, k, &part);
    }
}

void run_add(warp *w, const instruction *in)
{
    BY_TYPE(a + b, F32_FORM(+), F64_FORM(+));
}

void run_sub(warp *w, const instruction *in)
{
    BY_TYPE(a - b, F32_FORM(-), F64_FORM(-));
}

static inline uint64_t product(const ptx_type *type, uint64_t flags, uint64_t a, uint64_t b)
{
    a = extended(type, a);
    b = extended(type, b);
    if (!(flags & FLAG(HI)))
        return a * b;
    if (type->class == SIGNED)
        return (uint64_t)((__int128)(int64_t)a * (int64_t)b >> type->bits);
    return (uint64_t)((unsigned __int128)a * b >> type->bits);
}

void run_mul(warp *w, const instruction *in)
{
    BY_TYPE(product(&type, in->flags, a, b), F32_FORM(*), F64_FORM(*));
}

/* The hardware gives something for a division by zero, and inactive lanes may have one. */
static uint64_t quotient(const ptx_type *type, uint64_t a, uint64_t b)
{
    a = extended(type, a);
    b = extended(type, b);
    if (b == 0 || (type->class == SIGNED && b == UINT64_MAX))
        return b ? -a : UINT64_MAX;
    return type->class == SIGNED ? (uint64_t)((int64_t)a / (int64_t)b) : a / b;
}

void run_div(warp *w, const instruction *in)
{
    BY_TYPE(quotient(&type, a, b), F32_FORM(/), F64_FORM(/));
}

void run_rcp(warp *w, const instruction *in)
{
    BY_TYPE(0, of_f32(1 / f32(a)), bits_of_double(1 / double_of_bits(a)));
}

void run_sqrt(warp *w, const instruction *in)
{
    BY_TYPE(0, of_f32(sqrtf(f32(a))), bits_of_double(sqrt(double_of_bits(a))));
}

void run_fma(warp *w, const instruction *in)
{
    BY_TYPE(0, of_f32(fmaf(f32(a), f32(b), f32(c))),
            bits_of_double(fma(double_of_bits(a), double_of_bits(b), double_of_bits(c))));
}

void run_neg(warp *w, const instruction *in)
{
    BY_TYPE(-a, of_f32(-f32(a)), bits_of_double(-double_of_bits(a)));
}

void run_abs(warp *w, const instruction *in)
{
    BY_TYPE(rank(&type, a) < 0 ? -a : a, of_f32(fabsf(f32(a))),
            bits_of_double(fabs(double_of_bits(a))));
}

void run_copysign(warp *w, const instruction *in)
{
    uint64_t sign = UINT64_C(1) << (in->type->bits - 1);
    EACH((a & sign) | (b & ~sign));
}

/* A NaN loses to any number, and -0 is below +0. */
static double extreme(double a, double b, bool is_maximum)
{
    bool a_is_greater = a == b ? !signbit(a) : a > b;
    return isnan(b) || (!isnan(a) && a_is_greater == is_maximum) ? a : b;
}

void run_min(warp *w, const instruction *in)
{
    BY_TYPE(rank(&type, a) < rank(&type, b) ? a : b, of_f32((float)extreme(f32(a), f32(b), false)),
            bits_of_double(extreme(double_of_bits(a), double_of_bits(b), false)));
}

void run_max(warp *w, const instruction *in)
{
    BY_TYPE(rank(&type, a) > rank(&type, b) ? a : b, of_f32((float)extreme(f32(a), f32(b), true)),
            bits_of_double(extreme(double_of_bits(a), double_of_bits(b), true)));
}

#define ON_HALVES(choose) \
    EACH(choose((uint16_t)a, (uint16_t)b) | choose((uint16_t)(a >> 16), (uint16_t)(b >> 16)) << 16)

void run_min_halves(warp *w, const instruction *in)
{
    ON_HALVES(min64);
}

void run_max_halves(warp *w, const instruction *in)
{
    ON_HALVES(max64);
}

static uint64_t dot_of_bytes(const instruction *in, uint64_t a, uint64_t b)
{
    const ptx_type left = {.class = in->type->class, .bits = 8},
                   right = {.class = in->source_type->class, .bits = 8};
    uint64_t sum = 0;
    for (int shift = 0; shift < 32; shift += 8)
        sum += extended(&left, a >> shift) * extended(&right, b >> shift);
    return sum;
}

void run_dp4a(warp *w, const instruction *in)
{
    EACH(c + dot_of_bytes(in, a, b));
}

/* Counts past the width are clamped to it. */
static inline uint64_t shifted_right(const ptx_type *type, uint64_t a, uint64_t count)
{
    a = extended(type, a);
    uint64_t fill = type->class == SIGNED ? -(a >> 63) : 0;
    return ((uint32_t)count < 64 ? (a ^ fill) >> (count & 63) : 0) ^ fill;
}

static uint64_t funnel(uint64_t flags, uint64_t low, uint64_t high, uint64_t count)
{
    uint64_t both = high << 32 | (uint32_t)low;
    count = flags & FLAG(CLAMP) ? (uint64_t)min64((uint32_t)count, 32) : count & 31;
    return flags & FLAG(LEFT) ? both << count >> 32 : both >> count;
}

static uint64_t field_of(const ptx_type *type, uint64_t a, uint64_t start, uint64_t length)
{
    ptx_type field = {.class = type->class, .bits = (int)min64((uint8_t)length, 64)};
    return field.bits ? extended(&field, shifted_right(type, a, start & 0xff)) : 0;
}

static uint64_t with_field(uint64_t field, uint64_t base, uint64_t start, uint64_t length)
{
    uint64_t mask =
        (start & 0xff) < 64 ? low_bits((int)min64((uint8_t)length, 64)) << (start & 63) : 0;
    return (base & ~mask) | (field << (start & 63) & mask);
}

/* A selector's top bit asks for the byte's sign instead. */
static uint64_t permuted(uint64_t low, uint64_t high, uint64_t selectors)
{
    uint64_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        uint64_t byte = (high << 32 | (uint32_t)low) >> 8 * (selectors & 7) & 0xff;
        result |= (selectors & 8 ? 0xff * (byte >> 7) : byte) << 8 * i;
    }
    return result;
}

ON_INTEGERS(mad, product(&type, in->flags, a, b) + c)
ON_INTEGERS(rem, a - quotient(&type, a, b) * b)
ON_INTEGERS(and, a &b)
ON_INTEGERS(or, a | b)
ON_INTEGERS(xor, a ^ b)
ON_INTEGERS(not, ~a)
ON_INTEGERS(shl, (uint32_t)b < 64 ? a << (b & 63) : 0)
ON_INTEGERS(shr, shifted_right(&type, a, b))
ON_INTEGERS(shf, funnel(in->flags, a, b, c))
ON_INTEGERS(bfe, field_of(&type, a, b, c))
ON_INTEGERS(bfi, with_field(a, b, c, input(w, in, 3)[i]))
ON_INTEGERS(prmt, permuted(a, b, c))

/* Each comparison is the set of outcomes in which it holds. */
void run_setp(warp *w, const instruction *in)
{
    uint64_t flags = in->flags;
    uint64_t if_less = (flags & (FLAG(NE) | FLAG(LT) | FLAG(LE) | FLAG(NEU) | FLAG(LTU) |
                                 FLAG(LEU) | FLAG(NUM))) != 0;
    uint64_t if_more = (flags & (FLAG(NE) | FLAG(GT) | FLAG(GE) | FLAG(NEU) | FLAG(GTU) |
                                 FLAG(GEU) | FLAG(NUM))) != 0;
    uint64_t if_same = (flags & (FLAG(EQ) | FLAG(LE) | FLAG(GE) | FLAG(EQU) | FLAG(LEU) |
                                 FLAG(GEU) | FLAG(NUM))) != 0;
    uint64_t if_nan = (flags & ((2 * FLAG(GEU) - FLAG(EQU)) | FLAG(UNORDERED))) != 0;
    if (in->output_count != 1 || in->input_count != 2)
        fault(w, in, 0, "only one comparison is known");
#define COMPARED(x, y) ((x) < (y) ? if_less : (x) > (y) ? if_more : (x) == (y) ? if_same : if_nan)
    BY_TYPE(COMPARED(rank(&type, a), rank(&type, b)), COMPARED(f32(a), f32(b)),
            COMPARED(double_of_bits(a), double_of_bits(b)));
}

void run_selp(warp *w, const instruction *in)
{
    EACH(c & 1 ? a : b);
}

/* The machine has made sure that the whole warp is here. */
void run_shfl(warp *w, const instruction *in)
{
    lanes taken, is_inside;
    for (uint64_t i = 0; i < LANES; i++) {
        uint64_t step = input(w, in, 1)[i] & 31, from = in->flags & FLAG(BFLY)  ? i ^ step
                                                        : in->flags & FLAG(IDX) ? step
                                                                                : i + step;
        if ((uint32_t)input(w, in, 2)[i] != 31)
            fault(w, in, (int)i, "only shuffles over a whole warp are known");
        is_inside.of[i] = from < LANES;
        taken.of[i] = input(w, in, 0)[from < LANES ? from : i];
    }
    output(w, in, 0, &taken);
    output(w, in, 1, &is_inside);
}

void run_vote(warp *w, const instruction *in)
{
    uint64_t any = 0;
    for (int i = 0; i < LANES; i++)
        any |= input(w, in, 0)[i] & 1;
    EACH(any);
}
