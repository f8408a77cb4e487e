/* Stands in for NVRTC before the test driver: the real one compiles, and its PTX is handed on in
 * place of the cubin.
 *
 *   TEST_NVRTC_REAL       the real library
 *   TEST_NVRTC_ASSEMBLES  unless this is set, the assembler is spared, which saves a third
 *   TEST_NVRTC_CACHE      a directory for PTX, since many tests compile the same kernels
 *   TEST_NVRTC_VERSION    the version to claim, such as 12.4
 *   TEST_NVRTC_TIMES      a file that gets a line with the CPU seconds of each compile
 *   TEST_NVRTC_FAULT      OLD=>NEW replaces text in the source, to plant a fault; $ parts several
 */
#include "os/disk_cache.h"
#include "runtime/cuda/nvrtc.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define AS_DECLARATION(name, ...) \
    __attribute__((visibility("default"))) nvrtcResult name(__VA_ARGS__);
NVRTC_FUNCTIONS(AS_DECLARATION)

enum { MOST_OPTIONS = 16, CACHE_BYTES = 1 << 30 };

typedef struct wrapped {
    nvrtcProgram program;
    digest key;
    object_code ptx;
} wrapped;

static nvrtc real;

static void give_up(const char *reason)
{
    fprintf(stderr, "the NVRTC wrapper: %s\n", reason);
    abort();
}

__attribute__((constructor)) static void open_real(void)
{
    const char *path = getenv("TEST_NVRTC_REAL");
    void *library = dlopen(path ? path : "TEST_NVRTC_REAL is not set", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        give_up(dlerror());
#define AS_LOOKUP(name, ...) *(void **)&real.name = dlsym(library, #name);
    NVRTC_FUNCTIONS(AS_LOOKUP)
    real.path = (char *)path;
    real.nvrtcVersion(&real.major, &real.minor);
}

/* Frees the source, if it makes another. */
static char *with_fault(char *source, const char *fault)
{
    const char *arrow = strstr(fault, "=>");
    const char *place =
        arrow ? memmem(source, strlen(source), fault, (size_t)(arrow - fault)) : NULL;
    if (!place)
        return source;
    char *changed = NULL;
    if (asprintf(&changed, "%.*s%.*s%s", (int)(place - source), source,
                 (int)strcspn(arrow + 2, "$"), arrow + 2, place + (arrow - fault)) < 0)
        give_up("out of memory");
    free(source);
    return changed;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name,
                               int count, const char *const *headers,
                               const char *const *header_names)
{
    char *changed = strdup(source);
    wrapped *made = calloc(1, sizeof *made);
    if (!changed || !made)
        give_up("out of memory");
    for (const char *fault = getenv("TEST_NVRTC_FAULT"); fault; fault = strchr(fault + 1, '$'))
        changed = with_fault(changed, fault + (*fault == '$'));
    *program = (nvrtcProgram)made;
    made->key = digest_extend_string(digest_extend_string((digest){0}, real.path), changed);
    nvrtcResult result =
        real.nvrtcCreateProgram(&made->program, changed, name, count, headers, header_names);
    free(changed);
    return result;
}

static double thread_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void record_time(double seconds)
{
    const char *path = getenv("TEST_NVRTC_TIMES");
    FILE *times = path ? fopen(path, "ae") : NULL;
    if (path && (!times || fprintf(times, "%.3f\n", seconds) < 0 || fclose(times) != 0))
        give_up("cannot write TEST_NVRTC_TIMES");
}

static nvrtcResult compile(wrapped *at, int count, const char *const *options)
{
    disk_cache cache = {getenv("TEST_NVRTC_ASSEMBLES") ? NULL : getenv("TEST_NVRTC_CACHE"),
                        CACHE_BYTES};
    digest key = digest_extend(at->key, (int[]){real.major, real.minor}, 2 * sizeof(int));
    for (int i = 0; i < count; i++)
        key = digest_extend_string(key, options[i]);
    if (disk_cache_read(&cache, key, &at->ptx.data, &at->ptx.length, NULL))
        return NVRTC_SUCCESS;
    nvrtcResult result = real.nvrtcCompileProgram(at->program, count, options);
    if (result != NVRTC_SUCCESS)
        return result;
    if (real.nvrtcGetPTXSize(at->program, &at->ptx.length) != NVRTC_SUCCESS)
        give_up("there is no PTX");
    at->ptx.data = malloc(at->ptx.length);
    if (!at->ptx.data || real.nvrtcGetPTX(at->program, at->ptx.data) != NVRTC_SUCCESS)
        give_up("cannot read the PTX");
    disk_cache_publish(&cache, key, at->ptx.data, at->ptx.length, NULL);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options)
{
    static const char real_target[] = "--gpu-architecture=sm_";
    char virtual_target[64];
    const char *changed[MOST_OPTIONS];
    if (count > MOST_OPTIONS)
        give_up("too many options");
    for (int i = 0; i < count; i++) {
        changed[i] = options[i];
        if (getenv("TEST_NVRTC_ASSEMBLES") ||
            strncmp(options[i], real_target, strlen(real_target)) != 0)
            continue;
        snprintf(virtual_target, sizeof virtual_target, "--gpu-architecture=compute_%s",
                 options[i] + strlen(real_target));
        changed[i] = virtual_target;
    }
    double start = thread_seconds();
    nvrtcResult result = compile((wrapped *)program, count, changed);
    record_time(thread_seconds() - start);
    return result;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *length)
{
    return real.nvrtcGetProgramLogSize(((wrapped *)program)->program, length);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log)
{
    return real.nvrtcGetProgramLog(((wrapped *)program)->program, log);
}

#define GIVE_PTX(measure, copy)                               \
    nvrtcResult measure(nvrtcProgram program, size_t *length) \
    {                                                         \
        *length = ((wrapped *)program)->ptx.length;           \
        return NVRTC_SUCCESS;                                 \
    }                                                         \
    nvrtcResult copy(nvrtcProgram program, char *out)         \
    {                                                         \
        const object_code *ptx = &((wrapped *)program)->ptx;  \
        memcpy(out, ptx->data, ptx->length);                  \
        return NVRTC_SUCCESS;                                 \
    }

GIVE_PTX(nvrtcGetPTXSize, nvrtcGetPTX)
GIVE_PTX(nvrtcGetCUBINSize, nvrtcGetCUBIN)

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    nvrtcResult result = real.nvrtcVersion(major, minor);
    char *claimed = getenv("TEST_NVRTC_VERSION");
    if (claimed) {
        *major = (int)strtol(claimed, &claimed, 10);
        *minor = (int)strtol(claimed + 1, NULL, 10);
    }
    return result;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program)
{
    wrapped *at = (wrapped *)*program;
    nvrtcResult result = real.nvrtcDestroyProgram(&at->program);
    free(at->ptx.data);
    free(at);
    *program = NULL;
    return result;
}
