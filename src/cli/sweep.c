/* fpjit sweep: what many specs lose on a model's tensors. */
#include "explore/sweep.h"
#include "cli/cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool create_sweep(invocation *call, fpjit_sweep **sweep)
{
    const char *source = call->operands[0], *raw_spec = option_value(call, "from");
    bool is_distribution = fpjit_is_distribution(source);
    uint64_t seed = 0;
    fpjit_sweep_options options = {.size = sizeof options,
                                   .path = is_distribution ? NULL : source,
                                   .distribution = is_distribution ? source : NULL,
                                   .raw_spec = raw_spec ? call_spec(call, raw_spec, NULL) : NULL,
                                   .tensors = option_values(call, "tensors"),
                                   .also = option_values(call, "also"),
                                   .skip = option_values(call, "skip"),
                                   .specs = option_values(call, "spec"),
                                   .bits = option_value(call, "bits"),
                                   .kinds = option_value(call, "kinds"),
                                   .exponent = option_value(call, "exponent"),
                                   .mantissa = option_value(call, "mantissa"),
                                   .bias = option_value(call, "bias"),
                                   .block = option_value(call, "block"),
                                   .scale = option_value(call, "scale"),
                                   .rule = option_value(call, "rule"),
                                   .rotate = option_value(call, "rotate"),
                                   .keys = option_value(call, "keys")};
    if ((raw_spec && !options.raw_spec) || !option_seed(call, false, &seed, &options.seed))
        return false;
    for (const char **text = (const char **)options.specs; *text; text++) {
        const fpjit_spec *spec = **text == '@' ? call_spec(call, *text, NULL) : NULL;
        if (**text == '@' && !spec)
            return false;
        *text = spec ? fpjit_spec_text(spec) : *text;
    }
    if (fpjit_sweep_create(&options, sweep, &call->error) != FPJIT_OK)
        return false;
    (*sweep)->reads_in_place = true;
    return check_raw_spec_is_used(call, &(*sweep)->file);
}

/* Returns false if the option names no file. */
static bool kind_of_output(const given_option *o, fpjit_report_kind *kind)
{
    bool is_plot = strcmp(o->name, "plot") == 0, is_plan = strcmp(o->name, "plan") == 0;
    *kind = is_plot                          ? FPJIT_REPORT_SVG
            : is_plan                        ? FPJIT_REPORT_PLAN
            : path_ends_in(o->value, ".csv") ? FPJIT_REPORT_CSV
                                             : FPJIT_REPORT_JSON;
    return is_plot || is_plan || strcmp(o->name, "out") == 0;
}

static bool check_outputs(invocation *call, const fpjit_sweep *sweep)
{
    for (const given_option *o = call->options; o < call->options + call->option_count; o++) {
        fpjit_report_kind kind;
        if (!kind_of_output(o, &kind))
            continue;
        const char *ending = kind == FPJIT_REPORT_SVG   ? ".svg"
                             : kind == FPJIT_REPORT_CSV ? ".csv"
                                                        : ".json";
        if (!path_ends_in(o->value, ending))
            return MISUSE(call, "--%s needs a name that ends in %s, not '%s'", o->name,
                          kind == FPJIT_REPORT_JSON ? ".json or .csv" : ending, o->value);
        if (kind == FPJIT_REPORT_JSON && option_value(call, "plan") &&
            paths_lead_together(o->value, option_value(call, "plan")))
            return MISUSE(call, "--out and --plan both name %s", o->value);
        if (!check_output_is_harmless(o->value, OUTPUT_OTHER, &sweep->file, &call->error) ||
            !check_can_create(o->value, &call->error))
            return false;
    }
    return true;
}

static bool read_budget(invocation *call, double *budget)
{
    const char *word = option_value(call, "budget");
    if (!word)
        return !option_value(call, "plan") || MISUSE(call, "--plan needs --budget BITS");
    return (parse_number(call, word, budget) && *budget > 0 && isfinite(*budget)) ||
           MISUSE(call, "--budget must be a positive number of bits per value, not '%s'", word);
}

static bool hear_progress(void *user, double share)
{
    (void)user;
    show_progress("sweep", (uint64_t)(1e6 * share + 0.5), 1000000);
    return true;
}

static bool write_reports(invocation *call, const fpjit_sweep *sweep, fpjit_report_options options)
{
    for (const given_option *o = call->options; o < call->options + call->option_count; o++)
        if (kind_of_output(o, &options.kind) &&
            (options.budget > 0 || options.kind != FPJIT_REPORT_PLAN) &&
            fpjit_sweep_save(sweep, &options, o->value, &call->error) != FPJIT_OK)
            return false;
    options.kind = option_value(call, "json") ? FPJIT_REPORT_JSON : FPJIT_REPORT_TABLE;
    return sweep_print(stdout, sweep, &options, &call->error);
}

/* A budget that cannot be met is an error, but what was measured is still reported. */
static bool report(invocation *call, const fpjit_sweep *sweep, double budget)
{
    size_t *choices = calloc(sweep->tensor_count, sizeof *choices);
    if (!choices)
        return REFUSE_MEMORY(&call->error);
    bool is_met = budget == 0 || fpjit_sweep_plan(sweep, budget, choices, &call->error) == FPJIT_OK;
    free(choices);
    fpjit_report_options options = {sizeof options, .budget = is_met ? budget : 0,
                                    .lists_all = option_value(call, "all")};
    return write_reports(call, sweep, options) && is_met;
}

static bool run_sweep(invocation *call)
{
    fpjit_sweep *sweep = NULL;
    fpjit_sweep_run_options options = {sizeof options, hear_progress};
    double budget = 0;
    bool done = read_budget(call, &budget) && create_sweep(call, &sweep) &&
                check_outputs(call, sweep) && call_worker(call) && hear_progress(NULL, 0) &&
                fpjit_sweep_run(call->worker, sweep, &options, &call->error) == FPJIT_OK &&
                report(call, sweep, budget);
    fpjit_sweep_free(sweep);
    return done;
}

const command sweep_command = {
    "sweep",
    "IN",
    "take a quick look at what formats lose on weights, or on a distribution",
    1,
    1,
    {{"spec", "SPEC", "a candidate; may be repeated. Alone, these replace the ranges", true},
     {"bits", "LIST", "widths of a code, such as 4,6 or the default, 4..8"},
     {"kinds", "LIST", "of float, int and uint (which has zero points); default float,int"},
     {"exponent", "LIST", "a float's exponent bits; default 2..4"},
     {"mantissa", "LIST", "a float's mantissa bits; default whatever is left"},
     {"bias", "LIST", "exponent biases, such as default,0..7"},
     {"block", "LIST", "such as none,32,16x16,row,tensor; default 16,32,128"},
     {"scale", "LIST", "formats of a scale; default e8m0,e4m3"},
     {"rule", "LIST", "scale rules, such as default,fit,mse"},
     {"rotate", "LIST", "lengths of a Hadamard rotation, such as none,32"},
     {"keys", "KEYS", "more keys for every combination, such as round=stochastic"},
     ALSO_OPTION,
     TENSORS_OPTION,
     {"skip", "PATTERN", "leave out the tensors that match; may be repeated", true},
     {"budget", "BITS", "also pick a spec for each tensor, within so many bits per value"},
     {"plan", "FILE", "write that choice as .json, for `fpjit quantize --plan`"},
     {"out", "FILE", "write every figure as .json or .csv; may be repeated", true},
     {"plot", "FILE", "draw error against bits, as .svg"},
     {"all", NULL, "print every candidate, not only the Pareto front"},
     FROM_OPTION,
     DEVICE_OPTION,
     SEED_OPTION,
     JSON_OPTION},
    run_sweep};
