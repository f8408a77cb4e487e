/* A model's config.json with another quantization config. All else keeps its very text, which a
 * round trip through a parser would not. */
#include "base/utf8.h"
#include "files/names.h"
#include "files/writing/writer.h"

#include <stdlib.h>

#define SPACE " \t\r\n"

/* Both end in a NUL. The second is valid JSON, and has each token where the first does. */
typedef struct config_source {
    const char *text, *valid;
    size_t length;
    const char *dtype;
} config_source;

static size_t skip_space(const config_source *c, size_t at)
{
    return at + strspn(c->valid + at, SPACE);
}

/* Moves past the value at `at`. */
static json_t *take_value(const config_source *c, size_t *at)
{
    json_error_t reason;
    json_t *value = json_loadb(c->valid + *at, c->length - *at,
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &reason);
    *at = value ? skip_space(c, *at + (size_t)reason.position) : c->length;
    return value;
}

/* Prints the object at `at` without its last brace, and returns how many members it printed. */
static int print_members(FILE *stream, const config_source *c, size_t at, bool is_outer)
{
    int count = 0;
    fputc('{', stream);
    while (at < c->length && c->valid[at] != '}' && c->valid[skip_space(c, at + 1)] != '}') {
        size_t start = ++at;
        json_t *key = take_value(c, &at);
        size_t value = at = at < c->length ? skip_space(c, at + 1) : at;
        json_decref(take_value(c, &at));
        size_t end = at;
        while (end > value && strchr(SPACE, c->text[end - 1]))
            end--;
        const char *name = key ? json_string_value(key) : "";
        if (!is_any(name, WORDS("quantization_config", "quantization", "compression_config"))) {
            fprintf(stream, "%s%.*s", count++ ? "," : "", (int)(value - start), c->text + start);
            if (c->dtype && is_any(name, WORDS("dtype", "torch_dtype"))) {
                fprintf(stream, "\"%s\"", c->dtype);
            } else if (is_outer && strcmp(name, "text_config") == 0 && c->valid[value] == '{') {
                print_members(stream, c, value, false);
                fputs("\n  }", stream);
            } else {
                fwrite(c->text + value, 1, end - value, stream);
            }
        }
        json_decref(key);
    }
    return count;
}

static bool print_ours(FILE *stream, const json_t *ours, bool follows, fpjit_error *error)
{
    char *text = ours ? json_dumps(ours, JSON_INDENT(2)) : NULL;
    if (text)
        fprintf(stream, "%s\n  \"quantization_config\": ", follows ? "," : "");
    for (const char *at = text; at && *at; at++)
        fprintf(stream, "%c%s", *at, *at == '\n' ? "  " : "");
    fputs("\n}\n", stream);
    free(text);
    return text || !ours || REFUSE_MEMORY(error);
}

bool print_config(FILE *stream, const void *argument, fpjit_error *error)
{
    const writer *w = argument;
    json_t *parsed = NULL;
    if (w->to.like && !json_beside(w->to.like, "config.json", &parsed, error))
        return false;
    json_decref(parsed);
    char *path = parsed ? path_beside(w->to.like->path, "config.json") : NULL;
    size_t length = 2;
    char *read = path ? text_file_read(path, &length, error) : NULL;
    char *text = parsed && !read ? NULL : strndup(read ? read : "{}", length);
    char *valid = text ? strdup(text) : NULL;
    bool done = valid || (path && !read ? false : REFUSE_MEMORY(error));
    if (done) {
        blank_out_not_finite(valid, length);
        config_source c = {text, valid, length, w->to.dtype};
        int count = print_members(stream, &c, skip_space(&c, utf8_mark_length(text, length)), true);
        done = json_had_memory(print_ours(stream, w->config, count, error), error);
    }
    free(path);
    free(read);
    free(text);
    free(valid);
    return done;
}
