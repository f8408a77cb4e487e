/* fpjit dequantize: decodes a checkpoint's quantized tensors to an ordinary float type. */
#include "cli/rewrite.h"

#include <inttypes.h>

/* Without --to, tensors that the output can hold as they are stay so. */
static bool needs_decoding(const invocation *call, const destination *to, const named_tensor *t)
{
    /* llama.cpp needs its norms in f32. */
    if (to->container == INTO_GGUF)
        return t->is_quantized;
    if (option_value(call, "to") || t->is_quantized || !t->dtype)
        return true;
    return t->dtype->bits < 16 || (path_is_npy(call->operands[1]) && !t->dtype->numpy);
}

/* Only a type that is narrower than the decode's own can overflow. */
static bool count_overflows(invocation *call, const rewrite *c, size_t item, uint64_t *count)
{
    const fpjit_tensor *source = &c->items[item].source->view, *result = &c->results[item].view;
    if (!c->items[item].is_cast ||
        spec_info(result->spec).bits >= (spec_is_wide(source->spec) ? 64 : 32))
        return true;
    fpjit_loss loss = {sizeof loss};
    fpjit_status status = fpjit_compare(call->context, source, result, NULL, &loss, &call->error);
    *count += loss.became_not_finite;
    return status == FPJIT_OK;
}

static bool dequantize(invocation *call, rewrite *c)
{
    const char *asked = option_value(call, "to");
    fpjit_spec_info info;
    fpjit_spec *to = call_spec(call, asked ? asked : "f32", &info);
    if (!to)
        return false;
    if (!dtype_of_spec(to) || info.is_integer || info.is_stochastic)
        return MISUSE(call,
                      "--to must be f16, bf16, f32 or f64; for other specs, use fpjit quantize");
    fpjit_spec *wide = asked ? to : call_spec(call, "f64", NULL);
    if (!wide || !rewrite_open(call, c, OUTPUT_DECODED, option_value(call, "tensor")))
        return false;

    static const char *const dtypes[] = {"float16", "float32", "float64"};
    c->to.dtype = !asked ? NULL : info.mantissa_bits == 7 ? "bfloat16" : dtypes[info.bits / 32];
    size_t decoded = 0;
    bool has_own_codes = false;
    for (size_t i = 0; i < c->count; i++) {
        const named_tensor *t = c->items[i].source;
        if (needs_decoding(call, &c->to, t) && selection_verdict(&c->chosen, t) != KEPT_BY_USER &&
            t->spec)
            rewrite_cast(c, i, spec_is_wide(t->spec) ? wide : to, false);
        decoded += c->items[i].is_cast;
        has_own_codes |= t->is_quantized;
    }
    if (!rewrite_check_foreign(call, c, has_own_codes) || !rewrite_create(call, c))
        return false;
    uint64_t overflows = 0;
    for (size_t i = 0; i < c->count; i++) {
        if (!rewrite_write(call, c, i, NULL) || !count_overflows(call, c, i, &overflows))
            return false;
        if (!rewrite_advance(call, c, i))
            return false;
    }
    if (!writer_commit(&c->writer, &call->error))
        return false;

    if (overflows)
        print_note("%" PRIu64 " values are too large for %s, and became infinite", overflows,
                   fpjit_spec_name(to));
    if (option_value(call, "json"))
        return print_json(call, json_pack("{s:I, s:I, s:I, s:I}", "decoded", (json_int_t)decoded,
                                          "copied", (json_int_t)(c->count - decoded),
                                          "became_not_finite", (json_int_t)overflows, "bytes_out",
                                          (json_int_t)writer_bytes(&c->writer)));
    printf("tensors decoded: %zu, copied unchanged: %zu; %zu bytes out\n", decoded,
           c->count - decoded, writer_bytes(&c->writer));
    return true;
}

static bool run_dequantize(invocation *call)
{
    rewrite c = {0};
    bool done = dequantize(call, &c);
    rewrite_close(&c);
    return done;
}

const command dequantize_command = {
    "dequantize",
    "IN OUT",
    "decode a quantized checkpoint to ordinary floats",
    2,
    2,
    {{"to", "TYPE",
      "f16, bf16, f32 or f64 for every float tensor (default: f32, for the quantized)"},
     {"tensor", "NAME", "write only this tensor"},
     KEEP_OPTION,
     SHARD_OPTION,
     FROM_OPTION,
     DEVICE_OPTION,
     JSON_OPTION},
    run_dequantize};
