/* The planes that a tensor of a spec has. */
#include "ir/spec.h"

#include "base/numbers.h"
#include "ir/definition.h"

const char *const part_names[BUILT_IN_PARTS] = {"codes", "scales", "zero points", "tensor scale"};

bool spec_is_stochastic(const spec *type)
{
    return type->written ? type->written->is_stochastic : type->element.round == ROUND_STOCHASTIC;
}

int spec_count_parts(const spec *type)
{
    return type->written ? type->written->plane_count : type->scaled ? BUILT_IN_PARTS : 1;
}

bool spec_has_part(const spec *type, part which)
{
    if ((int)which >= spec_count_parts(type))
        return false;
    return type->written || which <= PART_SCALES ||
           (which == PART_ZEROS ? type->has_zeros : type->has_tensor_scale);
}

format spec_part_format(const spec *type, part which)
{
    if (type->written)
        return type->written->planes[which].format;
    switch (which) {
    case PART_CODES:
        break;
    case PART_SCALES:
        return type->scale;
    case PART_ZEROS:
        return spec_of_integers(container_bits(type->element.bits), type->element.is_signed)
            .element;
    case PART_TENSOR_SCALE:
        return spec_f32.element;
    }
    return type->element;
}

extent spec_part_block(const spec *type, part which)
{
    if (type->written)
        return extent_flipped(type->written->planes[which].block, type->is_turned);
    return which == PART_CODES          ? one_by_one
           : which == PART_TENSOR_SCALE ? (extent){FPJIT_WHOLE, FPJIT_WHOLE}
                                        : type->block;
}

bool spec_has_codes(const spec *type)
{
    return extent_equal(spec_part_block(type, PART_CODES), one_by_one);
}

extent spec_part_entries(const spec *type, part which)
{
    return extent_flipped((extent){1, type->written ? type->written->planes[which].entries : 1},
                          type->is_turned);
}

extent spec_part_shape(const spec *type, part which, extent shape)
{
    return extent_product(extent_grid(shape, spec_part_block(type, which)),
                          spec_part_entries(type, which));
}

int spec_part_bits(const spec *type, part which)
{
    int bits = spec_part_format(type, which).bits;
    return which == PART_CODES || type->written ? bits : container_bits(bits);
}

const char *spec_part_name(const spec *type, part which)
{
    return type->written ? type->written->planes[which].name : part_names[which];
}
