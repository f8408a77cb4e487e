/* ggml's types, as data, and the shuffle between their blocks and a tensor's planes. */
#include "files/gguf/gguf.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#define HALF(index, at) {.plane = (index), .bits = 16, .offset = (at)}
#define CODES(width, at, apart, ...) {.bits = (width), .offset = (at), .step = (apart), __VA_ARGS__}
/* Eight scales and eight minima in 12 bytes. The last four of each are cut in two. */
#define SIX_BITS(index, at, nibble)                                                      \
    {(index), .bits = 6, .offset = (at), .step = 4, .count = 4},                         \
        {(index), .bits = 4, .offset = 12, .step = 4, .first = 4, 4, .shift = (nibble)}, \
        {(index), .bits = 2, .offset = (at), .step = 4, .lowest = 4, .first = 4, 4, .shift = 6}
#define ORDINARY(type, id, width, ...) {type, id, .values = 1, width, .dtype = (type), __VA_ARGS__}
#define UNREAD(type, id, length, size) {type, id, .values = (length), size}

/* Of types with the same bits, the first is the one to advise. */
static const ggml_type types[] = {
    ORDINARY("F32", 0, 4),
    ORDINARY("F16", 1, 2, .file_type = 1),
    ORDINARY("BF16", 30, 2, .file_type = 32),
    ORDINARY("F64", 28, 8),
    ORDINARY("I8", 24, 1),
    ORDINARY("I16", 25, 2),
    ORDINARY("I32", 26, 4),
    ORDINARY("I64", 27, 8),
    {"Q2_K", 10, .file_type = 10, .values = 256, .bytes = 84, .spec = "q2_k",
     .fields = {CODES(2, 16, 32),
                {1, .bits = 4, .step = 16},
                {2, .bits = 4, .step = 16, .shift = 4},
                HALF(3, 80),
                HALF(4, 82)}},
    {"Q3_K", 11, .file_type = 11, .values = 256, .bytes = 110, .spec = "q3_k",
     .fields = {CODES(2, 32, 32),
                CODES(1, 0, 32, .lowest = 2, .is_offset = true),
                {1, .bits = 4, .offset = 96, .step = 8},
                {1, .bits = 2, .offset = 104, .step = 4, .lowest = 4, .is_offset = true},
                HALF(2, 108)}},
    {"Q4_K", 12, .file_type = 14, .values = 256, .bytes = 144, .spec = "q4_k",
     .fields = {CODES(4, 16, 32), SIX_BITS(1, 4, 0), SIX_BITS(2, 8, 4), HALF(3, 0), HALF(4, 2)}},
    {"Q5_K", 13, .file_type = 16, .values = 256, .bytes = 176, .spec = "q5_k",
     .fields = {CODES(4, 48, 32), CODES(1, 16, 32, .lowest = 4), SIX_BITS(1, 4, 0),
                SIX_BITS(2, 8, 4), HALF(3, 0), HALF(4, 2)}},
    {"Q6_K", 14, .file_type = 18, .values = 256, .bytes = 210, .spec = "q6_k",
     .fields = {CODES(4, 0, 64),
                CODES(2, 128, 32, .lowest = 4, .is_offset = true),
                {1, .bits = 8, .offset = 192},
                HALF(2, 208)}},
    {"IQ4_NL", 20, .file_type = 25, .values = 32, .bytes = 18, .spec = "iq4_nl",
     .fields = {CODES(4, 2, 16), HALF(1, 0)}},
    {"IQ4_XS", 23, .file_type = 30, .values = 256, .bytes = 136, .spec = "iq4_xs",
     .fields = {CODES(4, 8, 16),
                {1, .bits = 4, .offset = 4, .step = 1},
                {1, .bits = 2, .offset = 2, .step = 1, .lowest = 4, .is_offset = true},
                HALF(2, 0)}},
    {"Q4_0", 2, .file_type = 2, .values = 32, .bytes = 18, .spec = "q4_0",
     .signed_twin = "int4:block=32,scale=f16", .fields = {CODES(4, 2, 16), HALF(1, 0)}},
    {"Q4_1", 3, .file_type = 3, .values = 32, .bytes = 20, .spec = "q4_1",
     .fields = {CODES(4, 4, 16), HALF(1, 0), HALF(2, 2)}},
    {"Q5_0", 6, .file_type = 8, .values = 32, .bytes = 22, .spec = "q5_0",
     .signed_twin = "int5:block=32,scale=f16",
     .fields = {CODES(4, 6, 16), CODES(1, 2, 1, .lowest = 4), HALF(1, 0)}},
    {"Q5_1", 7, .file_type = 9, .values = 32, .bytes = 24, .spec = "q5_1",
     .fields = {CODES(4, 8, 16), CODES(1, 4, 1, .lowest = 4), HALF(1, 0), HALF(2, 2)}},
    {"Q8_0", 8, .file_type = 7, .values = 32, .bytes = 34, .spec = "q8_0",
     .signed_twin = "int8:block=32,scale=f16", .fields = {CODES(8, 2, 1), HALF(1, 0)}},
    {"TQ2_0", 35, .file_type = 37, .values = 256, .bytes = 66, .spec = "tq2_0",
     .fields = {CODES(2, 0, 32), HALF(1, 64)}},
    {"MXFP4", 39, .file_type = 38, .values = 32, .bytes = 17, .spec = "mxfp4",
     .fields = {CODES(4, 1, 16), {1, .bits = 8}}},
    UNREAD("Q8_K", 15, 256, 292),
    UNREAD("IQ2_XXS", 16, 256, 66),
    UNREAD("IQ2_XS", 17, 256, 74),
    UNREAD("IQ3_XXS", 18, 256, 98),
    UNREAD("IQ1_S", 19, 256, 50),
    UNREAD("IQ3_S", 21, 256, 110),
    UNREAD("IQ2_S", 22, 256, 82),
    UNREAD("IQ1_M", 29, 256, 56),
    UNREAD("TQ1_0", 34, 256, 54),
    UNREAD("NVFP4", 40, 64, 36),
    UNREAD("Q1_0", 41, 128, 18),
    UNREAD("Q2_0", 42, 64, 18),
    UNREAD("F8_E4M3", 43, 1, 1),
    {NULL},
};

const ggml_type *ggml_type_numbered(uint32_t number)
{
    const ggml_type *type = types;
    while (type->name && type->number != number)
        type++;
    return type->name ? type : NULL;
}

const ggml_type *ggml_type_of(const named_tensor *t)
{
    if (!t->spec && t->storage)
        return t->storage->blocks;
    const dtype *plain = t->spec ? dtype_of_spec(t->spec) : t->dtype;
    for (const ggml_type *type = types; type->name; type++)
        if (plain ? type->dtype && strcmp(type->dtype, plain->name) == 0
                  : tensor_decodes_as(t, type->spec) || tensor_decodes_as(t, type->signed_twin))
            return type;
    return NULL;
}

const char *ggml_nearest(double bits_per_value, int64_t columns)
{
    const char *nearest = "f16";
    double least = fabs(16 - bits_per_value);
    for (const ggml_type *type = types; type->name; type++) {
        double gap = fabs(8.0 * type->bytes / type->values - bits_per_value);
        if (type->spec && columns % type->values == 0 && gap < least) {
            nearest = type->spec;
            least = gap;
        }
    }
    return nearest;
}

/* ---- The shuffle ---- */

typedef struct block_order {
    fpjit_records planes[PART_COUNT];
    size_t plane_count;
    uint16_t origins[8 * FPJIT_MOST_RECORD_BYTES];
} block_order;

static int place_in_block(const ggml_field *f, int entry)
{
    if (f->bits >= 8)
        return 8 * f->offset + entry * f->bits;
    int in_byte = 8 / f->bits;
    int byte = f->offset + entry / (f->step * in_byte) * f->step + entry % f->step;
    return 8 * byte + f->shift + entry / f->step % in_byte * f->bits;
}

static void find_order(const ggml_type *type, const fpjit_tensor *view, bool gathers,
                       block_order *order)
{
    /* A twin's codes are signed even where the type's are not. */
    bool flips =
        !spec_info(view->spec).definition && type->signed_twin && spec_info(view->spec).bits < 8;
    int start = 0;
    for (part p = 0; p < PART_COUNT && part_plane(view, p)->bytes; p++) {
        fpjit_plane_info plane = plane_info(view->spec, p);
        int entries = type->values / (int)plane.block_columns, width = (int)plane.bits;
        for (const ggml_field *f = type->fields; f < type->fields + 10; f++) {
            for (int i = 0; f->plane == (int)p && i < (f->count ? f->count : entries) * f->bits;
                 i++) {
                int entry = i / f->bits, bit = f->lowest + i % f->bits;
                int ours = start + (f->first + entry) * width + bit;
                int theirs = place_in_block(f, entry) + i % f->bits;
                bool inverts = bit == width - 1 && (f->is_offset || (flips && p == PART_CODES));
                order->origins[gathers ? ours : theirs] =
                    (uint16_t)((gathers ? theirs : ours) + (inverts ? FPJIT_INVERTED : 0));
            }
        }
        order->planes[order->plane_count++] =
            (fpjit_records){part_plane(view, p)->data, (size_t)(entries * width / 8)};
        start += entries * width;
    }
}

bool ggml_gather(const tensor_file *file, const named_tensor *t, fpjit_context *context,
                 const fpjit_tensor *to, fpjit_error *error)
{
    /* So many bytes stay in the cache between their reading and their shuffle. */
    enum { PIECE_BYTES = 1 << 19 };
    const ggml_type *type = t->storage->blocks;
    mapping stored = t->storage->planes[0].bytes;
    block_order order = {0};
    find_order(type, to, true, &order);
    size_t piece = PIECE_BYTES - (size_t)(PIECE_BYTES % (64 * type->bytes));
    fpjit_records blocks = {malloc(MIN(piece, stored.bytes) + 1), (size_t)type->bytes};
    fpjit_shuffle shuffle = {sizeof shuffle,    &blocks,      order.planes, 1,
                             order.plane_count, order.origins};
    bool done = blocks.data || REFUSE_MEMORY(error);
    for (size_t at = 0; done && at < stored.bytes; at += piece) {
        size_t bytes = MIN(piece, stored.bytes - at), count = bytes / blocks.record_bytes;
        done = tensor_file_read(file, stored.data + at, bytes, blocks.data, error) &&
               !fpjit_shuffle_bits(context, &shuffle, count, error);
        for (fpjit_records *plane = order.planes; plane < order.planes + order.plane_count; plane++)
            plane->data = (char *)plane->data + count * plane->record_bytes;
    }
    free(blocks.data);
    return done;
}

bool ggml_scatter(const ggml_type *type, const named_tensor *t, fpjit_context *context,
                  uint8_t *blocks, fpjit_error *error)
{
    block_order order = {0};
    find_order(type, &t->view, false, &order);
    fpjit_records target = {blocks, (size_t)type->bytes};
    fpjit_shuffle shuffle = {sizeof shuffle, order.planes, &target, order.plane_count, 1,
                             order.origins};
    size_t count = (size_t)(t->view.rows * t->view.columns / type->values);
    return count == 0 || !fpjit_shuffle_bits(context, &shuffle, count, error);
}
