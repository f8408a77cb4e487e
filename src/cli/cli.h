/* What the commands share. They use only the public API. */
#ifndef FPJIT_CLI_CLI_H
#define FPJIT_CLI_CLI_H

#include "files/roles.h"
#include "files/spell.h"

enum { MOST_OPTIONS = 24 };

typedef struct option {
    const char *name;
    const char *value; /* What the help calls its value, or NULL for a flag. */
    const char *help;
    bool repeats;
} option;

typedef struct invocation invocation;

typedef struct command {
    const char *name, *operands, *summary;
    int least_operands, most_operands; /* -1 is no limit. */
    option options[MOST_OPTIONS];
    bool (*run)(invocation *call);
} command;

extern const command info_command, cast_command, quantize_command, dequantize_command,
    convert_command, sweep_command, rank_command, run_command, emit_command, export_command,
    tune_command, verify_command, cache_command, doctor_command;

#define JSON_OPTION {"json", NULL, "print the report as JSON"}
#define DEVICE_OPTION {"device", "NAME", "compute on cpu (the default), cuda or cuda:N"}
#define SEED_OPTION {"seed", "N", "the seed for stochastic rounding"}
#define SCHEDULE_OPTION \
    {"schedule", "TEXT", "a schedule for each product, as `fpjit tune --list` prints them"}
#define TENSORS_OPTION \
    {"tensors", "PATTERN", "take only the tensors that match; may be repeated", true}
#define ALSO_OPTION                                                                               \
    {"also", "PATTERN", "take these beside the layers' weights, or '*' for all; may be repeated", \
     true}
#define FROM_OPTION {"from", "SPEC", "the format of a .npy file of raw bytes, as ml_dtypes saves"}

typedef struct given_option {
    const char *name, *value;
} given_option;

struct invocation {
    const command *command;
    const char **operands;
    int operand_count;
    given_option *options;
    int option_count;
    const char **lists[MOST_OPTIONS]; /* For each option of the command, its values and a NULL. */
    bool wants_help, is_misuse;
    fpjit_error error;
    /* These are made on first use, and freed after the command. */
    fpjit_context *context;
    fpjit_context *worker; /* For the command's main job, on the device that the user chose. */
    fpjit_device device;
    fpjit_spec **specs;
    int spec_count;
};

/* Hands the process over to the Python package, with the words as they are. Returns on failure. */
void rank_in_python(int count, char **words);

/* ---- Arguments ---- */

bool invocation_parse(invocation *call, int count, char **words);
void invocation_free(invocation *call);
/* Like REFUSE, for a mistake in the command line. */
bool misuse(invocation *call, const char *pattern, ...) __attribute__((format(printf, 2, 3)));
#define MISUSE(call, ...) (misuse(call, __VA_ARGS__), false)

/* NULL if it was not given. A flag's value is the empty string. */
const char *option_value(const invocation *call, const char *name);
/* All the values of an option that repeats, and then NULL. */
const char *const *option_values(const invocation *call, const char *name);
/* Leaves `value` alone if the option was not given. */
bool option_integer(invocation *call, const char *name, uint64_t *value);
/* Points `seed` at `storage` if one was given, and fails if one is needed. */
bool option_seed(invocation *call, bool is_needed, uint64_t *storage, const uint64_t **seed);
/* Sets the call's device. */
bool option_device(invocation *call);
bool parse_number(invocation *call, const char *word, double *number);

/* These return NULL if they fail. */
fpjit_context *call_context(invocation *call);
/* Makes both contexts. Reports are still worked out on the CPU. */
fpjit_context *call_worker(invocation *call);
/* "@FILE" stands for the format that the file defines, and keys may follow it. */
fpjit_spec *call_spec(invocation *call, const char *text, fpjit_spec_info *info);
/* These read a file, or standard input for "-". The caller frees the result. */
char *read_text(invocation *call, const char *path, size_t *length);
fpjit_graph *read_program(invocation *call, const char *path);

/* ---- Reports ---- */

void print_note(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

short_text code_text(uint64_t code, int bits);
short_text block_text(int64_t rows, int64_t columns);
/* Takes the reference. */
bool print_json(invocation *call, json_t *report);

/* One line on standard error, if that is a terminal. It clears itself at the end. */
void show_progress(const char *label, uint64_t done, uint64_t total);

/* ---- Tensors ---- */

/* Opens a file under --from, unless any `output` would harm it. Close it even if this fails. */
bool open_input(invocation *call, const char *path, const char *output, output_kind kind,
                tensor_file *file);
/* Gives one of its tensors its data. */
bool load_input(invocation *call, tensor_file *file, const named_tensor *t);
bool check_raw_spec_is_used(invocation *call, const tensor_file *file);
bool print_checkpoint(invocation *call);
/* Does what the options of `info` ask for, which may be nothing. */
bool plot_format(invocation *call, const fpjit_spec *spec);

/* Decodes into an f64 tensor, but multiplies by scales in f32 as an ordinary decode does. */
bool decode_to_f64(fpjit_context *context, const fpjit_tensor *q, const fpjit_tensor *y,
                   fpjit_error *error);
/* One row of codes, each in the 1, 2, 4 or 8 bytes at the start of a uint64_t. */
fpjit_plane plane_of_words(uint64_t *words, int64_t count);

/* ---- Written formats ---- */

json_t *planes_json(const fpjit_spec *spec);
void print_written_info(const fpjit_spec *spec, const fpjit_spec_info *info);
bool list_formats(invocation *call);
bool print_source(invocation *call, const fpjit_spec *spec);
/* Rounds the row x into y, and reports each number. */
bool cast_written(invocation *call, const fpjit_tensor *x, const fpjit_spec *spec,
                  const fpjit_tensor *y, const fpjit_cast_options *options);

#endif
