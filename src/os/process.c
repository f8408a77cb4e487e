#include "os/process.h"

#include "base/float_mode.h"
#include "ir/spec.h"
#include "os/library.h"
#include "os/pool.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifndef FPJIT_LLVM_VERSION
#define FPJIT_LLVM_VERSION "unknown"
#endif

const char process_llvm_version[] = FPJIT_LLVM_VERSION;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, cuda_lock = PTHREAD_MUTEX_INITIALIZER;
static const llvm_module *llvm;
static char own_directory[PATH_MAX];

void process_lock(void)
{
    pthread_mutex_lock(&lock);
}

void process_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void process_lock_cuda(void)
{
    pthread_mutex_lock(&cuda_lock);
}

void process_unlock_cuda(void)
{
    pthread_mutex_unlock(&cuda_lock);
}

const char *process_setting(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

const char *process_own_directory(void)
{
    return own_directory;
}

static void before_fork(void)
{
    process_lock_cuda();
    process_lock();
    if (llvm)
        llvm->before_fork();
    interned_lock();
}

static void after_fork_in_parent(void)
{
    interned_unlock();
    if (llvm)
        llvm->after_fork(false);
    process_unlock();
    process_unlock_cuda();
}

static void after_fork_in_child(void)
{
    interned_unlock();
    if (llvm)
        llvm->after_fork(true);
    pools_forget_threads();
    process_unlock();
    process_unlock_cuda();
}

/* At load time, because a relative path means something else once the host changes directory. */
__attribute__((constructor)) static void process_start(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    Dl_info unused;
    struct link_map *self = NULL;
    /* The name is empty if we are linked into the program itself. */
    if (!dladdr1(&lock, &unused, (void **)&self, RTLD_DL_LINKMAP) ||
        !realpath(self->l_name[0] ? self->l_name : "/proc/self/exe", own_directory))
        own_directory[0] = '\0';
    char *slash = strrchr(own_directory, '/');
    if (slash)
        *slash = '\0';
}

static fpjit_status open_llvm(fpjit_error *error)
{
    char path[PATH_MAX + sizeof LLVM_MODULE_FILE + 1];
    snprintf(path, sizeof path, "%s/" LLVM_MODULE_FILE, own_directory);
    void *library = library_open(path);
    if (!library)
        return FAIL(error, FPJIT_ERROR_COMPILER,
                    "cannot open the CPU code generator, which belongs beside libfpjit: %s",
                    library_failure());
    llvm_module_entry *entry = NULL;
    *(void **)&entry = library_symbol(library, LLVM_MODULE_SYMBOL);
    const llvm_module *opened = entry ? entry() : NULL;
    if (!opened || opened->interface != LLVM_MODULE_INTERFACE)
        return FAIL(error, FPJIT_ERROR_COMPILER, "%.300s belongs to another version of fpjit",
                    path);
    llvm = opened;
    return FPJIT_OK;
}

fpjit_status process_llvm(const llvm_module **module, fpjit_error *error)
{
    library_float_mode host = library_float_mode_enter();
    process_lock();
    fpjit_status status = llvm ? FPJIT_OK : open_llvm(error);
    *module = llvm;
    process_unlock();
    library_float_mode_leave(&host);
    return status;
}

fpjit_status fpjit_cpu_compiler(const char **version, fpjit_error *error)
{
    REQUIRE(version, error);
    const llvm_module *module = NULL;
    TRY(process_llvm(&module, error));
    *version = module->version;
    return FPJIT_OK;
}

const char *fpjit_version(void)
{
    return FPJIT_VERSION;
}

double monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
