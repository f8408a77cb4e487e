/* The user's patterns over the rule of roles, and the line that says what the rule kept. */
#include "files/roles.h"

#include <string.h>

static const struct {
    const char *name, *singular, *plural;
} roles[ROLE_COUNT] = {
    [FPJIT_ROLE_WEIGHT] = {"a layer's weight", "weight", "weights"},
    [FPJIT_ROLE_EMBEDDING] = {"an embedding", "embedding", "embeddings"},
    [FPJIT_ROLE_HEAD] = {"part of an output head", "of an output head", "of an output head"},
    [FPJIT_ROLE_ROUTER] = {"a router", "router", "routers"},
    [FPJIT_ROLE_ADAPTER] = {"part of an adapter", "of an adapter", "of adapters"},
    [FPJIT_ROLE_MASK] = {"a mask or a table of biases", "mask", "masks"},
    [FPJIT_ROLE_VECTOR] = {"a vector", "vector", "vectors"},
    [FPJIT_ROLE_FOREIGN] = {"part of a layer that another tool quantized",
                            "quantized by another tool", "quantized by another tool"},
    [FPJIT_ROLE_OTHER] = {"not the weight of a layer", "other", "others"},
};

const char *role_name(fpjit_role role)
{
    return roles[role].name;
}

static bool matches_any(const char *const *patterns, const char *name)
{
    for (; patterns && *patterns; patterns++)
        if (name_matches(*patterns, name))
            return true;
    return false;
}

static bool check_patterns(const char *const *patterns, const tensor_file *file, fpjit_error *error)
{
    for (; patterns && *patterns; patterns++)
        if (!tensor_file_has_match(file, *patterns))
            return REFUSE(error, "the pattern '%.120s' matches no tensor; the first is '%.120s'",
                          *patterns, file->count ? file->tensors[0].name : "");
    return true;
}

bool selection_check(const selection *chosen, const tensor_file *file, fpjit_error *error)
{
    return check_patterns(chosen->only, file, error) && check_patterns(chosen->also, file, error) &&
           check_patterns(chosen->skip, file, error);
}

verdict selection_verdict(const selection *chosen, const named_tensor *t)
{
    if (matches_any(chosen->skip, t->name))
        return KEPT_BY_USER;
    if (matches_any(chosen->also, t->name) || matches_any(chosen->only, t->name))
        return TAKEN;
    if (chosen->only && *chosen->only)
        return KEPT_BY_USER;
    return t->role == FPJIT_ROLE_WEIGHT ? TAKEN : KEPT_BY_RULE;
}

void tally_add(kept_tally *tally, const named_tensor *t, bool is_kept_by_rule)
{
    if (!tensor_is_real(t) && !t->foreign)
        return;
    uint64_t values = (uint64_t)(t->view.rows * t->view.columns);
    tally->all_values += values;
    tally->values += is_kept_by_rule ? values : 0;
    tally->counts[t->role] += is_kept_by_rule;
    tally->count += is_kept_by_rule;
}

static double tally_share(const kept_tally *tally)
{
    return tally->values ? (double)tally->values / (double)tally->all_values : 0;
}

json_t *tally_json(const kept_tally *tally)
{
    return json_pack("{s:I, s:I, s:f}", "tensors", (json_int_t)tally->count, "values",
                     (json_int_t)tally->values, "share", tally_share(tally));
}

kept_line tally_line(const kept_tally *tally)
{
    kept_line line;
    snprintf(line.text, sizeof line.text, "kept %zu tensor%s with %.3g%% of the values",
             tally->count, tally->count == 1 ? "" : "s", 100 * tally_share(tally));
    const char *before = ": ";
    for (int role = 0; role < ROLE_COUNT; role++) {
        size_t count = tally->counts[role], length = strlen(line.text);
        if (count == 0)
            continue;
        snprintf(line.text + length, sizeof line.text - length, "%s%zu %s", before, count,
                 count == 1 ? roles[role].singular : roles[role].plural);
        before = ", ";
    }
    return line;
}
