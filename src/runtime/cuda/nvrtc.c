/* One compilation by NVRTC. */
#include "runtime/cuda/nvrtc.h"

#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>

/* NVRTC would otherwise fuse a * b + c, and round once where the CPU rounds twice. */
#define OPTIONS(X)       \
    X("--std=c++17")     \
    X("-default-device") \
    X("--fmad=false")    \
    X("--ftz=false")     \
    X("--prec-div=true") \
    X("--ptxas-options=-v")

#define AS_WORDS(option) option " "
#define AS_ITEM(option) option,

const char nvrtc_options[] = OPTIONS(AS_WORDS);

typedef struct output_reader {
    nvrtcResult (*measure)(nvrtcProgram, size_t *);
    nvrtcResult (*copy)(nvrtcProgram, char *);
} output_reader;

static nvrtcResult read_output(nvrtcProgram program, output_reader reader, object_code *out)
{
    nvrtcResult result = reader.measure(program, &out->length);
    if (result != NVRTC_SUCCESS)
        return result;
    out->data = calloc(out->length + 1, 1);
    return out->data ? reader.copy(program, out->data) : NVRTC_ERROR_OUT_OF_MEMORY;
}

static long largest_number_before(const char *log, const char *words)
{
    long largest = 0;
    for (const char *at = strstr(log, words); at; at = strstr(at + 1, words)) {
        const char *digits = at;
        while (digits > log && digits[-1] >= '0' && digits[-1] <= '9')
            digits--;
        largest = max64(largest, strtol(digits, NULL, 10));
    }
    return largest;
}

static fpjit_status explain(const nvrtc *compiler, const cuda_target *target, nvrtcResult result,
                            const char *log, fpjit_error *error)
{
    if (result == NVRTC_ERROR_OUT_OF_MEMORY)
        return FAIL_MEMORY(error);
    if (result == NVRTC_ERROR_INVALID_OPTION && strstr(log, "gpu-architecture"))
        return FAIL(error, FPJIT_ERROR_COMPILER,
                    "%s (%.200s) does not know the GPU architecture %s; a newer NVRTC may",
                    compiler->version, compiler->path, target->name);
    const char *first = strstr(log, "error");
    return FAIL(error, FPJIT_ERROR_COMPILER, "%s failed with error %d: %.400s", compiler->version,
                result, first ? first : log);
}

static fpjit_status compile_once(const nvrtc *compiler, const char *source,
                                 const cuda_target *target, bool wants_ptx, bool any_registers,
                                 object_code *code, cubin_facts *facts, fpjit_error *error)
{
    char architecture[64];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=%s", target->name);
    /* From 12.4 on, NVRTC can leave out declarations that no kernel needs. From 12.9 on, it would
     * start the driver to keep a cache of its own. */
    const char *options[] = {architecture, any_registers ? "-DANY_REGISTERS" : "-UANY_REGISTERS",
                             OPTIONS(AS_ITEM) "--minimal", "--no-cache"};
    int count =
        (int)COUNT_OF(options) - (nvrtc_number(compiler) < 1209) - (nvrtc_number(compiler) < 1204);

    nvrtcProgram program = NULL;
    object_code log = {0};
    nvrtcResult result = compiler->nvrtcCreateProgram(&program, source, "fpjit.cu", 0, NULL, NULL);
    if (result != NVRTC_SUCCESS)
        return explain(compiler, target, result, "", error);
    result = compiler->nvrtcCompileProgram(program, count, options);
    read_output(program,
                (output_reader){compiler->nvrtcGetProgramLogSize, compiler->nvrtcGetProgramLog},
                &log);
    if (result == NVRTC_SUCCESS)
        result = read_output(
            program,
            wants_ptx ? (output_reader){compiler->nvrtcGetPTXSize, compiler->nvrtcGetPTX}
                      : (output_reader){compiler->nvrtcGetCUBINSize, compiler->nvrtcGetCUBIN},
            code);
    compiler->nvrtcDestroyProgram(&program);
    if (result == NVRTC_SUCCESS && wants_ptx)
        code->length = strlen(code->data);

    const char *notes = log.data ? log.data : "";
    *facts = (cubin_facts){largest_number_before(notes, " registers"),
                           largest_number_before(notes, " bytes spill stores")};
    const char *slowdown = strstr(notes, "(C75");
    if (slowdown)
        snprintf(facts->slowdown, sizeof facts->slowdown, "%.*s", (int)strcspn(slowdown, "\n"),
                 slowdown);
    fpjit_status status =
        result == NVRTC_SUCCESS ? FPJIT_OK : explain(compiler, target, result, notes, error);
    free(log.data);
    return status;
}

fpjit_status nvrtc_compile(const nvrtc *compiler, const char *source, const cuda_target *target,
                           bool wants_ptx, object_code *code, cubin_facts *facts,
                           fpjit_error *error)
{
    TRY(compile_once(compiler, source, target, wants_ptx, false, code, facts, error));
    if (facts->spilled_bytes == 0)
        return FPJIT_OK;
    free(code->data);
    *code = (object_code){0};
    return compile_once(compiler, source, target, wants_ptx, true, code, facts, error);
}
