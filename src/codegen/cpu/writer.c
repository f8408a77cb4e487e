#include "codegen/cpu/writer.h"

#include "base/numbers.h"

#include <assert.h>
#include <inttypes.h>

const char *type_name(writer *w, llvm_type type)
{
    const char *element = type.bits == 64   ? "double"
                          : type.bits == 32 ? "float"
                          : type.is_bf16    ? "bfloat"
                                            : "half";
    if (!type.is_float)
        element = type.bits ? text_format(w->out->memory, "i%d", type.bits) : "ptr";
    return type.lanes ? text_format(w->out->memory, "<%d x %s>", type.lanes, element) : element;
}

operand named(writer *w, llvm_type type, const char *name)
{
    return (operand){type, name, text_format(w->out->memory, "%s %s", type_name(w, type), name)};
}

void write_line(writer *w, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    text_append(w->out, "  ");
    text_append_list(w->out, pattern, arguments);
    text_append(w->out, "\n");
    va_end(arguments);
}

operand write_value(writer *w, llvm_type type, const char *pattern, ...)
{
    operand result = named(w, type, text_format(w->out->memory, "%%v%d", w->names++));
    va_list arguments;
    va_start(arguments, pattern);
    text_append(w->out, "  %s = ", result.name);
    text_append_list(w->out, pattern, arguments);
    text_append(w->out, "\n");
    va_end(arguments);
    return result;
}

static void block_begin(writer *w, const char *kind, int number)
{
    w->block = text_format(w->out->memory, "%s%d", kind, number);
    text_append(w->out, "%s:\n", w->block);
}

void function_begin(writer *w, int index, const char *parameters)
{
    text_append(w->out, "define internal void @function%d(%s) #0 {\n", index, parameters);
    w->names = 0;
    block_begin(w, "entry", 0);
    write_line(w, "%%passage = alloca [64 x i8], align 32");
}

void function_end(writer *w)
{
    text_append(w->out, "  ret void\n}\n\n");
}

operand constant(writer *w, llvm_type type, int64_t bits)
{
    arena *memory = w->out->memory;
    if (type.is_float) {
        operand raw = constant(w, integers(type.lanes, type.bits), bits);
        return named(w, type,
                     text_format(memory, "bitcast (%s to %s)", raw.typed, type_name(w, type)));
    }
    int64_t value = (int64_t)((uint64_t)bits << (64 - type.bits)) >> (64 - type.bits);
    if (!type.lanes)
        return named(w, type, text_format(memory, "%" PRId64, value));
    return named(w, type, text_format(memory, "splat (i%d %" PRId64 ")", type.bits, value));
}

operand constant_lanes(writer *w, llvm_type type, const int *values)
{
    text list = {.memory = w->out->memory};
    for (int i = 0; i < type.lanes; i++)
        text_append(&list, "%si%d %d", i ? ", " : "<", type.bits, values[i]);
    text_append(&list, ">");
    return named(w, type, list.data);
}

operand gather(writer *w, llvm_type type, const uint64_t *entries, int count, operand indexes)
{
    int number = w->constant_count++, lanes = type.lanes, bits = type.bits;
    text_append(&w->constants, "@entries%d = private constant [%d x i%d] [", number, count, bits);
    for (int i = 0; i < count; i++)
        text_append(&w->constants, "%s%s", i ? ", " : "",
                    constant(w, integers(0, bits), (int64_t)entries[i]).typed);
    text_append(&w->constants, "]\n");
    /* Single loads are as fast as a gather instruction on many CPUs, and every target has them. */
    operand result = named(w, type, "poison");
    for (int i = 0; i < lanes; i++) {
        operand index =
            write_value(w, integers(0, 32), "extractelement %s, i32 %d", indexes.typed, i);
        operand address = write_value(w, LLVM_POINTER, "getelementptr i%d, ptr @entries%d, %s",
                                      bits, number, resize(w, index, 64).typed);
        result = write_value(w, type, "insertelement %s, %s, i32 %d", result.typed,
                             load(w, integers(0, bits), address).typed, i);
    }
    return result;
}

operand lane_numbers(writer *w, llvm_type type)
{
    int numbers[MOST_LANES];
    for (int i = 0; i < MOST_LANES; i++)
        numbers[i] = i;
    return constant_lanes(w, type, numbers);
}

operand binary(writer *w, const char *op, operand a, operand b)
{
    return write_value(w, a.type, "%s %s, %s", op, a.typed, b.name);
}

operand binary_with(writer *w, const char *op, operand a, int64_t right)
{
    return binary(w, op, a, constant(w, a.type, right));
}

operand compare(writer *w, const char *predicate, operand a, operand b)
{
    return write_value(w, integers(a.type.lanes, 1), "%s %s %s, %s",
                       a.type.is_float ? "fcmp" : "icmp", predicate, a.typed, b.name);
}

operand choose(writer *w, operand condition, operand yes, operand no)
{
    return write_value(w, yes.type, "select %s, %s, %s", condition.typed, yes.typed, no.typed);
}

operand call_intrinsic(writer *w, const char *name, llvm_type type, const operand *operands,
                       int count)
{
    text list = {.memory = w->out->memory}, declaration = list;
    text_append(&declaration, "declare %s @llvm.%s(", type_name(w, type), name);
    for (int i = 0; i < count; i++) {
        text_append(&list, "%s%s", i ? ", " : "", operands[i].typed);
        text_append(&declaration, "%s%s", type_name(w, operands[i].type),
                    i + 1 < count ? ", " : ")\n");
    }
    if (!strstr(w->declarations.data, declaration.data))
        text_append(&w->declarations, "%s", declaration.data);
    return write_value(w, type, "call %s @llvm.%s(%s)", type_name(w, type), name, list.data);
}

operand intrinsic(writer *w, const char *name, const operand *operands, int count)
{
    llvm_type type = operands[0].type;
    return call_intrinsic(w,
                          text_format(w->out->memory, "%s.v%d%c%d", name, type.lanes,
                                      type.is_float ? 'f' : 'i', type.bits),
                          type, operands, count);
}

operand convert(writer *w, const char *op, operand a, llvm_type type)
{
    if (a.type.lanes == type.lanes && a.type.bits == type.bits && a.type.is_float == type.is_float)
        return a;
    return write_value(w, type, "%s %s to %s", op, a.typed, type_name(w, type));
}

operand resize(writer *w, operand a, int bits)
{
    return convert(w, bits < a.type.bits ? "trunc" : "zext", a, integers(a.type.lanes, bits));
}

operand regroup(writer *w, operand a, int bits)
{
    return convert(w, "bitcast", a, integers(a.type.lanes * a.type.bits / bits, bits));
}

operand shuffle(writer *w, operand a, operand b, const int *picks, int count)
{
    llvm_type type = {count, a.type.bits, a.type.is_float};
    return write_value(w, type, "shufflevector %s, %s, %s", a.typed, b.typed,
                       constant_lanes(w, integers(count, 32), picks).typed);
}

operand broadcast(writer *w, operand scalar, int lanes)
{
    llvm_type type = {lanes, scalar.type.bits, scalar.type.is_float};
    const char *name = type_name(w, type);
    operand first = write_value(w, type, "insertelement %s poison, %s, i32 0", name, scalar.typed);
    return write_value(w, type, "shufflevector %s, %s poison, <%d x i32> zeroinitializer",
                       first.typed, name, lanes);
}

static operand consecutive_lanes(writer *w, operand a, operand b, int first, int count)
{
    int picks[MOST_SHUFFLED];
    for (int i = 0; i < MOST_SHUFFLED; i++)
        picks[i] = first + i;
    return shuffle(w, a, b, picks, count);
}

operand slice(writer *w, operand a, int first, int count)
{
    return count == a.type.lanes ? a : consecutive_lanes(w, a, a, first, count);
}

operand concatenate(writer *w, const operand *parts, int count)
{
    if (count == 1)
        return parts[0];
    operand low = concatenate(w, parts, count / 2);
    operand high = concatenate(w, parts + count / 2, count / 2);
    return consecutive_lanes(w, low, high, 0, 2 * low.type.lanes);
}

operand interleave(writer *w, operand a, operand b, bool upper)
{
    int picks[MOST_SHUFFLED] = {0}, span = 128 / a.type.bits;
    for (int i = 0; i < a.type.lanes; i++)
        picks[i] = i % 2 * a.type.lanes + i / span * span + upper * span / 2 + i % span / 2;
    return shuffle(w, a, b, picks, a.type.lanes);
}

operand any_lane(writer *w, operand conditions)
{
    operand mask = convert(w, "bitcast", conditions, integers(0, conditions.type.lanes));
    return compare(w, "ne", mask, constant(w, mask.type, 0));
}

void exchange_lanes(writer *w, operand *a, operand *b, int span)
{
    int lanes = a->type.lanes;
    assert(lanes <= MOST_LANES);
    int lower[MOST_LANES] = {0}, upper[MOST_LANES] = {0};
    for (int i = 0; i < lanes; i++) {
        lower[i] = i & span ? lanes + (i ^ span) : i;
        upper[i] = i & span ? lanes + i : i ^ span;
        if (span == 1) {
            lower[i] = (i & 1) * lanes + (i & ~3) + (i & 2) / 2;
            upper[i] = lower[i] + 2;
        }
    }
    operand first = shuffle(w, *a, *b, lower, lanes);
    *b = shuffle(w, *a, *b, upper, lanes);
    *a = first;
}

operand advance(writer *w, operand pointer, operand bytes)
{
    return write_value(w, LLVM_POINTER, "getelementptr i8, %s, %s", pointer.typed, bytes.typed);
}

operand advance_by(writer *w, operand pointer, int64_t bytes)
{
    return bytes ? advance(w, pointer, constant(w, LLVM_I64, bytes)) : pointer;
}

operand load(writer *w, llvm_type type, operand pointer)
{
    return write_value(w, type, "load %s, %s, align 1", type_name(w, type), pointer.typed);
}

void store(writer *w, operand value, operand pointer)
{
    write_line(w, "store %s, %s, align 1", value.typed, pointer.typed);
}

operand widen_halves(writer *w, operand halves)
{
    /* Without the fence LLVM would compare the f16s themselves, which it does lane by lane. */
    operand wide = convert(w, "fpext", halves, floats(halves.type.lanes, 32));
    return intrinsic(w, "arithmetic.fence", &wide, 1);
}

void widen_through_memory(writer *w, operand value, operand *halves)
{
    llvm_type half = {value.type.lanes / 2, value.type.bits, value.type.is_float};
    operand place = named(w, LLVM_POINTER, "%passage");
    write_line(w, "store volatile %s, %s, align 32", value.typed, place.typed);
    for (int64_t i = 0; i < 2; i++) {
        operand loaded = write_value(w, half, "load volatile %s, %s, align 16", type_name(w, half),
                                     advance_by(w, place, 2 * i * half.lanes).typed);
        halves[i] = widen_halves(w, loaded);
    }
}

operand hide(writer *w, operand value)
{
    return write_value(w, value.type, "call %s asm \"\", \"=v,0\"(%s) memory(none)",
                       type_name(w, value.type), value.typed);
}

operand fence(writer *w, operand value)
{
    return write_value(w, value.type, "call %s asm sideeffect \"\", \"=v,0,~{memory}\"(%s)",
                       type_name(w, value.type), value.typed);
}

void prefetch(writer *w, operand pointer, bool is_needed_soon)
{
    write_line(w, "call void @llvm.prefetch.p0(%s, i32 0, i32 %d, i32 1)", pointer.typed,
               2 + is_needed_soon);
}

operand variable(writer *w, llvm_type type)
{
    return write_value(w, LLVM_POINTER, "alloca %s", type_name(w, type));
}

loop loop_begin(writer *w, operand first, operand limit)
{
    int number = w->names++;
    operand enters = compare(w, "slt", first, limit);
    write_line(w, "br %s, label %%loop%d, label %%done%d", enters.typed, number, number);
    const char *before = w->block;
    block_begin(w, "loop", number);
    operand index = write_value(w, LLVM_I64, "phi i64 [ %s, %%%s ], [ %%next%d, %%latch%d ]",
                                first.name, before, number, number);
    return (loop){number, index, limit};
}

void loop_end(writer *w, loop counting, int64_t step)
{
    int number = counting.number;
    write_line(w, "br label %%latch%d", number);
    block_begin(w, "latch", number);
    write_line(w, "%%next%d = add nuw nsw %s, %" PRId64, number, counting.index.typed, step);
    operand more =
        write_value(w, integers(0, 1), "icmp slt i64 %%next%d, %s", number, counting.limit.name);
    write_line(w, "br %s, label %%loop%d, label %%done%d", more.typed, number, number);
    block_begin(w, "done", number);
}

int branch_begin(writer *w, operand condition)
{
    int branch = w->names++;
    write_line(w, "br %s, label %%then%d, label %%else%d", condition.typed, branch, branch);
    block_begin(w, "then", branch);
    return branch;
}

void branch_out_unless(writer *w, operand condition, int branch)
{
    int number = w->names++;
    write_line(w, "br %s, label %%on%d, label %%join%d", condition.typed, number, branch);
    block_begin(w, "on", number);
}

void branch_else(writer *w, int branch)
{
    write_line(w, "br label %%join%d", branch);
    block_begin(w, "else", branch);
}

void branch_end(writer *w, int branch)
{
    write_line(w, "br label %%join%d", branch);
    block_begin(w, "join", branch);
}
