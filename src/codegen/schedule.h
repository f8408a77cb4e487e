/* Schedules: how a back end computes one GEMM. A schedule is a skeleton with a setting for each of
 * its knobs, and is written as a spec is: wide:tile=6x16,unroll=4. */
#ifndef FPJIT_CODEGEN_SCHEDULE_H
#define FPJIT_CODEGEN_SCHEDULE_H

#include "ir/graph.h"

enum { MOST_KNOBS = 8, MOST_CHOICES = 24, LARGEST_SETTING = 1 << 20 };

typedef enum knob_kind { KNOB_NUMBER, KNOB_PAIR, KNOB_WORD } knob_kind;

typedef struct knob {
    const char *name;
    knob_kind kind;
    const char *choices; /* That the tuner tries, with spaces between. A word has no others. */
} knob;

/* A number, a pair such as 6x16, or a word's place among the choices, from 1. 0 is not set. */
typedef struct setting {
    int value, second;
} setting;

typedef struct skeleton {
    const char *name;
    knob knobs[MOST_KNOBS];
} skeleton;

typedef struct gemm_schedule {
    const skeleton *skeleton;
    setting settings[MOST_KNOBS];
} gemm_schedule;

/* One product, as all that bears on its schedule. */
typedef struct gemm_case {
    const struct pass_list *passes;
    int pass_index;
    const node *node;
    const void *target;           /* The back end's own. */
    int64_t rows, columns, depth; /* Hints, each a size_bucket. */
    int threads;                  /* Of a CPU. */
} gemm_case;

typedef struct schedule_text {
    char text[256];
} schedule_text;

typedef struct schedule_space {
    const skeleton *const *skeletons; /* Ends in NULL. */
    /* The heuristic: fills in whatever is not set, the skeleton too. From nothing, the result is
     * legal. */
    void (*complete)(const gemm_case *product, gemm_schedule *s);
    /* Names the limit that an illegal one breaks. */
    fpjit_status (*check)(const gemm_case *product, const gemm_schedule *s, fpjit_error *error);
    /* False for a legal one that only repeats another at these sizes, or is hopeless. */
    bool (*is_worth_trying)(const gemm_case *product, const gemm_schedule *s);
    /* The instructions that multiply and add, in words. */
    schedule_text (*arithmetic)(const gemm_case *product, const gemm_schedule *s);
    /* If set, it measures how many products a second those could make at most, on one thread. */
    double (*peak)(const gemm_case *product, const gemm_schedule *s);
} schedule_space;

/* The next power of two. With no hint, a large size. */
int64_t size_bucket(int64_t size);

/* The result is complete and legal. */
fpjit_status schedule_parse(const schedule_space *space, const gemm_case *product,
                            const char *written, gemm_schedule *s, fpjit_error *error);
schedule_text schedule_spell(const gemm_schedule *s);
bool schedule_equal(const gemm_schedule *a, const gemm_schedule *b);

/* The heuristic's, then all others that are legal and worth trying. */
gemm_schedule *schedule_list(const schedule_space *space, const gemm_case *product, int *count,
                             arena *memory);

#endif
