/* fpjit cache: the disk cache of compiled kernels. */
#include "cli/cli.h"

#include <inttypes.h>
#include <string.h>

static bool run_cache(invocation *call)
{
    bool clears = strcmp(call->operands[0], "clear") == 0;
    if (!clears && strcmp(call->operands[0], "info") != 0)
        return MISUSE(call, "unknown action '%s'; the choices are info, clear", call->operands[0]);
    fpjit_context_info context = {.size = sizeof context};
    fpjit_cache_info cache = {.size = sizeof cache};
    if (!call_context(call) ||
        fpjit_context_describe(call->context, &context, &call->error) != FPJIT_OK ||
        (clears && fpjit_cache_clear(call->context, &call->error) != FPJIT_OK) ||
        fpjit_cache_describe(call->context, &cache, &call->error) != FPJIT_OK)
        return false;

    if (option_value(call, "json"))
        return print_json(
            call, json_pack("{s:o, s:I, s:I, s:I}", "directory", json_text(context.cache_directory),
                            "entries", (json_int_t)cache.entries, "bytes", (json_int_t)cache.bytes,
                            "cap_bytes", (json_int_t)cache.cap_bytes));
    printf("directory  ");
    print_text(stdout, context.cache_directory);
    printf("\nentries    %" PRIu64 "\nbytes      %" PRIu64 " of at most %" PRIu64 "\n",
           cache.entries, cache.bytes, cache.cap_bytes);
    return true;
}

const command cache_command = {
    "cache",       "info|clear", "show or empty the cache of compiled kernels", 1, 1,
    {JSON_OPTION}, run_cache};
