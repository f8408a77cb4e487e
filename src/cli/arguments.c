/* The command line. getopt_long would take -1.5 for options, and accept abbreviations that any new
 * option could then break. */
#include "cli/cli.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

bool misuse(invocation *call, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(call->error.message, sizeof call->error.message, pattern, arguments);
    va_end(arguments);
    call->is_misuse = true;
    return false;
}

/* As compilers have it, for a command that has --out. */
static bool is_short_out(const invocation *call, const char *word)
{
    const option *o = call->command->options;
    while (o->name && strcmp(o->name, "out") != 0)
        o++;
    return o->name && strcmp(word, "-o") == 0;
}

/* Takes "--name", "--name=value" or "--name value", and moves `at` past it. */
static bool take_option(invocation *call, int count, char **words, int *at)
{
    const char *name = is_short_out(call, words[*at]) ? "out" : words[*at] + 2,
               *value = strchr(name, '=');
    size_t length = strcspn(name, "=");
    const option *o = call->command->options;
    while (o->name && (strlen(o->name) != length || memcmp(o->name, name, length) != 0))
        o++;
    if (!o->name)
        return MISUSE(call, "unknown option '--%.*s'; `fpjit %s --help` lists them", (int)length,
                      name, call->command->name);
    if (!o->repeats && option_value(call, o->name))
        return MISUSE(call, "--%s is given twice", o->name);
    if (!o->value && value)
        return MISUSE(call, "--%s takes no value", o->name);
    if (o->value && !value && *at + 1 == count)
        return MISUSE(call, "--%s needs a value: %s", o->name, o->value);
    call->options[call->option_count++] = (given_option){o->name, value      ? value + 1
                                                                  : o->value ? words[++*at]
                                                                             : ""};
    return true;
}

static bool list_values(invocation *call)
{
    for (int n = 0; call->command->options[n].name; n++) {
        const char **values = call->lists[n] =
            (const char **)calloc((size_t)call->option_count + 1, sizeof *values);
        if (!values)
            return REFUSE_MEMORY(&call->error);
        for (int i = 0; i < call->option_count; i++)
            if (call->options[i].name == call->command->options[n].name)
                *values++ = call->options[i].value;
    }
    return true;
}

bool invocation_parse(invocation *call, int count, char **words)
{
    call->operands = (const char **)calloc((size_t)count + 1, sizeof *call->operands);
    call->options = calloc((size_t)count + 1, sizeof *call->options);
    if (!call->operands || !call->options)
        return REFUSE_MEMORY(&call->error);
    bool only_operands = false;
    for (int i = 0; i < count; i++) {
        if (!only_operands && (strcmp(words[i], "--help") == 0 || strcmp(words[i], "-h") == 0))
            return call->wants_help = true;
        if (only_operands || (strncmp(words[i], "--", 2) != 0 && !is_short_out(call, words[i])))
            call->operands[call->operand_count++] = words[i];
        else if (strcmp(words[i], "--") == 0)
            only_operands = true;
        else if (!take_option(call, count, words, &i))
            return false;
    }
    const command *c = call->command;
    if (call->operand_count < c->least_operands)
        return MISUSE(call, "%s needs %s", c->name, c->operands);
    if (c->most_operands >= 0 && call->operand_count > c->most_operands)
        return MISUSE(call, "unexpected argument '%s'", call->operands[c->most_operands]);
    return list_values(call);
}

void invocation_free(invocation *call)
{
    for (int i = 0; i < call->spec_count; i++)
        fpjit_spec_free(call->specs[i]);
    if (call->worker != call->context)
        fpjit_context_free(call->worker);
    fpjit_context_free(call->context);
    for (int n = 0; n < MOST_OPTIONS; n++)
        free((void *)call->lists[n]);
    free((void *)call->operands);
    free(call->options);
    free((void *)call->specs);
}

const char *option_value(const invocation *call, const char *name)
{
    for (int i = 0; i < call->option_count; i++)
        if (strcmp(call->options[i].name, name) == 0)
            return call->options[i].value;
    return NULL;
}

const char *const *option_values(const invocation *call, const char *name)
{
    for (int n = 0; call->command->options[n].name; n++)
        if (strcmp(call->command->options[n].name, name) == 0)
            return call->lists[n];
    return NULL;
}

bool option_integer(invocation *call, const char *name, uint64_t *value)
{
    const char *word = option_value(call, name);
    if (!word)
        return true;
    char *end = NULL;
    errno = 0;
    *value = strtoull(word, &end, strncmp(word, "0x", 2) == 0 ? 16 : 10);
    if (*word < '0' || *word > '9' || *end || errno)
        return MISUSE(call, "--%s must be a whole number from 0 to 2^64 - 1, not '%s'", name, word);
    return true;
}

bool option_seed(invocation *call, bool is_needed, uint64_t *storage, const uint64_t **seed)
{
    *seed = option_value(call, "seed") ? storage : NULL;
    if (is_needed && !*seed)
        return MISUSE(call, "stochastic rounding needs a seed; give one with --seed N");
    return option_integer(call, "seed", storage);
}

bool option_device(invocation *call)
{
    const char *name = option_value(call, "device");
    if (name && fpjit_device_parse(name, &call->device, &call->error) != FPJIT_OK)
        call->is_misuse = true;
    return !call->is_misuse;
}

bool parse_number(invocation *call, const char *word, double *number)
{
    char *end = NULL;
    errno = 0;
    *number = strtod(word, &end);
    if (end == word || end[strspn(end, " \t\r\n")])
        return REFUSE(&call->error,
                      "'%.80s' is not a number; write one like -1.5, 2e-3, 0x1p-7, inf or nan",
                      word);
    if (errno == ERANGE && (isinf(*number) || *number == 0))
        return REFUSE(&call->error, "'%.80s' is outside the range of f64", word);
    return true;
}

fpjit_context *call_context(invocation *call)
{
    if (!call->context)
        fpjit_context_create(NULL, &call->context, &call->error);
    return call->context;
}

fpjit_context *call_worker(invocation *call)
{
    if (!option_device(call))
        return NULL;
    if (call->worker || !call_context(call))
        return call->worker;
    fpjit_context_options options = {.size = sizeof options, .device = call->device};
    if (call->device.kind == FPJIT_CPU)
        call->worker = call->context;
    else
        fpjit_context_create(&options, &call->worker, &call->error);
    return call->worker;
}

/* Keys follow a colon, and a path may have one too. */
static bool read_format(invocation *call, const char *word, fpjit_spec **spec)
{
    const char *equals = strchr(file_name_of(word), '='), *keys = strchr(file_name_of(word), ':');
    keys = keys && equals > keys ? keys : "";
    char *path = strndup(word, strlen(word) - strlen(keys)), *with_keys = NULL;
    size_t length = 0;
    char *text = path ? read_text(call, path, &length) : NULL;
    bool done = (path || REFUSE_MEMORY(&call->error)) && text &&
                (fpjit_spec_define(text, length, spec, &call->error) == FPJIT_OK ||
                 REFUSE_IN(&call->error, "%s", path));
    if (done && *keys) {
        done = asprintf(&with_keys, "%s%s", fpjit_spec_text(*spec), keys) >= 0 ||
               REFUSE_MEMORY(&call->error);
        fpjit_spec_free(*spec);
        done = done && fpjit_spec_parse(with_keys, spec, &call->error) == FPJIT_OK;
    }
    free(with_keys);
    free(text);
    free(path);
    return done;
}

fpjit_spec *call_spec(invocation *call, const char *text, fpjit_spec_info *info)
{
    fpjit_spec *spec = NULL, **more = (fpjit_spec **)reallocarray(
                                 (void *)call->specs, (size_t)call->spec_count + 1, sizeof *more);
    call->specs = more ? more : call->specs;
    if (!(more || REFUSE_MEMORY(&call->error)) ||
        !(*text == '@' ? read_format(call, text + 1, &spec)
                       : fpjit_spec_parse(text, &spec, &call->error) == FPJIT_OK))
        return NULL;
    call->specs[call->spec_count++] = spec;
    if (info) {
        info->size = sizeof *info;
        fpjit_spec_describe(spec, info, NULL);
    }
    return spec;
}

bool check_raw_spec_is_used(invocation *call, const tensor_file *file)
{
    return !option_value(call, "from") ||
           (file->count == 1 && !file->tensors[0].dtype && !file->tensors[0].is_quantized) ||
           REFUSE(&call->error, "%s already says what its format is, so --from has no meaning",
                  file->path ? file->path : "the input");
}

bool open_input(invocation *call, const char *path, const char *output, output_kind kind,
                tensor_file *file)
{
    if (!tensor_file_open(file, path, option_value(call, "from"), &call->error))
        return file->lacks_raw_spec && REFUSE_WITH_ADVICE(&call->error, ", with --from");
    return (!output || check_output_is_harmless(output, kind, file, &call->error)) &&
           check_raw_spec_is_used(call, file);
}

bool load_input(invocation *call, tensor_file *file, const named_tensor *t)
{
    return call_context(call) &&
           tensor_file_load(file, &file->tensors[t - file->tensors], call->context, &call->error);
}

fpjit_plane plane_of_words(uint64_t *words, int64_t count)
{
    return (fpjit_plane){.data = words,
                         .bytes = (size_t)count * sizeof *words,
                         .layout = FPJIT_LAYOUT_STRIDED,
                         .column_stride = sizeof *words};
}
