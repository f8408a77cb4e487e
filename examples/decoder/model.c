/* Reads a checkpoint's folder or a GGUF file, rounds its weights, and prepacks them. */
#include "model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* As transformers has them, and as GGUF does. */
static const char *const names[KINDS][2] = {
    {"model.layers.%d.input_layernorm.weight", "blk.%d.attn_norm.weight"},
    {"model.layers.%d.self_attn.q_proj.weight", "blk.%d.attn_q.weight"},
    {"model.layers.%d.self_attn.k_proj.weight", "blk.%d.attn_k.weight"},
    {"model.layers.%d.self_attn.v_proj.weight", "blk.%d.attn_v.weight"},
    {"model.layers.%d.self_attn.o_proj.weight", "blk.%d.attn_output.weight"},
    {"model.layers.%d.post_attention_layernorm.weight", "blk.%d.ffn_norm.weight"},
    {"model.layers.%d.mlp.gate_proj.weight", "blk.%d.ffn_gate.weight"},
    {"model.layers.%d.mlp.up_proj.weight", "blk.%d.ffn_up.weight"},
    {"model.layers.%d.mlp.down_proj.weight", "blk.%d.ffn_down.weight"},
    {"model.embed_tokens.weight", "token_embd.weight"},
    {"model.norm.weight", "output_norm.weight"},
    {"lm_head.weight", "output.weight"},
    {"", "rope_freqs.weight"}};

static const char *setting(const model *m, const char *name, const char *in_gguf, const char *usual)
{
    const char *text = fpjit_file_setting(m->file, m->is_gguf ? in_gguf : name);
    if (!text && !usual)
        fail("the model has no setting '%s'", m->is_gguf ? in_gguf : name);
    return text ? text : usual;
}

static int64_t size(const model *m, const char *name, const char *in_gguf, int64_t usual)
{
    int64_t found = strtoll(setting(m, name, in_gguf, usual ? "0" : NULL), NULL, 10);
    if (found < !usual || found > INT32_MAX)
        fail("the model's %s cannot be %lld", name, (long long)found);
    return found ? found : usual;
}

/* transformers has kept these in three places. */
static const char *rope_setting(const model *m, const char *name, const char *in_gguf,
                                const char *usual)
{
    char old[80], new[80];
    snprintf(old, sizeof old, "rope_scaling.%s", name);
    snprintf(new, sizeof new, "rope_parameters.%s", name);
    return setting(m, new, "", setting(m, old, "", setting(m, name, in_gguf, usual)));
}

static double rope_number(const model *m, const char *name)
{
    return strtod(rope_setting(m, name, "", "nan"), NULL);
}

static void read_settings(model *m)
{
    const char *type = setting(m, "model_type", "general.architecture", NULL);
    if (strcmp(type, "llama") != 0 && strcmp(type, "mistral") != 0)
        fail("this decoder runs llama and mistral, not %s", type);
    if (strcmp(setting(m, "hidden_act", "", "silu"), "silu") != 0)
        fail("this decoder's activation function is silu");
    m->layers = size(m, "num_hidden_layers", "llama.block_count", 0);
    m->width = size(m, "hidden_size", "llama.embedding_length", 0);
    m->heads = size(m, "num_attention_heads", "llama.attention.head_count", 0);
    m->kv_heads = size(m, "num_key_value_heads", "llama.attention.head_count_kv", m->heads);
    m->head_size = size(m, "head_dim", "llama.attention.key_length", m->width / m->heads);
    m->longest_context = size(m, "sliding_window", "llama.attention.sliding_window", INT32_MAX);
    m->epsilon =
        strtod(setting(m, "rms_norm_eps", "llama.attention.layer_norm_rms_epsilon", NULL), NULL);
    if (m->heads % m->kv_heads != 0 || m->head_size % 2 != 0 || m->head_size > 512)
        fail("the model's heads have sizes that this decoder cannot take");
}

static void find_frequencies(model *m)
{
    const char *type = rope_setting(m, "rope_type", "llama.rope.scaling.type",
                                    setting(m, "rope_scaling.type", "", "default"));
    float base = strtof(rope_setting(m, "rope_theta", "llama.rope.freq_base", "10000"), NULL);
    const float *divisors = m->weights[0][ROPE_DIVISORS].codes.data;
    if (divisors && m->weights[0][ROPE_DIVISORS].columns != m->head_size / 2)
        fail("the model's rope_freqs do not fit its heads");
    for (int i = 0; i < m->head_size / 2; i++) {
        double f = 1 / powf(base, 2 * (float)i / (float)m->head_size);
        if (strcmp(type, "llama3") == 0) {
            double turns = f * rope_number(m, "original_max_position_embeddings") / (2 * M_PI);
            double low = rope_number(m, "low_freq_factor"),
                   high = rope_number(m, "high_freq_factor");
            double kept = fmin(fmax((turns - low) / (high - low), 0), 1);
            f *= kept + (1 - kept) / rope_number(m, "factor");
        } else if (strcmp(type, "default") != 0 && strcmp(type, "none") != 0) {
            fail("this decoder has no rotary embedding of the type %s", type);
        }
        m->frequencies[i] = (float)(divisors ? f / divisors[i] : f);
    }
}

/* Its number is the layer's times KINDS, plus its kind. */
static int find_place(const model *m, const char *name)
{
    char wanted[80];
    int layer = (int)strtol(name + strcspn(name, "0123456789"), NULL, 10);
    for (int kind = 0; kind < KINDS && layer < m->layers; kind++) {
        snprintf(wanted, sizeof wanted, names[kind][m->is_gguf], layer);
        if (strcmp(name, wanted) == 0)
            return layer * KINDS + kind;
    }
    fail("this decoder has no use for the tensor '%s'", name);
}

/* One task for each tensor. They run on fpjit's threads, and call it from there. */
static void load_tensor(void *argument, int64_t index, int thread)
{
    (void)thread;
    model *m = argument;
    fpjit_file_entry entry = {sizeof entry};
    CHECK(fpjit_file_peek(m->file, (size_t)index, &entry, &error));
    int place = find_place(m, entry.name), kind = place % KINDS;
    fpjit_tensor w = *entry.tensor, *kept = &m->weights[place / KINDS][kind];

    /* Our own files are used where they lie. Other tools' codes must first be put in order. */
    if (!w.codes.data) {
        w = allocate(w.spec, w.rows, w.columns);
        CHECK(fpjit_file_copy(m->file, (size_t)index, &w, &error));
    }
    const fpjit_spec *wanted = entry.rank == 1 ? spec_named("f32")
                               : kind > DOWN   ? m->head_spec
                                               : m->layer_spec;
    if (wanted && strcmp(fpjit_spec_text(wanted), fpjit_spec_text(w.spec)) != 0) {
        fpjit_tensor rounded = allocate(wanted, w.rows, w.columns);
        fpjit_cast_options options = {sizeof options, .seed = &(uint64_t){(uint64_t)place}};
        CHECK(fpjit_quantize(m->context, &w, &rounded, &options, &error));
        fpjit_tensor_free(&w);
        w = rounded;
    }
    if (entry.rank == 1) {
        *kept = w;
        return;
    }

    /* fpjit_prepack takes B, which is K x N. Turned back, the view is what programs call %w. */
    fpjit_prepacked *prepacked = NULL;
    w.transposed = true;
    CHECK(fpjit_prepack(m->context, &w, NULL, &prepacked, &error));
    CHECK(fpjit_prepacked_tensor(prepacked, kept, sizeof *kept, &error));
    kept->transposed = false;
    fpjit_tensor_free(&w);
}

void model_load(model *m, const char *path)
{
    fpjit_open_options options = {sizeof options, .context = m->context};
    fpjit_file_info info = {sizeof info};
    CHECK(fpjit_file_open(path, &options, &m->file, &error));
    CHECK(fpjit_file_describe(m->file, &info, &error));
    m->is_gguf = info.layout && strcmp(info.layout, "gguf") == 0;
    read_settings(m);
    m->weights = calloc((size_t)m->layers, sizeof *m->weights);
    if (!m->weights)
        fail("out of memory");
    CHECK(fpjit_run_tasks(m->context, (int64_t)info.entry_count, load_tensor, m, &error));

    if (!m->weights[0][HEAD].spec &&
        (m->is_gguf || strcmp(setting(m, "tie_word_embeddings", "", ""), "true") == 0))
        m->weights[0][HEAD] = m->weights[0][EMBEDDING];
    for (int layer = 0; layer < m->layers; layer++) {
        for (int kind = 0; kind <= (layer ? DOWN : HEAD); kind++) {
            char name[80];
            snprintf(name, sizeof name, names[kind][m->is_gguf], layer);
            if (!m->weights[layer][kind].spec)
                fail("the model lacks the tensor '%s'", name);
        }
    }
    find_frequencies(m);
}
