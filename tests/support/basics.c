#include "support/support.h"

#include <stdio.h>
#include <stdlib.h>

verdict failure(const char *pattern, ...)
{
    /* Two buffers, so that a message may quote the one before. */
    static _Thread_local char messages[2][8192];
    static _Thread_local int turn;
    turn ^= 1;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(messages[turn], sizeof messages[turn], pattern, arguments);
    va_end(arguments);
    return messages[turn];
}

static void insist(fpjit_status status, const char *subject, const fpjit_error *error)
{
    if (status == FPJIT_OK)
        return;
    fprintf(stderr, "%s: %s\n", subject, error->message);
    abort();
}

void *must_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory)
        abort();
    return memory;
}

spec must_parse(const char *source)
{
    spec type;
    fpjit_error error;
    insist(spec_parse(source, strlen(source), &type, &error), source, &error);
    return type;
}

const fpjit_spec *spec_handle(const spec *type)
{
    static _Thread_local struct known {
        struct known *next;
        fpjit_spec *handle;
    } *all;
    for (struct known *k = all; k; k = k->next)
        if (spec_equal(&k->handle->value, type))
            return k->handle;
    struct known *made = must_allocate(1, sizeof *made);
    fpjit_error error;
    insist(spec_export(type, &made->handle, &error), "spec", &error);
    made->next = all;
    all = made;
    return made->handle;
}

const fpjit_spec *spec_named(const char *source)
{
    spec type = must_parse(source);
    return spec_handle(&type);
}

fpjit_graph *must_parse_graph(const char *source)
{
    fpjit_graph *graph = NULL;
    fpjit_error error;
    insist(fpjit_graph_parse(source, strlen(source), &graph, &error), source, &error);
    return graph;
}

fpjit_context *must_create_context(const char *target, int threads)
{
    fpjit_context_options options = {
        .size = sizeof options, .threads = threads, .no_disk_cache = true};
    if (target && fpjit_device_parse(target, &options.device, NULL) != FPJIT_OK)
        options.cpu = target;
    fpjit_context *context = NULL;
    fpjit_error error;
    insist(fpjit_context_create(&options, &context, &error), "context", &error);
    return context;
}

fpjit_device context_device(fpjit_context *context)
{
    fpjit_context_info info = {.size = sizeof info};
    fpjit_error error;
    insist(fpjit_context_describe(context, &info, &error), "context", &error);
    return info.device;
}
