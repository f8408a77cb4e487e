/* fpjit tune: clears and imports winners, works on a product, and exports, in that order. */
#include "cli/tune.h"

#include <stdlib.h>
#include <string.h>

static bool add_to_report(invocation *call, json_t *report, const char *key, json_t *value)
{
    return json_object_set_new(report, key, value) == 0 || REFUSE_MEMORY(&call->error);
}

static bool exports_to_output(const invocation *call)
{
    const char *path = option_value(call, "export");
    return path && strcmp(path, "-") == 0;
}

static bool check_options(invocation *call)
{
    static const char *const of_product[] = {"a",          "b",      "to",   "acc",      "promote",
                                             "quantize-a", "budget", "list", "schedule", "device",
                                             "prepacked",  "rows",   "plot"};
    static const char *const jobs[] = {"list", "schedule", "budget"};
    for (size_t i = 0; !call->operand_count && i < sizeof of_product / sizeof *of_product; i++)
        if (option_value(call, of_product[i]))
            return MISUSE(call, "--%s needs the sizes of a product: MxNxK", of_product[i]);
    const char *job = NULL;
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) {
        if (job && option_value(call, jobs[i]))
            return MISUSE(call, "give --%s or --%s, but not both", job, jobs[i]);
        job = option_value(call, jobs[i]) ? jobs[i] : job;
    }
    const char *plot = option_value(call, "plot");
    if (plot && job && strcmp(job, "budget") != 0)
        return MISUSE(call, "--plot draws a search, which --%s leaves out", job);
    if (plot && !path_ends_in(plot, ".svg"))
        return MISUSE(call, "--plot needs a name that ends in .svg, not '%s'", plot);
    if (exports_to_output(call) && (call->operand_count || option_value(call, "json")))
        return MISUSE(call, "--export - would mix the table with the report; export to a file");
    return call->operand_count || option_value(call, "import") || option_value(call, "export") ||
           option_value(call, "clear") ||
           MISUSE(call, "tune needs MxNxK, or one of --import, --export and --clear");
}

/* So that a table with a mistake clears nothing. */
static bool check_table(const char *table, size_t length, fpjit_error *error)
{
    fpjit_context *trial = NULL;
    fpjit_context_options options = {sizeof options, .threads = 1, .no_disk_cache = true};
    bool is_sound = fpjit_context_create(&options, &trial, error) == FPJIT_OK &&
                    fpjit_tuning_import(trial, table, length, NULL, error) == FPJIT_OK;
    fpjit_context_free(trial);
    return is_sound;
}

static bool update_winners(invocation *call, json_t *report)
{
    const char *path = option_value(call, "import");
    size_t length = 0, entries = 0;
    char *table = path ? read_text(call, path, &length) : NULL;
    if (path && !table)
        return false;
    bool done =
        !path || check_table(table, length, &call->error) || REFUSE_IN(&call->error, "%s", path);
    if (done && option_value(call, "clear"))
        done = fpjit_tuning_clear(call->worker, &call->error) == FPJIT_OK &&
               (!report || add_to_report(call, report, "cleared", json_true()));
    if (done && path &&
        fpjit_tuning_import(call->worker, table, length, &entries, &call->error) != FPJIT_OK)
        done = REFUSE_IN(&call->error, "%s", path);
    free(table);
    if (!done || !path)
        return done;
    if (report)
        return add_to_report(call, report, "imported", json_integer((json_int_t)entries));
    if (!exports_to_output(call))
        printf("imported %zu %s\n", entries, entries == 1 ? "entry" : "entries");
    return true;
}

static bool print_table(FILE *stream, const void *table, fpjit_error *error)
{
    (void)error;
    fputs(table, stream);
    return true;
}

static bool export_winners(invocation *call, json_t *report)
{
    const char *path = option_value(call, "export");
    char *table = NULL;
    if (!path || fpjit_tuning_export(call->worker, &table, &call->error) != FPJIT_OK)
        return !path;
    bool done = exports_to_output(call) ? print_table(stdout, table, NULL)
                                        : output_print(path, print_table, table, &call->error);
    fpjit_free(table);
    return done && (!report || add_to_report(call, report, "exported", json_text(path)));
}

static bool list_schedules(invocation *call, const product *p, json_t *report)
{
    char *text = NULL, *rest = NULL;
    if (fpjit_schedules(call->worker, p->graph, &p->options, 0, &text, &call->error) != FPJIT_OK)
        return false;
    bool done = !report || add_to_report(call, report, "schedules", json_array());
    for (char *line = strtok_r(text, "\n", &rest); done && line;
         line = strtok_r(NULL, "\n", &rest)) {
        if (!report)
            puts(line);
        else if (json_array_append_new(json_object_get(report, "schedules"), json_string(line)))
            done = REFUSE_MEMORY(&call->error);
    }
    fpjit_free(text);
    return done;
}

static bool work_on_products(invocation *call, const product_list *list, json_t *report)
{
    if (list->is_of_checkpoint && (option_value(call, "list") || option_value(call, "schedule")))
        return MISUSE(call, "--list and --schedule need the sizes of one product: MxNxK");
    return option_value(call, "list") ? list_schedules(call, list->items, report)
                                      : products_search(call, list, report);
}

/* Without a cache directory, winners would end with this process. */
static bool check_winners_last(invocation *call)
{
    bool searches =
        call->operand_count && !option_value(call, "list") && !option_value(call, "schedule");
    fpjit_cache_info cache = {.size = sizeof cache};
    return !(searches || option_value(call, "import")) ||
           fpjit_cache_describe(call->worker, &cache, &call->error) == FPJIT_OK ||
           REFUSE_IN(&call->error, "no winner could be kept");
}

static bool run_tune(invocation *call)
{
    product_list list = {0};
    json_t *report = option_value(call, "json") ? json_object() : NULL;
    bool done = (report || !option_value(call, "json") || REFUSE_MEMORY(&call->error)) &&
                check_options(call) && call_worker(call) &&
                (!call->operand_count || products_read(call, &list)) && check_winners_last(call) &&
                update_winners(call, report) &&
                (!call->operand_count || work_on_products(call, &list, report)) &&
                export_winners(call, report);
    if (done && report)
        done = print_json(call, json_incref(report));
    json_decref(report);
    products_free(&list);
    return done;
}

const command tune_command = {
    "tune",
    "[MxNxK | CHECKPOINT]",
    "find the fastest schedule for a product, or for all of a model's; later runs use it",
    0,
    1,
    {{"a", "SPEC", "of A, which is M x K; SPEC.T if it is stored K x M"},
     {"b", "SPEC", "of B, which is K x N; SPEC.T if it is stored N x K, as in x @ w.T"},
     {"prepacked", NULL, "B is prepacked, as a checkpoint's weights always are"},
     {"rows", "M,...", "for a checkpoint: the rows of A to tune for (default: 1)"},
     {"to", "SPEC", "of the result (default: f32)"},
     {"quantize-a", "SPEC", "cast A to this on its way into the product"},
     {"acc", "NAME", "the accumulator: fast, a format such as bf16, or a model such as h100-fp8"},
     {"promote", "N", "add the accumulator into an f32 total after so many products"},
     {"budget", "SECONDS", "how long to search in all (default: 10 for each product)"},
     {"plot", "FILE", "draw speed over the tile sizes, as .svg"},
     {"list", NULL, "only list the legal schedules, with the heuristic's first"},
     {"schedule", "TEXT", "only time this schedule"},
     {"clear", NULL, "first forget all winners"},
     {"import", "FILE", "first record the winners in this table"},
     {"export", "FILE", "then write all winners as a table; - is standard output"},
     DEVICE_OPTION,
     JSON_OPTION},
    run_tune};
