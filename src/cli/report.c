/* Text for people, and JSON for programs. */
#include "cli/cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <unistd.h>

void print_note(const char *pattern, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    show_progress("", 0, 0);
    fputs("fpjit: ", stderr);
    print_text(stderr, message);
    fputc('\n', stderr);
}

short_text code_text(uint64_t code, int bits)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "0x%0*" PRIx64, (bits + 7) / 8 * 2, code);
    return out;
}

bool print_json(invocation *call, json_t *report)
{
    if (!report)
        return REFUSE_MEMORY(&call->error);
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
    json_decref(report);
    return true;
}

void show_progress(const char *label, uint64_t done, uint64_t total)
{
    static int shown = -1;
    int percent = done < total ? (int)(100 * (double)done / (double)total) : -1;
    if (percent == shown || !isatty(STDERR_FILENO))
        return;
    shown = percent;
    fputs("\r\033[K", stderr);
    if (percent >= 0)
        fprintf(stderr, "%s: %d%%", label, percent);
}
