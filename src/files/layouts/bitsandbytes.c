/* bitsandbytes. A 4-bit weight describes itself, with JSON text in a tensor of its own. */
#include "files/layouts/layout.h"

#include <math.h>
#include <stdlib.h>

static const packing packings[] = {
    {{{"", .order = "10", .is_flat = true}, {".absmax", " F32 U8 ", .is_flat = true}},
     .turns_conv1d = true},
    {{{"weight", " I8 "}, {"SCB", " F32 "}}, .weight = "weight", .turns_conv1d = true},
    {{{NULL}}},
};

/* The spec of a stored table. Jansson prints its numbers, whatever the host's locale. */
static const char *take_table(stored_layer *l, const char *ending, size_t count, fpjit_error *error)
{
    float values[256];
    if (!layer_read(l, ending, "F32", values, count * sizeof *values, error))
        return NULL;
    json_t *list = json_array();
    bool are_finite = true;
    for (size_t i = 0; i < count; i++) {
        are_finite &= isfinite(values[i]);
        json_array_append_new(list, json_real(values[i]));
    }
    char *text = are_finite ? json_dumps(list, JSON_COMPACT | JSON_REAL_PRECISION(9)) : NULL;
    json_t *spec =
        text ? json_sprintf("table:values=(%.*s)", (int)strlen(text) - 2, text + 1) : NULL;
    free(text);
    json_decref(list);
    if (!are_finite)
        error_write(error, FPJIT_ERROR_FILE, "its table holds a NaN or an infinity");
    return are_finite ? tensor_file_keep(l->file, spec, error) : NULL;
}

static json_t *take_state(stored_layer *l, fpjit_error *error)
{
    char text[1024];
    const char *ending = layer_find(l, ".quant_state.bitsandbytes__fp4")
                             ? ".quant_state.bitsandbytes__fp4"
                             : ".quant_state.bitsandbytes__nf4";
    const named_tensor *holder = layer_find(l, ending);
    size_t length =
        holder && holder->entry.bytes <= sizeof text ? holder->entry.bytes : sizeof text;
    if (!layer_read(l, ending, "U8", text, length, error))
        return NULL;
    json_error_t reason;
    json_t *state = json_loadb(text, length, 0, &reason);
    if (!state)
        error_write(error, FPJIT_ERROR_FILE, "its quant_state is not JSON: %s", reason.text);
    return state;
}

static bool take_second_level(stored_layer *l, const json_t *state, fpjit_error *error)
{
    const named_tensor *factors = layer_take(l, ".nested_absmax");
    int64_t run = config_integer(state, "nested_blocksize", 0);
    l->packing.planes[PART_SCALES].dtypes = factors ? " U8 " : " F32 ";
    if (!factors && !run)
        return true;
    if (!factors || strcmp(factors->dtype->name, "F32") != 0 || run < 1 || run > 1 << 16)
        return REFUSE(error, "the scales of its scales are missing or damaged");
    l->second =
        (second_level){{factors->entry.data, factors->entry.bytes},
                       run,
                       take_table(l, ".nested_quant_map", 256, error),
                       .offset = (float)json_number_value(json_object_get(state, "nested_offset"))};
    return l->second.codes;
}

static bool describe(stored_layer *l, fpjit_error *error)
{
    if (l->packing.weight) {
        l->format = "llm_int8";
        l->bits = 8;
        /* Other numbers stand for orders that only some GPUs had. */
        return layer_drop_zeros(l, "weight_format", error);
    }
    json_t *state = take_state(l, error);
    shape s = {0};
    l->bits = 4;
    bool done = state && shape_read(json_object_get(state, "shape"), &s, error) &&
                layer_set_shape(l, &s, error) &&
                layer_set_group(l, config_integer(state, "blocksize", 0), error) &&
                (l->element = take_table(l, ".quant_map", 16, error)) &&
                take_second_level(l, state, error);
    json_decref(state);
    return done;
}

const method bitsandbytes_method = {WORDS("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
                                    packings, WORDS(".absmax", ".SCB"), NULL, describe};
