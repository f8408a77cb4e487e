/* The model's arithmetic is five programs. `run` declares their inputs, with whatever specs the
 * tensors have, and casts each result to the spec of its tensor. */
#include "decoder.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define NORMALIZE(x)                              \
    "%a = cast(" x " / sqrt(block_sum(" x " * " x \
    ", row) / %width + %epsilon) * %gain, activation)\n"

/* The three products share one pass over %a. */
static const char project[] = NORMALIZE("%x") "%q = gemm(%a, %wq.T)\n"
                                              "%k = gemm(%a, %wk.T)\n"
                                              "%v = gemm(%a, %wv.T)\n";

/* Each value turns with a partner, which lies a fixed distance ahead of it or behind. */
static const char rotate[] = "%y = %x * %cos + select(%is_first, -%ahead, %behind) * %sin\n";

static const char attend[] = "%all = gemm(%q, %k.T) * %attention_scale\n"
                             "%scores = select(index(%all, row) <= %position, %all, -3e38)\n"
                             "%e = exp(%scores - block_max(%scores, row))\n"
                             "%y = gemm(%e, %v) / block_sum(%e, row)\n";

static const char finish[] = "%h = gemm cast(%attended, activation), %wo.T, c=%x\n" NORMALIZE(
    "%h") "%g = gemm(%a, %wg.T)\n"
          "%m = cast(%g / (1 + exp(-%g)) * gemm(%a, %wu.T), activation)\n"
          "%y = gemm %m, %wd.T, c=%h\n";

static const char predict[] = NORMALIZE("%x") "%y = gemm(%a, %w.T)\n";

enum {
    PROJECT,
    ROTATE_Q,
    ROTATE_K,
    ATTEND,
    FINISH,
    PREDICT,
    STEPS,
    MOST_PORTS = 8,
    ATTENDING_TOKENS = 64
};

struct decoder {
    const model *m;
    const fpjit_spec *activations, *rounded_alone;
    int64_t length, capacity, most_tokens;
    fpjit_tensor x, qk, q, attended, cos, sin, is_first, position; /* With a row for each token. */
    fpjit_tensor (*caches)[2];
    int32_t *kv_head_of;
    fpjit_kernel *(*kernels)[STEPS][2]; /* For each layer; for one token, and for many. */
    bool is_preparing;
    fpjit_arguments arguments;
};

/* ---- Running a program ---- */

typedef struct port {
    const char *name;
    fpjit_tensor tensor;
    fpjit_window window;
    bool is_column; /* It has one entry for each row of the others. */
} port;

static void declare_type(FILE *text, const char *name, const fpjit_spec *spec)
{
    fpjit_spec_info info = {sizeof info};
    CHECK(fpjit_spec_describe(spec, &info, &error));
    fprintf(text, "%s\ntype %s = %s\n", info.definition ? info.definition : "", name,
            fpjit_spec_name(spec));
}

static fpjit_graph *parse(const decoder *d, const char *program, const port *ports,
                          const fpjit_arguments *a)
{
    char *source = NULL;
    size_t length = 0;
    FILE *text = open_memstream(&source, &length);
    fprintf(text, "%%width = %d\n%%epsilon = %.9g\n%%attention_scale = %.9g\n", (int)d->m->width,
            d->m->epsilon, 1 / sqrt((double)d->m->head_size));
    declare_type(text, "activation", d->activations);
    for (size_t i = 0; i < a->input_count + a->output_count; i++) {
        fputs(i == a->input_count ? program : "", text);
        declare_type(text, ports[i].name, ports[i].tensor.spec);
        if (i < a->input_count)
            fprintf(text, "%%%1$s = input %1$s%2$s\n", ports[i].name,
                    ports[i].is_column ? " per row" : "");
        else
            fprintf(text, "%%to_%1$s = cast(%%%1$s, %1$s)\noutput %%to_%1$s\n", ports[i].name);
    }
    fclose(text);
    fpjit_graph *graph = NULL;
    CHECK(fpjit_graph_parse(source, length, &graph, &error));
    free(source);
    return graph;
}

/* The last ports are the outputs. The very tensors that a kernel will run on serve as its examples,
 * so it is prepared for their layouts, prepacked or not, and tuned for their shapes. */
static void run(decoder *d, fpjit_kernel **kernel, const char *program, int64_t members,
                const port *ports, size_t inputs, size_t outputs)
{
    fpjit_tensor tensors[MOST_PORTS];
    fpjit_window windows[MOST_PORTS];
    for (size_t i = 0; i < inputs + outputs; i++) {
        tensors[i] = ports[i].tensor;
        windows[i] = ports[i].window;
    }
    fpjit_batch batch = {sizeof batch, members, windows, windows + inputs};
    fpjit_arguments a = d->arguments;
    a.inputs = tensors, a.input_count = inputs;
    a.outputs = tensors + inputs, a.output_count = outputs;
    a.batch = members ? &batch : NULL;
    if (!d->is_preparing) {
        CHECK(fpjit_run(*kernel, &a, &error));
        return;
    }
    fpjit_graph *graph = parse(d, program, ports, &a);
    fpjit_prepare_options options = {sizeof options, {FPJIT_CPU}, a.inputs,        a.outputs,
                                     inputs,         outputs,     .batch = a.batch};
    CHECK(fpjit_prepare(d->m->context, graph, &options, kernel, &error));
    CHECK(fpjit_kernel_workspace(*kernel, &a, &a.workspace_bytes, &error));
    if (a.workspace_bytes > d->arguments.workspace_bytes)
        d->arguments.workspace_bytes = a.workspace_bytes;
    fpjit_graph_free(graph);
}

static fpjit_tensor slice(fpjit_tensor t, int64_t first_row, int64_t rows, int64_t first_column,
                          int64_t columns)
{
    CHECK(fpjit_tensor_slice(&t, first_row, rows, first_column, columns, &t, sizeof t, &error));
    return t;
}

static fpjit_tensor rows(fpjit_tensor t, int64_t first, int64_t count)
{
    return slice(t, first, count, 0, t.columns);
}

/* ---- The model ---- */

/* GGUF stores partners side by side, and transformers half a head apart. */
static int64_t partner_distance(const model *m)
{
    return m->is_gguf ? 1 : m->head_size / 2;
}

static void set_positions(const decoder *d, int64_t count)
{
    int64_t size = d->m->head_size, distance = partner_distance(d->m);
    for (int64_t row = 0; row < count; row++) {
        float position = ((float *)d->position.codes.data)[row] = (float)(d->length + row);
        float *cosines = (float *)d->cos.codes.data + row * d->cos.columns;
        float *sines = (float *)d->sin.codes.data + row * d->sin.columns;
        for (int64_t i = 0; i < size; i++) {
            float angle =
                position * d->m->frequencies[i / (2 * distance) * distance + i % distance];
            cosines[i] = cosf(angle);
            sines[i] = sinf(angle);
        }
        for (int64_t i = size; i < d->cos.columns; i++) {
            cosines[i] = cosines[i - size];
            sines[i] = sines[i - size];
        }
    }
}

/* The partners are views of the same buffer, moved to either side. */
static void run_rotation(decoder *d, fpjit_kernel **kernels, int64_t first, fpjit_tensor y)
{
    int64_t count = y.rows, columns = y.columns, distance = partner_distance(d->m);
    run(d, &kernels[count > 1], rotate, 0,
        (port[]){{"x", slice(d->qk, 0, count, first, columns)},
                 {"ahead", slice(d->qk, 0, count, first + distance, columns)},
                 {"behind", slice(d->qk, 0, count, first - distance, columns)},
                 {"cos", slice(d->cos, 0, count, 0, columns)},
                 {"sin", slice(d->sin, 0, count, 0, columns)},
                 {"is_first", slice(d->is_first, 0, 1, 0, columns)},
                 {"y", y}},
        6, 1);
}

/* A batch with a member for each head. Indexes let several heads share keys and values. A few
 * tokens at a time spares most of the scores that would be masked. */
static void run_attention(decoder *d, fpjit_kernel **kernels, const fpjit_tensor *cache,
                          int64_t count)
{
    int64_t size = d->m->head_size, group = d->m->heads / d->m->kv_heads;
    for (int64_t done = 0, some = 0; done < count; done += some) {
        some = count - done < ATTENDING_TOKENS ? count - done : ATTENDING_TOKENS;
        fpjit_tensor q = rows(d->q, done, some), y = rows(d->attended, done, some);
        fpjit_tensor position = rows(d->position, done, some);
        fpjit_window own = {.columns = size, .column_step = size};
        fpjit_window shared = {d->length + done + some, size, .column_step = size,
                               .indexes = d->kv_head_of};
        /* For one token, the heads that share can be the rows of one member. */
        if (some == 1) {
            q.rows = y.rows = d->m->heads;
            q.columns = y.columns = size;
            own = (fpjit_window){.rows = group, .row_step = group};
            shared.indexes = NULL;
            position.rows = group;
            position.codes.layout = FPJIT_LAYOUT_ROWS; /* With a stride of 0. */
        }
        run(d, &kernels[some > 1], attend, some == 1 ? d->m->kv_heads : d->m->heads,
            (port[]){{"q", q, own},
                     {"k", cache[0], shared},
                     {"v", cache[1], shared},
                     {"position", position, .is_column = true},
                     {"y", y, own}},
            4, 1);
    }
}

static void run_layer(decoder *d, int64_t layer, int64_t count)
{
    const fpjit_tensor *w = d->m->weights[layer], *cache = d->caches[layer];
    fpjit_kernel *(*kernels)[2] = d->kernels[layer];
    int64_t size = d->m->head_size, first_key = size + d->q.columns;
    fpjit_tensor x = rows(d->x, 0, count), q = rows(d->q, 0, count),
                 attended = rows(d->attended, 0, count);
    fpjit_tensor added[] = {rows(cache[0], d->length, count), rows(cache[1], d->length, count)};

    run(d, &kernels[PROJECT][count > 1], project, 0,
        (port[]){{"x", x},
                 {"gain", w[ATTENTION_NORM]},
                 {"wq", w[QUERY]},
                 {"wk", w[KEY]},
                 {"wv", w[VALUE]},
                 {"q", slice(d->qk, 0, count, size, q.columns)},
                 {"k", slice(d->qk, 0, count, first_key, cache->columns)},
                 {"v", added[1]}},
        5, 3);
    run_rotation(d, kernels[ROTATE_Q], size, q);
    run_rotation(d, kernels[ROTATE_K], first_key, added[0]);
    for (int i = 0; i < 2 && d->rounded_alone; i++)
        CHECK(fpjit_simulate(d->m->context, &added[i], d->rounded_alone, &added[i],
                             &(fpjit_cast_options){sizeof(fpjit_cast_options), d->arguments.seed},
                             &error));

    run_attention(d, kernels[ATTEND], cache, count);

    run(d, &kernels[FINISH][count > 1], finish, 0,
        (port[]){{"x", x},
                 {"attended", attended},
                 {"wo", w[OUT]},
                 {"gain", w[MLP_NORM]},
                 {"wg", w[GATE]},
                 {"wu", w[UP]},
                 {"wd", w[DOWN]},
                 {"y", x}},
        7, 1);
}

static void run_model(decoder *d, const int32_t *tokens, int64_t count, fpjit_tensor logits)
{
    const fpjit_tensor *w = d->m->weights[0], x = rows(d->x, 0, count);
    d->arguments.seed = &(uint64_t){(uint64_t)d->length};
    CHECK(fpjit_gather(d->m->context, &w[EMBEDDING], tokens, &x, NULL, &error));
    set_positions(d, count);
    for (int64_t layer = 0; layer < d->m->layers; layer++)
        run_layer(d, layer, count);
    if (logits.rows > 0)
        run(d, &d->kernels[0][PREDICT][logits.rows > 1], predict, 0,
            (port[]){{"x", rows(x, count - logits.rows, logits.rows)},
                     {"gain", w[FINAL_NORM]},
                     {"w", w[HEAD]},
                     {"y", logits}},
            3, 1);
}

void decoder_feed(decoder *d, const int32_t *tokens, int64_t count, const fpjit_tensor *logits)
{
    for (int64_t done = 0, first_wanted = count - logits->rows; done < count;) {
        int64_t some = count - done < d->most_tokens ? count - done : d->most_tokens;
        int64_t first = done > first_wanted ? done - first_wanted : 0,
                end = done + some - first_wanted;
        run_model(d, tokens + done, some, rows(*logits, first, end > 0 ? end - first : 0));
        d->length += some;
        done += some;
    }
}

/* ---- Setting up ---- */

/* Whether a token would round otherwise in the company of others. */
static bool mixes_rows(const fpjit_spec *spec)
{
    fpjit_spec_info info = {sizeof info};
    CHECK(fpjit_spec_describe(spec, &info, &error));
    return info.block_rows > 1 || info.encoded_rows > 1 || info.rotate_rows > 1 ||
           info.has_tensor_scale || info.is_stochastic;
}

static void *zeros(int64_t count, size_t size)
{
    void *memory = calloc((size_t)count, size);
    if (!memory)
        fail("out of memory");
    return memory;
}

decoder *decoder_create(const model *m, const fpjit_spec *activations, const fpjit_spec *cache,
                        int64_t capacity)
{
    const fpjit_spec *f32 = spec_named("f32");
    int64_t queries = m->heads * m->head_size, keys = m->kv_heads * m->head_size;
    /* Such a spec gets each token alone. A cache cannot grow in it, and so keeps the values. */
    int64_t most = mixes_rows(activations) || mixes_rows(cache) ? 1
                   : capacity < MOST_TOKENS                     ? capacity
                                                                : MOST_TOKENS;
    decoder *d = zeros(1, sizeof *d);
    *d = (decoder){m,
                   activations,
                   mixes_rows(cache) ? cache : NULL,
                   0,
                   capacity,
                   most,
                   .x = allocate(f32, most, m->width),
                   .qk = allocate(f32, most, queries + keys + 2 * m->head_size),
                   .q = allocate(f32, most, queries),
                   .attended = allocate(f32, most, queries),
                   .cos = allocate(f32, most, queries),
                   .sin = allocate(f32, most, queries),
                   .is_first = allocate(f32, 1, queries),
                   .position = allocate(f32, most, 1),
                   .caches = zeros(m->layers, sizeof *d->caches),
                   .kv_head_of = zeros(m->heads, sizeof *d->kv_head_of),
                   .kernels = zeros(m->layers, sizeof *d->kernels),
                   .arguments.size = sizeof d->arguments};
    for (int64_t i = 0; i < 2 * m->layers; i++)
        d->caches[i / 2][i % 2] = allocate(d->rounded_alone ? f32 : cache, capacity, keys);
    for (int64_t i = 0; i < queries; i++) {
        ((float *)d->is_first.codes.data)[i] = i / partner_distance(m) % 2 ? 0.F : 1.F;
        d->kv_head_of[i / m->head_size] = (int32_t)(i / m->head_size / (m->heads / m->kv_heads));
    }

    /* A workspace for the largest shapes, at the end of the cache, serves all others. */
    static const int32_t tokens[MOST_TOKENS];
    fpjit_tensor logits;
    d->is_preparing = true;
    for (int64_t count = 1; count <= most; count = count < most ? most : count + 1) {
        d->length = capacity - count;
        CHECK(fpjit_tensor_describe(&logits, sizeof logits, f32, count, m->weights[0][HEAD].rows,
                                    &error));
        run_model(d, tokens, count, logits);
    }
    d->is_preparing = false;
    d->length = 0;
    d->arguments.workspace = zeros(1, d->arguments.workspace_bytes);
    return d;
}
