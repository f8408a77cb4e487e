/* Spec strings: NAME[:key=value,...]. An alias expands to such a string, whose keys the user's
 * own then replace. Defaults are filled in last, so they follow the final keys. */
#include "ir/spec_words.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/definition.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

/* From QLoRA (Dettmers and others, 2023). */
#define NF4_VALUES                                                                 \
    "-1,-0.6961928,-0.52507305,-0.3949175,-0.28444138,-0.18477343,-0.091050036,0," \
    "0.0795803,0.1609302,0.2461123,0.33791524,0.44070983,0.562617,0.72295684,1"

enum { LARGEST_BIAS = 100000, LONGEST_KEYS = 256 };

static const struct alias {
    const char *name, *meaning;
} aliases[] = {
    {"f32", "e8m23"},
    {"fp32", "e8m23"},
    {"float32", "e8m23"},
    {"float", "e8m23"},
    {"single", "e8m23"},
    {"tf32", "e8m10"},
    {"tfloat32", "e8m10"},
    {"bf16", "e8m7"},
    {"bfloat16", "e8m7"},
    {"f16", "e5m10"},
    {"fp16", "e5m10"},
    {"float16", "e5m10"},
    {"half", "e5m10"},
    {"fp64", "f64"},
    {"float64", "f64"},
    {"double", "f64"},
    {"e4m3fn", "e4m3"},
    {"e4m3fnuz", "e4m3:nan=fnuz"},
    {"e5m2fnuz", "e5m2:nan=fnuz"},
    {"float8_143", "e4m3:nan=fnuz"},
    {"float8_152", "e5m2:nan=fnuz"},
    {"float8_e3m4", "e3m4"},
    {"float8_e4m3", "e4m3:nan=ieee"},
    {"float8_e4m3b11fnuz", "e4m3:nan=fnuz,bias=11"},
    {"float8_e4m3fn", "e4m3"},
    {"float8_e4m3fnuz", "e4m3:nan=fnuz"},
    {"float8_e5m2", "e5m2"},
    {"float8_e5m2fnuz", "e5m2:nan=fnuz"},
    {"float8_e5m3fnu", "ue5m3"},
    {"float8_e8m0fnu", "e8m0"},
    {"float6_e2m3fn", "e2m3"},
    {"float6_e3m2fn", "e3m2"},
    {"float4_e2m1fn", "e2m1"},
    {"float4_e2m1fn_x2", "e2m1"},
    {"hifloat8", "hif8"},
    {"mxfp8", "e4m3:block=32,scale=e8m0"},
    {"mxfp8_e4m3", "e4m3:block=32,scale=e8m0"},
    {"mxfp8_e5m2", "e5m2:block=32,scale=e8m0"},
    {"mxfp6", "e2m3:block=32,scale=e8m0"},
    {"mxfp6_e2m3", "e2m3:block=32,scale=e8m0"},
    {"mxfp6_e3m2", "e3m2:block=32,scale=e8m0"},
    {"mxfp4", "e2m1:block=32,scale=e8m0"},
    {"mxint8", "int8:bias=6,block=32,scale=e8m0"},
    {"nvfp4", "e2m1:block=16,scale=e4m3,tensor_scale=yes"},
    {"nvfp4_torchao",
     "e2m1:block=16,scale=e4m3,tensor_scale=yes,min_scale=0.015625,reciprocal=yes"},
    {"nf4", "table:block=64,values=(" NF4_VALUES ")"},
};

static fpjit_status expand_p3109(words *given, fpjit_error *error)
{
    static const struct {
        const char *pattern, *nan;
        int is_unsigned;
    } variants[] = {{"binary#p#se", "p3109", 0},
                    {"binary#p#sf", "fnuz", 0},
                    {"binary#p#ue", "p3109", 1},
                    {"binary#p#uf", "fn", 1}};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        int64_t numbers[2];
        if (!word_matches(given->name, variants[i].pattern, numbers))
            continue;
        int64_t x = numbers[0] - numbers[1] + variants[i].is_unsigned;
        int64_t y = numbers[1] - 1;
        if (x < 1 || x > 8 || y < 0 || y > 23)
            return SPEC_FAIL(error, "%.40s needs 1 to 8 exponent bits and a precision of 1 to 24",
                             given->name);
        snprintf(given->expansion, sizeof given->expansion, "%se%dm%d:nan=%s,bias=%d",
                 variants[i].is_unsigned ? "u" : "", (int)x, (int)y, variants[i].nan, 1 << (x - 1));
    }
    return FPJIT_OK;
}

static fpjit_status expand_alias(words *given, fpjit_error *error)
{
    if (strncmp(given->name, "torch.", strlen("torch.")) == 0)
        given->name += strlen("torch.");
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (strcmp(aliases[i].name, given->name) == 0)
            snprintf(given->expansion, sizeof given->expansion, "%s", aliases[i].meaning);
    TRY(expand_p3109(given, error));
    if (!given->expansion[0])
        return FPJIT_OK;

    words preset = {0};
    TRY(words_split(given->expansion, &preset, error));
    given->name = preset.name;
    for (int key = 0; key < KEY_COUNT; key++)
        if (!given->values[key])
            given->values[key] = preset.values[key];
    return FPJIT_OK;
}

static fpjit_status read_integer_format(const words *given, int64_t bits, format *f,
                                        fpjit_error *error)
{
    if (bits < (given->name[0] == 'u' ? 1 : 2) || bits > 16)
        return SPEC_FAIL(error, "'%.40s': an integer has 2 to 16 bits (or is uint1 or int32)",
                         given->name);
    *f = (format){.kind = FORMAT_INTEGER, .bits = (int)bits, .is_signed = given->name[0] != 'u'};
    TRY(words_refuse(given, KEY_NAN, "an integer has no NaN", error));
    TRY(words_refuse(given, KEY_SUBNORMALS, "an integer has no subnormals", error));
    return words_integer(given, KEY_BIAS, -LARGEST_BIAS, LARGEST_BIAS, &f->bias, error);
}

static fpjit_status read_power_format(const words *given, format *f, fpjit_error *error)
{
    *f = format_e8m0;
    return words_refuse(given, KEY_BIAS,
                        "e8m0 is OCP's scale type; with a nan key, it is the ordinary float",
                        error);
}

static fpjit_status read_float_format(const words *given, int64_t x, int64_t y, format *f,
                                      fpjit_error *error)
{
    bool is_signed = given->name[0] != 'u';
    if (x < 1 || x > 8 || y > 23)
        return SPEC_FAIL(error,
                         "'%.40s': a float has 1 to 8 exponent bits and 0 to 23 mantissa bits",
                         given->name);
    if (x == 8 && y == 0 && !given->values[KEY_NAN])
        return read_power_format(given, f, error);

    *f = (format){.kind = FORMAT_FLOAT, .exponent_bits = (int)x, .mantissa_bits = (int)y};
    f->is_signed = is_signed;
    f->bits = (int)(x + y) + is_signed;
    int nan = (int)format_default_nan(f);
    TRY(words_choose(given, KEY_NAN, "NaN policy", nan_policy_names, &nan, error));
    f->nan = (nan_policy)nan;
    if (f->nan == NAN_IEEE && (x < 2 || y < 1))
        return SPEC_FAIL(error, "nan=ieee needs 2 exponent bits and 1 mantissa bit; the other "
                                "choices are none, fn, fnuz, p3109");
    if (f->nan == NAN_FNUZ && !is_signed)
        return SPEC_FAIL(error, "nan=fnuz needs a sign bit; the other choices are none, ieee, fn, "
                                "p3109");
    f->bias = format_default_bias(f);
    return words_integer(given, KEY_BIAS, -LARGEST_BIAS, LARGEST_BIAS, &f->bias, error);
}

static fpjit_status read_table_format(const words *given, format *f, fpjit_error *error)
{
    TRY(words_refuse(given, KEY_BIAS, "a table has no exponent", error));
    TRY(words_refuse(given, KEY_NAN, "a table lists its NaNs among its values", error));
    TRY(words_refuse(given, KEY_SUBNORMALS, "a table has no subnormals", error));
    float values[LARGEST_TABLE];
    int count = 0;
    TRY(words_numbers(given, KEY_VALUES, LARGEST_TABLE, values, &count, error));
    if (count < 2)
        return SPEC_FAIL(error, "a table needs 2 to %d values, as in table:values=(-1,0,0.5,1)",
                         LARGEST_TABLE);
    TRY(format_of_table(values, count, f, error));
    return table_check(f->table, error);
}

static fpjit_status refuse_float_keys(const words *given, fpjit_error *error)
{
    static const int keys[] = {KEY_BIAS, KEY_NAN, KEY_SUBNORMALS, KEY_ROUND};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        TRY(words_refuse(given, keys[i], "the format's standard settles it", error));
    return FPJIT_OK;
}

static fpjit_status read_posit_format(const words *given, int64_t bits, format *f,
                                      fpjit_error *error)
{
    int es = DEFAULT_POSIT_ES;
    if (bits < 3 || bits > 16)
        return SPEC_FAIL(error, "'%.40s': a posit has 3 to 16 bits", given->name);
    TRY(refuse_float_keys(given, error));
    /* Its largest value must be an f32. */
    TRY(words_integer(given, KEY_ES, 0, ilogb(126.0 / (double)(bits - 2)), &es, error));
    *f = (format){.kind = FORMAT_POSIT,
                  .bits = (int)bits,
                  .exponent_bits = es,
                  .mantissa_bits = (int)max64(bits - 3 - es, 0),
                  .nan = NAN_FNUZ,
                  .is_signed = true};
    return FPJIT_OK;
}

static fpjit_status read_format(const words *given, format *f, fpjit_error *error)
{
    int64_t numbers[2];
    bool is_posit = word_matches(given->name, "posit#", numbers);
    if (!is_posit)
        TRY(words_refuse(given, KEY_ES, "only a posit has it", error));
    if (strcmp(given->name, "table") == 0)
        return read_table_format(given, f, error);
    TRY(words_refuse(given, KEY_VALUES, "only a table has values", error));
    if (is_posit)
        return read_posit_format(given, numbers[0], f, error);
    if (strcmp(given->name, "hif8") == 0) {
        TRY(refuse_float_keys(given, error));
        return format_of_hif8(f, error);
    }
    if (word_matches(given->name, "int#", numbers) || word_matches(given->name, "uint#", numbers))
        return read_integer_format(given, numbers[0], f, error);
    if (word_matches(given->name, "e#m#", numbers) || word_matches(given->name, "ue#m#", numbers))
        return read_float_format(given, numbers[0], numbers[1], f, error);
    return SPEC_FAIL(
        error,
        "unknown format '%.40s'; the choices are eXmY, ueXmY, intN, uintN, positN, f64, f32, "
        "tf32, bf16, f16, int32, e4m3fnuz, e5m2fnuz, mxfp8, mxfp8_e5m2, mxfp6, "
        "mxfp6_e3m2, mxfp4, mxint8, nvfp4, nf4, hif8, table, binaryKpP with se, sf, ue or uf, the "
        "ml_dtypes names such as float8_e4m3fn, and block formats such as q4_k (`fpjit info "
        "--list` has all). Keys follow a colon",
        given->name);
}

/* Every finite value must be an exact f32, which confines the bias to a range. */
static fpjit_status check_range(const format *f, fpjit_error *error)
{
    if (f->kind != FORMAT_FLOAT && f->kind != FORMAT_INTEGER)
        return FPJIT_OK;
    uint64_t largest = format_largest_code(f);
    if (largest == 0)
        return SPEC_FAIL(error, "with nan=%s the format has no positive finite value",
                         nan_policy_names[f->nan]);

    int top_exponent = f->bits - 1;
    int least_exponent = 0;
    if (f->kind == FORMAT_FLOAT) {
        least_exponent = 1 - f->mantissa_bits;
        top_exponent = (int)(largest >> f->mantissa_bits);
        if (top_exponent == 0)
            top_exponent = least_exponent + 63 - __builtin_clzll(largest);
    }
    int least_bias = top_exponent - 127;
    int most_bias = least_exponent + 149;
    if (least_bias > most_bias)
        return SPEC_FAIL(error, "with nan=%s no bias keeps every value an exact f32; try nan=ieee",
                         nan_policy_names[f->nan]);
    if (f->bias < least_bias || f->bias > most_bias)
        return SPEC_FAIL(error,
                         "with bias=%d some values are not exact f32s; the bias may be %d to %d",
                         f->bias, least_bias, most_bias);
    return FPJIT_OK;
}

static fpjit_status read_rounding(const words *given, bool scaled, format *f, fpjit_error *error)
{
    int round = (int)format_default_rounding(f);
    TRY(words_choose(given, KEY_ROUND, "rounding mode", rounding_names, &round, error));
    f->round = (rounding)round;
    if (f->round == ROUND_STOCHASTIC) {
        f->random_bits = DEFAULT_RANDOM_BITS;
        TRY(words_integer(given, KEY_RBITS, 1, 24, &f->random_bits, error));
    } else {
        TRY(words_refuse(given, KEY_RBITS, "it needs round=stochastic", error));
    }

    int policy = (int)format_default_overflow(f, scaled);
    TRY(words_choose(given, KEY_OVERFLOW, "overflow policy", overflow_names, &policy, error));
    f->overflow = (overflow)policy;
    if (format_default_overflow(f, true) == OVERFLOW_SATURATE && f->overflow != OVERFLOW_SATURATE)
        return words_refuse(given, KEY_OVERFLOW,
                            f->table ? "tables of finite values always saturate"
                                     : "integers always saturate",
                            error);
    if ((f->kind == FORMAT_TABLE || f->kind == FORMAT_POSIT) && f->overflow == OVERFLOW_IEEE)
        return words_refuse(given, KEY_OVERFLOW, "this format keeps a finite value finite", error);

    uint8_t keeps = true;
    TRY(words_answer(given, KEY_SUBNORMALS, &keeps, error));
    f->flushes_subnormals = !keeps && f->mantissa_bits > 0;
    if (f->flushes_subnormals && format_largest_code(f) >> f->mantissa_bits == 0)
        return words_refuse(given, KEY_SUBNORMALS, "all of this format's values are subnormal",
                            error);
    return FPJIT_OK;
}

fpjit_status words_read_element(char *source, words *given, format *f, fpjit_error *error)
{
    TRY(words_split(source, given, error));
    TRY(expand_alias(given, error));
    TRY(words_refuse(given, KEY_TRANSPOSED, "it is for written formats; turn the block", error));
    bool is_f64 = strcmp(given->name, "f64") == 0;
    if (is_f64 || strcmp(given->name, "int32") == 0) {
        for (int key = 0; key < KEY_COUNT; key++)
            TRY(words_refuse(given, key, "f64 and int32 take no keys", error));
        *f = (is_f64 ? spec_f64 : spec_of_integers(32, true)).element;
        return FPJIT_OK;
    }
    TRY(read_format(given, f, error));
    TRY(check_range(f, error));
    return read_rounding(given, given->values[KEY_BLOCK] != NULL, f, error);
}

/* Drops white space and lowers the case, whatever the locale. */
fpjit_status spec_clean(const char *source, size_t length, char *out, fpjit_error *error)
{
    if (length >= LONGEST_SPEC)
        return SPEC_FAIL(error, "the spec is longer than %d characters", LONGEST_SPEC - 1);
    int depth = 0;
    size_t kept = 0;
    for (size_t i = 0; i < length && depth >= 0; i++) {
        unsigned char c = (unsigned char)source[i];
        bool no_break_space = c == 0xc2 && i + 1 < length && (unsigned char)source[i + 1] == 0xa0;
        i += no_break_space;
        if (no_break_space || c == ' ' || (c >= '\t' && c <= '\r'))
            continue;
        if (c < ' ' || c > '~')
            return SPEC_FAIL(error, "byte %zu of the spec (0x%02x) is not printable ASCII", i + 1,
                             c);
        depth += (c == '(') - (c == ')');
        out[kept++] = (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
    }
    out[kept] = '\0';
    if (depth != 0)
        return SPEC_FAIL(error, "the spec's brackets do not match");
    if (kept == 0)
        return SPEC_FAIL(error, "the spec is empty; try e4m3, mxfp4 or e3m1:bias=5");
    return FPJIT_OK;
}

fpjit_status spec_read_keys(const char *name, const char *source, size_t length, spec *written,
                            fpjit_error *error)
{
    char cleaned[LONGEST_KEYS];
    words given = {0};
    uint8_t is_turned = (uint8_t)written->is_turned;
    if (length >= sizeof cleaned)
        return SPEC_FAIL(error, "a written format's name and keys take over %d characters",
                         LONGEST_KEYS - 1);
    TRY(spec_clean(source, length, cleaned, error));
    TRY(words_split(cleaned, &given, error));
    if (strcasecmp(given.name, name) != 0)
        return SPEC_FAIL(error, "unknown format '%.40s'; keys follow a colon", given.name);
    for (int key = 0; key < KEY_COUNT; key++)
        if (key != KEY_ROTATE && key != KEY_TRANSPOSED)
            TRY(words_refuse(&given, key, "a written format takes only rotate and transposed",
                             error));
    TRY(words_answer(&given, KEY_TRANSPOSED, &is_turned, error));
    written->is_turned = is_turned;
    return words_read_scaling(&given, written, error);
}

/* Not inlined, so that its buffer stays off the stack while a definition is read. */
__attribute__((noinline)) static fpjit_status parse_built_in(const char *source, size_t length,
                                                             spec *out, fpjit_error *error)
{
    char cleaned[LONGEST_SPEC];
    TRY(spec_clean(source, length, cleaned, error));
    words given = {0};
    TRY(words_read_element(cleaned, &given, &out->element, error));
    return words_read_scaling(&given, out, error);
}

bool spec_name_is_built_in(const char *name)
{
    spec type = {0};
    bool is_read = parse_built_in(name, strlen(name), &type, NULL) == FPJIT_OK;
    spec_drop(&type);
    return is_read || strcasecmp(name, "table") == 0 || strcmp(name, "format") == 0;
}

fpjit_status spec_parse(const char *source, size_t length, spec *out, fpjit_error *error)
{
    *out = (spec){0};
    float_mode host = float_mode_enter();
    fpjit_status status =
        (spec_text_is_written(source, length) ? spec_parse_written : parse_built_in)(source, length,
                                                                                     out, error);
    if (status != FPJIT_OK) {
        spec_drop(out);
        *out = (spec){0};
    }
    float_mode_leave(host);
    return status;
}
