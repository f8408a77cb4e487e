/* A sweep's candidates: the specs that it is given, and every legal combination of its ranges. */
#include "explore/sweep.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_ITEM = 80, MOST_ITEMS = 300, LONGEST_KEYS = 200, MOST_COMBINATIONS = 1000000 };
/* Later axes change faster. */
enum { WIDTH, KIND, EXPONENT, MANTISSA, BIAS, BLOCK, SCALE, RULE, ROTATE, AXES };

typedef struct item {
    char word[LONGEST_ITEM];
    long number;
    bool is_used;
} item;

typedef struct axis {
    const char *name, *given, *usual;
    long least, most;  /* Both 0 if it holds only words. */
    const char *words; /* Those that it takes, between commas; or NULL for any. */
    item *items;
    int count, at;
} axis;

typedef struct lister {
    fpjit_sweep *sweep;
    json_t *known; /* The set of canonical spellings. */
    axis axes[AXES];
    item items[AXES][MOST_ITEMS];
    const char *keys;
    fpjit_error refusals[AXES]; /* The last, of a combination with an item that none has used. */
} lister;

static bool add_item(axis *a, const char *word, long number, fpjit_error *error)
{
    if (a->count == MOST_ITEMS)
        return REFUSE(error, "it has more than %d values", MOST_ITEMS);
    item *added = &a->items[a->count++];
    added->number = number;
    if (word)
        snprintf(added->word, sizeof added->word, "%s", word);
    else
        snprintf(added->word, sizeof added->word, "%ld", number);
    return true;
}

static bool is_listed(const char *words, const char *word)
{
    char wanted[LONGEST_ITEM + 2], all[LONGEST_ITEM];
    snprintf(wanted, sizeof wanted, ",%s,", word);
    snprintf(all, sizeof all, ",%s,", words);
    return strstr(all, wanted) != NULL;
}

/* A range of block lengths or rotations doubles, where any other counts. */
static bool read_item(axis *a, const char *word, bool doubles, fpjit_error *error)
{
    char *end = NULL;
    long first = strtol(word, &end, 10), last = first;
    bool is_number = end != word && a->most;
    if (is_number && strncmp(end, "..", 2) == 0) {
        const char *second = end + 2;
        last = strtol(second, &end, 10);
        if (end == second || *end || last < first)
            return REFUSE(error, "'%s' is not a range; write one like 4..8", word);
    }
    if (!is_number || *end) {
        if (*word && (!a->words || is_listed(a->words, word)))
            return add_item(a, word, 0, error);
        return REFUSE(error, "it takes %s%s%s, not '%s'", a->most ? "numbers and ranges" : "",
                      a->most && a->words && *a->words ? ", and " : "",
                      a->words ? a->words : " with commas between them", word);
    }
    if (first < a->least || last > a->most)
        return REFUSE(error, "it goes from %ld to %ld, unlike '%s'", a->least, a->most, word);
    for (long number = first; number <= last; number = doubles ? 2 * number : number + 1)
        if (!add_item(a, NULL, number, error))
            return false;
    return true;
}

/* Commas in brackets belong to a nested spec. */
static bool read_axis(axis *a, bool doubles, fpjit_error *error)
{
    char word[LONGEST_ITEM];
    size_t length = 0;
    int depth = 0;
    for (const char *at = a->given ? a->given : a->usual;; at++) {
        depth += (*at == '(') - (*at == ')');
        if (!*at || (*at == ',' && depth == 0)) {
            word[length] = '\0';
            length = 0;
            if (!read_item(a, word, doubles, error))
                return false;
            if (!*at)
                return true;
        } else if (length + 1 == sizeof word) {
            return REFUSE(error, "a value has more than %d characters", LONGEST_ITEM - 1);
        } else if (!isspace((unsigned char)*at)) {
            word[length++] = (char)tolower((unsigned char)*at);
        }
    }
}

/* Takes the spec. */
static bool add_candidate(lister *l, fpjit_spec *spec, fpjit_error *error)
{
    fpjit_sweep *s = l->sweep;
    bool is_new = !json_object_get(l->known, fpjit_spec_text(spec));
    bool done = !is_new || s->candidate_count < MOST_CANDIDATES ||
                REFUSE(error, "there are more than %d candidates", MOST_CANDIDATES);
    done = done && (json_object_set_new(l->known, fpjit_spec_text(spec), json_true()) == 0 ||
                    REFUSE_MEMORY(error));
    if (done && is_new)
        s->candidates[s->candidate_count++] = spec;
    else
        fpjit_spec_free(spec);
    return done;
}

static item *current(lister *l, int which)
{
    return &l->axes[which].items[l->axes[which].at];
}

static bool is_current(lister *l, int which, const char *word)
{
    return strcmp(current(l, which)->word, word) == 0;
}

typedef struct spelling {
    char text[AXES * (LONGEST_ITEM + 16) + LONGEST_KEYS + 32];
} spelling;

static void add_key(spelling *s, const char *key, const char *value)
{
    size_t length = strlen(s->text);
    bool nests = *key && strchr(value, ':') && value[0] != '(';
    snprintf(s->text + length, sizeof s->text - length, "%c%s%s%s%s",
             strchr(s->text, ':') ? ',' : ':', key, nests ? "(" : "", value, nests ? ")" : "");
}

/* Returns false if the widths do not add up. */
static bool spell_combination(lister *l, spelling *s)
{
    long bits = current(l, WIDTH)->number, exponent = current(l, EXPONENT)->number;
    long mantissa = current(l, MANTISSA)->number;
    if (!is_current(l, KIND, "float"))
        snprintf(s->text, sizeof s->text, "%s%ld", current(l, KIND)->word, bits);
    else if (1 + exponent + mantissa == bits)
        snprintf(s->text, sizeof s->text, "e%ldm%ld", exponent, mantissa);
    else
        return false;
    if (!is_current(l, BIAS, "default"))
        add_key(s, "bias=", current(l, BIAS)->word);
    if (!is_current(l, BLOCK, "none")) {
        add_key(s, "block=", current(l, BLOCK)->word);
        add_key(s, "scale=", current(l, SCALE)->word);
        if (!is_current(l, RULE, "default"))
            add_key(s, "rule=", current(l, RULE)->word);
        else if (is_current(l, KIND, "uint"))
            add_key(s, "rule=", "minmax");
    }
    if (!is_current(l, ROTATE, "none"))
        add_key(s, "rotate=", current(l, ROTATE)->word);
    if (l->keys && *l->keys)
        add_key(s, "", l->keys);
    return true;
}

/* A scale of one byte with a mantissa spans too little for most weights, as NVFP4 knows. */
static bool add_with_tensor_scale_if_due(lister *l, fpjit_spec *plain, spelling s,
                                         fpjit_error *error)
{
    fpjit_spec_info info = spec_info(plain);
    fpjit_spec *scale = NULL, *richer = NULL;
    fpjit_status status =
        info.scale_bytes == 1 ? fpjit_spec_parse(info.scale, &scale, NULL) : FPJIT_OK;
    if (scale && spec_info(scale).mantissa_bits > 0) {
        add_key(&s, "tensor_scale=", "yes");
        status = fpjit_spec_parse(s.text, &richer, NULL);
    }
    fpjit_spec_free(scale);
    if (!richer && status != FPJIT_ERROR_MEMORY)
        return add_candidate(l, plain, error);
    fpjit_spec_free(plain);
    return richer ? add_candidate(l, richer, error) : REFUSE_MEMORY(error);
}

static bool try_combination(lister *l, fpjit_error *error)
{
    spelling s;
    if (!spell_combination(l, &s))
        return true;
    fpjit_spec *spec = NULL;
    fpjit_error refusal;
    if (fpjit_spec_parse(s.text, &spec, &refusal) == FPJIT_ERROR_MEMORY)
        return REFUSE_MEMORY(error);
    bool is_float = is_current(l, KIND, "float"), is_scaled = !is_current(l, BLOCK, "none");
    for (int i = 0; i < AXES; i++) {
        if ((!is_float && (i == EXPONENT || i == MANTISSA)) ||
            (!is_scaled && (i == SCALE || i == RULE)))
            continue;
        if (!spec && !current(l, i)->is_used)
            l->refusals[i] = refusal;
        current(l, i)->is_used |= spec != NULL;
    }
    return !spec || add_with_tensor_scale_if_due(l, spec, s, error);
}

/* An integer has no split, so it is tried only with the first. */
static bool next_combination(lister *l)
{
    for (int i = AXES - 1; i >= 0; i--) {
        bool is_idle = (i == EXPONENT || i == MANTISSA) && !is_current(l, KIND, "float");
        if (!is_idle && ++l->axes[i].at < l->axes[i].count)
            return true;
        l->axes[i].at = 0;
    }
    return false;
}

/* A value that no candidate has is most likely a typo. Widths may simply not add up. */
static bool check_all_used(const lister *l, size_t added, fpjit_error *error)
{
    const axis *kinds = &l->axes[KIND];
    bool has_floats = false;
    for (int i = 0; i < kinds->count; i++)
        has_floats = has_floats || strcmp(kinds->items[i].word, "float") == 0;
    if (!has_floats && (l->axes[EXPONENT].given || l->axes[MANTISSA].given))
        return REFUSE(error,
                      "only floats have an exponent and a mantissa, and the kinds have none");
    for (int i = AXES - 1; i > MANTISSA; i--) {
        const axis *a = &l->axes[i];
        for (const item *it = a->items; a->given && it < a->items + a->count; it++)
            if (!it->is_used && (added || l->refusals[i].status))
                return REFUSE(error, "no candidate has the %s '%s': %.330s", a->name, it->word,
                              l->refusals[i].status ? l->refusals[i].message : "none has a block");
    }
    return added || REFUSE(error, "the ranges give no candidate: %.400s",
                           l->refusals[WIDTH].status
                               ? l->refusals[WIDTH].message
                               : "a float's bits are 1 + its exponent's + its mantissa's");
}

static bool add_combinations(lister *l, fpjit_error *error)
{
    double combinations = 1;
    for (int i = 0; i < AXES; i++) {
        if (!read_axis(&l->axes[i], i == BLOCK || i == ROTATE, error))
            return REFUSE_IN(error, "%s", l->axes[i].name);
        combinations *= i == MANTISSA ? 1 : l->axes[i].count;
    }
    if (combinations > (double)MOST_COMBINATIONS)
        return REFUSE(error, "the ranges have more than %d combinations", MOST_COMBINATIONS);
    if (l->keys && strlen(l->keys) > LONGEST_KEYS)
        return REFUSE(error, "the keys have more than %d characters", LONGEST_KEYS);
    do {
        if (!try_combination(l, error))
            return false;
    } while (next_combination(l));
    size_t used = 0;
    for (int i = 0; i < l->axes[WIDTH].count; i++)
        used += l->axes[WIDTH].items[i].is_used;
    return check_all_used(l, used, error);
}

static void set_axes(lister *l, const fpjit_sweep_options *o)
{
    bool has_split = o->exponent || o->mantissa;
    const axis axes[AXES] = {
        [WIDTH] = {"bits", o->bits, o->exponent && o->mantissa ? "2..32" : "4..8", 2, 32, ""},
        [KIND] = {"kinds", o->kinds, has_split ? "float" : "float,int", 0, 0, "float,int,uint"},
        [EXPONENT] = {"exponent", o->exponent, has_split ? "1..8" : "2..4", 1, 8, ""},
        [MANTISSA] = {"mantissa", o->mantissa, "0..23", 0, 23, ""},
        [BIAS] = {"bias", o->bias, "default", -300, 300, "default"},
        [BLOCK] = {"block", o->block, "16,32,128", 1, INT32_MAX},
        [SCALE] = {"scale", o->scale, "e8m0,e4m3"},
        [RULE] = {"rule", o->rule, "default"},
        [ROTATE] = {"rotate", o->rotate, "none", 1, INT32_MAX, "none"}};
    for (int i = 0; i < AXES; i++) {
        l->axes[i] = axes[i];
        l->axes[i].items = l->items[i];
    }
    l->keys = o->keys;
}

/* The default ranges have neither tables nor searched scales. */
static const char *const beside_the_ranges[] = {
    "nf4",
    "nf4:block=32,scale=e4m3,tensor_scale=yes,rule=mse",
    "nf4:block=16,scale=e4m3,tensor_scale=yes,rule=mse",
    "iq4_nl",
    "mxfp4:rule=mse",
    "nvfp4:rule=mse",
    "int4:block=32,scale=e4m3,tensor_scale=yes,rule=mse",
    "int5:block=32,scale=e4m3,tensor_scale=yes,rule=mse",
    "int5:block=16,scale=e4m3,tensor_scale=yes,rule=mse",
    "int6:block=32,scale=e4m3,tensor_scale=yes,rule=mse",
    "int8:block=32,scale=e4m3,tensor_scale=yes,rule=mse",
    NULL};

static bool add_listed(lister *l, const char *const *texts, fpjit_error *error)
{
    for (const char *const *text = texts; text && *text; text++) {
        fpjit_spec *spec = NULL;
        if (fpjit_spec_parse(*text, &spec, error) != FPJIT_OK || !add_candidate(l, spec, error))
            return false;
    }
    return true;
}

static bool list_all(lister *l, const fpjit_sweep_options *o, fpjit_error *error)
{
    if (!add_listed(l, o->specs, error))
        return false;
    set_axes(l, o);
    const char *stray = o->keys ? "keys" : NULL;
    for (int i = 0; i < AXES; i++)
        stray = l->axes[i].given ? l->axes[i].name : stray;
    if (l->sweep->candidate_count == 0 || o->bits || o->kinds || o->exponent || o->mantissa)
        return add_combinations(l, error) && (stray || add_listed(l, beside_the_ranges, error));
    return !stray || REFUSE(error,
                            "'%s' does not change the specs that you name; write it into them, or "
                            "add a range of formats with 'bits'",
                            stray);
}

bool sweep_list_candidates(fpjit_sweep *s, const fpjit_sweep_options *options, fpjit_error *error)
{
    lister *l = calloc(1, sizeof *l);
    json_t *known = json_object();
    s->candidates = (fpjit_spec **)calloc(MOST_CANDIDATES, sizeof(fpjit_spec *));
    bool done = (l && known && s->candidates) || REFUSE_MEMORY(error);
    if (done) {
        l->sweep = s;
        l->known = known;
        done = list_all(l, options, error);
    }
    json_decref(known);
    free(l);
    return done;
}
