/* Written formats, each beside the built-in spec that is nearest in its codes and its blocks. */
#include "product.h"

#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 4096, ROUNDS = 7, COMPILES = 5, LONGEST_FILE = 4096 };

typedef struct pairing {
    const char *name, *built_in;
    bool has_short_encoder; /* Of up to two trials. The others have no target for encoding. */
} pairing;

static const pairing pairings[] = {
    {"pick4", "e2m1:block=16,scale=bf16", true},
    {"if4", "nvfp4", true},
    {"hif4", "e1m2:block=16,scale=e4m3", true},
    {"mx6", "int5:block=16,scale=e8m0", true},
    {"q4_0", "int4:block=32,scale=f16", true},
    {"q4_k", "uint4:block=32,scale=f16,rule=minmax"},
    {"lut_b", "table:values=(-1,-0.625,-0.34375,-0.109375,0.109375,0.34375,0.625,1),block=8x64"}};

/* pick4 does not ship, so it comes from its file, as a user's format would. */
static const char *text_of(const pairing *p)
{
    static char source[LONGEST_FILE];
    if (strcmp(p->name, "pick4") != 0)
        return p->name;
    FILE *file = fopen(PICK4_PATH, "r");
    size_t length = file ? fread(source, 1, sizeof source - 1, file) : 0;
    if (file)
        fclose(file);
    insist(length ? NULL : "cannot be read", PICK4_PATH);
    return fpjit_spec_text(spec_named(source));
}

static void race_casts(fpjit_context *context, const pairing *p, bool decodes, const char *label,
                       int threads)
{
    fpjit_tensor x = random_tensor(context, "f32", SIDE, SIDE), y = blank_tensor("f32", SIDE, SIDE);
    fpjit_tensor q[2] = {blank_tensor(text_of(p), SIDE, SIDE),
                         blank_tensor(p->built_in, SIDE, SIDE)};
    cast_call casts[2];
    contender pair[2];
    for (int i = 0; i < 2; i++) {
        cast_call_run(&(cast_call){context, &x, &q[i]});
        casts[i] = (cast_call){context, decodes ? &q[i] : &x, decodes ? &y : &q[i]};
        pair[i] = (contender){cast_call_run, &casts[i]};
    }
    race(pair, 2, ROUNDS);
    if (decodes || p->has_short_encoder)
        cast_call_check(&casts[0], label);
    print_ratio(label, threads, pair[0].median_seconds, pair[1].median_seconds,
                decodes                ? 0.7
                : p->has_short_encoder ? 0.3
                                       : 0);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&y);
    fpjit_tensor_free(&q[0]);
    fpjit_tensor_free(&q[1]);
}

typedef struct product_row {
    const char *title, *quantized_a;
    product_size size;
    bool prepacks;
    double target;
} product_row;

static void race_products(fpjit_context *context, const pairing *p, const product_row *row,
                          const char *label, int threads)
{
    product plain[2], used[2];
    product_entry entries[2];
    contender pair[2];
    for (int i = 0; i < 2; i++) {
        char b[LONGEST_FILE];
        snprintf(b, sizeof b, "%s.T", i ? p->built_in : text_of(p));
        product_size size = row->size;
        size.is_cold = size.is_cold && !row->prepacks;
        plain[i] = product_create(context, &(product_kind){"f32", b, row->quantized_a}, size);
        used[i] = row->prepacks ? product_prepack(&plain[i], true) : plain[i];
        entries[i] = product_prepare(&used[i], NULL);
        pair[i] = (contender){product_run, &entries[i]};
    }
    race(pair, 2, ROUNDS);
    product_check(&plain[0], &used[0].c, label);
    print_ratio(label, threads, pair[0].median_seconds / used[0].b.count,
                pair[1].median_seconds / used[1].b.count, row->target);
    for (int i = 0; i < 2; i++) {
        fpjit_kernel_free(entries[i].kernel);
        if (row->prepacks)
            product_free_prepacked(&used[i]);
        product_free(&plain[i]);
    }
}

void bench_written(int threads)
{
    static const product_row rows[] = {
        {"M=1", NULL, {1, SIDE, SIDE, true}, false, 0.5},
        {"M=1, prepacked", NULL, {1, SIDE, SIDE, true}, true, 0.5},
        {"M=1, prepacked, A as int8", "int8:block=32", {1, SIDE, SIDE, true}, true, 0.5},
        {"2048^3", NULL, {2048, 2048, 2048}, false, 0.9}};
    fpjit_context *context = must_create_context(NULL, threads);
    print_heading("Written formats", "built-in", true);
    for (const pairing *p = pairings; p < pairings + COUNT_OF(pairings); p++) {
        for (size_t i = 0; i < 2 + COUNT_OF(rows); i++) {
            char label[100];
            snprintf(label, sizeof label, "written %s: %s", p->name,
                     i == 0   ? "encode"
                     : i == 1 ? "decode"
                              : rows[i - 2].title);
            if (is_selected(label) && i < 2)
                race_casts(context, p, i == 1, label, threads);
            else if (is_selected(label))
                race_products(context, p, &rows[i - 2], label, threads);
        }
    }
    fpjit_context_free(context);
}

void bench_written_compiles(void)
{
    static const char *const programs[][2] = {
        {"encoder", "%x = input f32\n%q = cast %x to it\noutput %q"},
        {"decoder", "%q = input it\n%y = cast %q to f32\noutput %y"},
        {"GEMM", "%a = input f32\n%b = input it\n%c = gemm %a, %b.T\noutput %c"}};
    for (const pairing *p = pairings; p < pairings + COUNT_OF(pairings); p++) {
        for (size_t i = !p->has_short_encoder; i < COUNT_OF(programs); i++) {
            char label[100], program[LONGEST_FILE];
            const char *source = text_of(p);
            snprintf(label, sizeof label, "written %s: compile the %s", p->name, programs[i][0]);
            snprintf(program, sizeof program, "%s\ntype it = %s\n%s",
                     source == p->name ? "" : source, p->name, programs[i][1]);
            bench_prepare(label, program, NULL, COMPILES, i == 2 ? 0.3 : 0.1);
        }
    }
}
