/* Puts matrices in memory bit by bit, with none of the library's code. */
#include "support/support.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POISON = 0xa5 };

guarded guarded_create(size_t bytes, bool guards_start)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), inner = (bytes + page - 1) / page * page;
    guarded g = {.mapped = inner + 2 * page, .bytes = bytes};
    g.mapping = mmap(NULL, g.mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (g.mapping == MAP_FAILED ||
        (inner && mprotect(g.mapping + page, inner, PROT_READ | PROT_WRITE) != 0))
        abort();
    g.data = g.mapping + page + (guards_start ? 0 : inner - bytes);
    memset(g.data, POISON, bytes);
    return g;
}

void guarded_free(guarded *g)
{
    if (g->mapping)
        munmap(g->mapping, g->mapped);
    g->mapping = NULL;
}

typedef struct plane_geometry {
    extent shape, bit_strides;
    int bits; /* That an entry takes. */
} plane_geometry;

static plane_geometry geometry_of(const fpjit_plane *plane, extent shape, int bits)
{
    if (plane->layout == FPJIT_LAYOUT_STRIDED)
        return (plane_geometry){
            shape, {8 * plane->row_stride, 8 * plane->column_stride}, container_bits(bits)};
    int64_t row_bytes =
        plane->layout == FPJIT_LAYOUT_ROWS ? plane->row_stride : (shape.columns * bits + 7) / 8;
    return (plane_geometry){shape, {8 * row_bytes, bits}, bits};
}

static void roll_strides(dice *d, extent shape, int bits, bool stays_packed, fpjit_plane *plane)
{
    int kind = roll(d, 0, 5);
    if (kind == 3) {
        plane->layout = FPJIT_LAYOUT_ROWS;
        plane->row_stride =
            ((shape.columns * bits + 7) / 8 + roll(d, 0, 40)) * (roll(d, 0, 3) ? 1 : -1);
    } else if (kind > 3 && (!stays_packed || bits == container_bits(bits))) {
        bool by_columns = roll(d, 0, 1);
        int64_t inner = container_bits(bits) / 8 + (roll(d, 0, 2) ? 0 : roll(d, 1, 5));
        extent strides = {inner * extent_flipped(shape, by_columns).columns + roll(d, 0, 9), inner};
        strides = extent_flipped(strides, by_columns);
        plane->layout = FPJIT_LAYOUT_STRIDED;
        plane->row_stride = roll(d, 0, 4) ? strides.rows : -strides.rows;
        plane->column_stride = roll(d, 0, 4) ? strides.columns : -strides.columns;
    }
}

static guarded place_plane(dice *d, extent shape, int bits, bool stays_packed, fpjit_plane *plane)
{
    if (d)
        roll_strides(d, shape, bits, stays_packed, plane);
    plane_geometry g = geometry_of(plane, shape, bits);
    if (shape.rows && shape.columns) {
        int64_t down = (shape.rows - 1) * g.bit_strides.rows,
                along = (shape.columns - 1) * g.bit_strides.columns;
        plane->offset = (size_t)(-min64(down, 0) - min64(along, 0)) / 8;
        plane->bytes = plane->offset + (size_t)(max64(down, 0) + max64(along, 0) + g.bits + 7) / 8;
    }
    guarded memory = guarded_create(plane->bytes, d && roll(d, 0, 4) == 0);
    plane->data = memory.data;
    return memory;
}

static int entry_bits(const spec *type, part which)
{
    int bits = spec_part_format(type, which).bits;
    return which == PART_CODES || type->written ? bits : container_bits(bits);
}

placed place_empty(const spec *type, extent shape, dice *d)
{
    bool transposed = d && roll(d, 0, 3) == 0;
    spec stored = transposed ? spec_transposed(type) : *type;
    shape = extent_flipped(shape, transposed);
    placed p = {.tensor = {.size = sizeof p.tensor,
                           .spec = spec_handle(&stored),
                           .rows = shape.rows,
                           .columns = shape.columns,
                           .transposed = transposed}};
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (spec_has_part(&stored, which))
            p.planes[which] =
                place_plane(d, spec_part_shape(&stored, which, shape), entry_bits(&stored, which),
                            stored.written != NULL, tensor_plane(&p.tensor, which));
    return p;
}

static plane_geometry placed_geometry(fpjit_tensor *t, part which)
{
    const spec *type = &t->spec->value;
    extent shape = spec_part_shape(type, which, (extent){t->rows, t->columns});
    plane_geometry g = geometry_of(tensor_plane(t, which), shape, entry_bits(type, which));
    g.shape = extent_flipped(g.shape, t->transposed);
    g.bit_strides = extent_flipped(g.bit_strides, t->transposed);
    return g;
}

typedef enum transfer { READ, WRITE, ERASE } transfer;

/* ERASE sets the entries' bits to zero, and with them the rest of any byte that they touch. */
static void transfer_plane(const fpjit_plane *plane, plane_geometry g, uint64_t *codes,
                           transfer kind)
{
    uint8_t *bytes = plane->data;
    for (int64_t i = 0; i < g.shape.rows * g.shape.columns; i++) {
        int64_t bit = 8 * (int64_t)plane->offset + i / g.shape.columns * g.bit_strides.rows +
                      i % g.shape.columns * g.bit_strides.columns;
        for (int done = 0; done < g.bits;) {
            uint8_t *byte = &bytes[(bit + done) / 8];
            int skipped = (int)((bit + done) % 8), count = (int)min64(8 - skipped, g.bits - done);
            uint64_t mask = low_bits(count) << skipped;
            if (kind == READ)
                codes[i] |= (*byte & mask) >> skipped << done;
            else if (kind == WRITE)
                *byte = (uint8_t)((*byte & ~mask) | (codes[i] >> done << skipped & mask));
            else
                *byte = 0;
            done += count;
        }
    }
}

static void transfer_tensor(fpjit_tensor t, const matrix *m, transfer kind)
{
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (m->parts[which])
            transfer_plane(tensor_plane(&t, which), placed_geometry(&t, which), m->parts[which],
                           kind);
}

placed place_matrix(const matrix *m, dice *d)
{
    placed p = place_empty(&m->type, m->shape, d);
    transfer_tensor(p.tensor, m, WRITE);
    return p;
}

matrix placed_read(const placed *p)
{
    const fpjit_tensor *t = &p->tensor;
    spec type = t->transposed ? spec_transposed(&t->spec->value) : t->spec->value;
    matrix m = matrix_create(&type, extent_flipped((extent){t->rows, t->columns}, t->transposed));
    transfer_tensor(*t, &m, READ);
    return m;
}

verdict placed_check_gaps(const placed *p)
{
    matrix m = placed_read(p);
    fpjit_tensor clean = p->tensor;
    for (part which = PART_CODES; (int)which < PARTS; which++)
        tensor_plane(&clean, which)->data =
            memset(must_allocate(p->planes[which].bytes, 1), POISON, p->planes[which].bytes);
    transfer_tensor(clean, &m, ERASE);
    transfer_tensor(clean, &m, WRITE);
    bool same = true;
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        const guarded *found = &p->planes[which];
        same = same && (!found->bytes ||
                        memcmp(tensor_plane(&clean, which)->data, found->data, found->bytes) == 0);
        free(tensor_plane(&clean, which)->data);
    }
    matrix_free(&m);
    return same ? NULL : failure("a gap was written, or a row's last bits were not cleared");
}

void placed_free(placed *p)
{
    for (int which = 0; which < PARTS; which++)
        guarded_free(&p->planes[which]);
}
