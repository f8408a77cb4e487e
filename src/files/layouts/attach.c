/* From what a method says of a layer to one tensor: its shape, its spec, and a stored plane for
 * each of the spec's, held against the shape that the config implies. */
#include "files/layouts/layout.h"
#include "files/roles.h"
#include "files/spell.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

static bool shape_from_codes(stored_layer *l, fpjit_error *error)
{
    const plane_rule *rule = &l->packing.planes[PART_CODES];
    shape s = l->codes->shape;
    if (s.rank >= 2) {
        int64_t *sides = s.sizes + s.rank - 2;
        int64_t streams = sides[rule->has_turned_words];
        int64_t length = sides[!rule->has_turned_words] * l->codes->dtype->bits / l->bits;
        sides[rule->runs_down] = streams;
        sides[!rule->runs_down] = length;
    }
    return layer_set_shape(l, &s, error);
}

static bool measure(const stored_layer *l, named_tensor *t, tensor_storage *s, fpjit_error *error)
{
    *t = (named_tensor){l->codes->name, l->shape, dtype_named("U8"), .columns = l->columns};
    if (!tensor_measure(t, error))
        return false;
    bool is_stack = t->shape.rank > 2 && !t->columns && (l->is_turned || !l->spec);
    int64_t height = is_stack ? t->shape.sizes[t->shape.rank - 2] : t->view.rows;
    if (t->view.rows == 0 || t->view.columns == 0)
        return REFUSE(error, "it is empty");
    s->matrices = t->view.rows / height;
    s->rows = l->is_turned ? t->view.columns : height;
    s->columns = l->is_turned ? height : t->view.columns;
    s->is_turned = l->is_turned;
    return true;
}

/* ---- The spec ---- */

static int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

static int64_t count_of(const named_tensor *t)
{
    return t->view.rows * t->view.columns;
}

/* Most lists of groups only count up, and say nothing. */
static bool take_groups(stored_layer *l, tensor_storage *s, fpjit_error *error)
{
    const named_tensor *list = layer_find(l, l->packing.groups);
    if (!list)
        return true;
    int32_t *groups = malloc(list->entry.bytes + 1);
    bool done = groups ? layer_read(l, l->packing.groups, "I32", groups,
                                    (size_t)s->columns * sizeof *groups, error)
                       : REFUSE_MEMORY(error);
    for (int64_t i = 0; done && i < s->columns; i++)
        if (groups[i] != i / l->block_columns)
            s->groups = (mapping){list->entry.data, list->entry.bytes};
    free(groups);
    return done;
}

/* A spec's blocks are runs in one matrix of all rows. Stored ones that are not get cut smaller. */
static void choose_blocks(const stored_layer *l, tensor_storage *s)
{
    s->block_rows = l->block_rows;
    s->block_columns = l->block_columns;
    bool is_shared = count_of(layer_find(l, l->packing.planes[PART_SCALES].ending)) == 1;
    if (s->matrices > 1 && !is_shared)
        s->block_rows = s->block_rows >= s->rows ? s->rows : common_divisor(s->rows, s->block_rows);
    if (l->packing.planes[PART_SCALES].is_flat)
        s->block_columns = common_divisor(s->columns, l->block_columns);
    if (s->groups.data)
        s->block_columns = 1;
}

/* A tensor has one tensor scale, where a stack may have one for each expert. */
static bool take_scales_of_experts(stored_layer *l, tensor_storage *s, fpjit_error *error)
{
    const named_tensor *factors = layer_find(l, l->packing.planes[PART_TENSOR_SCALE].ending);
    if (!l->has_tensor_scale || !factors || count_of(factors) <= 1)
        return true;
    const named_tensor *scales = layer_find(l, l->packing.planes[PART_SCALES].ending);
    int64_t parts = count_of(factors);
    if (strcmp(factors->dtype->name, "F32") != 0 || scales->dtype->bits != 8 ||
        parts % s->matrices || s->matrices * s->rows % parts || count_of(scales) % parts)
        return REFUSE(error, "'%.120s' does not have an F32 for each matrix", factors->name);
    layer_take(l, l->packing.planes[PART_TENSOR_SCALE].ending);
    l->second = (second_level){{factors->entry.data, factors->entry.bytes},
                               count_of(scales) / parts,
                               layer_scale_spec(l, scales),
                               l->tensor_scale_divides};
    l->has_tensor_scale = false;
    return l->second.codes || REFUSE(error, "its config does not say what scales of U8 mean");
}

static bool print_built_in(FILE *stream, const void *argument, fpjit_error *error)
{
    const stored_layer *l = ((const void *const *)argument)[0];
    const tensor_storage *s = ((const void *const *)argument)[1];
    const named_tensor *scales = layer_find(l, l->packing.planes[PART_SCALES].ending);
    const char *scale = l->second.run ? "f32" : layer_scale_spec(l, scales);
    if (!scale || (!scales->dtype->is_float && scales->dtype->bits != 8))
        return REFUSE(error, "its config has no use for scales of %s", scales->dtype->name);
    fprintf(stream, "%s%cblock=", l->element, strchr(l->element, ':') ? ',' : ':');
    if (s->block_rows == FPJIT_WHOLE)
        fputs("tensor", stream);
    else if (s->block_rows == 1 && s->block_columns == FPJIT_WHOLE)
        fputs("row", stream);
    else
        fprintf(stream, "%" PRId64 "x%" PRId64, s->block_rows,
                s->block_columns == FPJIT_WHOLE ? s->columns : s->block_columns);
    fprintf(stream, ",scale=%s%s%s", scale, l->has_zeros ? ",zeros=yes" : "",
            l->has_tensor_scale ? ",tensor_scale=yes" : "");
    return true;
}

static bool says_the_same(const char *a, const char *b, const char *b_end)
{
    for (;; a++, b++) {
        a += strspn(a, " ");
        b += strspn(b, " ");
        if (!*a || b == b_end || *a != *b)
            return !*a && b == b_end;
    }
}

/* Its encoder is for the planes that it ships with, so with any other it can only be read. */
static bool print_written(FILE *stream, const void *argument, fpjit_error *error)
{
    (void)error;
    const stored_layer *l = argument;
    const char *at = NULL;
    for (size_t i = 0; strcmp(fpjit_format_name(i, &at), l->format) != 0;)
        i++;
    bool is_changed = false;
    for (size_t p = 0; p < sizeof l->declarations / sizeof *l->declarations; p++) {
        const char *plane = strstr(at, "  plane "), *own = l->declarations[p];
        if (!plane)
            break;
        const char *start = strchr(plane, ':') + 1, *end = strchr(start, '\n');
        bool differs = *own && !says_the_same(own, start, end);
        fprintf(stream, "%.*s %s", (int)((differs ? start : end) - at), at, differs ? own : "");
        is_changed |= differs;
        at = end;
    }
    if (is_changed)
        fprintf(stream, "%.*s\nend", (int)(strstr(at, "  encode ") - at), at);
    else
        fputs(at, stream);
    return true;
}

static bool choose_spec(stored_layer *l, tensor_storage *s, fpjit_spec **spec, fpjit_error *error)
{
    if (l->spec)
        return tensor_file_spec(l->file, l->spec, spec, error);
    if (!l->format && !(take_groups(l, s, error) && take_scales_of_experts(l, s, error)))
        return false;
    if (l->has_tensor_scale && l->tensor_scale_divides) {
        l->format = "nvfp4_divided";
        l->packing.planes[2] = l->packing.planes[PART_TENSOR_SCALE];
        l->packing.planes[PART_SCALES].dtypes = " F8_E4M3 ";
    }
    if (!l->format)
        choose_blocks(l, s);
    s->second = l->second;
    char *text = NULL;
    bool done =
        (l->format ? print_to_memory(&text, print_written, l, error)
                   : print_to_memory(&text, print_built_in, (const void *[]){l, s}, error)) &&
        tensor_file_spec(l->file, text, spec, error);
    free(text);
    return done;
}

/* ---- The planes ---- */

static shape without_ones(const shape *s)
{
    shape kept = {0};
    for (int i = 0; i < s->rank; i++)
        if (s->sizes[i] != 1)
            kept.sizes[kept.rank++] = s->sizes[i];
    return kept;
}

static bool check_shape(const stored_layer *l, const stored_plane *stored,
                        const named_tensor *holder, fpjit_error *error)
{
    shape wanted = stored->matrices > 1 && !stored->rule.is_flat ? l->shape : (shape){2};
    stored_sides(stored, &wanted.sizes[wanted.rank - 2], &wanted.sizes[wanted.rank - 1]);
    int64_t rows = 0, columns = 0;
    if (!shape_fold(&wanted, &rows, &columns, error))
        return false;
    shape a = without_ones(&wanted), b = without_ones(&holder->shape);
    bool fits = stored->rule.is_shaped || stored->rule.is_flat
                    ? rows * columns == count_of(holder)
                    : a.rank == b.rank && !memcmp(a.sizes, b.sizes, sizeof a.sizes);
    return fits || REFUSE(error, "by its config, '%.120s' would be %s, but it is %s", holder->name,
                          shape_text(&wanted).text, shape_text(&holder->shape).text);
}

static bool take_plane(stored_layer *l, tensor_storage *s, const fpjit_spec *spec, part p,
                       fpjit_error *error)
{
    const plane_rule *rule = &l->packing.planes[p];
    fpjit_plane_info info = plane_info(spec, p);
    const named_tensor *holder = layer_take(l, rule->ending);
    if (!holder)
        return REFUSE(error, "by its config it has %s, but '%.*s%s' is missing%s", info.name,
                      (int)l->stem_length, l->codes->name, rule->ending ? rule->ending : "?",
                      shard_advice(l->file));
    bool is_grid = s->block_rows && (p == PART_SCALES || p == PART_ZEROS);
    int bits = rule->is_narrow ? l->bits : p == PART_SCALES && s->second.run ? 8 : (int)info.bits;
    char word[24];
    snprintf(word, sizeof word, " %s ", holder->dtype->name);
    if ((rule->dtypes && !strstr(rule->dtypes, word)) || holder->dtype->bits < 8 ||
        (holder->dtype->is_float && holder->dtype->bits != bits && rule->dtypes))
        return REFUSE(error, "by its config, '%.120s' cannot be %s", holder->name,
                      holder->dtype->name);
    stored_plane *stored = &s->planes[p];
    *stored = (stored_plane){*rule,
                             {holder->entry.data, holder->entry.bytes},
                             holder->dtype->bits,
                             .block_rows = is_grid ? l->block_rows : info.block_rows,
                             .block_columns = is_grid ? l->block_columns : info.block_columns,
                             .tile_rows = p < 3 ? l->tile_rows[p] : 0,
                             .tile_bytes = p < 3 ? l->tile_bytes[p] : 0};
    stored->matrices = stored->block_rows == FPJIT_WHOLE && count_of(holder) == 1 ? 1 : s->matrices;
    stored->grid =
        (part_grid){((s->rows - 1) / stored->block_rows + 1) * info.table_rows,
                    ((s->columns - 1) / stored->block_columns + 1) * info.table_columns, bits};
    if (rule->is_flat && is_grid) {
        int64_t values = s->matrices * s->rows * s->columns;
        stored->grid = (part_grid){1, (values - 1) / stored->block_columns + 1, bits};
        stored->matrices = 1;
    }
    /* A block that is cut down to its matrix repeats nothing. */
    if (is_grid && s->block_rows >= s->rows)
        stored->block_rows = MIN(stored->block_rows, s->block_rows);
    return check_shape(l, stored, holder, error);
}

static bool take_planes(stored_layer *l, named_tensor *t, tensor_storage *s, fpjit_error *error)
{
    fpjit_spec *upright = NULL;
    bool done = choose_spec(l, s, &upright, error);
    for (part p = 0; done && p < PART_COUNT; p++)
        if (parts_needed(upright) & PART_BIT(p))
            done = take_plane(l, s, upright, p, error);
    const second_level *second = &s->second;
    if (done && second->run &&
        (s->planes[PART_SCALES].bytes.bytes - 1) / (size_t)second->run + 1 !=
            second->factors.bytes / sizeof(float))
        done = REFUSE(error, "its scales do not have a factor for each %" PRId64, second->run);
    if (done && !l->is_turned)
        t->spec = upright;
    else if (done)
        done = spec_along_inputs(
            upright, t->columns ? FPJIT_LAYER_TRANSPOSED_CONVOLUTION : FPJIT_LAYER_TRANSPOSED,
            &t->shape, &t->spec, error);
    if (t->spec != upright)
        fpjit_spec_free(upright);
    return done && tensor_measure(t, error);
}

bool layer_attach(stored_layer *l, fpjit_error *error)
{
    named_tensor made = {0};
    tensor_storage *s = calloc(1, sizeof *s + (l->spec ? PART_COUNT : 4) * sizeof *s->planes);
    bool done = (s || REFUSE_MEMORY(error)) && (l->shape.rank || shape_from_codes(l, error)) &&
                measure(l, &made, s, error) && take_planes(l, &made, s, error);
    if (!done) {
        fpjit_spec_free(made.spec);
        free(s);
        return false;
    }
    made.storage = s;
    made.is_quantized = true;
    made.dtype = NULL;
    made.later_name = l->name;
    s->stored_bytes = l->stored_bytes;
    s->lies_dense = true;
    for (part p = 0; p < PART_COUNT; p++)
        s->lies_dense &= !part_plane(&made.view, p)->bytes || plane_lies_dense(&made, p);
    for (part p = 0; s->lies_dense && p < PART_COUNT; p++)
        if (part_plane(&made.view, p)->bytes)
            part_plane(&made.view, p)->data = s->planes[p].bytes.data;
    named_tensor *place = &l->file->tensors[l->codes - l->file->tensors];
    fpjit_spec_free(place->spec);
    *place = made;
    return true;
}
