/* Where NVRTC may be: a setting, the loader's own path, a toolkit, conda, or NVIDIA's pip packages.
 */
#include "runtime/cuda/nvrtc.h"

#include "base/numbers.h"
#include "os/library.h"
#include "os/process.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_MAJOR = 12, NEWEST_MAJOR = 13 };

static nvrtc opened[NEWEST_MAJOR - OLDEST_MAJOR + 1], named;

static bool find_functions(void *library, nvrtc *found)
{
#define AS_WANTED(name, ...) {#name, (void **)&found->name},
    const struct {
        const char *name;
        void **place;
    } wanted[] = {NVRTC_FUNCTIONS(AS_WANTED)};
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        *wanted[i].place = library_symbol(library, wanted[i].name);
        if (!*wanted[i].place)
            return false;
    }
    return found->nvrtcVersion(&found->major, &found->minor) == 0;
}

/* NVRTC asks the loader for its other half by name, which fails outside the loader's path. */
static void open_builtins(const nvrtc *found)
{
    const char *slash = strrchr(found->path, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d",
             slash ? (int)(slash - found->path) : 0, found->path, found->major, found->minor);
    if (slash && !library_open(path))
        library_failure();
}

static bool open_file(const char *path, void *kept)
{
    nvrtc found = {0};
    void *library = library_open(path);
    const char *where = library && find_functions(library, &found)
                            ? library_path(*(void **)&found.nvrtcVersion)
                            : NULL;
    found.path = where ? strdup(where) : NULL;
    if (!found.path)
        return false;
    snprintf(found.version, sizeof found.version, "NVRTC %d.%d", found.major, found.minor);
    open_builtins(&found);
    *(nvrtc *)kept = found;
    return true;
}

static bool open_below(const char *root, const char *below, int major, nvrtc *kept)
{
    char pattern[96];
    snprintf(pattern, sizeof pattern, "%s/libnvrtc.so.%d", below, major);
    return library_search(root, pattern, open_file, kept);
}

static const nvrtc *open_major(int major)
{
#define IN_PIP "lib/python3*/site-packages/nvidia/cu*/lib"
    const struct {
        const char *root, *below;
    } places[] = {
        {process_own_directory(), "../nvidia/cu*/lib"}, {process_setting("VIRTUAL_ENV"), IN_PIP},
        {process_setting("CONDA_PREFIX"), IN_PIP},      {process_setting("CONDA_PREFIX"), "lib"},
        {process_setting("CUDA_HOME"), "lib*"},         {process_setting("CUDA_PATH"), "lib*"}};
    nvrtc *kept = &opened[major - OLDEST_MAJOR];
    char name[32];
    snprintf(name, sizeof name, "libnvrtc.so.%d", major);
    for (size_t i = 0; i < COUNT_OF(places) && !kept->path; i++)
        open_below(places[i].root, places[i].below, major, kept);
    return kept->path || open_file(name, kept) ||
                   open_below("/usr/local", "cuda*/lib*", major, kept)
               ? kept
               : NULL;
}

static fpjit_status find_compiler(int driver_major, const nvrtc **compiler, fpjit_error *error)
{
    const char *path = process_setting("FPJIT_NVRTC");
    if (path) {
        *compiler = &named;
        if (named.path || open_file(path, &named))
            return FPJIT_OK;
        const char *reason = library_failure();
        return FAIL(error, FPJIT_ERROR_COMPILER,
                    "cannot open NVRTC (%.300s); FPJIT_NVRTC must name a libnvrtc.so file",
                    reason ? reason : path);
    }
    /* One that is too new is still worth finding, to say so. */
    int best = (int)min64(driver_major, NEWEST_MAJOR);
    *compiler = NULL;
    for (int major = best; major >= OLDEST_MAJOR && !*compiler; major--)
        *compiler = open_major(major);
    for (int major = best + 1; major <= NEWEST_MAJOR && !*compiler; major++)
        *compiler = open_major(major);
    if (*compiler)
        return FPJIT_OK;
    return FAIL(
        error, FPJIT_ERROR_COMPILER,
        "cannot find NVRTC, the GPU's compiler; install the CUDA %d toolkit or `pip install "
        "nvidia-cuda-nvrtc%s`, or set FPJIT_NVRTC to a libnvrtc.so file",
        best, best == 12 ? "-cu12" : "");
}

fpjit_status nvrtc_open(int driver_version, const nvrtc **compiler, fpjit_error *error)
{
    int driver_major = driver_version ? (int)max64(driver_version / 1000, OLDEST_MAJOR) : INT_MAX;
    process_lock_cuda();
    fpjit_status status = find_compiler(driver_major, compiler, error);
    process_unlock_cuda();
    TRY(status);
    const nvrtc *found = *compiler;
    if (found->major < OLDEST_MAJOR)
        return FAIL(error, FPJIT_ERROR_COMPILER,
                    "%s (%.200s) is too old; install that of CUDA %d or newer", found->version,
                    found->path, OLDEST_MAJOR);
    if (found->major > driver_major)
        return FAIL(
            error, FPJIT_ERROR_COMPILER,
            "%s (%.200s) is too new for this driver, which runs CUDA %d.%d; install a driver for "
            "CUDA %d%s, or NVRTC %d%s",
            found->version, found->path, driver_major, driver_version % 1000 / 10, found->major,
            found->major == 13 ? " (version 580 or newer)" : "", driver_major,
            driver_major == 12 ? " (`pip install nvidia-cuda-nvrtc-cu12`)" : "");
    return FPJIT_OK;
}
