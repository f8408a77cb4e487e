/* What each tensor is to its model. A file does not say, so this reads names and shapes, and the
 * config beside the file where those leave a doubt. */
#include "files/roles.h"

#include "files/names.h"

#include <ctype.h>

enum { LONGEST_PART = 96, WIDEST_KERNEL = 11, WIDEST_LINE_KERNEL = 128 };

typedef struct model_facts {
    const tensor_file *file;
    model_config config;
    bool names_its_weights; /* With `weight` or `kernel`, so that other matrices are none. */
    bool has_numbered_layers, has_matrices;
    bool has_conv1d; /* GPT-2's linear layer, which has a row for each input. */
} model_facts;

typedef struct parsed_name {
    const char *whole, *leaf;
    char module[LONGEST_PART]; /* The last part before the leaf that names one. */
    size_t parent_length;      /* Of all before the module. */
    bool is_in_numbered_layer; /* Some part before the module ends in a number. */
} parsed_name;

/* An index into a list, or the layer that one of peft's adapters wraps. */
static bool names_no_module(const char *word, size_t length)
{
    static const char wrapped[] = "base_layer";
    return strspn(word, "0123456789") >= length ||
           (length == sizeof wrapped - 1 && strncmp(word, wrapped, length) == 0);
}

static parsed_name parse_name(const char *name)
{
    parsed_name p = {name, leaf_of(name)};
    const char *start = p.leaf, *end = start;
    while (start > name && names_no_module(start, (size_t)(end - start))) {
        end = start - 1;
        start = part_before(name, end);
    }
    snprintf(p.module, sizeof p.module, "%.*s", (int)(end - start), start);
    p.parent_length = (size_t)(start - name);
    for (const char *at = name; at + 1 < start; at++)
        p.is_in_numbered_layer |= isdigit((unsigned char)*at) && parts_names(at[1]);
    return p;
}

static const named_tensor *sibling(const model_facts *m, const parsed_name *p, const char *leaf)
{
    return tensor_file_find_in(m->file, p->whole, (size_t)(p->leaf - p->whole), leaf);
}

/* The odd ones are those of weight norm, spectral norm, fused attention and recurrent layers. */
static bool is_named_as_weight(const char *leaf)
{
    return is_any(leaf,
                  WORDS("weight", "kernel", "weight_v", "original", "original1", "weight_orig")) ||
           path_ends_in(leaf, "proj_weight") || has_any(leaf, WORDS("weight_ih", "weight_hh"));
}

static bool is_among_experts(const char *name)
{
    return has_any(name, WORDS("expert", "moe", "switch_mlp"));
}

/* ---- Layers ---- */

static bool is_named_as_conv1d(const parsed_name *p)
{
    return is_any(p->module, WORDS("c_attn", "q_attn", "c_fc", "c_proj"));
}

static bool uses_conv1d(const model_config *config)
{
    return is_any(config->type, WORDS("gpt2", "openai-gpt", "imagegpt", "decision_transformer"));
}

bool is_conv1d(const model_config *config, const char *name)
{
    parsed_name p = parse_name(name);
    return uses_conv1d(config) && is_named_as_conv1d(&p);
}

/* A bias has an entry for each output. It stays in its layer if the weight is parametrized. */
static bool bias_fits_second_axis(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    const char *moved = strstr(p->whole, "parametrizations.");
    size_t length = (size_t)((moved ? moved : p->leaf) - p->whole);
    const named_tensor *bias = tensor_file_find_in(m->file, p->whole, length, "bias");
    return bias && bias->shape.rank == 1 && bias->shape.sizes[0] == t->shape.sizes[1] &&
           bias->shape.sizes[0] != t->shape.sizes[0];
}

/* Only the pair shows which way fused experts lie: the first has twice the second's width. */
static bool are_experts_transposed(const model_facts *m, const parsed_name *p)
{
    const named_tensor *up = sibling(m, p, "gate_up_proj"), *down = sibling(m, p, "down_proj");
    if (!up || !down || up->shape.rank != 3 || down->shape.rank != 3)
        return is_any(m->config.type, WORDS("gpt_oss", "llama4", "llama4_text", "aria"));
    return up->shape.sizes[1] == down->shape.sizes[2];
}

static fpjit_layer layer_of(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    const shape *s = &t->shape;
    if (s->rank < 2)
        return FPJIT_LAYER_OTHER;
    if (strcmp(p->leaf, "kernel") == 0)
        return FPJIT_LAYER_TRANSPOSED;
    if (s->rank == 2) {
        return (m->has_conv1d && is_named_as_conv1d(p)) ||
                       (is_named_as_weight(p->leaf) && bias_fits_second_axis(m, t, p))
                   ? FPJIT_LAYER_TRANSPOSED
                   : FPJIT_LAYER_LINEAR;
    }
    bool is_stack = s->sizes[2] > WIDEST_LINE_KERNEL && !strcasestr(p->whole, "conv");
    if (s->rank == 3 && (is_stack || is_among_experts(p->whole)))
        return are_experts_transposed(m, p) ? FPJIT_LAYER_TRANSPOSED : FPJIT_LAYER_LINEAR;
    if (is_named_as_weight(p->leaf))
        return bias_fits_second_axis(m, t, p) ? FPJIT_LAYER_TRANSPOSED_CONVOLUTION
                                              : FPJIT_LAYER_CONVOLUTION;
    bool has_kernel = s->rank >= 4 && s->sizes[s->rank - 1] <= WIDEST_KERNEL;
    return has_kernel || strcasestr(p->leaf, "conv") ? FPJIT_LAYER_CONVOLUTION : FPJIT_LAYER_LINEAR;
}

/* ---- Roles ---- */

static int long_axes(const shape *s)
{
    int count = 0;
    for (int i = 0; i < s->rank; i++)
        count += s->sizes[i] > 1;
    return count;
}

static bool spans_vocabulary(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    return !p->is_in_numbered_layer && t->shape.rank == 2 &&
           (double)t->shape.sizes[0] == m->config.vocabulary;
}

static bool is_head(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    if (p->is_in_numbered_layer)
        return false;
    if (has_any(p->whole, WORDS("lm_head", "classifier", "cls.predictions", "qa_outputs")) ||
        is_any(p->module, WORDS("score", "embed_out", "unembed", "output_layer", "lm_loss")))
        return true;
    if (spans_vocabulary(m, t, p) && sibling(m, p, "bias"))
        return true;
    /* These name a head only at the end of a deep model. */
    return m->has_numbered_layers &&
           is_any(p->module, WORDS("fc", "head", "output", "proj_out", "output_projection"));
}

static bool is_embedding(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    if (strcasestr(p->leaf, "emb"))
        return true;
    if (t->shape.rank != 2 || sibling(m, p, "bias"))
        return false;
    return (strcasestr(p->module, "emb") && !strcasestr(p->module, "proj")) ||
           is_any(p->module, WORDS("wte", "wpe", "shared")) ||
           strcasestr(p->whole, "attention_bias") || spans_vocabulary(m, t, p);
}

/* Elsewhere, `gate` is half of a gated MLP. */
static bool is_router(const model_facts *m, const parsed_name *p)
{
    if (strcasestr(p->whole, "router") || strcasecmp(p->module, "wg") == 0)
        return true;
    return strcasecmp(p->module, "gate") == 0 && !strcasestr(p->whole, "expert") &&
           (m->file->is_one_shard || is_among_experts(p->whole) ||
            names_starting_with(m->file->by_name, p->whole, p->parent_length, "expert").count);
}

/* Scales beside a weight of wide floats mean that it was rounded already. */
static bool has_companions(const model_facts *m, const named_tensor *t)
{
    size_t length = strlen(t->name);
    return names_starting_with(m->file->by_name, t->name, length, ".").count ||
           names_starting_with(m->file->by_name, t->name, length, "_scale").count;
}

static fpjit_role role_by_name(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    if (has_any(p->whole, WORDS("lora_", ".lora.", "adapter")))
        return FPJIT_ROLE_ADAPTER;
    if (strcasecmp(p->leaf, "bias") == 0 || strcasestr(p->leaf, "mask"))
        return FPJIT_ROLE_MASK;
    if (is_head(m, t, p))
        return FPJIT_ROLE_HEAD;
    if (t->layer == FPJIT_LAYER_UNKNOWN && is_embedding(m, t, p))
        return FPJIT_ROLE_EMBEDDING;
    if (is_router(m, p))
        return FPJIT_ROLE_ROUTER;
    if (t->layer != FPJIT_LAYER_UNKNOWN)
        return FPJIT_ROLE_WEIGHT;
    if (has_any(p->module, WORDS("norm", "centroid", "codebook")) ||
        has_any(p->leaf, WORDS("norm", "running_", "bias", "scale")))
        return FPJIT_ROLE_OTHER;
    if (is_named_as_weight(p->leaf))
        return has_companions(m, t) ? FPJIT_ROLE_OTHER : FPJIT_ROLE_WEIGHT;
    return !m->names_its_weights || strcasestr(p->whole, "expert") ? FPJIT_ROLE_WEIGHT
                                                                   : FPJIT_ROLE_OTHER;
}

static fpjit_role role_of(const model_facts *m, const named_tensor *t, const parsed_name *p)
{
    if (t->foreign)
        return FPJIT_ROLE_FOREIGN;
    if (m->file->count == 1 && !m->file->is_one_shard)
        return FPJIT_ROLE_WEIGHT;
    /* Vectors with no matrix among them are no model's, unless their names say so. */
    bool is_model = m->has_matrices || m->names_its_weights || m->file->is_one_shard;
    if (long_axes(&t->shape) < 2)
        return is_model || role_by_name(m, t, p) != FPJIT_ROLE_WEIGHT ? FPJIT_ROLE_VECTOR
                                                                      : FPJIT_ROLE_WEIGHT;
    if (t->layer == FPJIT_LAYER_EMBEDDING || t->layer == FPJIT_LAYER_OTHER)
        return t->layer == FPJIT_LAYER_EMBEDDING ? FPJIT_ROLE_EMBEDDING : FPJIT_ROLE_OTHER;
    return role_by_name(m, t, p);
}

static void learn_from_name(model_facts *m, const char *name)
{
    parsed_name p = parse_name(name);
    m->names_its_weights |= is_named_as_weight(p.leaf);
    m->has_numbered_layers |= p.is_in_numbered_layer;
}

/* The shapes come first: nanoGPT has GPT-2's names on ordinary linear layers. */
static bool finds_conv1d(const model_facts *m)
{
    for (const named_tensor *t = m->file->tensors; t < m->file->tensors + m->file->count; t++) {
        const int64_t *sizes = t->shape.sizes;
        bool widens =
            path_ends_in(t->name, "c_attn.weight") || path_ends_in(t->name, "c_fc.weight");
        if (widens && t->shape.rank == 2 && sizes[0] != sizes[1])
            return sizes[0] < sizes[1];
    }
    return uses_conv1d(&m->config);
}

/* ---- GGUF ---- */

/* llama.cpp computes with some matrices only in f32, and its converter leaves those so. */
static fpjit_role role_in_gguf(const named_tensor *t, bool has_narrow_matrices)
{
    if (t->foreign)
        return FPJIT_ROLE_FOREIGN;
    if (long_axes(&t->shape) < 2)
        return FPJIT_ROLE_VECTOR;
    if (has_any(t->name, WORDS("ffn_gate_inp", "router")))
        return FPJIT_ROLE_ROUTER;
    bool is_wide = t->dtype && t->dtype->bits >= 32;
    if ((is_wide && has_narrow_matrices) || t->shape.rank > 3 || !path_ends_in(t->name, "weight") ||
        has_any(t->name, WORDS("norm", "conv", "pos_embd", "position", "token_types", "rel_",
                               "time_mix_w", "time_mix_lerp", "time_mix_first", "patch_")))
        return FPJIT_ROLE_OTHER;
    if (strstr(t->name, "embd"))
        return FPJIT_ROLE_EMBEDDING;
    return strcmp(t->name, "output.weight") == 0 || strncmp(t->name, "cls", 3) == 0
               ? FPJIT_ROLE_HEAD
               : FPJIT_ROLE_WEIGHT;
}

/* Every matrix there has a row for each output. */
static void assign_in_gguf(tensor_file *file)
{
    bool has_narrow_matrices = false;
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++)
        has_narrow_matrices |= long_axes(&t->shape) >= 2 && (!t->dtype || t->dtype->bits < 32);
    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        t->role = role_in_gguf(t, has_narrow_matrices);
        t->layer = t->role == FPJIT_ROLE_WEIGHT || t->role == FPJIT_ROLE_HEAD ? FPJIT_LAYER_LINEAR
                                                                              : FPJIT_LAYER_OTHER;
    }
}

bool roles_assign(tensor_file *file, fpjit_error *error)
{
    if (tensor_file_is_gguf(file)) {
        assign_in_gguf(file);
        return true;
    }
    model_facts m = {file};
    if (file->path && (file->count > 1 || file->is_one_shard) &&
        !model_config_read(file, &m.config, error))
        return false;
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        learn_from_name(&m, t->name);
        m.has_matrices |= long_axes(&t->shape) >= 2;
    }
    json_t *homes = json_object_get(file->shard_index, "weight_map");
    for (void *at = json_object_iter(homes); at; at = json_object_iter_next(homes, at))
        learn_from_name(&m, json_object_iter_key(at));
    m.has_conv1d = finds_conv1d(&m);

    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        parsed_name p = parse_name(t->name);
        t->role = role_of(&m, t, &p);
        if (t->layer == FPJIT_LAYER_UNKNOWN)
            t->layer = t->role == FPJIT_ROLE_EMBEDDING || t->role == FPJIT_ROLE_MASK
                           ? FPJIT_LAYER_OTHER
                           : layer_of(&m, t, &p);
    }
    return true;
}
