/* fpjit export: programs as an object or a bundle, with a header. */
#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INPUTS = 64, MOST_SIZES = 16 };

typedef struct program {
    char name[64];
    char *text;
    size_t length, input_count;
    fpjit_graph *graph;
    fpjit_spec *specs[MOST_INPUTS];
} program;

/* One side of a shape has one size for all variants of a kernel, or one for each. */
typedef struct side {
    int64_t sizes[MOST_SIZES];
    int count;
} side;

/* The file's name without its ending, as C can have it. */
static void name_after(const char *path, char *name, size_t room)
{
    const char *start = strrchr(path, '/') ? strrchr(path, '/') + 1 : path,
               *end = strrchr(start, '.');
    snprintf(name, room, "%.*s", (int)(end ? end - start : (long)strlen(start)), start);
    for (char *at = name; *at; at++)
        *at = isalnum((unsigned char)*at) ? *at : '_';
}

/* ---- Hints ---- */

/* What follows INPUT or PROGRAM.INPUT in the last option that names the input, or NULL. It marks
 * each of those as used. */
static const char *hint_for(const invocation *call, const char *kind, const program *p,
                            size_t input, bool *is_used)
{
    const char *name = fpjit_graph_port_name(p->graph, FPJIT_PORT_INPUT, input), *found = NULL;
    for (int i = 0; i < call->option_count; i++) {
        const char *at = call->options[i].value;
        if (strncmp(at, p->name, strlen(p->name)) == 0 && at[strlen(p->name)] == '.')
            at += strlen(p->name) + 1;
        if (strcmp(call->options[i].name, kind) != 0 || strcspn(at, "=") != strlen(name) ||
            strncmp(at, name, strlen(name)) != 0)
            continue;
        is_used[i] = true;
        found = at + strlen(name);
    }
    return found;
}

static bool take_side(const char **at, const char *openers, side *s)
{
    if (!**at || !strchr(openers, **at))
        return false;
    do {
        char *end = NULL;
        errno = 0;
        int64_t size = strtoll(++*at, &end, 10);
        if (!isdigit((unsigned char)**at) || errno || size < 1 || s->count == MOST_SIZES)
            return false;
        s->sizes[s->count++] = size;
        *at = end;
    } while (**at == ',');
    return true;
}

/* `variants` gets their number: that of the sizes in a list, or 1. */
static bool read_shapes(invocation *call, const program *p, side (*shapes)[2], int *variants,
                        bool *is_used)
{
    const char *unshaped = NULL;
    bool has_any = false;
    for (size_t i = 0; i < p->input_count; i++) {
        const char *name = fpjit_graph_port_name(p->graph, FPJIT_PORT_INPUT, i);
        const char *written = hint_for(call, "shape", p, i, is_used), *at = written;
        unshaped = written ? unshaped : name;
        has_any = has_any || written;
        if (written &&
            !(take_side(&at, "=", &shapes[i][0]) && take_side(&at, "xX", &shapes[i][1]) && !*at))
            return MISUSE(call,
                          "expected a shape such as %s=16x4096 or %s=1,512x4096, not '%s%.80s'",
                          name, name, name, written);
        for (const side *s = shapes[i]; s < shapes[i] + 2; s++) {
            if (s->count > 1 && *variants > 1 && s->count != *variants)
                return MISUSE(call, "the lists of sizes for one program must be equally long");
            *variants = s->count > 1 ? s->count : *variants;
        }
    }
    return !has_any || !unshaped ||
           MISUSE(call, "some inputs have a --shape, so '%s' needs one too", unshaped);
}

static int64_t size_in(const side *s, int variant)
{
    return s->sizes[s->count > 1 ? variant : 0];
}

/* ---- Programs ---- */

static bool export_variants(invocation *call, const program *p, bool *is_used)
{
    side shapes[MOST_INPUTS][2] = {0};
    int variants = 1;
    if (!read_shapes(call, p, shapes, &variants, is_used))
        return false;
    fpjit_tensor examples[MOST_INPUTS];
    fpjit_window whole[MOST_INPUTS] = {{0}};
    fpjit_batch batch = {sizeof batch, 1, whole, whole};
    fpjit_prepare_options options = {sizeof options, .inputs = examples,
                                     .input_count = p->input_count,
                                     .batch = option_value(call, "batched") ? &batch : NULL};
    for (int variant = 0; variant < variants; variant++) {
        for (size_t i = 0; i < p->input_count; i++) {
            if (fpjit_tensor_describe(&examples[i], sizeof *examples, p->specs[i],
                                      size_in(&shapes[i][0], variant),
                                      size_in(&shapes[i][1], variant), &call->error) != FPJIT_OK)
                return false;
            const char *rest = hint_for(call, "prepacked", p, i, is_used);
            if (rest && *rest)
                return MISUSE(call, "--prepacked takes only the name of an input, with no '%.40s'",
                              rest);
            examples[i].codes.layout = rest ? FPJIT_LAYOUT_PREPACKED : FPJIT_LAYOUT_DENSE;
        }
        if (fpjit_export_program(call->context, p->name, p->text, p->length, &options,
                                 &call->error) != FPJIT_OK)
            return false;
    }
    return true;
}

static bool export_file(invocation *call, const char *path, bool *is_used)
{
    program p = {0};
    name_after(strcmp(path, "-") == 0 ? "program" : path, p.name, sizeof p.name);
    p.text = read_text(call, path, &p.length);
    if (!p.text)
        return false;
    bool done = fpjit_graph_parse(p.text, p.length, &p.graph, &call->error) == FPJIT_OK;
    for (; done && p.input_count < fpjit_graph_port_count(p.graph, FPJIT_PORT_INPUT);
         p.input_count++)
        done = fpjit_graph_port_spec(p.graph, FPJIT_PORT_INPUT, p.input_count,
                                     &p.specs[p.input_count], &call->error) == FPJIT_OK;
    done = (done && export_variants(call, &p, is_used)) || REFUSE_IN(&call->error, "%s", path);
    for (size_t i = 0; i < p.input_count; i++)
        fpjit_spec_free(p.specs[i]);
    fpjit_graph_free(p.graph);
    free(p.text);
    return done;
}

static bool export_files(invocation *call)
{
    bool *is_used = calloc((size_t)call->option_count, sizeof *is_used);
    bool done = is_used || REFUSE_MEMORY(&call->error);
    for (int i = 0; done && i < call->operand_count; i++)
        done = export_file(call, call->operands[i], is_used);
    for (int i = 0; done && i < call->option_count; i++) {
        const given_option *o = &call->options[i];
        if (!is_used[i] && (strcmp(o->name, "shape") == 0 || strcmp(o->name, "prepacked") == 0))
            done = MISUSE(call, "--%s %.80s names no input of these programs", o->name, o->value);
    }
    free(is_used);
    return done;
}

/* ---- Files ---- */

typedef struct made_file {
    char *path, *data;
    size_t length;
} made_file;

static bool make_file(invocation *call, fpjit_export_kind kind, made_file *made)
{
    static const char *const endings[] = {
        [FPJIT_EXPORT_BUNDLE] = "bundle", [FPJIT_EXPORT_OBJECT] = "o", [FPJIT_EXPORT_HEADER] = "h"};
    const char *out = option_value(call, "out");
    size_t length = strlen(out);
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        if (strrchr(out, '.') && strcmp(strrchr(out, '.') + 1, endings[i]) == 0)
            length -= strlen(endings[i]) + 1;
    if (asprintf(&made->path, "%.*s.%s", (int)length, out, endings[kind]) < 0) {
        made->path = NULL;
        return REFUSE_MEMORY(&call->error);
    }
    char name[64];
    name_after(made->path, name, sizeof name);
    return check_can_create(made->path, &call->error) &&
           fpjit_export(call->context, name, kind, &made->data, &made->length, &call->error) ==
               FPJIT_OK;
}

static bool print_file(FILE *stream, const void *argument, fpjit_error *error)
{
    (void)error;
    const made_file *made = argument;
    fwrite(made->data, 1, made->length, stream);
    return true;
}

static bool print_targets(FILE *stream, const void *call, fpjit_error *error)
{
    (void)error;
    for (const char *const *name = option_values(call, "target"); *name; name++)
        fprintf(stream, "%s,", *name);
    return true;
}

static bool run_export(invocation *call)
{
    const char *out = option_value(call, "out");
    if (!out || !option_value(call, "target"))
        return MISUSE(call, "export needs %s",
                      out ? "a --target NAME; `fpjit doctor` lists the instruction sets"
                          : "-o NAME");
    bool as_bundle = option_value(call, "bundle") || path_ends_in(out, ".bundle");
    char *targets = NULL;
    made_file files[2] = {0};
    bool done = print_to_memory(&targets, print_targets, call, &call->error) &&
                fpjit_context_create(&(fpjit_context_options){sizeof(fpjit_context_options),
                                                              .export_targets = targets},
                                     &call->context, &call->error) == FPJIT_OK &&
                export_files(call) &&
                make_file(call, as_bundle ? FPJIT_EXPORT_BUNDLE : FPJIT_EXPORT_OBJECT, &files[0]) &&
                make_file(call, FPJIT_EXPORT_HEADER, &files[1]);
    for (made_file *f = files; f < files + 2; f++) {
        done = done && output_print(f->path, print_file, f, &call->error);
        if (done)
            printf("wrote %s, of %zu bytes\n", f->path, f->length);
        free(f->path);
        fpjit_free(f->data);
    }
    free(targets);
    return done;
}

const command export_command = {
    "export",
    "PROGRAM...",
    "compile programs ahead of time, to run with no compiler",
    1,
    -1,
    {{"target", "NAME", "an instruction set, or a GPU's such as sm_90a; may be repeated", true},
     {"out", "NAME", "write NAME.o and NAME.h; -o is the same"},
     {"bundle", NULL, "write NAME.bundle, which is opened at run time, in place of NAME.o"},
     {"shape", "INPUT=RxC", "choose schedules for this shape; x=1,512x4096 makes two kernels",
      true},
     {"prepacked", "INPUT", "these weights will be prepacked; may be repeated", true},
     {"batched", NULL, "the kernels will be prepared for batches"}},
    run_export};
