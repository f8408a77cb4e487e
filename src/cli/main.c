#include "cli/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { STATUS_FAILED = 1, STATUS_MISUSE = 2 };

static const command *const commands[] = {
    &info_command,  &cast_command,   &quantize_command, &dequantize_command, &convert_command,
    &sweep_command, &rank_command,   &run_command,      &emit_command,       &export_command,
    &tune_command,  &verify_command, &cache_command,    &doctor_command,     NULL};

static void print_overview(FILE *stream)
{
    fprintf(stream, "usage: fpjit COMMAND [ARGUMENT...]\n\n"
                    "Cast, scale and GEMM kernels for any float format, compiled at run time.\n\n");
    for (const command *const *c = commands; *c; c++)
        fprintf(stream, "  %-11s %-21s %s\n", (*c)->name, (*c)->operands, (*c)->summary);
    fprintf(
        stream,
        "\nA SPEC is a format with optional keys, such as e4m3, mxfp4 or\n"
        "e3m1:bias=5,nan=fnuz,block=32,scale=e8m0. `fpjit COMMAND --help` lists the options.\n");
}

static void print_usage(FILE *stream, const command *c)
{
    fprintf(stream, "usage: fpjit %s %s%s[OPTION...]\n", c->name, c->operands,
            *c->operands ? " " : "");
}

static void print_help(const command *c)
{
    print_usage(stdout, c);
    printf("\n%s\n\n", c->summary);
    for (const option *o = c->options; o->name; o++) {
        int width = printf("  --%s %s", o->name, o->value ? o->value : "");
        printf("%*s%s\n", 21 - width, "", o->help);
    }
}

static void on_signal(int number)
{
    outputs_abandon(); // NOLINT(bugprone-signal-handler): it only calls unlink.
    if (number == SIGBUS) {
        static const char message[] = "fpjit: a file was cut short or failed while it was in use\n";
        ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
        (void)written;
        _exit(STATUS_FAILED);
    }
    signal(number, SIG_DFL);
    raise(number);
}

static void handle_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGBUS};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (signal(numbers[i], on_signal) == SIG_IGN)
            signal(numbers[i], SIG_IGN);
    /* A limit on file size is then an error with a message. */
    signal(SIGXFSZ, SIG_IGN);
}

/* A file would otherwise get the number of a closed stream, and then its messages. */
static void fill_closed_streams(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", O_RDWR); // NOLINT(android-cloexec-open): it is a standard stream.
}

static int invoke(const command *c, int count, char **words)
{
    invocation call = {.command = c};
    bool done = invocation_parse(&call, count, words);
    if (done && call.wants_help)
        print_help(c);
    else if (done)
        done = c->run(&call);
    if ((fflush(stdout) != 0 || ferror(stdout)) && done)
        done = REFUSE_SYSTEM(&call.error, errno, "cannot write the report");
    if (!done)
        print_note("%s", call.error.message);
    if (call.is_misuse)
        print_usage(stderr, c);
    invocation_free(&call);
    return done ? 0 : call.is_misuse ? STATUS_MISUSE : STATUS_FAILED;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return STATUS_MISUSE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("fpjit %s\n", fpjit_version());
        return 0;
    }
    bool wants_help = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
                      strcmp(argv[1], "help") == 0;
    if (wants_help && argc == 2) {
        print_overview(stdout);
        return 0;
    }
    fill_closed_streams();
    const char *name = argv[1 + wants_help];
    if (strcmp(name, rank_command.name) == 0) {
        rank_in_python(wants_help ? 1 : argc - 2, wants_help ? (char *[]){"--help"} : argv + 2);
        return STATUS_FAILED;
    }
    handle_signals();
    for (const command *const *c = commands; *c; c++)
        if (strcmp((*c)->name, name) == 0)
            return wants_help ? invoke(*c, 1, (char *[]){"--help"})
                              : invoke(*c, argc - 2, argv + 2);
    print_note("unknown command '%s'", name);
    print_overview(stderr);
    return STATUS_MISUSE;
}
