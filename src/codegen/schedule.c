#include "codegen/schedule.h"

#include "base/numbers.h"
#include "ir/spec_words.h"

#include <stdio.h>

enum { UNHINTED_SIZE = 2048, LONGEST_CHOICE = 32 };

int64_t size_bucket(int64_t size)
{
    int64_t bucket = 1;
    while (bucket < size)
        bucket *= 2;
    return size ? bucket : UNHINTED_SIZE;
}

static int count_knobs(const skeleton *of)
{
    int count = 0;
    while (count < MOST_KNOBS && of->knobs[count].name)
        count++;
    return count;
}

typedef struct choice {
    char word[LONGEST_CHOICE];
} choice;

/* Empty past the last. */
static choice choice_at(const knob *k, int index)
{
    const char *at = k->choices;
    for (; index > 0; index--) {
        at += strcspn(at, " ");
        at += *at == ' ';
    }
    choice found;
    snprintf(found.word, sizeof found.word, "%.*s", (int)strcspn(at, " "), at);
    return found;
}

/* Not set, if the word is no setting of this knob. */
static setting read_setting(const knob *k, const char *word)
{
    for (int i = 0; k->kind == KNOB_WORD && choice_at(k, i).word[0]; i++)
        if (strcmp(choice_at(k, i).word, word) == 0)
            return (setting){i + 1};
    int64_t numbers[2] = {0};
    if (k->kind == KNOB_WORD || !word_matches(word, k->kind == KNOB_PAIR ? "#x#" : "#", numbers) ||
        max64(numbers[0], numbers[1]) > LARGEST_SETTING || (k->kind == KNOB_PAIR && !numbers[1]))
        return (setting){0};
    return (setting){(int)numbers[0], (int)numbers[1]};
}

static void add_to_list(schedule_text *list, const char *word)
{
    size_t used = strlen(list->text);
    snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", word);
}

static fpjit_status read_skeleton(const schedule_space *space, const char *name, gemm_schedule *s,
                                  fpjit_error *error)
{
    schedule_text names = {""};
    for (const skeleton *const *each = space->skeletons; *each; each++) {
        *s = (gemm_schedule){*each};
        if (strcmp((*each)->name, name) == 0)
            return FPJIT_OK;
        add_to_list(&names, (*each)->name);
    }
    return FAIL_ARGUMENT(error, "unknown skeleton '%.40s'; this device has %s", name, names.text);
}

static fpjit_status read_item(char *item, gemm_schedule *s, fpjit_error *error)
{
    char *word = strchr(item, '=');
    if (!word)
        return FAIL_ARGUMENT(error, "expected key=value, not '%.40s'", item);
    *word++ = '\0';
    schedule_text names = {""};
    for (int i = 0; i < count_knobs(s->skeleton); i++) {
        const knob *k = &s->skeleton->knobs[i];
        add_to_list(&names, k->name);
        if (strcmp(k->name, item) != 0)
            continue;
        if (s->settings[i].value)
            return FAIL_ARGUMENT(error, "the key '%s' is given twice", item);
        s->settings[i] = read_setting(k, word);
        if (s->settings[i].value)
            return FPJIT_OK;
        if (k->kind == KNOB_WORD)
            return FAIL_ARGUMENT(error, "%s must be one of: %s; not '%.40s'", item, k->choices,
                                 word);
        return FAIL_ARGUMENT(error, "%s takes %s from 1 to %d, as in %s=%s; not '%.40s'", item,
                             k->kind == KNOB_PAIR ? "two numbers" : "a number", LARGEST_SETTING,
                             item, choice_at(k, 0).word, word);
    }
    return FAIL_ARGUMENT(error, "unknown key '%.40s'; %s has %s", item, s->skeleton->name,
                         names.text[0] ? names.text : "none");
}

static fpjit_status read_schedule(const schedule_space *space, const gemm_case *product,
                                  const char *written, gemm_schedule *s, fpjit_error *error)
{
    char cleaned[LONGEST_SPEC], *rest = NULL;
    if (spec_clean(written, strlen(written), cleaned, NULL) != FPJIT_OK)
        return FAIL_ARGUMENT(error, "expected a skeleton, then perhaps :key=value,...");
    char *items = strchr(cleaned, ':');
    if (items)
        *items++ = '\0';
    TRY(read_skeleton(space, cleaned, s, error));
    for (char *item = items ? strtok_r(items, ",", &rest) : NULL; item;
         item = strtok_r(NULL, ",", &rest))
        TRY(read_item(item, s, error));
    space->complete(product, s);
    return space->check(product, s, error);
}

fpjit_status schedule_parse(const schedule_space *space, const gemm_case *product,
                            const char *written, gemm_schedule *s, fpjit_error *error)
{
    fpjit_status status = read_schedule(space, product, written, s, error);
    if (status != FPJIT_OK)
        error_prefix(error, "the schedule");
    return status;
}

schedule_text schedule_spell(const gemm_schedule *s)
{
    schedule_text out;
    snprintf(out.text, sizeof out.text, "%s", s->skeleton->name);
    for (int i = 0; i < count_knobs(s->skeleton); i++) {
        const knob *k = &s->skeleton->knobs[i];
        setting at = s->settings[i];
        choice value;
        if (k->kind == KNOB_WORD)
            value = choice_at(k, at.value - 1);
        else if (k->kind == KNOB_PAIR)
            snprintf(value.word, sizeof value.word, "%dx%d", at.value, at.second);
        else
            snprintf(value.word, sizeof value.word, "%d", at.value);
        size_t used = strlen(out.text);
        snprintf(out.text + used, sizeof out.text - used, "%c%s=%s", i ? ',' : ':', k->name,
                 value.word);
    }
    return out;
}

bool schedule_equal(const gemm_schedule *a, const gemm_schedule *b)
{
    return a->skeleton == b->skeleton && memcmp(a->settings, b->settings, sizeof a->settings) == 0;
}

typedef struct lister {
    const schedule_space *space;
    const gemm_case *product;
    arena *memory;
    gemm_schedule *found, next;
    int count;
    setting choices[MOST_KNOBS][MOST_CHOICES + 2]; /* Each row ends in one that is not set. */
} lister;

static void list_from(lister *l, int first_knob)
{
    if (first_knob < count_knobs(l->next.skeleton)) {
        for (const setting *each = l->choices[first_knob]; each->value; each++) {
            l->next.settings[first_knob] = *each;
            list_from(l, first_knob + 1);
        }
    } else if (!schedule_equal(&l->next, &l->found[0]) &&
               l->space->check(l->product, &l->next, NULL) == FPJIT_OK &&
               l->space->is_worth_trying(l->product, &l->next)) {
        *ARENA_APPEND(l->memory, l->found, l->count) = l->next;
    }
}

/* The heuristic's own setting counts too: it may be the only one that suits an odd block. */
static void gather_choices(const knob *k, setting usual, setting *choices)
{
    int count = 0;
    choices[count++] = usual;
    for (int i = 0; i < MOST_CHOICES && choice_at(k, i).word[0]; i++) {
        choices[count] = read_setting(k, choice_at(k, i).word);
        count += memcmp(&choices[count], &usual, sizeof usual) != 0;
    }
    choices[count] = (setting){0};
}

gemm_schedule *schedule_list(const schedule_space *space, const gemm_case *product, int *count,
                             arena *memory)
{
    lister l = {space, product, memory};
    space->complete(product, ARENA_APPEND(memory, l.found, l.count));
    for (const skeleton *const *each = space->skeletons; *each; each++) {
        l.next = (gemm_schedule){*each};
        space->complete(product, &l.next);
        for (int i = 0; i < count_knobs(*each); i++)
            gather_choices(&(*each)->knobs[i], l.next.settings[i], l.choices[i]);
        list_from(&l, 0);
    }
    *count = l.count;
    return l.found;
}
