/* One step of error feedback. A built-in spec casts under its scales. A written format has no such
 * cast, so its decoder gives the value of every code beforehand, and the nearest wins. */
#include "ops/feedback.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

#include <math.h>
#include <stdlib.h>

enum { WIDEST_WRITTEN_CODE = 12, MOST_VALUES = 1 << 25, FEWEST_ROWS = 64 };

/* -1 unless there is just one. */
static int find_codes(const spec *type)
{
    int found = -1, count = 0;
    for (part which = 0; (int)which < spec_count_parts(type); which++) {
        if (extent_equal(spec_part_block(type, which), one_by_one)) {
            found = (int)which;
            count +=
                (int)(spec_part_entries(type, which).rows * spec_part_entries(type, which).columns);
        }
    }
    return !type->written ? PART_CODES : count == 1 ? found : -1;
}

fpjit_status coder_check(const spec *type, fpjit_error *error)
{
    int codes = find_codes(type);
    if (codes < 0 ||
        (type->written && spec_part_format(type, (part)codes).bits > WIDEST_WRITTEN_CODE))
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "error feedback needs just one plane with an entry for each element, of up to "
                    "%d bits, and %s does not have that",
                    WIDEST_WRITTEN_CODE, type->written->name);
    return FPJIT_OK;
}

/* ---- Built-in specs ---- */

static fpjit_status spread_grid(const column_coder *coder, scratch *s, part which,
                                const fpjit_tensor *weights, const fpjit_tensor *sheet,
                                fpjit_error *error)
{
    const spec *type = &coder->q.spec->value;
    extent shape = spec_part_shape(type, which, tensor_shape(&coder->q));
    format entry = spec_part_format(type, which);
    fpjit_tensor grid = {
        sizeof grid,        BARE_SPEC(spec_of_format(&entry)),     shape.rows,
        shape.columns,      *fpjit_tensor_plane(&coder->q, which), .transposed = true,
        .device = s->device};
    grid.codes.layout = FPJIT_LAYOUT_STRIDED;
    grid.codes.column_stride = spec_part_bits(type, which) / 8;
    grid.codes.row_stride = shape.columns * grid.codes.column_stride;
    call c;
    call_begin(&c, NULL, s->stream);
    fpjit_value entries = call_input(&c, &grid, "grid"), like = call_input(&c, weights, "x");
    call_output(&c, sheet, "spread",
                graph_spread(c.graph, entries, like, extent_flipped(type->block, true)));
    return call_finish(&c, s->context, error);
}

static fpjit_status begin_built_in(column_coder *coder, scratch *s, const fpjit_tensor *weights,
                                   fpjit_error *error)
{
    const spec *type = &coder->q.spec->value;
    extent shape = tensor_shape(weights);
    spec step = {.element = type->element};
    if (type->scaled) {
        step = (spec){type->element, spec_f32.element,
                      one_by_one,    RULE_ABSMAX,
                      true,          .uses_reciprocal = type->uses_reciprocal};
        step = spec_with_supplied(step, type->has_zeros, type->has_tensor_scale);
        TRY(scratch_sheet(s, step.scale, shape, &coder->scales, error));
        TRY(spread_grid(coder, s, PART_SCALES, weights, &coder->scales, error));
    }
    if (type->has_zeros) {
        TRY(scratch_sheet(s, spec_part_format(type, PART_ZEROS), shape, &coder->zeros, error));
        TRY(spread_grid(coder, s, PART_ZEROS, weights, &coder->zeros, error));
    }
    coder->tensor_scale = (fpjit_tensor){sizeof(fpjit_tensor),  weights->spec,      1, 1,
                                         coder->q.tensor_scale, .device = s->device};
    return scratch_dense(s, step, (extent){1, shape.columns}, &coder->cast, error);
}

static fpjit_value round_by_cast(const column_coder *coder, call *c, fpjit_value targets)
{
    node cast = {coder->cast.spec->value, .op = OP_CAST, .operands = {targets}};
    const fpjit_tensor *parts[BUILT_IN_PARTS] = {NULL, &coder->scales, &coder->zeros,
                                                 &coder->tensor_scale};
    for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++)
        if (spec_has_part(&cast.type, which))
            cast.operands[which] = call_input(c, parts[which], NULL);
    fpjit_value rounded = graph_add(c->graph, cast, NULL);
    fpjit_graph_output(c->graph, "codes", rounded);
    return rounded;
}

/* ---- Written formats ---- */

static int64_t count_codes(const column_coder *coder)
{
    return INT64_C(1) << coder->code.bits;
}

/* The rows that decode only together, and the columns in which the codes have the same values. */
static extent find_units(const column_coder *coder)
{
    const spec *type = &coder->q.spec->value;
    extent period = extent_flipped(type->written->period, type->is_turned);
    extent units = {period.rows, period.columns > 1};
    for (part which = 0; (int)which < spec_count_parts(type); which++) {
        extent block = spec_part_block(type, which);
        if (block.rows != FPJIT_WHOLE)
            units.rows = least_common_multiple(units.rows, block.rows);
        if (block.columns != FPJIT_WHOLE && which != coder->codes_part)
            units.columns = greatest_common_divisor(units.columns, block.columns);
    }
    /* A narrower unit pads the last block less. */
    return (extent){units.rows, units.columns > count_codes(coder) || !units.columns
                                    ? greatest_common_divisor(units.columns, count_codes(coder))
                                    : units.columns};
}

/* A row of codes for each decode. Between them, the columns of a unit count through all codes. */
static fpjit_status make_pattern(column_coder *coder, scratch *s, int64_t columns,
                                 fpjit_error *error)
{
    extent shape = {coder->decodes, columns};
    fpjit_tensor counted;
    TRY(scratch_dense(s, spec_of_integers(16, false), shape, &counted, error));
    TRY(scratch_dense(s, spec_of_format(&coder->code), shape, &coder->pattern, error));
    uint16_t *codes = malloc(counted.codes.bytes);
    if (!codes)
        return FAIL_MEMORY(error);
    for (int64_t i = 0; i < shape.rows * columns; i++)
        codes[i] = (uint16_t)((i % columns % coder->width * coder->decodes + i / columns) %
                              count_codes(coder));
    fpjit_status status = fpjit_memory_copy(s->device, counted.codes.data, the_host, codes,
                                            counted.codes.bytes, s->stream, error);
    free(codes);
    TRY(status);
    fpjit_cast_options options = {sizeof options, .stream = s->stream};
    return fpjit_quantize(s->context, &counted, &coder->pattern, &options, error);
}

static fpjit_status begin_written(column_coder *coder, scratch *s, fpjit_error *error)
{
    coder->code = spec_of_integers(coder->code.bits, false).element;
    extent units = find_units(coder);
    coder->width = units.columns;
    coder->decodes = divide_up(count_codes(coder), coder->width);
    int64_t columns = round_up(coder->q.columns, coder->width), height = columns * coder->decodes;
    if (units.rows < coder->q.rows)
        coder->rows_at_once =
            min64(coder->q.rows, round_up(max64(MOST_VALUES / height, FEWEST_ROWS), units.rows));
    TRY(make_pattern(coder, s, columns, error));
    return scratch_sheet(s, spec_f32.element, (extent){height, coder->rows_at_once}, &coder->values,
                         error);
}

fpjit_status coder_take_rows(column_coder *coder, scratch *s, int64_t first, int64_t count,
                             fpjit_error *error)
{
    const spec *type = &coder->q.spec->value;
    if (!type->written)
        return FPJIT_OK;
    coder->first_row = first;
    fpjit_tensor rows = coder->q;
    for (part which = 0; (int)which < spec_count_parts(type); which++) {
        fpjit_plane *plane = tensor_plane(&rows, which);
        size_t height = (size_t)spec_part_shape(type, which, tensor_shape(&rows)).rows;
        plane->offset = plane->bytes / height *
                        (size_t)(first / spec_part_block(type, which).rows *
                                 spec_part_entries(type, which).rows);
    }
    rows.rows = count;
    rows.columns = coder->pattern.columns;
    rows.transposed = true;
    fpjit_plane *codes = tensor_plane(&rows, coder->codes_part);
    *codes = coder->pattern.codes;
    codes->layout = FPJIT_LAYOUT_ROWS; /* With a stride of 0. */
    fpjit_cast_options options = {sizeof options, .stream = s->stream};
    for (int64_t i = 0; i < coder->decodes; i++) {
        codes->offset = codes->bytes / (size_t)coder->decodes * (size_t)i;
        fpjit_tensor values =
            sheet_window(coder->values, (extent){i, 0}, (extent){rows.columns, count});
        values.codes.row_stride *= coder->decodes;
        TRY(fpjit_dequantize(s->context, &rows, &values, &options, error));
    }
    return FPJIT_OK;
}

/* Where `marks` is least among a weight's codes: the least of `values`. */
static fpjit_value at_least_mark(fpjit_graph *graph, fpjit_value marks, fpjit_value values,
                                 extent block)
{
    fpjit_value is_least =
        APPLY(graph, OP_EQUAL, marks, graph_reduce(graph, OP_BLOCK_MIN, marks, block));
    return APPLY(graph, OP_SELECT, is_least, values, graph_number(graph, INFINITY));
}

static fpjit_value round_to_nearest(const column_coder *coder, call *c, fpjit_value targets)
{
    fpjit_graph *g = c->graph;
    extent block = {count_codes(coder), 1};
    fpjit_value values = call_input(c, &coder->values, NULL);
    fpjit_value distance =
        APPLY(g, OP_ABS, APPLY(g, OP_SUB, values, graph_spread(g, targets, values, block)));
    /* A NaN would win. */
    distance = APPLY(g, OP_SELECT, graph_apply_with(g, OP_LESS, distance, INFINITY), distance,
                     graph_number(g, INFINITY));
    fpjit_value places =
        at_least_mark(g, distance, fpjit_graph_index(g, values, block.rows, 1), block);
    fpjit_graph_output(g, "codes",
                       graph_cast(g, graph_reduce(g, OP_BLOCK_MIN, places, block),
                                  &(spec){.element = coder->code}));
    return graph_reduce(g, OP_BLOCK_MIN, at_least_mark(g, places, values, block), block);
}

/* ---- Both ---- */

fpjit_status coder_begin(column_coder *coder, scratch *s, const fpjit_tensor *q,
                         const fpjit_tensor *weights, fpjit_error *error)
{
    const spec *type = &q->spec->value;
    part codes = (part)find_codes(type);
    *coder = (column_coder){*q, codes, spec_part_format(type, codes), q->rows};
    return type->written ? begin_written(coder, s, error)
                         : begin_built_in(coder, s, weights, error);
}

fpjit_value coder_round(const column_coder *coder, call *c, fpjit_value targets)
{
    return coder->q.spec->value.written ? round_to_nearest(coder, c, targets)
                                        : round_by_cast(coder, c, targets);
}

void coder_bind(const column_coder *coder, extent first, const fpjit_tensor *codes,
                fpjit_tensor *inputs, fpjit_tensor *output)
{
    const spec *type = &coder->q.spec->value;
    extent row = {1, codes->columns};
    if (type->written) {
        extent start = {round_down(first.rows, coder->width) * coder->decodes,
                        first.columns - coder->first_row};
        *inputs = sheet_window(coder->values, start, (extent){count_codes(coder), row.columns});
        *output = *codes;
        return;
    }
    if (type->scaled)
        *inputs++ = sheet_window(coder->scales, first, row);
    if (type->has_zeros)
        *inputs++ = sheet_window(coder->zeros, first, row);
    if (type->has_tensor_scale)
        *inputs = coder->tensor_scale;
    *output = coder->cast;
    output->columns = row.columns;
    output->codes = codes->codes;
}
