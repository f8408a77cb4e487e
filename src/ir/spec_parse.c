/* Spec strings: NAME[:key=value,...]. An alias expands to such a string, whose keys the user's
 * own then replace. Defaults are filled in last, so they follow the final keys. */
#include "ir/spec.h"

#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>

#define SPEC_FAIL(error, ...) FAIL(error, FPJIT_ERROR_SPEC, __VA_ARGS__)

enum { LONGEST_SPEC = 4096, LARGEST_BIAS = 100000 };

#define KEYS(X)                     \
    X(KEY_BIAS, "bias")             \
    X(KEY_NAN, "nan")               \
    X(KEY_ROUND, "round")           \
    X(KEY_RBITS, "rbits")           \
    X(KEY_OVERFLOW, "overflow")     \
    X(KEY_SUBNORMALS, "subnormals") \
    X(KEY_BLOCK, "block")           \
    X(KEY_SCALE, "scale")           \
    X(KEY_RULE, "rule")

enum { KEYS(AS_ENUMERATOR) KEY_COUNT };
#define AS_SPELLING(name, spelling) spelling,
static const char *const key_names[] = {KEYS(AS_SPELLING) NULL};

/* Words of recipes that this version cannot run. They get a plainer message than "unknown". */
static const char *const planned_words[] = {
    "table",     "nf4",        "nvfp4",  "nvfp4_torchao", "values", "tensor_scale", "peak",
    "min_scale", "reciprocal", "rotate", "ceil",          "even",   "minmax",       NULL};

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
    {"mxfp8", "e4m3:block=32,scale=e8m0"},
    {"mxfp8_e5m2", "e5m2:block=32,scale=e8m0"},
    {"mxfp6", "e2m3:block=32,scale=e8m0"},
    {"mxfp6_e3m2", "e3m2:block=32,scale=e8m0"},
    {"mxfp4", "e2m1:block=32,scale=e8m0"},
    {"mxint8", "int8:bias=6,block=32,scale=e8m0"},
};

/* A name and its keys' values, as pieces of strings that were cut up in place. */
typedef struct words {
    const char *name;
    char *values[KEY_COUNT];
    char expansion[64];
} words;

static int word_index(const char *const *list, const char *word)
{
    for (int i = 0; list[i]; i++)
        if (strcmp(list[i], word) == 0)
            return i;
    return -1;
}

static fpjit_status choose(const char *what, const char *const *choices, const char *word,
                           int *chosen, fpjit_error *error)
{
    *chosen = word_index(choices, word);
    if (*chosen >= 0)
        return FPJIT_OK;
    char list[160] = "";
    for (int i = 0; choices[i]; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "",
                 choices[i]);
    bool may_be_planned = choices == key_names || choices == scale_rule_names;
    if (may_be_planned && word_index(planned_words, word) >= 0)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "this version does not support the %s '%s'; it has %s", what, word, list);
    return SPEC_FAIL(error, "unknown %s '%.40s'; the choices are %s", what, word, list);
}

/* Leaves `chosen` alone if the key was not given. */
static fpjit_status choose_value(const words *given, int key, const char *what,
                                 const char *const *choices, int *chosen, fpjit_error *error)
{
    return given->values[key] ? choose(what, choices, given->values[key], chosen, error) : FPJIT_OK;
}

static fpjit_status integer_value(const words *given, int key, int least, int most, int *value,
                                  fpjit_error *error)
{
    const char *word = given->values[key];
    if (!word)
        return FPJIT_OK;
    char *end = NULL;
    long number = strtol(word, &end, 10);
    if (end == word || *end || number < least || number > most)
        return SPEC_FAIL(error, "%s must be a whole number from %d to %d, not '%.40s'",
                         key_names[key], least, most, word);
    *value = (int)number;
    return FPJIT_OK;
}

/* Matches a pattern in which '#' stands for a number. Huge numbers read as LARGEST_BLOCK + 1. */
static bool match(const char *word, const char *pattern, int64_t *numbers)
{
    for (; *pattern; pattern++) {
        if (*pattern != '#') {
            if (*word++ != *pattern)
                return false;
            continue;
        }
        if (*word < '0' || *word > '9')
            return false;
        for (*numbers = 0; *word >= '0' && *word <= '9'; word++)
            *numbers = min64(*numbers * 10 + (*word - '0'), LARGEST_BLOCK + INT64_C(1));
        numbers++;
    }
    return *word == '\0';
}

/* Ends the item at `*cursor` at the first comma outside brackets, and moves past it. */
static char *cut_item(char **cursor)
{
    char *item = *cursor;
    int depth = 0;
    for (char *c = item; *c; c++) {
        depth += (*c == '(') - (*c == ')');
        if (*c == ',' && depth == 0) {
            *c = '\0';
            *cursor = c + 1;
            return item;
        }
    }
    *cursor = NULL;
    return item;
}

static fpjit_status split_words(char *source, words *out, fpjit_error *error)
{
    out->name = source;
    char *cursor = strchr(source, ':');
    if (cursor)
        *cursor++ = '\0';
    while (cursor) {
        char *item = cut_item(&cursor);
        char *value = strchr(item, '=');
        if (!value || value == item || !value[1])
            return SPEC_FAIL(error, "expected key=value, not '%.40s'", item);
        *value++ = '\0';
        int key = 0;
        TRY(choose("key", key_names, item, &key, error));
        if (out->values[key])
            return SPEC_FAIL(error, "the key '%s' is given twice", item);
        if (*value == '(' && value[strlen(value) - 1] == ')') {
            value[strlen(value) - 1] = '\0';
            value++;
        } else if (strchr(value, ':')) {
            return SPEC_FAIL(error, "a nested spec with keys needs brackets: %s=(%.40s)", item,
                             value);
        }
        out->values[key] = value;
    }
    return FPJIT_OK;
}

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
        if (!match(given->name, variants[i].pattern, numbers))
            continue;
        int64_t x = numbers[0] - numbers[1] + variants[i].is_unsigned;
        int64_t y = numbers[1] - 1;
        if (x < 1 || x > 8 || y < 0 || y > 23 || (x == 8 && y == 0 && !variants[i].is_unsigned))
            return SPEC_FAIL(error,
                             "%.40s needs 1 to 8 exponent bits and a precision of 1 to 24 (at "
                             "least 2 if it is signed and has 8 exponent bits)",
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
    TRY(split_words(given->expansion, &preset, error));
    given->name = preset.name;
    for (int key = 0; key < KEY_COUNT; key++)
        if (!given->values[key])
            given->values[key] = preset.values[key];
    return FPJIT_OK;
}

static fpjit_status refuse_key(const words *given, int key, const char *reason, fpjit_error *error)
{
    if (!given->values[key])
        return FPJIT_OK;
    return SPEC_FAIL(error, "'%s' has no meaning here: %s", key_names[key], reason);
}

static fpjit_status read_integer_format(const words *given, int64_t bits, format *f,
                                        fpjit_error *error)
{
    if (bits < 2 || bits > 16)
        return SPEC_FAIL(error, "'%.40s': an integer has 2 to 16 bits (or is int32)", given->name);
    *f = (format){.kind = FORMAT_INTEGER, .bits = (int)bits, .is_signed = given->name[0] != 'u'};
    TRY(refuse_key(given, KEY_NAN, "an integer has no NaN", error));
    TRY(refuse_key(given, KEY_SUBNORMALS, "an integer has no subnormals", error));
    return integer_value(given, KEY_BIAS, -LARGEST_BIAS, LARGEST_BIAS, &f->bias, error);
}

static fpjit_status read_power_format(const words *given, format *f, fpjit_error *error)
{
    *f = (format){.kind = FORMAT_POWER, .bits = 8, .exponent_bits = 8, .bias = 127, .nan = NAN_FN};
    const char *reason = "e8m0 is OCP's scale type; 'ue8m0:nan=...' is the ordinary unsigned float";
    TRY(refuse_key(given, KEY_BIAS, reason, error));
    return refuse_key(given, KEY_NAN, reason, error);
}

static fpjit_status read_float_format(const words *given, int64_t x, int64_t y, format *f,
                                      fpjit_error *error)
{
    bool is_signed = given->name[0] != 'u';
    if (x < 1 || x > 8 || y > 23)
        return SPEC_FAIL(error,
                         "'%.40s': a float has 1 to 8 exponent bits and 0 to 23 mantissa bits",
                         given->name);
    if (x == 8 && y == 0 && (is_signed || !given->values[KEY_NAN]))
        return read_power_format(given, f, error);

    *f = (format){.kind = FORMAT_FLOAT, .exponent_bits = (int)x, .mantissa_bits = (int)y};
    f->is_signed = is_signed;
    f->bits = (int)(x + y) + is_signed;
    int nan = (int)format_default_nan(f);
    TRY(choose_value(given, KEY_NAN, "NaN policy", nan_policy_names, &nan, error));
    f->nan = (nan_policy)nan;
    if (f->nan == NAN_IEEE && (x < 2 || y < 1))
        return SPEC_FAIL(error, "nan=ieee needs 2 exponent bits and 1 mantissa bit; the other "
                                "choices are none, fn, fnuz, p3109");
    if (f->nan == NAN_FNUZ && !is_signed)
        return SPEC_FAIL(error, "nan=fnuz needs a sign bit; the other choices are none, ieee, fn, "
                                "p3109");
    f->bias = format_default_bias(f);
    return integer_value(given, KEY_BIAS, -LARGEST_BIAS, LARGEST_BIAS, &f->bias, error);
}

static fpjit_status read_format(const words *given, format *f, fpjit_error *error)
{
    int64_t numbers[2];
    if (match(given->name, "int#", numbers) || match(given->name, "uint#", numbers))
        return read_integer_format(given, numbers[0], f, error);
    if (match(given->name, "e#m#", numbers) || match(given->name, "ue#m#", numbers))
        return read_float_format(given, numbers[0], numbers[1], f, error);
    if (word_index(planned_words, given->name) >= 0)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "'%s' needs value tables or tensor scales, which this version does not support",
                    given->name);
    return SPEC_FAIL(error,
                     "unknown format '%.40s'; the choices are eXmY, ueXmY, intN, uintN, f64, f32, "
                     "tf32, bf16, f16, int32, e4m3fnuz, e5m2fnuz, mxfp8, mxfp8_e5m2, mxfp6, "
                     "mxfp6_e3m2, mxfp4, mxint8, binaryKpP with se, sf, ue or uf, and the "
                     "ml_dtypes names such as float8_e4m3fn. Keys follow a colon",
                     given->name);
}

/* Every finite value must be an exact f32, which confines the bias to a range. */
static fpjit_status check_range(const format *f, fpjit_error *error)
{
    if (f->kind == FORMAT_POWER)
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
    int round = ROUND_EVEN;
    TRY(choose_value(given, KEY_ROUND, "rounding mode", rounding_names, &round, error));
    f->round = (rounding)round;
    if (f->round == ROUND_STOCHASTIC) {
        f->random_bits = DEFAULT_RANDOM_BITS;
        TRY(integer_value(given, KEY_RBITS, 1, 24, &f->random_bits, error));
    } else {
        TRY(refuse_key(given, KEY_RBITS, "it needs round=stochastic", error));
    }

    int policy = (int)format_default_overflow(f, scaled);
    TRY(choose_value(given, KEY_OVERFLOW, "overflow policy", overflow_names, &policy, error));
    f->overflow = (overflow)policy;
    if (f->kind == FORMAT_INTEGER && f->overflow != OVERFLOW_SATURATE)
        return refuse_key(given, KEY_OVERFLOW, "integers always saturate", error);

    static const char *const answers[] = {"yes", "no", NULL};
    int flush = 0;
    TRY(choose_value(given, KEY_SUBNORMALS, "value of subnormals", answers, &flush, error));
    f->flushes_subnormals = flush && f->mantissa_bits > 0;
    if (f->flushes_subnormals && format_largest_code(f) >> f->mantissa_bits == 0)
        return refuse_key(given, KEY_SUBNORMALS, "all of this format's values are subnormal",
                          error);
    return FPJIT_OK;
}

fpjit_status block_parse(const char *word, extent *block, fpjit_error *error)
{
    int64_t n[2] = {1, 1};
    if (strcmp(word, "row") == 0)
        *block = (extent){1, FPJIT_WHOLE};
    else if (strcmp(word, "col") == 0)
        *block = (extent){FPJIT_WHOLE, 1};
    else if (strcmp(word, "tensor") == 0)
        *block = (extent){FPJIT_WHOLE, FPJIT_WHOLE};
    else if (match(word, "#x#", n))
        *block = (extent){n[0], n[1]};
    else if (match(word, "#", n))
        *block = (extent){1, n[0]};
    else
        n[0] = 0;
    if (min64(n[0], n[1]) < 1 || max64(n[0], n[1]) > LARGEST_BLOCK)
        return SPEC_FAIL(error,
                         "unknown block '%.40s'; the choices are N, RxC, row, col, tensor, with "
                         "numbers from 1 to %d",
                         word, LARGEST_BLOCK);
    return FPJIT_OK;
}

static fpjit_status read_element(char *source, words *given, format *f, fpjit_error *error)
{
    TRY(split_words(source, given, error));
    TRY(expand_alias(given, error));
    bool is_f64 = strcmp(given->name, "f64") == 0;
    if (is_f64 || strcmp(given->name, "int32") == 0) {
        for (int key = 0; key < KEY_COUNT; key++)
            TRY(refuse_key(given, key, "f64 and int32 take no keys", error));
        format int32 = {
            .kind = FORMAT_INTEGER, .bits = 32, .overflow = OVERFLOW_SATURATE, .is_signed = true};
        *f = is_f64 ? spec_f64.element : int32;
        return FPJIT_OK;
    }
    TRY(read_format(given, f, error));
    TRY(check_range(f, error));
    return read_rounding(given, given->values[KEY_BLOCK] != NULL, f, error);
}

static fpjit_status read_scale_format(char *source, format *scale, fpjit_error *error)
{
    words given = {0};
    TRY(read_element(source, &given, scale, error));
    for (int key = 0; key < KEY_COUNT; key++)
        if (key == KEY_BLOCK || key == KEY_SCALE || key == KEY_RULE)
            TRY(refuse_key(&given, key, "a scale is not itself scaled", error));
    if (!format_has_nan(scale) || format_is_wide(scale))
        return SPEC_FAIL(error, "it must be a float of up to 32 bits that has a NaN, such as e8m0, "
                                "e4m3, f16, f32 or (e3m2:nan=fn)");
    if (scale->round == ROUND_STOCHASTIC)
        return SPEC_FAIL(error, "it cannot be rounded stochastically");
    if (scale->overflow != OVERFLOW_SATURATE)
        TRY(refuse_key(&given, KEY_OVERFLOW, "scales always saturate", error));
    return FPJIT_OK;
}

static fpjit_status read_scaling(const words *given, spec *out, fpjit_error *error)
{
    if (!given->values[KEY_BLOCK]) {
        const char *reason = "scaling needs block=N, RxC, row, col or tensor";
        TRY(refuse_key(given, KEY_SCALE, reason, error));
        return refuse_key(given, KEY_RULE, reason, error);
    }
    out->scaled = true;
    TRY(block_parse(given->values[KEY_BLOCK], &out->block, error));
    out->scale = spec_f32.element;
    if (given->values[KEY_SCALE]) {
        fpjit_status status = read_scale_format(given->values[KEY_SCALE], &out->scale, error);
        if (status != FPJIT_OK) {
            error_prefix(error, "the scale's format");
            return status;
        }
    }
    /* The scale rules saturate by themselves, so the format keeps its plain spelling. */
    out->scale.overflow = format_default_overflow(&out->scale, false);
    int rule = (int)format_default_rule(&out->scale);
    TRY(choose_value(given, KEY_RULE, "scale rule", scale_rule_names, &rule, error));
    out->rule = (scale_rule)rule;
    return FPJIT_OK;
}

/* Drops white space and lowers the case, whatever the locale. */
static fpjit_status clean(const char *source, size_t length, char *out, fpjit_error *error)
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

fpjit_status spec_parse(const char *source, size_t length, spec *out, fpjit_error *error)
{
    char cleaned[LONGEST_SPEC];
    TRY(clean(source, length, cleaned, error));
    *out = (spec){0};
    words given = {0};
    TRY(read_element(cleaned, &given, &out->element, error));
    return read_scaling(&given, out, error);
}
