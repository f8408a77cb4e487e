/* Each kind of report, into a stream, memory or a file. */
#include "explore/sweep.h"

#include <locale.h>

bool print_plainly(FILE *stream, text_printer *print, const void *argument, fpjit_error *error)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return REFUSE_MEMORY(error);
    locale_t hosts = uselocale(plain);
    bool done = print(stream, argument, error);
    uselocale(hosts);
    freelocale(plain);
    return done;
}

spec_label label_of(const fpjit_spec *spec)
{
    const char *text = fpjit_spec_name(spec), *keys = strstr(text, "),block=");
    fpjit_spec *nf4 = NULL;
    bool is_nf4 = keys && fpjit_spec_parse("nf4", &nf4, NULL) == FPJIT_OK &&
                  strncmp(text, fpjit_spec_text(nf4), (size_t)(keys - text) + 1) == 0;
    fpjit_spec_free(nf4);
    spec_label label;
    snprintf(label.text, sizeof label.text, "%s%s", is_nf4 ? "nf4:" : "", is_nf4 ? keys + 2 : text);
    return label;
}

static bool print_summary(FILE *stream, const summary *r, fpjit_error *error)
{
    switch (r->options.kind) {
    case FPJIT_REPORT_TABLE:
        print_table(stream, r);
        return true;
    case FPJIT_REPORT_CSV:
        print_csv(stream, r);
        return true;
    case FPJIT_REPORT_SVG:
        print_front_picture(stream, r);
        return true;
    case FPJIT_REPORT_JSON:
    case FPJIT_REPORT_TOTALS:
        return print_sweep_json(stream, r) || REFUSE_MEMORY(error);
    case FPJIT_REPORT_PLAN:
        return print_plan_json(stream, r) || REFUSE_MEMORY(error);
    }
    return REFUSE(error, "%d is no kind of report", (int)r->options.kind);
}

/* The argument is a summary with only its sweep and its options. */
static bool print_request(FILE *stream, const void *request, fpjit_error *error)
{
    summary r = *(const summary *)request;
    bool done = summary_make(&r, error) && print_summary(stream, &r, error);
    summary_free(&r);
    return json_had_memory(done, error);
}

static bool print_request_plainly(FILE *stream, const void *request, fpjit_error *error)
{
    return print_plainly(stream, print_request, request, error);
}

bool sweep_print(FILE *stream, const fpjit_sweep *s, const fpjit_report_options *options,
                 fpjit_error *error)
{
    return print_request_plainly(stream, &(summary){s, *options}, error);
}

fpjit_status fpjit_sweep_report(const fpjit_sweep *sweep, const fpjit_report_options *options,
                                char **text, fpjit_error *error)
{
    REQUIRE(text, error);
    *text = NULL;
    REQUIRE(sweep, error);
    summary request = {sweep};
    TRY(sized_read(&request.options, sizeof request.options, options, "fpjit_report_options",
                   error));
    fpjit_error cause;
    return print_to_memory(text, print_request_plainly, &request, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}

fpjit_status fpjit_sweep_save(const fpjit_sweep *sweep, const fpjit_report_options *options,
                              const char *path, fpjit_error *error)
{
    REQUIRE(sweep, error);
    REQUIRE(path, error);
    summary request = {sweep};
    TRY(sized_read(&request.options, sizeof request.options, options, "fpjit_report_options",
                   error));
    fpjit_error cause;
    return check_output_is_harmless(path, OUTPUT_OTHER, &sweep->file, &cause) &&
                   output_print(path, print_request_plainly, &request, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}
