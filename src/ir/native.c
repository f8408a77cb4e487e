#include "ir/native.h"

#include <math.h>
#include <stdlib.h>

#define AS_NATIVE_FORMAT(name, ...) [name] = {__VA_ARGS__},
const native_format native_formats[NATIVE_COUNT] = {NATIVE_FORMATS(AS_NATIVE_FORMAT)};

/* Multiplying by 2 to this power puts the format's values on the native ones. */
static int bias_difference(const native_format *way, const format *f)
{
    return f->bias - ((1 << (way->exponent_bits - 1)) - 1);
}

/* The multiplication must be by a normal f32, and must not round among f32's subnormals. */
static bool can_borrow(lane_traits traits, native_name name, const format *f)
{
    const native_format *way = &native_formats[name];
    return (traits.natives >> name & 1) && f->kind == FORMAT_FLOAT &&
           f->mantissa_bits == way->mantissa_bits &&
           abs(bias_difference(way, f)) <= (way->exponent_bits == 8 ? 0 : 126);
}

const native_format *native_twin(lane_traits traits, const format *f)
{
    for (native_name name = 0; name < NATIVE_COUNT; name++) {
        const native_format *way = &native_formats[name];
        if (can_borrow(traits, name, f) && f->is_signed && f->nan == way->nan &&
            f->exponent_bits == way->exponent_bits)
            return way;
    }
    return NULL;
}

const native_format *native_rounder(lane_traits traits, const format *f, uint64_t limit)
{
    for (native_name name = 0; name < NATIVE_COUNT; name++)
        if (f->round == ROUND_EVEN && can_borrow(traits, name, f) &&
            limit <= native_formats[name].top_code + 1)
            return &native_formats[name];
    return NULL;
}

lane lane_to_native(lane_program *l, const native_format *way, const format *f, lane value)
{
    lane factor = lane_real(l, TYPE_F32, ldexp(1, bias_difference(way, f)));
    return lane_tagged(l, LANE_TO_NATIVE, TYPE_I32, lane_binary(l, LANE_FMUL, value, factor),
                       (uint64_t)(way - native_formats));
}

lane lane_from_native(lane_program *l, const native_format *way, const format *f, lane code)
{
    lane value = lane_tagged(l, LANE_FROM_NATIVE, TYPE_F32, code, (uint64_t)(way - native_formats));
    return lane_binary(l, LANE_FMUL, value,
                       lane_real(l, TYPE_F32, ldexp(1, -bias_difference(way, f))));
}
