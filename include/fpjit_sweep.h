/* Which format should a model use? Sweeps of many specs over many tensors, and pictures.
 *
 * These calls are in libfpjit-files, and have the conventions of fpjit_files.h. */
#ifndef FPJIT_SWEEP_H
#define FPJIT_SWEEP_H

#include "fpjit_files.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Some tensors, some candidate specs, and what each candidate loses on each tensor. */
typedef struct fpjit_sweep fpjit_sweep;

typedef struct fpjit_sweep_options {
    size_t size;
    /* The tensors come from exactly one of these three. */
    const char *path;         /* A .safetensors or .npy file, or a checkpoint's index or folder. */
    const char *distribution; /* normal, uniform, laplace, lognormal, student-t or student-t:DF. */
    const fpjit_file_entry *entries; /* Their specs and memory must last until they are measured. */
    size_t entry_count;
    const fpjit_spec *raw_spec; /* As in fpjit_open_options. */

    /* Each of these three lists ends in NULL. The first two hold shell patterns for names. With no
     * `tensors`, the sweep takes the weights of layers, as `fpjit quantize` does. */
    const char *const *tensors, *const *skip;
    const char *const *specs;
    /* Every legal combination of these is a candidate too. Each is a list with commas, in which
     * numbers may be ranges such as "4..8". With no specs and none of these, their defaults hold.
     */
    const char *bits, *kinds, *exponent, *mantissa, *bias, *block, *scale, *rule, *rotate;
    const char *keys;        /* For each combination, such as "round=stochastic". */
    const uint64_t *seed;    /* Needed if a candidate rounds stochastically. */
    const char *const *also; /* Patterns for tensors to take beside the weights. It ends in NULL. */
} fpjit_sweep_options;

typedef struct fpjit_sweep_info {
    size_t size;
    size_t tensor_count; /* Those that were chosen, and hold real numbers. */
    size_t candidate_count;
} fpjit_sweep_info;

typedef struct fpjit_sweep_run_options {
    size_t size;
    /* It hears of the share that is done. False stops the run there, with FPJIT_OK. */
    bool (*progress)(void *user, double share);
    void *user;
    fpjit_stream stream;
} fpjit_sweep_run_options;

/* In place of an index: all tensors that are finite, or no candidate. */
#define FPJIT_SWEEP_TOTAL SIZE_MAX
#define FPJIT_SWEEP_KEEP SIZE_MAX

/* Lists the tensors and the candidates, and measures nothing. */
FPJIT_API fpjit_status fpjit_sweep_create(const fpjit_sweep_options *options, fpjit_sweep **sweep,
                                          fpjit_error *error);
FPJIT_API void fpjit_sweep_free(fpjit_sweep *sweep);
FPJIT_API fpjit_status fpjit_sweep_describe(const fpjit_sweep *sweep, fpjit_sweep_info *info,
                                            fpjit_error *error);
/* Both are the sweep's own, and NULL past the last. `values` may be NULL. */
FPJIT_API const fpjit_spec *fpjit_sweep_candidate(const fpjit_sweep *sweep, size_t candidate);
FPJIT_API const char *fpjit_sweep_tensor(const fpjit_sweep *sweep, size_t tensor, uint64_t *values);
/* What the sweep took the tensor for. A candidate's blocks run along that layer's inputs. */
FPJIT_API fpjit_layer fpjit_sweep_layer(const fpjit_sweep *sweep, size_t tensor);
/* Whether `distribution` would take this word, though perhaps not its parameter. */
FPJIT_API bool fpjit_is_distribution(const char *name);

/* Measures whatever has no loss yet. */
FPJIT_API fpjit_status fpjit_sweep_run(fpjit_context *context, fpjit_sweep *sweep,
                                       const fpjit_sweep_run_options *options, fpjit_error *error);
/* Takes a loss that another sweep measured, as on another machine. */
FPJIT_API fpjit_status fpjit_sweep_record(fpjit_sweep *sweep, size_t tensor, size_t candidate,
                                          const fpjit_loss *loss, fpjit_error *error);

/* ---- Results: these fail until everything is measured ---- */

/* If a candidate's rotation does not divide a tensor, that keeps its own bytes and has no error. */
FPJIT_API fpjit_status fpjit_sweep_loss(const fpjit_sweep *sweep, size_t tensor, size_t candidate,
                                        fpjit_loss *loss, fpjit_error *error);
/* Picks a candidate for each tensor, for a small total of squared errors within a budget of bits
 * per value. A tensor that is not finite is kept as it is, outside the budget. */
FPJIT_API fpjit_status fpjit_sweep_plan(const fpjit_sweep *sweep, double budget, size_t *choices,
                                        fpjit_error *error);

typedef enum fpjit_report_kind {
    FPJIT_REPORT_TABLE = 0, /* For a terminal: the Pareto front. */
    FPJIT_REPORT_JSON = 1,
    FPJIT_REPORT_CSV = 2,
    FPJIT_REPORT_SVG = 3,
    FPJIT_REPORT_PLAN = 4,  /* For `fpjit quantize --plan`. It needs a budget. */
    FPJIT_REPORT_TOTALS = 5 /* The JSON without each tensor's results. */
} fpjit_report_kind;

typedef struct fpjit_report_options {
    size_t size;
    fpjit_report_kind kind;
    double budget;  /* If set, the report includes that plan. */
    bool lists_all; /* The table then has every candidate. */
} fpjit_report_options;

/* Free the text with fpjit_free. */
FPJIT_API fpjit_status fpjit_sweep_report(const fpjit_sweep *sweep,
                                          const fpjit_report_options *options, char **text,
                                          fpjit_error *error);
/* The same into a file, as fpjit_file_save writes one. It may not be one of the sweep's own. */
FPJIT_API fpjit_status fpjit_sweep_save(const fpjit_sweep *sweep,
                                        const fpjit_report_options *options, const char *path,
                                        fpjit_error *error);

/* ---- A picture of one format ---- */

typedef struct fpjit_plot_options {
    size_t size;
    const fpjit_tensor *tensor; /* Its histogram is drawn too, after the spec's scaling. */
    const char *name;           /* The tensor's. */
    fpjit_stream stream;
} fpjit_plot_options;

/* An SVG of the format's values and relative error. Free it with fpjit_free. */
FPJIT_API fpjit_status fpjit_plot_format(fpjit_context *context, const fpjit_spec *spec,
                                         const fpjit_plot_options *options, char **svg,
                                         fpjit_error *error);

#ifdef __cplusplus
}
#endif

#endif
