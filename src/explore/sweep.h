/* A sweep's tables, and the steps that fill and read them. */
#ifndef FPJIT_EXPLORE_SWEEP_H
#define FPJIT_EXPLORE_SWEEP_H

#include "files/roles.h"
#include "files/spell.h"
#include "fpjit_sweep.h"

/* A guard against a slip in a range: so many already take minutes to compile. */
enum { MOST_CANDIDATES = 20000 };

typedef struct swept_tensor {
    char *name;
    shape shape;
    fpjit_tensor view;
    const named_tensor *in_file; /* NULL if the caller holds it. */
    fpjit_layer layer;
    int64_t rows, columns; /* As a candidate sees them, with a row for each output. */
    uint64_t own_bytes;
    fpjit_loss *losses; /* For each candidate. One with no size is not yet measured. */
} swept_tensor;

typedef struct omission {
    char *name, *reason;
    bool is_by_rule;
} omission;

struct fpjit_sweep {
    char *source; /* The path or the distribution, or NULL. */
    tensor_file file;
    fpjit_tensor samples;
    fpjit_spec *sample_spec;
    swept_tensor *tensors;
    omission *omissions;
    fpjit_spec **candidates;
    size_t tensor_count, omission_count, candidate_count;
    size_t unmeasured; /* Losses. */
    kept_tally kept;
    uint64_t seed;
    bool has_seed;
    /* For a program that handles SIGBUS. Otherwise each tensor of a file is copied in its turn. */
    bool reads_in_place;
};

bool sweep_list_tensors(fpjit_sweep *s, const fpjit_sweep_options *options, fpjit_error *error);
bool sweep_list_candidates(fpjit_sweep *s, const fpjit_sweep_options *options, fpjit_error *error);
/* Always the same numbers. */
bool distribution_fill(const char *name, float *values, size_t count, fpjit_error *error);

bool sweep_check_measured(const fpjit_sweep *s, fpjit_error *error);
bool candidate_fits(const fpjit_sweep *s, size_t candidate, const swept_tensor *t);

static inline bool tensor_is_finite(const swept_tensor *t)
{
    return t->losses[0].not_finite == 0;
}

short_text not_finite_reason(const swept_tensor *t);

/* ---- Figures ---- */

#define FIGURES(X)                    \
    X(BITS, "bits_per_value")         \
    X(SQNR, "sqnr_db")                \
    X(MEAN_ERROR, "mean_error")       \
    X(RMS_ERROR, "rms_error")         \
    X(LARGEST_ERROR, "largest_error") \
    X(CLIPPED, "clipped")             \
    X(FLUSHED, "flushed")

#define AS_FIGURE(name, key) name,
enum { FIGURES(AS_FIGURE) FIGURE_COUNT };
extern const char *const figure_keys[FIGURE_COUNT];

typedef struct figures {
    double of[FIGURE_COUNT];
} figures;

/* NaN where there was nothing to measure. */
figures figures_of(const fpjit_loss *loss);
void loss_add_if_finite(fpjit_loss *total, const fpjit_loss *more);
/* Its own bytes and no error, from any loss of that tensor. */
fpjit_loss loss_if_kept(const swept_tensor *t, const fpjit_loss *any);
fpjit_loss sweep_total(const fpjit_sweep *s, size_t candidate);
/* Bits per value count as the table prints them, so that a tensor scale's four bytes do not put
 * NVFP4 over a budget of 4.5. */
#define BITS_STEP 1e-3
/* By more than the order of a sum could explain. */
bool noise_is_less(double noise, double other);

/* ---- Reports ---- */

typedef struct spec_label {
    char text[5000];
} spec_label;

/* The canonical spelling, but with NF4's name in place of its values. */
spec_label label_of(const fpjit_spec *spec);

typedef struct ranked {
    size_t candidate;
    fpjit_loss total;
    size_t kept_tensors; /* Those that its rotation does not divide. */
    bool is_on_front;
} ranked;

typedef struct summary {
    const fpjit_sweep *sweep;
    fpjit_report_options options;
    ranked *ranking; /* By bits, then by noise. */
    size_t front_count;
    size_t *choices; /* For each tensor, if there is a budget. */
    fpjit_loss planned;
} summary;

/* Free it even if this fails. */
bool summary_make(summary *made, fpjit_error *error);
void summary_free(summary *made);
bool plan_choose(const fpjit_sweep *s, double budget, size_t *choices, fpjit_error *error);
/* The loss of a tensor under the plan. */
fpjit_loss planned_loss(const summary *r, size_t tensor);

void print_table(FILE *stream, const summary *r);
void print_csv(FILE *stream, const summary *r);
void print_front_picture(FILE *stream, const summary *r);
/* These fail only for lack of memory. */
bool print_sweep_json(FILE *stream, const summary *r);
bool print_plan_json(FILE *stream, const summary *r);

/* Any report, straight to a stream. */
bool sweep_print(FILE *stream, const fpjit_sweep *s, const fpjit_report_options *options,
                 fpjit_error *error);
/* Both print with a point in every number, whatever the host's locale. */
bool print_plainly(FILE *stream, text_printer *print, const void *argument, fpjit_error *error);

#define PLAN_VERSION_KEY "fpjit_plan"
enum { PLAN_VERSION = 2 };

#endif
