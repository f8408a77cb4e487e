/* Casts of 2^24 values: beside their memory traffic, and beside the plain cast to e4m3. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 4096, ROUNDS = 21, CHECKED_ROWS = 128, RANDOM_FORMATS = 20 };
static const uint64_t seed = 7;

void cast_call_run(void *argument)
{
    const cast_call *c = argument;
    fpjit_cast_options options = {.size = sizeof options, .seed = &seed};
    fpjit_error error;
    insist_ok(c->through ? fpjit_simulate(c->context, c->from, c->through, c->to, &options, &error)
                         : fpjit_quantize(c->context, c->from, c->to, &options, &error),
              &error);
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
    /* Where rows share a scale, the first rows have other codes in a tensor of their own. */
    fpjit_tensor from = *c->from, to = *c->to;
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (spec_has_part(type, which) && spec_part_block(type, which).rows == FPJIT_WHOLE)
            from.rows = to.rows = CHECKED_ROWS;
    cast_call_run(&(cast_call){c->context, &from, &to, c->through});
    matrix source = first_rows(&from, CHECKED_ROWS), actual = first_rows(&to, CHECKED_ROWS);
    double *values = matrix_values(&source, false);
    if (c->through) {
        matrix rounded = matrix_quantize(values, source.shape, &c->through->value, seed);
        free(values);
        values = matrix_values(&rounded, false);
        matrix_free(&rounded);
    }
    matrix expected = matrix_quantize(values, source.shape, type, seed);
    insist(matrix_compare(&actual, &expected), label);
    free(values);
    matrix_free(&source);
    matrix_free(&actual);
    matrix_free(&expected);
}

/* With `floats`, it is also held against a memcpy of those. */
static void beside_traffic(cast_call c, int threads, const char *label, double target,
                           const fpjit_tensor *floats, double memcpy_target)
{
    /* While one pool's worker still spins, the next pool's would be woken on a busy core. */
    double rest = threads > 1 ? 0.003 : 0;
    traffic loops[TRAFFIC_VARIANTS];
    contender contenders[2 + TRAFFIC_VARIANTS] = {{cast_call_run, &c, rest}};
    traffic copy = {floats, c.to, threads};
    contenders[1 + TRAFFIC_VARIANTS] = (contender){memcpy_run, &copy, rest};
    for (int i = 0; i < TRAFFIC_VARIANTS; i++) {
        loops[i] = (traffic){c.from, c.to, threads, i & 1, i & 2};
        contenders[1 + i] = (contender){traffic_run, &loops[i], rest};
    }
    race(contenders, 1 + TRAFFIC_VARIANTS + (floats != NULL), ROUNDS);
    cast_call_check(&c, label);
    double ours = contenders[0].median_seconds;
    print_ratio(label, threads, ours, fastest_of(contenders + 1, TRAFFIC_VARIANTS), target);
    if (floats)
        print_ratio("    beside memcpy", threads, ours,
                    contenders[1 + TRAFFIC_VARIANTS].median_seconds, memcpy_target);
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
    static const struct {
        const char *from, *to;
        double target;
    } others[] = {{"f32", "e4m3:round=away", 0.4},
                  {"f32", "e4m3:round=half-up", 0.4},
                  {"f32", "e4m3:round=zero", 0.4},
                  {"f32", "e4m3:round=up", 0.4},
                  {"f32", "e4m3:round=down", 0.4},
                  {"f32", "e4m3:round=odd", 0.4},
                  {"f32", "e4m3:round=stochastic", 0.4},
                  {"f32", "mxfp4:rule=ceil", 0.4},
                  {"f32", "mxfp4:rule=even", 0.4},
                  {"f32", "mxfp8:rule=fit", 0.4},
                  {"f32", "uint4:block=32,rule=minmax", 0.7},
                  {"f32", "uint8:block=row,rule=minmax", 0.7},
                  {"f32", "e2m1:block=16,scale=e4m3", 0.7},
                  {"f32", "nvfp4", 0.45},
                  {"f32", "nf4", 0.7},
                  {"f32", "int8:block=row", 0.7},
                  {"f32", "e4m3:block=128x128", 0.4},
                  {"f32", "e4m3:block=32x1,scale=e8m0", 0.4},
                  {"f32", "e4m3:block=tensor", 0.4},
                  {"bf16", "e4m3", 0.4},
                  {"bf16", "mxfp4", 0.4}};
    print_heading("Other casts", "e4m3 ms", true);
    contender pair[2];
    char label[300];
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        snprintf(label, sizeof label, "cast %s to %s", others[i].from, others[i].to);
        if (!is_selected(label))
            continue;
        race_plain(all, others[i].from, others[i].to, pair);
        print_ratio(label, threads, pair[0].median_seconds, pair[1].median_seconds,
                    others[i].target);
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
    static const char *const specs[] = {"e4m3", "e5m2", "e2m1", "mxfp8", "mxfp6", "mxfp4"};
    static const char *const verbs[] = {"encode", "decode", "simulate"};
    common all = {must_create_context(NULL, threads)};
    fpjit_tensor y = blank_tensor("f32", SIDE, SIDE);
    print_heading("Casts of 2^24 values", "traffic ms", true);
    for (size_t i = 0; i < COUNT_OF(verbs) * COUNT_OF(specs); i++) {
        const char *written = specs[i % COUNT_OF(specs)];
        size_t verb = i / COUNT_OF(specs);
        char label[100];
        snprintf(label, sizeof label, "%s %s", verbs[verb], written);
        if (!is_selected(label))
            continue;
        fpjit_tensor q = blank_tensor(written, SIDE, SIDE);
        cast_call calls[] = {{all.context, source_of(&all), &q},
                             {all.context, &q, &y},
                             {all.context, &all.x, &y, q.spec}};
        cast_call_run(&calls[0]);
        beside_traffic(calls[verb], threads, label, verb == 2 ? 0 : 0.85, verb ? &all.x : NULL,
                       verb == 1 ? 1.2 : 0.7);
        fpjit_tensor_free(&q);
    }
    bench_other_casts(&all, threads);
    fpjit_tensor_free(&all.plain);
    fpjit_tensor_free(&all.x);
    fpjit_tensor_free(&y);
    fpjit_context_free(all.context);
}
