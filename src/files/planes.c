/* Between a stored plane and a dense one. Each clause of a plane's rule is a step, and kernels take
 * those that touch every code. */
#include "files/storage.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

/* Matrices, one below the other. */
typedef struct sheet {
    uint8_t *data;
    int64_t matrices, rows, columns, row_bytes;
    int bits;
} sheet;

/* A plane on its way. It owns `memory`, which may be the sheet's. */
typedef struct journey {
    sheet now;
    void *memory;
    fpjit_context *context;
    fpjit_error *error;
} journey;

static sheet sheet_of(int64_t matrices, int64_t rows, int64_t columns, int bits, int word_bits)
{
    int64_t words = (columns * bits + word_bits - 1) / word_bits;
    return (sheet){NULL, matrices, rows, columns, words * word_bits / 8, bits};
}

static size_t sheet_bytes(sheet s)
{
    return (size_t)(s.matrices * s.rows * s.row_bytes);
}

static bool allocate(journey *j, sheet *s)
{
    s->data = calloc(sheet_bytes(*s) + 1, 1);
    return s->data || REFUSE_MEMORY(j->error);
}

static bool arrive(journey *j, sheet next, bool done)
{
    free(j->memory);
    j->memory = next.data;
    j->now = next;
    return done;
}

static sheet streams_of(const stored_plane *stored)
{
    part_grid g = stored->grid;
    if (stored->rule.is_flat)
        return sheet_of(1, 1, stored->matrices * g.rows * g.columns, g.bits, stored->word_bits);
    return stored->rule.runs_down
               ? sheet_of(stored->matrices, g.columns, g.rows, g.bits, stored->word_bits)
               : sheet_of(stored->matrices, g.rows, g.columns, g.bits, stored->word_bits);
}

void stored_sides(const stored_plane *stored, int64_t *rows, int64_t *columns)
{
    sheet s = streams_of(stored);
    int64_t words = 8 * s.row_bytes / stored->word_bits;
    *rows = stored->rule.has_turned_words ? words : s.rows;
    *columns = stored->rule.has_turned_words ? s.rows : words;
}

/* ---- The steps ---- */

static fpjit_tensor matrix_of(sheet s, int64_t first, int64_t count)
{
    fpjit_plane codes = {s.data + first * s.rows * s.row_bytes,
                         (size_t)(count * s.rows * s.row_bytes), 0, FPJIT_LAYOUT_ROWS, s.row_bytes};
    return (fpjit_tensor){sizeof(fpjit_tensor), NULL, count * s.rows, s.columns, codes};
}

/* Gives each entry another width, as the value of an expression in %x. */
static bool recode(journey *j, const char *value, int bits, int word_bits, bool turns)
{
    sheet from = j->now;
    sheet to = turns ? sheet_of(from.matrices, from.columns, from.rows, bits, word_bits)
                     : sheet_of(from.matrices, from.rows, from.columns, bits, word_bits);
    if (!turns && strcmp(value, "%x") == 0 && bits == from.bits && to.row_bytes == from.row_bytes)
        return true;
    char text[160];
    snprintf(text, sizeof text, "%%x = input %sint%d; %%y = cast(%s, %sint%d); output %%y",
             from.bits < 32 ? "u" : "", from.bits, value, bits < 32 ? "u" : "", bits);
    bool done = allocate(j, &to);
    int64_t together = turns ? 1 : from.matrices;
    for (int64_t m = 0; done && m < from.matrices; m += together) {
        fpjit_tensor x = matrix_of(from, m, together), y = matrix_of(to, m, together);
        x.transposed = turns;
        done = run_program(j->context, text, &x, 1, &y, NULL, j->error);
    }
    return arrive(j, to, done);
}

/* Transposes a matrix of words of these sides, which then holds `result`. */
static bool turn_words(journey *j, int64_t rows, int64_t columns, int word_bits, sheet result)
{
    uint8_t *data = j->now.data;
    j->now = sheet_of(result.matrices, rows, columns, word_bits, word_bits);
    j->now.data = data;
    bool done = recode(j, "%x", word_bits, word_bits, true);
    result.data = j->now.data;
    j->now = result;
    return done;
}

static bool reorder(journey *j, const char *order)
{
    sheet to = j->now;
    uint16_t origins[64];
    int bits = (int)strlen(order) * to.bits;
    assert(bits >= 8 && "an order covers whole bytes");
    for (int i = 0; i < bits; i++)
        origins[i] = (uint16_t)((order[i / to.bits] - '0') * to.bits + i % to.bits);
    bool done = allocate(j, &to);
    fpjit_records source = {j->now.data, (size_t)bits / 8}, target = {to.data, (size_t)bits / 8};
    fpjit_shuffle shuffle = {sizeof shuffle, &source, &target, 1, 1, origins};
    return arrive(j, to,
                  done && !fpjit_shuffle_bits(j->context, &shuffle,
                                              sheet_bytes(to) / source.record_bytes, j->error));
}

static bool retile(journey *j, const stored_plane *stored, bool into_tiles)
{
    sheet to = j->now;
    if (!allocate(j, &to))
        return false;
    int64_t high = stored->tile_rows, wide = stored->tile_bytes;
    for (int64_t row = 0; row < to.matrices * to.rows; row++) {
        int64_t tiled = row / high * high * to.row_bytes + row % high * wide;
        for (int64_t at = row * to.row_bytes; at < (row + 1) * to.row_bytes;
             at += wide, tiled += high * wide)
            memcpy(to.data + (into_tiles ? tiled : at), j->now.data + (into_tiles ? at : tiled),
                   (size_t)wide);
    }
    return arrive(j, to, true);
}

/* One was taken from whole words at once, so a zero point of 0 has borrowed from its neighbour. */
static void add_ones(sheet s)
{
    uint32_t ones = UINT32_MAX / ((1U << s.bits) - 1);
    for (uint8_t *at = s.data; at < s.data + sheet_bytes(s); at += sizeof ones) {
        uint32_t word = 0;
        memcpy(&word, at, sizeof word);
        word += ones;
        memcpy(at, &word, sizeof word);
    }
}

static bool cut_into_rows(journey *j, const stored_plane *stored)
{
    if (stored->grid.columns * j->now.bits % 8 && !recode(j, "%x", 8, 8, false))
        return false;
    uint8_t *data = j->now.data;
    j->now = sheet_of(stored->matrices, stored->grid.rows, stored->grid.columns, j->now.bits, 8);
    j->now.data = data;
    return true;
}

static bool multiply_out(journey *j, const tensor_file *file, const second_level *second)
{
    int64_t runs = (int64_t)(second->factors.bytes / sizeof(float));
    sheet to = sheet_of(j->now.matrices, j->now.rows, j->now.columns, 32, 8);
    /* The last run may be short, so these have room for all of it. */
    size_t count = (size_t)(runs * second->run);
    uint8_t *inputs = calloc(second->factors.bytes + count, 1);
    float *values = calloc(count, sizeof *values);
    to.data = (uint8_t *)values;
    char *text = NULL;
    if (asprintf(&text,
                 "%%s = input %s; %%t = input f32; %%p = parameter; %%y = %%s %c %%t + %%p; "
                 "output %%y",
                 second->codes, second->divides ? '/' : '*') < 0)
        text = NULL;
    bool done = (inputs && to.data && text) || REFUSE_MEMORY(j->error);
    if (done) {
        memcpy(inputs + second->factors.bytes, j->now.data, sheet_bytes(j->now));
        fpjit_tensor x[] = {matrix_at(inputs + second->factors.bytes, runs, second->run, 8),
                            matrix_at(inputs, runs, 1, 32)};
        fpjit_tensor y = matrix_at(to.data, runs, second->run, 32);
        done =
            tensor_file_read(file, second->factors.data, second->factors.bytes, inputs, j->error) &&
            run_program(j->context, text, x, 2, &y, &second->offset, j->error);
    }
    free(inputs);
    free(text);
    return arrive(j, to, done);
}

static int64_t blocks_in(int64_t length, int64_t block)
{
    return (length - 1) / block + 1;
}

static bool repeats_entries(const tensor_storage *s, const stored_plane *stored)
{
    return s->block_rows && (s->groups.data || s->block_columns < stored->block_columns ||
                             s->block_rows < stored->block_rows);
}

static bool check_groups(const int32_t *groups, int64_t count, int64_t limit, fpjit_error *error)
{
    for (int64_t i = 0; i < count; i++)
        if (groups[i] < 0 || groups[i] >= limit)
            return REFUSE_AS(error, FPJIT_ERROR_FILE,
                             "column %" PRId64 " is in group %d, but there are %" PRId64, i,
                             groups[i], limit);
    return true;
}

/* Gives each of the spec's blocks the entry of the stored block that it lies in. */
static bool repeat_entries(journey *j, const tensor_file *file, const tensor_storage *s,
                           const stored_plane *stored)
{
    sheet from = j->now, to = sheet_of(s->matrices, blocks_in(s->rows, s->block_rows),
                                       blocks_in(s->columns, s->block_columns), from.bits, 8);
    int32_t *groups = malloc(s->groups.bytes + 1);
    bool done = (groups || REFUSE_MEMORY(j->error)) && allocate(j, &to) &&
                tensor_file_read(file, s->groups.data, s->groups.bytes, groups, j->error) &&
                (!s->groups.data || check_groups(groups, s->columns, from.columns, j->error));
    size_t size = (size_t)from.bits / 8;
    uint8_t *at = to.data;
    for (int64_t i = 0; done && i < to.matrices * to.rows; i++) {
        int64_t matrix = i / to.rows % from.matrices, row = i % to.rows * s->block_rows;
        int64_t first = (matrix * from.rows + row / stored->block_rows) * from.columns;
        for (int64_t k = 0; k < to.columns; k++, at += size) {
            int64_t column = k * s->block_columns;
            int64_t entry = s->groups.data ? first + groups[column]
                            : stored->rule.is_flat
                                ? (i * s->columns + column) / stored->block_columns
                                : first + column / stored->block_columns;
            memcpy(at, from.data + (size_t)entry * size, size);
        }
    }
    free(groups);
    return arrive(j, to, done);
}

/* ---- The two ways ---- */

static bool is_grid(part p)
{
    return p == PART_SCALES || p == PART_ZEROS;
}

static bool flips(const named_tensor *t, part p)
{
    return t->storage->planes[p].rule.is_offset && spec_info(t->spec).is_signed;
}

bool plane_lies_dense(const named_tensor *t, part p)
{
    const tensor_storage *s = t->storage;
    const stored_plane *stored = &s->planes[p];
    const plane_rule *rule = &stored->rule;
    return !s->blocks && !s->is_turned && !rule->order && !rule->runs_down &&
           !rule->has_turned_words && !stored->tile_rows && !flips(t, p) &&
           !(is_grid(p) && (repeats_entries(s, stored) || s->second.run)) &&
           stored->bytes.bytes == part_plane(&t->view, p)->bytes;
}

static bool unpack(journey *j, const stored_plane *stored, int bits, bool is_flipped)
{
    const plane_rule *rule = &stored->rule;
    int64_t rows = 0, columns = 0;
    stored_sides(stored, &rows, &columns);
    if ((stored->tile_rows && !retile(j, stored, false)) ||
        (rule->has_turned_words && !turn_words(j, rows, columns, stored->word_bits, j->now)) ||
        (rule->order && !reorder(j, rule->order)) || (rule->is_flat && !cut_into_rows(j, stored)))
        return false;
    char value[40] = "%x";
    if (is_flipped)
        snprintf(value, sizeof value, "%%x ^ %d", 1 << (bits - 1));
    if (rule->is_less_one && 32 % j->now.bits == 0)
        add_ones(j->now);
    else if (rule->is_less_one)
        snprintf(value, sizeof value, "(%%x + 1) & %d", (1 << j->now.bits) - 1);
    return recode(j, value, bits, 8, rule->runs_down);
}

bool plane_gather(const tensor_file *file, const named_tensor *t, part p, fpjit_context *context,
                  uint8_t *to, fpjit_error *error)
{
    const tensor_storage *s = t->storage;
    const stored_plane *stored = &s->planes[p];
    if (plane_lies_dense(t, p))
        return tensor_file_read(file, stored->bytes.data, stored->bytes.bytes, to, error);
    bool has_second = p == PART_SCALES && s->second.run;
    int bits = part_grid_of(t, p).bits;
    journey j = {streams_of(stored), .context = context, error};
    bool done = allocate(&j, &j.now);
    j.memory = j.now.data;
    done = done &&
           tensor_file_read(file, stored->bytes.data, stored->bytes.bytes, j.now.data, error) &&
           unpack(&j, stored, has_second ? stored->grid.bits : bits, flips(t, p)) &&
           (!has_second || multiply_out(&j, file, &s->second)) &&
           (!is_grid(p) || !repeats_entries(s, stored) || repeat_entries(&j, file, s, stored)) &&
           (!s->is_turned || recode(&j, "%x", bits, 8, true));
    if (done && sheet_bytes(j.now) != part_plane(&t->view, p)->bytes)
        done = REFUSE_AS(error, FPJIT_ERROR_UNSUPPORTED,
                         "its blocks run on from one expert to the next, and cannot be turned");
    if (done)
        memcpy(to, j.now.data, sheet_bytes(j.now));
    free(j.memory);
    return done;
}

bool plane_scatter(const stored_plane *stored, const uint8_t *from, int bits, bool is_signed,
                   fpjit_context *context, fpjit_error *error)
{
    const plane_rule *rule = &stored->rule;
    journey j = {sheet_of(1, stored->grid.rows, stored->grid.columns, bits, 8), NULL, context,
                 error};
    j.now.data = (uint8_t *)from;
    char value[40] = "%x";
    int narrow = stored->grid.bits;
    if (rule->is_offset && is_signed)
        snprintf(value, sizeof value, "(%%x ^ %d) & %d", 1 << (narrow - 1), (1 << narrow) - 1);
    bool done = recode(&j, value, narrow, stored->word_bits, rule->runs_down) &&
                (!rule->has_turned_words ||
                 turn_words(&j, j.now.rows, 8 * j.now.row_bytes / stored->word_bits,
                            stored->word_bits, j.now)) &&
                (!stored->tile_rows || retile(&j, stored, true));
    if (done)
        memcpy(stored->bytes.data, j.now.data, stored->bytes.bytes);
    free(j.memory);
    return done;
}
