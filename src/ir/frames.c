/* The frames of an expanded graph. They tell the fuser which shapes are sure to be equal, and spare
 * a run the visit to every expanded node. */
#include "ir/graph.h"

#include "base/numbers.h"

static frame turned(frame f, bool flip)
{
    f.flipped = f.flipped != flip;
    f.block = extent_flipped(f.block, flip);
    f.entries = extent_flipped(f.entries, flip);
    return f;
}

frame frame_of(const fpjit_graph *expanded, fpjit_value value, bool flipped)
{
    return turned(expanded->frames[value], flipped);
}

frame frame_in_blocks(frame f, extent block)
{
    /* The only blocks of a matrix of tables are its tables. */
    if (!extent_equal(f.entries, one_by_one) && extent_equal(block, f.entries)) {
        f.entries = one_by_one;
        return f;
    }
    f.is_one_block = f.is_one_block || block_is_tensor(block);
    f.block = extent_product(f.block, block);
    return f;
}

extent frame_shape(const frame *f, const extent *shapes)
{
    extent whole = extent_flipped(shapes[f->root], f->flipped);
    if (f->is_one_block)
        return f->entries;
    return (extent){divide_up(whole.rows, f->block.rows) * f->entries.rows,
                    divide_up(whole.columns, f->block.columns) * f->entries.columns};
}

/* Each root leads to an earlier one of the same shape, or of its transpose, or to itself. */
static frame with_first_root(frame f, const peeled *links)
{
    for (; links[f.root].value != f.root; f.root = links[f.root].value)
        f.flipped = f.flipped != links[f.root].flipped;
    return f;
}

static bool is_whole_root(const frame *f)
{
    return extent_equal(f->block, one_by_one) && extent_equal(f->entries, one_by_one);
}

static void equate(frame a, frame b, peeled *links)
{
    a = with_first_root(a, links);
    b = with_first_root(b, links);
    if (a.root != b.root && is_whole_root(&a) && is_whole_root(&b))
        links[max64(a.root, b.root)] =
            (peeled){(fpjit_value)min64(a.root, b.root), a.flipped != b.flipped};
}

static frame find_frame(const fpjit_graph *graph, const node *n, fpjit_value origin, peeled *links)
{
    const frame *frames = graph->frames;
    frame found = frames[n->operands[0]];
    if (n->op == OP_INPUT || n->op == OP_GEMM)
        return (frame){origin, .block = one_by_one, one_by_one};
    if (n->op == OP_TRANSPOSE)
        return turned(found, true);
    if (node_class(n) == CLASS_SPREAD || n->op == OP_LOOKUP)
        return frames[n->op == OP_LOOKUP ? n->operands[1] : n->like];
    if (node_class(n) == CLASS_REDUCTION || n->op == OP_PLANE || n->op == OP_GRID) {
        found = frame_in_blocks(n->like ? frames[n->like] : found, n->target.block);
        found.entries = node_entries(n);
        return found;
    }
    for (int i = 1; node_class(n) == CLASS_ELEMENTWISE && i < graph_ops[n->op].operands; i++) {
        const frame *other = &frames[n->operands[i]];
        if (found.root && other->root)
            equate(found, *other, links);
        if (!found.root || (other->root && is_whole_root(&found) && !is_whole_root(other)))
            found = *other;
    }
    return found;
}

void graph_find_frames(fpjit_graph *expanded, const fpjit_value *origins, arena *memory)
{
    frame *frames = expanded->frames = ARENA_NEW(memory, frame, expanded->count);
    peeled *links = ARENA_NEW(memory, peeled, origins[expanded->count - 1] + 1);
    for (fpjit_value v = 0; v <= origins[expanded->count - 1]; v++)
        links[v].value = v;
    frames[0] = (frame){.is_one_block = true, .block = one_by_one, one_by_one};
    for (fpjit_value v = 1; v < expanded->count; v++)
        frames[v] = find_frame(expanded, &expanded->nodes[v], origins[v], links);
    for (fpjit_value v = 1; v < expanded->count; v++)
        frames[v] = with_first_root(frames[v], links);
}
