#include "files/writing/compressed_scheme.h"

#include "files/roles.h"
#include "files/spell.h"

#include <inttypes.h>
#include <math.h>

static const struct {
    const char *spec;
    compressed_scheme scheme;
} famous[] = {
    {"nvfp4",
     {"nvfp4-pack-quantized", "float", "tensor_group", PACKED_FLOATS, 4, 1, 16, "F8_E4M3"}},
    {"e2m1:block=16,scale=e4m3",
     {"nvfp4-pack-quantized", "float", "tensor_group", PACKED_FLOATS, 4, 1, 16, "F8_E4M3"}},
    {"nvfp4_divided",
     {"nvfp4-pack-quantized", "float", "tensor_group", PACKED_FLOATS, 4, 1, 16, "F8_E4M3"}},
    {"mxfp4", {"mxfp4-pack-quantized", "float", "group", PACKED_FLOATS, 4, 1, 32, "U8"}},
    {"mxfp6", {"mxfp6-pack-quantized", "float", "group", PACKED_FLOATS, 6, 1, 32, "U8"}},
    {"mxfp8", {"mxfp8-quantized", "float", "group", UNPACKED, 8, 1, 32, "U8"}},
};

/* As it ships, or as compressed-tensors' own preset is read. */
static bool is_lut_b(const named_tensor *t)
{
    fpjit_plane_info table = plane_info(t->spec, 1), scale = plane_info(t->spec, 2);
    return tensor_decodes_as(t, "lut_b") ||
           (t->storage && t->storage->planes[0].tile_rows && table.block_rows == 8 &&
            table.block_columns == 64 && scale.block_rows == 8 && scale.block_columns == 64);
}

static compressed_scheme scheme_with_float_scales(const destination *to, const named_tensor *t)
{
    fpjit_spec_info info = spec_info(t->spec);
    part_set parts = parts_needed(t->spec) | t->parts;
    compressed_scheme s = {.type = info.is_integer ? "int" : "float",
                           .bits = info.bits,
                           info.block_rows,
                           info.block_columns,
                           .has_zeros = parts & PART_BIT(PART_ZEROS),
                           info.is_signed};
    bool is_integer = info.is_integer && info.bias == 0 && info.bits >= 2 && info.bits <= 8 &&
                      (info.is_signed || s.has_zeros);
    if (!info.scale || info.rotate_rows * info.rotate_columns > 1 ||
        parts & PART_BIT(PART_TENSOR_SCALE) || !(is_integer || element_is(info.element, "e4m3")))
        return s;
    s.strategy = s.block_rows == FPJIT_WHOLE ? (s.block_columns == FPJIT_WHOLE ? "tensor" : NULL)
                 : s.block_rows > 1          ? "block"
                 : s.block_columns == FPJIT_WHOLE ? "channel"
                                                  : "group";
    /* Its kernels have zero points only along rows, and a scale for each value saves nothing. */
    if (!s.strategy || s.block_columns < 2 || (s.has_zeros && s.block_rows > 1))
        return s;
    s.scale_dtype = element_is(info.scale, "bf16")  ? "BF16"
                    : element_is(info.scale, "f16") ? "F16"
                                                    : "F32";
    s.widens_scales = !element_is(info.scale, dtype_named(s.scale_dtype)->spec);
    bool multiplies_bytes = to->activations && info.bits == 8 && !s.has_zeros;
    s.packing = is_integer && !multiplies_bytes ? PACKED_INTEGERS : UNPACKED;
    s.format = s.packing == PACKED_INTEGERS ? "pack-quantized"
               : is_integer                 ? "int-quantized"
               : multiplies_bytes           ? "float-quantized"
                                            : "naive-quantized";
    return s;
}

compressed_scheme compressed_scheme_of(const destination *to, const named_tensor *t)
{
    for (size_t i = 0; i < sizeof famous / sizeof *famous; i++)
        if (tensor_decodes_as(t, famous[i].spec))
            return famous[i].scheme;
    if (is_lut_b(t))
        return (compressed_scheme){"lut-b", "codebook", "block", TILES, 3, 8, 64, "U8"};
    return scheme_with_float_scales(to, t);
}

json_t *compressed_group(const destination *to, const compressed_scheme *s)
{
    bool is_block = strcmp(s->strategy, "block") == 0;
    const char *scales = strcmp(s->scale_dtype, "U8") == 0        ? "torch.uint8"
                         : strcmp(s->scale_dtype, "F8_E4M3") == 0 ? "torch.float8_e4m3fn"
                                                                  : NULL;
    json_t *weights = json_pack(
        "{s:i, s:s, s:b, s:s, s:b, s:o*, s:o*, s:s*}", "num_bits", s->bits, "type", s->type,
        "symmetric", !s->has_zeros, "strategy", s->strategy, "dynamic", false, "group_size",
        strstr(s->strategy, "group") ? json_integer(s->block_columns) : NULL, "block_structure",
        is_block ? json_pack("[II]", (json_int_t)s->block_rows, (json_int_t)s->block_columns)
                 : NULL,
        "scale_dtype", scales);
    return json_pack("{s:[], s:s, s:o, s:o?}", "targets", "format", s->format, "weights", weights,
                     "input_activations",
                     to->activations ? compressed_activations(to->activations) : NULL);
}

static short_text nearest_to(const fpjit_spec *spec, int64_t columns)
{
    fpjit_spec_info info = spec_info(spec);
    int bits = info.definition ? (int)floor(info.bits_per_value) : info.bits;
    bits = bits < 2 ? 2 : bits > 8 ? 8 : bits;
    bool has_powers = info.scale && element_is(info.scale, "e8m0") && columns % 32 == 0;
    short_text out = {"e4m3:block=row"};
    if (!info.is_integer && bits > 6)
        return has_powers ? (short_text){"mxfp8"} : out;
    if (!info.is_integer && bits > 4 && columns % 32 == 0)
        return (short_text){"mxfp6"};
    if (!info.is_integer && bits == 4 && columns % 16 == 0)
        return has_powers ? (short_text){"mxfp4"} : (short_text){"nvfp4"};
    int64_t asked = info.definition ? 32 : info.block_columns == 1 ? 128 : 0;
    asked = asked ? asked : info.block_rows == 1 ? info.block_columns : 128;
    int64_t group = 128;
    while (group > 16 && (group > asked || columns % group))
        group /= 2;
    char block[24] = "row";
    if (columns % group == 0 && asked != FPJIT_WHOLE)
        snprintf(block, sizeof block, "%" PRId64, group);
    snprintf(out.text, sizeof out.text, "%sint%d:block=%s,scale=bf16%s", info.has_zeros ? "u" : "",
             bits, block, info.has_zeros ? ",zeros=yes" : "");
    return out;
}

bool compressed_holds(const destination *to, const named_tensor *t, fpjit_error *error)
{
    if (t->shape.rank != 2 || !path_ends_in(t->name, ".weight") || layer_is_turned(t->layer) ||
        t->role == FPJIT_ROLE_EMBEDDING)
        return REFUSE(error,
                      "only a linear layer's weight can be quantized in " LAYOUT_COMPRESSED
                      ", and this is %s",
                      t->role == FPJIT_ROLE_EMBEDDING ? "an embedding"
                      : t->shape.rank > 2             ? "a convolution's or a stack of experts"
                      : layer_is_turned(t->layer)     ? "stored with a row for each input"
                                                      : "none");
    compressed_scheme s = compressed_scheme_of(to, t);
    int64_t rows = t->shape.sizes[0], columns = t->shape.sizes[1];
    if (!s.format || rows == 0 || columns == 0)
        return REFUSE(error, LAYOUT_COMPRESSED " cannot hold %.200s; the nearest that it can is %s",
                      spec_info(t->spec).table_size && !spec_info(t->spec).definition
                          ? "a table of values"
                          : fpjit_spec_name(t->spec),
                      nearest_to(t->spec, columns).text);
    bool is_whole = s.packing == TILES
                        ? rows % s.block_rows == 0 && columns % s.block_columns == 0
                        : !strstr(s.strategy, "group") || columns % s.block_columns == 0;
    return is_whole ||
           REFUSE(error,
                  LAYOUT_COMPRESSED " needs whole blocks for %.200s, and its shape is %s; the "
                                    "nearest that fits is %s",
                  fpjit_spec_name(t->spec), shape_text(&t->shape).text,
                  nearest_to(t->spec, columns).text);
}
