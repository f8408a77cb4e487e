/* How the words of a strip become entries. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

typedef struct strip_builder {
    lowering low; /* First, so that the hooks find the builder. */
    const pass_builder *owner;
    const gemm_work *gemm;
    strip_work *strips;
} strip_builder;

static lane load_code(lowering *low, plane_use use)
{
    (void)use;
    return lane_leaf(low->l, LANE_LOAD, TYPE_I32, 0);
}

/* A selector becomes the number of its table, or with two tables a mask for the second. */
static lane grid_entry(const strip_work *strips, lowering *low, const grid *source, scale_form form)
{
    lane entry = low->hooks->spread(low, source, form);
    if (!strips_have_selector(strips) || strips->grid_count > 0)
        return entry;
    lane number =
        lane_with(low->l, LANE_SUB, lane_to_integer(low->l, entry), strips->least_selector);
    return strips_have_two_tables(strips)
               ? lane_select(low->l, lane_with(low->l, LANE_EQUAL, number, 0),
                             lane_integer(low->l, TYPE_I32, 0), lane_integer(low->l, TYPE_I32, -1))
               : number;
}

static grid_panel build_grid(const strip_builder *builder, const grid *source, scale_form form)
{
    int64_t run = source->block.rows;
    if (builder->strips->prepacked) {
        grid_builder *g =
            grid_in_registers(builder->owner, builder->strips, 2 * builder->owner->target->lanes);
        lane_program *body = grid_finish(g, grid_entry(builder->strips, &g->low, source, form));
        if (body)
            return (grid_panel){.body = body, run, 32};
    }
    bool along_k = grid_panel_is_along_k(builder->owner, builder->gemm, GEMM_B, run);
    map_builder *m =
        flow_begin_on_runs(&builder->owner->flows, "for a grid of B", GEMM_B, run, along_k);
    grid by_run = *source;
    by_run.block = extent_flipped((extent){1, source->block.columns}, along_k);
    by_run.flipped = source->flipped != along_k;
    flow *entries = map_end(m, grid_entry(builder->strips, &m->low, &by_run, form));
    return grid_panel_build(builder->owner, entries, run, along_k);
}

static lane load_grid(lowering *low, const grid *source, scale_form form)
{
    strip_builder *builder = (strip_builder *)low;
    strip_work *strips = builder->strips;
    assert(strips->grid_count < MOST_STRIP_GRIDS);
    grid_panel made = build_grid(builder, source, form);
    strips->grids[strips->grid_count++] = made;
    return lane_from_bits(low->l,
                          lane_leaf(low->l, LANE_LOAD, TYPE_I32, (uint64_t)strips->grid_count));
}

/* The panel has the decoded tables, the way that they lie in their plane. */
static lane load_table(lowering *low, peeled tables, extent block, lane index)
{
    strip_builder *builder = (strip_builder *)low;
    strip_work *strips = builder->strips;
    tables.flipped = !tables.flipped;
    map_builder *m = flow_begin(&builder->owner->flows, "for B's tables", tables, one_by_one);
    m->owner->is_on_grid = true;
    grid_panel *made = &strips->grids[strips->grid_count++];
    *made = grid_panel_build(builder->owner,
                             map_end(m, lower_value(&m->low, tables.value, tables.flipped)),
                             block.rows, false);
    made->entries = (int)m->owner->frame.entries.columns;
    made->lines = block.columns;
    made->pitch = (divide_up(builder->gemm->blocking.depth + MOST_GROUP_CODES, block.rows) + 1) *
                      made->entries +
                  cpu_target_step(builder->owner->target);
    lane table = lane_leaf(low->l, LANE_LOAD, TYPE_TABLE, (uint64_t)strips->grid_count);
    return lane_from_bits(low->l, lane_emit(low->l, LANE_ENTRY, TYPE_I32, table, index, 0));
}

/* The skeleton has looked the value up, and gives it in place of the code. */
static lane take_value(lowering *low, const format *f, lane value)
{
    (void)f;
    return lane_from_bits(low->l, value);
}

static lane decode_fast(lowering *low, const format *f, lane code)
{
    const strip_work *strips = ((strip_builder *)low)->strips;
    format plainer = *f;
    plainer.bias += strips->rebias;
    plainer.nan = strips->scanned ? NAN_NONE : f->nan;
    return strips->table_length ? take_value(low, f, code) : lane_decode(low->l, &plainer, code);
}

/* The zero points are the first grid, and the scales the last. */
static lane load_fast(lowering *low, const grid *source, scale_form form)
{
    (void)source;
    const strip_work *strips = ((strip_builder *)low)->strips;
    int index = form == SCALE_CODE ? 1 : strips->grid_count;
    lane entry = lane_from_bits(low->l, lane_leaf(low->l, LANE_LOAD, TYPE_I32, (uint64_t)index));
    if (form == SCALE_CODE)
        return entry;
    if (strips->rescales)
        return lane_real(low->l, TYPE_F32, 1);
    return lane_binary(low->l, LANE_FMUL, entry,
                       lane_real(low->l, TYPE_F32, ldexp(1, strips->rebias)));
}

static bool allows_rescaling(const spec *type, const strip_work *strips)
{
    const format *f = &type->element;
    if (!type->scaled || type->scale.mantissa_bits || type->has_tensor_scale || f->table ||
        strips->grid_count == 0)
        return false;
    int64_t run = strips->grids[strips->grid_count - 1].run;
    return (run == FPJIT_WHOLE || run % MOST_GROUP_CODES == 0) && f->bits <= 16 &&
           format_least_positive(f) >= 0x1p-24 && format_largest(f) <= 0x1p16 && f->bias >= 0;
}

static void build_fast_body(strip_builder *builder, const spec *type)
{
    enum { HALF_BIAS = 15 };
    static const lower_hooks hooks = {load_code, load_fast, .decode = decode_fast};
    const pass_builder *b = builder->owner;
    const flow_context *c = &b->flows;
    const gemm_blocking *tiles = &builder->gemm->blocking;
    strip_work *strips = builder->strips;
    const format *f = &type->element;
    strips->rescales = builder->gemm->numerics.summation == SUM_VALUES && c->traits.has_fma &&
                       allows_rescaling(type, strips);
    if (strips->decoding == DECODE_BY_LANES && f->kind == FORMAT_FLOAT && c->traits.has_halves &&
        format_fits_half(f)) {
        if (type->scaled || tiles->tile_rows * b->target->lanes < tiles->tile_columns)
            strips->rebias = (int)max64(HALF_BIAS - f->bias, 0);
        if (f->bits == 8 && f->exponent_bits < 5 && format_has_nan(f))
            strips->scanned = f;
    }
    if (strips->turn == strips->group && !strips->rebias && !strips->rescales)
        return;
    builder->low = lowering_start(c->passes, c->pass_index, &hooks, c->traits, c->memory);
    strips->fast_body = builder->low.l;
    lane_store_to(strips->fast_body, 0,
                  lower_panel(&builder->low, builder->gemm->node, GEMM_B, false));
}

static bool wants_short_codes(const lane_program *l)
{
    const bool *live = lanes_live(l);
    for (lane user = 1; user < l->count; user++) {
        for (int i = 0; live[user] && i < 3; i++) {
            const lane_instruction *from = &l->code[l->code[user].operands[i]];
            if (l->code[user].operands[i] && from->op == LANE_LOAD && from->immediate == 0 &&
                lane_type_of(l, user) != TYPE_I16)
                return false;
        }
    }
    return l->code[l->stores[0].value].op != LANE_LOAD;
}

/* ---- Written formats ---- */

static const node *factored_b(const pass_list *p, const node *gemm, bool *flipped)
{
    peeled b = graph_peel(p->graph, gemm->operands[GEMM_B]);
    *flipped = b.flipped;
    return p->graph->nodes[b.value].op == OP_FACTORED ? &p->graph->nodes[b.value] : NULL;
}

/* Each lane must find its table by its column alone. */
static bool suits_strips(const fpjit_graph *graph, const node *lookup, bool flipped)
{
    int64_t lines = extent_flipped(lookup->target.block, flipped).columns;
    return frame_of(graph, lookup->operands[0], flipped).entries.columns == 1 &&
           (lines == FPJIT_WHOLE || (lines & (lines - 1)) == 0);
}

bool gemm_can_have_strips(const gemm_case *product)
{
    const pass_list *p = product->passes;
    peeled codes = pass_find_codes(p, product->pass_index, product->node->operands[GEMM_B]);
    if (!codes.value || codes.flipped == p->storages[p->storage_of[codes.value]].layout.flipped)
        return false;
    bool flipped = false, is_read[MOST_EXPANDED_NODES] = {false};
    const node *factored = factored_b(p, product->node, &flipped);
    if (!factored)
        return true;
    is_read[factored->operands[FACTOR_VALUES]] = is_read[factored->operands[FACTOR_ELEMENTS]] =
        true;
    int grids = factored->operands[FACTOR_SELECTOR] != 0;
    for (const node *n = factored; n > p->graph->nodes; n--) {
        fpjit_value v = (fpjit_value)(n - p->graph->nodes);
        if (!is_read[v] || pass_finds_stored(p, v, product->pass_index))
            continue;
        if (n->op == OP_INDEX || (n->op == OP_LOOKUP && !suits_strips(p->graph, n, flipped)))
            return false;
        grids += n->op == OP_SPREAD || n->op == OP_LOOKUP;
        for (int i = n->op == OP_LOOKUP; i < MOST_OPERANDS && n->op != OP_SPREAD; i++)
            is_read[n->operands[i]] = true;
    }
    return grids <= MOST_STRIP_GRIDS;
}

static grid selector_of(const node *factored, bool flipped)
{
    fpjit_value selector = factored->operands[FACTOR_SELECTOR];
    extent own = factored->target.written->decoder
                     ->nodes[factored->target.written->form.nodes[FACTOR_SELECTOR]]
                     .grain;
    return (grid){.kind = GRID_VALUE,
                  .value = selector,
                  .flipped = flipped,
                  .block = extent_flipped(own, flipped)};
}

/* ---- Tables ---- */

static void add_entry(strip_work *strips, const gemm_numerics *n, const spec *type, double value)
{
    strips->table[strips->table_length++] =
        n->dot ? (uint16_t)((int)(value / integer_range_of(type).unit) + n->offsets[GEMM_B])
               : bits_of_float((float)value);
}

/* Dot products want the elements, and floats whatever step of the decoder the tables reach. */
static void fill_table(strip_work *strips, const gemm_numerics *n, const spec *type,
                       const node *factored)
{
    uint64_t codes = UINT64_C(1) << strips->code_bits;
    if (!factored || (n->dot && factored->number)) {
        for (uint64_t code = 0; code < codes && (n->keeps_zeros[GEMM_B] || !type->has_zeros);
             code++)
            add_entry(strips, n, type,
                      format_value(&type->element, code & low_bits(type->element.bits)));
        return;
    }
    const factoring *form = &factored->target.written->form;
    if (n->dot && !form->has_element_tables)
        return;
    strips->least_selector =
        factored->target.written->decoder->nodes[form->nodes[FACTOR_SELECTOR]].whole.least;
    for (int table = 0; table < form->table_count; table++)
        for (uint64_t code = 0; code < codes; code++)
            add_entry(strips, n, type, (n->dot ? form->element_tables : form->tables)[table][code]);
}

/* Whether the lanes decode it in as few steps as lookups of several bytes would take. */
static bool decodes_cheaply(const strip_work *strips, const format *f)
{
    return !strips_have_selector(strips) &&
           (f->kind == FORMAT_INTEGER ||
            (f->kind == FORMAT_FLOAT && format_fits_half(f) && strips->prepacked != BYTE_LANES));
}

/* Whether each code is its own entry, as in a format that takes a constant from its codes. */
static bool counts_up(const strip_work *strips)
{
    bool does = !strips_have_selector(strips);
    for (int i = 0; i < strips->table_length; i++)
        does = does && (uint16_t)(strips->table[i] - strips->table[0]) == i;
    return does;
}

static strip_decoding choose_decoding(const cpu_target *target, const gemm_numerics *n,
                                      strip_work *strips, const spec *type, const node *factored,
                                      bool flipped)
{
    enum { MOST_PICKED_ENTRIES = 64, ONE_PICK_BITS = 4, WIDE_REGISTER_WORDS = 32 };
    const format *f = &type->element;
    if (strips->code_bits > 8 || !(n->dot || n->summation == SUM_VALUES))
        return DECODE_BY_LANES;
    if (n->dot && f->kind == FORMAT_INTEGER && f->bits == strips->code_bits &&
        (n->keeps_zeros[GEMM_B] || !type->has_zeros) && (!factored || factored->number)) {
        strips->codes_are_signed = f->is_signed;
        strips->least_entry = n->offsets[GEMM_B] - (f->is_signed << (f->bits - 1));
        return DECODE_ENTRIES;
    }
    /* To merge several selectors into the indexes of a quad costs more than to multiply. */
    if (!n->dot && factored && factored->operands[FACTOR_SELECTOR] &&
        selector_of(factored, flipped).block.rows < 4)
        return DECODE_BY_LANES;
    fill_table(strips, n, type, factored);
    bool permutes_bytes = cpu_instruction_for(target, PERMUTE_BYTES);
    int most = permutes_bytes                            ? LARGEST_TABLE
               : cpu_instruction_for(target, PICK_BYTES) ? MOST_PICKED_ENTRIES
                                                         : 0;
    if (strips->table_length > 0 && strips->table_length <= most) {
        if (n->dot && counts_up(strips)) {
            strips->least_entry = (int16_t)strips->table[0];
            strips->table_length = 0;
        }
        if (n->dot)
            return DECODE_ENTRIES;
        if (2 * target->lanes == WIDE_REGISTER_WORDS && strips->table_length <= WIDE_REGISTER_WORDS)
            return DECODE_BY_WORDS;
        if (strips->code_bits <= ONE_PICK_BITS || (permutes_bytes && !decodes_cheaply(strips, f)))
            return DECODE_BY_BYTES;
    }
    strips->table_length = 0;
    return DECODE_BY_LANES;
}

bool gemm_decodes_entries(const gemm_case *product, const gemm_numerics *numerics)
{
    const pass_list *p = product->passes;
    fpjit_value b = product->node->operands[GEMM_B],
                codes = pass_find_codes(p, product->pass_index, b).value;
    strip_work strips = {
        .code_bits = storage_part_bits(&p->storages[p->storage_of[codes]], stored_part(p, codes))};
    bool flipped = false;
    const node *factored = factored_b(p, product->node, &flipped);
    return numerics->dot &&
           choose_decoding(product->target, numerics, &strips, &p->graph->nodes[b].type, factored,
                           flipped) == DECODE_ENTRIES;
}

/* The skeleton gives a written format's tabulated step in place of the code. */
static void take_tabulated(strip_builder *builder, const node *factored, bool flipped)
{
    lowering *low = &builder->low;
    peeled step = graph_peel(low->passes->graph, factored->operands[FACTOR_TABULATED]);
    size_t known = 2 * (size_t)step.value + (step.flipped != flipped);
    low->values[known] = lane_from_bits(low->l, lane_leaf(low->l, LANE_LOAD, TYPE_I32, 0));
    low->codes[known] = lane_encode(low->l, &node_at(low, step.value)->type.element,
                                    (cast_input){.value = low->values[known]});
}

static void build_body(strip_builder *builder, const node *factored, bool flipped)
{
    static const lower_hooks by_lanes = {load_code, load_grid, .look_up = load_table},
                             by_table = {load_code, load_grid, .decode = take_value};
    const flow_context *c = &builder->owner->flows;
    strip_work *strips = builder->strips;
    bool has_values = strips->decoding == DECODE_BY_WORDS || strips->decoding == DECODE_BY_BYTES;
    lane_traits traits = c->traits;
    traits.has_short_steps = true;
    builder->low =
        lowering_start(c->passes, c->pass_index, has_values && !factored ? &by_table : &by_lanes,
                       traits, c->memory);
    strips->body = builder->low.l;
    if (factored && strips_have_selector(strips)) {
        grid selector = selector_of(factored, flipped);
        load_grid(&builder->low, &selector, SCALE_ITSELF);
    }
    if (has_values && factored)
        take_tabulated(builder, factored, flipped);
    if (strips->decoding != DECODE_ENTRIES)
        lane_store_to(strips->body, 0,
                      lower_panel(&builder->low, builder->gemm->node, GEMM_B, false));
}

strip_work *strips_build(const pass_builder *b, const gemm_work *gemm)
{
    enum { SHORTEST_TURN = 16 };
    const pass_list *p = b->flows.passes;
    peeled codes = pass_find_codes(p, b->flows.pass_index, gemm->node->operands[GEMM_B]);
    const storage *stored = &p->storages[p->storage_of[codes.value]];
    bool flipped = false;
    const node *factored = factored_b(p, gemm->node, &flipped);
    strip_work *strips = ARENA_NEW(b->memory, strip_work, 1);
    strips->plane = plane_of_value(p, codes.value);
    strips->plane_flipped = codes.flipped;
    strips->code_bits = storage_part_bits(stored, part_of_plane(strips->plane));
    if (stored->layout.prepacked) {
        part which = part_of_plane(strips->plane);
        strips->prepacked = prepacked_order(&stored->type, which, stored->layout.flipped);
        strips->planes[which] = (prepacked_plane){strips->prepacked, strips->code_bits, 1};
    }
    strips->decoding =
        choose_decoding(b->target, &gemm->numerics, strips,
                        &p->graph->nodes[gemm->node->operands[GEMM_B]].type, factored, flipped);
    strip_builder builder = {.owner = b, gemm, strips};
    build_body(&builder, factored, flipped);

    bool is_short = strips->decoding == DECODE_BY_LANES && !gemm->numerics.dot &&
                    wants_short_codes(strips->body);
    strips->word_bits = is_short ? 16 : 32;
    int stream_bits = strips->prepacked == BYTE_LANES ? 32 : strips->word_bits;
    strips->group = (int)least_common_multiple(
        least_common_multiple(stream_bits, strips->code_bits) / strips->code_bits,
        strips->decoding == DECODE_BY_LANES ? gemm->entry_codes : 4);
    strips->parts_nibbles = strips->decoding != DECODE_BY_LANES && strips->code_bits == 4 &&
                            !strips->prepacked && gemm->numerics.dot != DOT_PAIRS;
    if (gemm->blocking.feed != FEED_REGISTERS || gemm->numerics.dot)
        return strips;
    strips->turn = (int)max64(strips->group, SHORTEST_TURN);
    if (factored)
        strips->fast_body = strips->body;
    else
        build_fast_body(&builder, &stored->type);
    return strips;
}
