/* Writes tensors in the layout of compressed-tensors, by the rules that its reader has. */
#include "files/spell.h"
#include "files/writing/compressed_scheme.h"

#include <stdlib.h>

/* A stored tensor has the index of its plane. Integers have their shape in the last place. */
enum { SHAPE = PART_TENSOR_SCALE };

static const char tied_heads[] =
    "re:(.*\\.)?lm_head(\\.decoder)?$|cls\\.predictions\\.decoder$|proj_out$";

json_t *fused_layer_of(const char *name)
{
    static const char *const groups[][4] = {{"q_proj", "k_proj", "v_proj"},
                                            {"gate_proj", "up_proj"},
                                            {"w1", "w3"},
                                            {"q_a_proj", "kv_a_proj_with_mqa"}};
    const char *leaf = leaf_of(name), *module = leaf > name ? part_before(name, leaf - 1) : leaf;
    for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
        for (const char *const *own = groups[i]; *own; own++)
            if (module + strlen(*own) + 1 == leaf && strncmp(module, *own, strlen(*own)) == 0)
                return json_sprintf("%.*s%s", (int)(module - name), name, groups[i][0]);
    return NULL;
}

bool shares_tensor_scale(const destination *to, const fpjit_spec *spec)
{
    return to->is_compressed && spec_info(spec).has_tensor_scale;
}

/* ---- The plan ---- */

static bool is_scattered(const compressed_scheme *s, part p)
{
    return p == PART_CODES || (p == PART_ZEROS && s->has_zeros);
}

static stored_plane plane_of(const named_tensor *t, const compressed_scheme *s, part p)
{
    stored_plane stored = {compressed_packings[s->packing].planes[p], .matrices = 1,
                           .grid = part_grid_of(t, p)};
    stored.word_bits = s->packing == PACKED_INTEGERS && p != PART_SCALES ? 32 : 8;
    if (stored.rule.is_narrow)
        stored.grid.bits = s->bits;
    if (s->packing == TILES && p == PART_CODES) {
        stored.tile_rows = s->block_rows;
        stored.tile_bytes = s->block_columns * s->bits / 8;
    }
    return stored;
}

static bool add_stored(writer *w, size_t index, part p, const char *ending, const char *type,
                       shape sizes, fpjit_error *error)
{
    json_t *name = json_sprintf("%s%s", w->tensors[index].name, ending);
    w->stored[index * MOST_STORED + p] =
        (named_tensor){json_string_value(name), sizes, dtype_named(type)};
    return json_array_append_new(w->strings, name) == 0 || REFUSE_MEMORY(error);
}

static bool plan_tiles(writer *w, size_t index, const compressed_scheme *s, fpjit_error *error)
{
    const plane_rule *rules = compressed_packings[TILES].planes;
    int64_t down = w->tensors[index].view.rows / s->block_rows;
    int64_t along = w->tensors[index].view.columns / s->block_columns;
    int64_t bytes = s->block_rows * s->block_columns * s->bits / 8;
    return add_stored(w, index, 0, rules[0].ending, "U8", (shape){3, {down, along, bytes}},
                      error) &&
           add_stored(w, index, 1, rules[1].ending, "F8_E4M3", (shape){3, {down, along, 8}},
                      error) &&
           add_stored(w, index, 2, rules[2].ending, "U8", (shape){2, {down, along}}, error);
}

static bool plan_planes(writer *w, size_t index, const compressed_scheme *s, fpjit_error *error)
{
    const named_tensor *t = &w->tensors[index];
    const plane_rule *rules = compressed_packings[s->packing].planes;
    bool done = true;
    for (part p = PART_CODES; done && p <= PART_ZEROS; p++) {
        if (!is_scattered(s, p))
            continue;
        stored_plane stored = plane_of(t, s, p);
        shape sides = {2};
        stored_sides(&stored, &sides.sizes[0], &sides.sizes[1]);
        const char *type = s->packing == PACKED_INTEGERS ? "I32"
                           : s->packing == PACKED_FLOATS ? "U8"
                           : strcmp(s->type, "int") == 0 ? "I8"
                                                         : "F8_E4M3";
        done = add_stored(w, index, p, rules[p].ending, type, sides, error);
    }
    part_grid grid = part_grid_of(t, PART_SCALES);
    shape sides =
        s->block_rows == FPJIT_WHOLE ? (shape){1, {1}} : (shape){2, {grid.rows, grid.columns}};
    done = done && add_stored(w, index, PART_SCALES, rules[PART_SCALES].ending, s->scale_dtype,
                              sides, error);
    if (s->packing == PACKED_INTEGERS)
        return done && add_stored(w, index, (part)SHAPE, "_shape", "I64", (shape){1, {2}}, error);
    return done && (strcmp(s->strategy, "tensor_group") != 0 ||
                    add_stored(w, index, PART_TENSOR_SCALE, rules[PART_TENSOR_SCALE].ending, "F32",
                               (shape){1, {1}}, error));
}

static json_t *module_of(const named_tensor *t)
{
    return json_stringn(t->name, strlen(t->name) - strlen(".weight"));
}

/* `groups` has each group under its own text. */
static bool join_group(writer *w, const named_tensor *t, const compressed_scheme *s, json_t *groups)
{
    json_t *group = compressed_group(&w->to, s);
    char *key = group ? json_dumps(group, JSON_COMPACT) : NULL;
    bool done = key && (json_object_get(groups, key) || json_object_set(groups, key, group) == 0) &&
                json_array_append_new(json_object_get(json_object_get(groups, key), "targets"),
                                      module_of(t)) == 0;
    free(key);
    json_decref(group);
    return done;
}

/* The largest group is for all linear layers that no other list names. */
static json_t *make_config(json_t *groups, json_t *ignored)
{
    json_t *named = json_object(), *largest = NULL;
    const char *format = NULL;
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        json_t *group = json_object_iter_value(at), *targets = json_object_get(group, "targets");
        char key[32];
        snprintf(key, sizeof key, "group_%zu", json_object_size(named));
        json_object_set(named, key, group);
        largest = json_array_size(targets) > json_array_size(largest) ? targets : largest;
        const char *own = config_text(group, "format", "");
        format = format && strcmp(format, own) != 0 ? "mixed-precision" : own;
    }
    json_array_clear(largest);
    json_array_append_new(largest, json_string("Linear"));
    return json_pack("{s:s, s:s, s:s, s:o, s:O}", "quant_method", LAYOUT_COMPRESSED, "format",
                     format, "quantization_status", "compressed", "config_groups", named, "ignore",
                     ignored);
}

bool compressed_plan(writer *w, fpjit_error *error)
{
    json_t *groups = json_object(), *ignored = json_array();
    w->stored = calloc(w->count * MOST_STORED + 1, sizeof *w->stored);
    w->strings = json_array();
    w->fused = json_object();
    bool done = (groups && ignored && w->stored && w->strings && w->fused) || REFUSE_MEMORY(error);
    bool rounds_head = false;
    for (size_t i = 0; done && i < w->count; i++) {
        const named_tensor *t = &w->tensors[i];
        if (!t->spec || dtype_of_spec(t->spec)) {
            w->stored[i * MOST_STORED] =
                (named_tensor){t->name, t->shape, t->spec ? dtype_of_spec(t->spec) : t->dtype};
            if (t->shape.rank == 2 && path_ends_in(t->name, ".weight"))
                json_array_append_new(ignored, module_of(t));
            continue;
        }
        compressed_scheme s = compressed_scheme_of(&w->to, t);
        rounds_head |= t->role == FPJIT_ROLE_HEAD;
        done = (s.packing == TILES ? plan_tiles : plan_planes)(w, i, &s, error) &&
               (join_group(w, t, &s, groups) || REFUSE_MEMORY(error));
    }
    /* A head that is tied to the embedding is a linear layer with no tensor. */
    if (!rounds_head)
        json_array_append_new(ignored, json_string(tied_heads));
    if (done && json_object_size(groups))
        done = (w->config = make_config(groups, ignored)) || REFUSE_MEMORY(error);
    json_decref(groups);
    json_decref(ignored);
    return done;
}

/* ---- The planes ---- */

/* Whether dividing by the factor's reciprocal gives each scale the value that it has. */
static bool find_divisor(const writer *w, const fpjit_tensor *view, float *divisor, bool *is_exact,
                         fpjit_error *error)
{
    static const char text[] = "%s = input e4m3; %t = input f32; %g = parameter;"
                               "%y = block_max(%s * %t != %s / %g, tensor); output %y";
    float factor = 0, differs = 1;
    memcpy(&factor, view->tensor_scale.data, sizeof factor);
    *divisor = 1 / factor;
    fpjit_tensor x[] = {matrix_at(view->scales.data, view->rows, view->columns / 16, 8),
                        matrix_at(&factor, 1, 1, 32)};
    fpjit_tensor y = matrix_at(&differs, 1, 1, 32);
    bool done = run_program(w->to.context, text, x, 2, &y, divisor, error);
    *is_exact = differs == 0;
    return done;
}

static bool check_shared(writer *w, const named_tensor *t, float divisor, fpjit_error *error)
{
    json_t *key = fused_layer_of(t->name);
    const json_t *first = key ? json_object_get(w->fused, json_string_value(key)) : NULL;
    if (key && !first)
        json_object_set_new(w->fused, json_string_value(key),
                            json_pack("[ss]", t->name, number_text(divisor, true).text));
    json_decref(key);
    return !first ||
           strcmp(json_string_value(json_array_get(first, 1)), number_text(divisor, true).text) ==
               0 ||
           REFUSE(
               error,
               "servers fuse it with '%.120s', so both need one tensor scale, and theirs differ. "
               "`fpjit quantize --to nvfp4 --layout " LAYOUT_COMPRESSED "` gives them one",
               json_string_value(json_array_get(first, 0)));
}

static bool store_divisor(writer *w, const named_tensor *t, void *to, fpjit_error *error)
{
    float divisor = 1;
    bool is_exact = true;
    if (spec_info(t->spec).definition)
        memcpy(&divisor, part_plane(&t->view, 2)->data, sizeof divisor);
    else if (t->view.tensor_scale.bytes && !find_divisor(w, &t->view, &divisor, &is_exact, error))
        return false;
    if (!is_exact && !w->to.may_invert)
        return REFUSE(error, LAYOUT_COMPRESSED
                      " divides by its tensor scale, which would change "
                      "some last bits. `fpjit quantize --to nvfp4 --layout " LAYOUT_COMPRESSED
                      "` allows that");
    w->inverted += !is_exact;
    memcpy(to, &divisor, sizeof divisor);
    return check_shared(w, t, divisor, error);
}

static bool check_zeros(const fpjit_plane *zeros, const compressed_scheme *s, fpjit_error *error)
{
    int lowest = s->is_signed ? -(1 << (s->bits - 1)) : 0;
    for (size_t i = 0; i < zeros->bytes; i++) {
        int zero =
            s->is_signed ? ((const int8_t *)zeros->data)[i] : ((const uint8_t *)zeros->data)[i];
        if (zero < lowest || zero - lowest >= 1 << s->bits)
            return REFUSE(error,
                          "its zero point %d does not fit the %d bits that " LAYOUT_COMPRESSED
                          " has for it",
                          zero, s->bits);
    }
    return true;
}

static bool store_scales(const writer *w, const named_tensor *t, const compressed_scheme *s,
                         const fpjit_plane *to, fpjit_error *error)
{
    if (!s->widens_scales)
        return memcpy(to->data, t->view.scales.data, to->bytes);
    part_grid grid = part_grid_of(t, PART_SCALES);
    fpjit_tensor x = matrix_at(t->view.scales.data, grid.rows, grid.columns, grid.bits);
    fpjit_tensor y = matrix_at(to->data, grid.rows, grid.columns, 32);
    x.codes.layout = FPJIT_LAYOUT_STRIDED;
    x.codes.column_stride = grid.bits / 8;
    x.codes.row_stride = grid.columns * grid.bits / 8;
    char text[240];
    snprintf(text, sizeof text, "%%s = input %s; %%y = cast(%%s, f32); output %%y",
             spec_info(t->spec).scale);
    return run_program(w->to.context, text, &x, 1, &y, NULL, error);
}

bool compressed_store(writer *w, size_t index, fpjit_error *error)
{
    const named_tensor *t = &w->tensors[index];
    named_tensor *stored = &w->stored[index * MOST_STORED];
    compressed_scheme s = compressed_scheme_of(&w->to, t);
    if (s.has_zeros && !check_zeros(&t->view.zeros, &s, error))
        return false;
    for (part p = PART_CODES; p <= PART_ZEROS; p++) {
        if (!is_scattered(&s, p))
            continue;
        stored_plane plane = plane_of(t, &s, p);
        plane.bytes = (mapping){stored[p].view.codes.data, stored[p].view.codes.bytes};
        if (!plane_scatter(&plane, part_plane(&t->view, p)->data, part_grid_of(t, p).bits,
                           s.is_signed, w->to.context, error))
            return false;
    }
    if (s.packing == TILES) {
        const fpjit_plane *powers = part_plane(&t->view, 2), *to = &stored[2].view.codes;
        for (size_t i = 0; i < to->bytes; i++)
            ((uint8_t *)to->data)[i] = ((const uint8_t *)powers->data)[i % powers->bytes];
    }
    if (s.packing == PACKED_INTEGERS)
        memcpy(stored[SHAPE].view.codes.data, t->shape.sizes, stored[SHAPE].view.codes.bytes);
    return store_scales(w, t, &s, &stored[PART_SCALES].view.codes, error) &&
           (s.packing != PACKED_FLOATS || !stored[PART_TENSOR_SCALE].name ||
            store_divisor(w, t, stored[PART_TENSOR_SCALE].view.codes.data, error));
}
