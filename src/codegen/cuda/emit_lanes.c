/* Lane IR as statements of CUDA C. Integers are unsigned, and cast where a sign matters. */
#include "codegen/cuda/emit.h"

#include "ir/native.h"

#include <assert.h>
#include <inttypes.h>

void print_line(printer *out, const char *pattern, ...)
{
    out->depth -= pattern[0] == '}';
    text_append(&out->code, "%*s", pattern[0] ? 4 * out->depth : 0, "");
    va_list arguments;
    va_start(arguments, pattern);
    text_append_list(&out->code, pattern, arguments);
    va_end(arguments);
    out->depth += out->code.data[out->code.length - 1] == '{';
    text_append(&out->code, "\n");
}

static const char *type_name(lane_type type, arena *memory)
{
    if (type == TYPE_BOOL)
        return "bool";
    if (type == TYPE_TABLE)
        return "auto";
    return text_format(memory, "%c%d", lane_type_is_float(type) ? 'f' : 'u', lane_type_bits(type));
}

static const char *from_bits(lane_type type)
{
    return type == TYPE_F64 ? "__longlong_as_double" : "__uint_as_float";
}

/* A neighbour's variables have a letter of their own. */
static const char *expression_of(const lane_program *l, lane a, bool of_neighbour, arena *memory)
{
    const lane_instruction *at = &l->code[a];
    if (at->op != LANE_CONSTANT)
        return text_format(memory, "%c%u", "vn"[of_neighbour], a);
    return text_format(memory, "%s(0x%" PRIx64 "u)",
                       lane_type_is_float(at->type) ? from_bits(at->type)
                                                    : type_name(at->type, memory),
                       at->immediate);
}

const char *lane_expression(const lane_program *l, lane a, arena *memory)
{
    return expression_of(l, a, false, memory);
}

const char *neighbour_expression(const lane_program *l, lane a, arena *memory)
{
    return expression_of(l, a, true, memory);
}

/* $0, $1 and $2 are the operands, $s is the first one's signed type, $i the immediate, $n the
 * native format, $v the value's own number, and $w its column in the patch. */
static const char *pattern_of(const lane_instruction *at)
{
    switch (at->op) {
    case LANE_ADD:
    case LANE_FADD:
        return "$0 + $1";
    case LANE_SUB:
    case LANE_FSUB:
        return "$0 - $1";
    case LANE_MUL:
    case LANE_FMUL:
        return "$0 * $1";
    case LANE_FDIV:
        return "$0 / $1";
    case LANE_SQRT:
        return "sqrt($0)";
    case LANE_FMA:
        return "fma($0, $1, $2)";
    case LANE_AND:
        return "$0 & $1";
    case LANE_OR:
        return "$0 | $1";
    case LANE_XOR:
        return "$0 ^ $1";
    case LANE_SHL:
        return "$0 << $1";
    case LANE_SHR:
        return "$0 >> $1";
    case LANE_SAR:
        return "($s)$0 >> $1";
    case LANE_UMIN:
        return "$0 < $1 ? $0 : $1";
    case LANE_SMIN:
        return "($s)$0 < ($s)$1 ? $0 : $1";
    case LANE_SMAX:
        return "($s)$0 > ($s)$1 ? $0 : $1";
    case LANE_FLESS_EQUAL:
        return "$0 <= $1";
    case LANE_EQUAL:
    case LANE_FEQUAL:
        return "$0 == $1";
    case LANE_LESS:
        return "($s)$0 < ($s)$1";
    case LANE_FLESS:
        return "$0 < $1";
    case LANE_UNORDERED:
        return at->operands[0] == at->operands[1] ? "$0 != $0" : "$0 != $0 | $1 != $1";
    case LANE_SELECT:
        return "$0 ? $1 : $2";
    case LANE_BITCAST:
        return at->type == TYPE_F32   ? "__uint_as_float($0)"
               : at->type == TYPE_F64 ? "__longlong_as_double($0)"
               : at->type == TYPE_I32 ? "__float_as_uint($0)"
                                      : "__double_as_longlong($0)";
    case LANE_WIDEN:
    case LANE_NARROW:
        return "$0";
    case LANE_TO_FLOAT:
        return "($s)$0";
    case LANE_TO_INTEGER:
        return at->type == TYPE_I64 ? "(i64)$0" : "(i32)$0";
    case LANE_LOOKUP:
        return "entries$v[$0]";
    case LANE_ENTRY:
        return "$0[$1]";
    case LANE_COLUMN:
        return at->immediate ? "(u64)(at.column + $w) % $i" : "at.column + $w";
    case LANE_ROW:
        return at->immediate ? "(u64)(at.row + h) % $i" : "at.row + h";
    case LANE_FROM_HALF:
        return "from_f16($0)";
    case LANE_FROM_NATIVE:
        return "from_$n($0)";
    case LANE_ARGUMENT:
        return "a.words[$i]";
    case LANE_INDEX_LOW:
        return "at.index<$i>(h, $w)";
    case LANE_INDEX_HIGH:
        return "at.index<$i>(h, $w) >> 32";
    case LANE_CONSTANT:
    case LANE_LOAD:
    case LANE_TO_NATIVE:
    case LANE_TO_SMALL:
    case LANE_DOT_HALVES:
    case LANE_SATURATE:
    case LANE_SATURATE_UNSIGNED:
        break;
    }
    assert(false && "no GPU target has packed bytes");
    return "";
}

static const char *expand(const lane_program *l, const lane_instruction *at, bool of_neighbour,
                          arena *memory)
{
    text made = {.memory = memory};
    for (const char *next = pattern_of(at); *next; next++) {
        int plain = (int)strcspn(next, "$");
        text_append(&made, "%.*s", plain, next);
        next += plain;
        if (!*next)
            break;
        if (*++next == 's')
            text_append(&made, "i%d", lane_type_bits(lane_type_of(l, at->operands[0])));
        else if (*next == 'n')
            text_append(&made, "%s", native_formats[at->immediate].word);
        else if (*next == 'v')
            text_append(&made, "%td", at - l->code);
        else if (*next == 'w')
            text_append(&made, "%s", of_neighbour ? "w + 1" : "w");
        else if (*next == 'i')
            text_append(&made, "%" PRIu64, at->immediate);
        else
            text_append(&made, "%s",
                        expression_of(l, at->operands[*next - '0'], of_neighbour, memory));
    }
    return made.data;
}

static void print_entries(printer *out, const lane_program *l, const lane_instruction *at)
{
    lane_constants in = l->lookups[at->immediate];
    text list = {.memory = out->code.memory};
    for (int i = 0; i < in.count; i++)
        text_append(&list, "%s0x%" PRIx64, i ? ", " : "", in.entries[i]);
    print_line(out, "static const %s entries%td[] = {%s};", type_name(at->type, list.memory),
               at - l->code, list.data);
}

static bool takes_pairs(const lane_instruction *at)
{
    return at->op == LANE_TO_NATIVE || at->op == LANE_TO_SMALL;
}

bool lanes_take_pairs(const lane_program *l)
{
    const bool *live = lanes_live(l);
    bool any = false;
    for (lane a = 1; a < l->count; a++)
        any = any || (live[a] && takes_pairs(&l->code[a]));
    return any;
}

/* Its function takes each operand twice. With no neighbour, the second ones are zeros. */
static void print_pair(printer *out, const lane_program *l, lane a, bool has_neighbour)
{
    const lane_instruction *at = &l->code[a];
    text operands = {.memory = out->code.memory};
    for (int i = 0; i < 3 && at->operands[i]; i++)
        text_append(&operands, "%s%s, %s", i ? ", " : "",
                    lane_expression(l, at->operands[i], operands.memory),
                    has_neighbour ? neighbour_expression(l, at->operands[i], operands.memory)
                                  : "0");
    print_line(out, "const auto [v%u, n%u] = to_%s(%s);", a, a,
               at->op == LANE_TO_SMALL ? "small" : native_formats[at->immediate].word,
               operands.data);
}

void print_with_neighbour(printer *out, const lane_program *l, const char *const *loads,
                          const char *const *neighbours)
{
    arena *memory = out->code.memory;
    const bool *live = lanes_live(l);
    for (lane a = 1; a < l->count; a++) {
        const lane_instruction *at = &l->code[a];
        if (!live[a] || at->op == LANE_CONSTANT)
            continue;
        if (at->op == LANE_LOOKUP)
            print_entries(out, l, at);
        if (takes_pairs(at))
            print_pair(out, l, a, neighbours != NULL);
        for (int i = 0; i < (neighbours ? 2 : 1) && !takes_pairs(at); i++)
            print_line(out, "const %s %s = %s;", type_name(at->type, memory),
                       expression_of(l, a, i, memory),
                       at->op == LANE_LOAD ? (i ? neighbours : loads)[at->immediate]
                                           : expand(l, at, i, memory));
    }
}

void print_statements(printer *out, const lane_program *l, const char *const *loads)
{
    print_with_neighbour(out, l, loads, NULL);
}
