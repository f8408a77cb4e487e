/* fpjit emit: one stage of a program's compilation. */
#include "cli/cli.h"

#include <string.h>
#include <unistd.h>

static bool choose_stage(invocation *call, fpjit_stage *stage)
{
    static const char *const names[] = {[FPJIT_STAGE_SOURCE] = "source",
                                        [FPJIT_STAGE_GRAPH] = "graph",
                                        [FPJIT_STAGE_LANES] = "lanes",
                                        [FPJIT_STAGE_ASM] = "asm",
                                        [FPJIT_STAGE_OBJECT] = "object"};
    const char *asked = option_value(call, "stage");
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        *stage = (fpjit_stage)i;
        if (strcmp(asked ? asked : "source", names[i]) == 0)
            return *stage != FPJIT_STAGE_OBJECT || !isatty(STDOUT_FILENO) ||
                   MISUSE(call, "an object is binary; redirect it to a file");
    }
    return MISUSE(call, "unknown stage '%s'; the choices are graph, lanes, source, asm, object",
                  asked);
}

static bool run_emit(invocation *call)
{
    fpjit_prepare_options prepare = {.size = sizeof prepare,
                                     .schedule = option_value(call, "schedule")};
    fpjit_emit_options options = {
        .size = sizeof options, .target = option_value(call, "target"), .prepare = &prepare};
    if (!choose_stage(call, &options.stage))
        return false;
    fpjit_graph *graph = read_program(call, call->operands[0]);
    char *output = NULL;
    size_t length = 0;
    bool done =
        graph && call_context(call) &&
        fpjit_emit(call->context, graph, &options, &output, &length, &call->error) == FPJIT_OK;
    if (done)
        fwrite(output, 1, length, stdout);
    fpjit_free(output);
    fpjit_graph_free(graph);
    return done;
}

const command emit_command = {
    "emit",
    "PROGRAM",
    "print a stage of a program's compilation",
    1,
    1,
    {{"target", "NAME", "cpu (the default), cuda, an instruction set, or a GPU's such as sm_90a"},
     {"stage", "NAME", "graph, lanes, source (the default), asm or object"},
     SCHEDULE_OPTION},
    run_emit};
