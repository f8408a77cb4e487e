/* Casts of 2^24 values: beside their memory traffic, and beside the plain cast to e4m3. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 4096, ROUNDS = 21, CHECKED_ROWS = 128, RANDOM_FORMATS = 20 };
static const uint64_t seed = 7;

void cast_call_run(void *argument)
{
    const cast_call *c = argument;
    fpjit_cast_options options = {.size = sizeof options, .seed = &seed};
    fpjit_error error;
    insist_ok(fpjit_quantize(c->context, c->from, c->to, &options, &error), &error);
}

static matrix first_rows(const fpjit_tensor *t, int64_t rows)
{
    placed slice = {.tensor = *t};
    slice.tensor.rows = rows;
    return placed_read(&slice);
}

void cast_call_check(cast_call *c, const char *label)
{
    const spec *type = &c->to->spec->value;
    int64_t rows = CHECKED_ROWS;
    for (part which = PART_CODES; (int)which < PARTS; which++)
        rows = spec_has_part(type, which) && spec_part_block(type, which).rows == FPJIT_WHOLE
                   ? SIDE
                   : rows;
    cast_call_run(c);
    matrix source = first_rows(c->from, rows), actual = first_rows(c->to, rows);
    double *values = matrix_values(&source, false);
    matrix expected = matrix_quantize(values, source.shape, type, seed);
    insist(matrix_compare(&actual, &expected), label);
    free(values);
    matrix_free(&source);
    matrix_free(&actual);
    matrix_free(&expected);
}

static void beside_traffic(cast_call c, int threads, const char *label, double target)
{
    /* While one pool's worker still spins, the next pool's would be woken on a busy core. */
    double rest = threads > 1 ? 0.001 : 0;
    traffic loops[TRAFFIC_VARIANTS];
    contender contenders[1 + TRAFFIC_VARIANTS] = {{cast_call_run, &c, rest}};
    for (int i = 0; i < TRAFFIC_VARIANTS; i++) {
        loops[i] = (traffic){c.from, c.to, threads, i & 1, i & 2};
        contenders[1 + i] = (contender){traffic_run, &loops[i], rest};
    }
    race(contenders, 1 + TRAFFIC_VARIANTS, ROUNDS);
    cast_call_check(&c, label);
    double fastest = INFINITY;
    for (int i = 0; i < TRAFFIC_VARIANTS; i++)
        fastest = fmin(fastest, contenders[1 + i].median_seconds);
    print_ratio(label, threads, contenders[0].median_seconds, fastest, target);
}

/* The source and the plain cast's result, made only if a selected row needs them. */
typedef struct common {
    fpjit_context *context;
    fpjit_tensor x, plain;
} common;

static const fpjit_tensor *source_of(common *all)
{
    if (!all->x.spec) {
        all->x = random_tensor(all->context, "f32", SIDE, SIDE);
        all->plain = blank_tensor("e4m3", SIDE, SIDE);
    }
    return &all->x;
}

static void race_plain(common *all, const char *from, const char *written, contender pair[2])
{
    cast_call plain = {all->context, source_of(all), &all->plain};
    fpjit_tensor x = blank_tensor(from, SIDE, SIDE);
    cast_call_run(&(cast_call){all->context, plain.from, &x});
    fpjit_tensor q = blank_tensor(written, SIDE, SIDE);
    cast_call c = {all->context, &x, &q};
    pair[0] = (contender){cast_call_run, &c};
    pair[1] = (contender){cast_call_run, &plain};
    race(pair, 2, ROUNDS);
    cast_call_check(&c, written);
    pair[0].argument = pair[1].argument = NULL;
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
}

static void bench_other_casts(common *all, int threads)
{
    static const char *const others[][2] = {{"f32", "e4m3:round=away"},
                                            {"f32", "e4m3:round=half-up"},
                                            {"f32", "e4m3:round=zero"},
                                            {"f32", "e4m3:round=up"},
                                            {"f32", "e4m3:round=down"},
                                            {"f32", "e4m3:round=odd"},
                                            {"f32", "e4m3:round=stochastic"},
                                            {"f32", "mxfp4:rule=ceil"},
                                            {"f32", "mxfp4:rule=even"},
                                            {"f32", "mxfp8:rule=fit"},
                                            {"f32", "uint4:block=32,rule=minmax"},
                                            {"f32", "uint8:block=row,rule=minmax"},
                                            {"f32", "e2m1:block=16,scale=e4m3"},
                                            {"f32", "nvfp4"},
                                            {"f32", "nf4"},
                                            {"f32", "int8:block=row"},
                                            {"f32", "e4m3:block=128x128"},
                                            {"f32", "e4m3:block=32x1,scale=e8m0"},
                                            {"f32", "e4m3:block=tensor"},
                                            {"bf16", "e4m3"},
                                            {"bf16", "mxfp4"}};
    print_heading("Other casts", "e4m3 ms", true);
    contender pair[2];
    char label[300];
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        snprintf(label, sizeof label, "cast %s to %s", others[i][0], others[i][1]);
        if (!is_selected(label))
            continue;
        race_plain(all, others[i][0], others[i][1], pair);
        print_ratio(label, threads, pair[0].median_seconds, pair[1].median_seconds, 0.4);
    }

    dice d = {2026};
    double ours = 0, theirs = 1;
    for (int i = 0; i < RANDOM_FORMATS && is_selected("cast, slowest of 20"); i++) {
        spec type = roll_format(&d, (format_wish){3, 8, ROUND_EVEN, -1, false, false});
        race_plain(all, "f32", spec_spell(&type).text, pair);
        if (pair[0].median_seconds / pair[1].median_seconds <= ours / theirs)
            continue;
        ours = pair[0].median_seconds;
        theirs = pair[1].median_seconds;
        snprintf(label, sizeof label, "cast, slowest of 20: %s", spec_spell(&type).text);
    }
    if (ours > 0)
        print_ratio(label, threads, ours, theirs, 0.6);
}

void bench_casts(int threads)
{
    static const char *const specs[] = {"e4m3", "e5m2", "e2m1", "mxfp8", "mxfp8_e5m2", "mxfp4"};
    common all = {must_create_context(NULL, threads)};
    fpjit_tensor y = blank_tensor("f32", SIDE, SIDE);
    print_heading("Casts of 2^24 values", "traffic ms", true);
    for (size_t i = 0; i < 2 * COUNT_OF(specs); i++) {
        const char *written = specs[i % COUNT_OF(specs)];
        bool decodes = i >= COUNT_OF(specs);
        char label[100];
        snprintf(label, sizeof label, "%s %s", decodes ? "decode" : "encode", written);
        if (!is_selected(label))
            continue;
        fpjit_tensor q = blank_tensor(written, SIDE, SIDE);
        cast_call encode = {all.context, source_of(&all), &q}, decode = {all.context, &q, &y};
        cast_call_run(&encode);
        beside_traffic(decodes ? decode : encode, threads, label,
                       decodes         ? 0.85
                       : q.scales.data ? 0.7
                                       : 0.75);
        fpjit_tensor_free(&q);
    }
    bench_other_casts(&all, threads);
    fpjit_tensor_free(&all.plain);
    fpjit_tensor_free(&all.x);
    fpjit_tensor_free(&y);
    fpjit_context_free(all.context);
}
