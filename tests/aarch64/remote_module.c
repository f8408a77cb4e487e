/* Stands in for libfpjit-llvm under qemu-user, which can start the host's programs. The host's
 * real module compiles. */
#include "llvm/module.h"

#include <spawn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int file_holding(const void *data, size_t length)
{
    int file = memfd_create("fpjit", 0);
    if (file < 0 || pwrite(file, data, length, 0) != (ssize_t)length)
        abort();
    return file;
}

static bool run_program(char *const *words, int input, int output)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    pid_t child = 0;
    int status = -1;
    if (words[0] && posix_spawn(&child, words[0], &actions, NULL, words, environ) == 0)
        waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    close(input);
    return status == 0;
}

static bool compile(const llvm_job *job, llvm_output *output, llvm_message *message)
{
    *message = (llvm_message){"$COMPILE_FOR failed"};
    char *words[] = {getenv("COMPILE_FOR"), (char *)job->triple, (char *)job->cpu, NULL};
    int object = file_holding("", 0);
    struct stat facts;
    bool done = run_program(words, file_holding(job->source, job->length), object) &&
                fstat(object, &facts) == 0;
    if (done) {
        *output = (llvm_output){malloc((size_t)facts.st_size), (size_t)facts.st_size};
        done = output->data && pread(object, output->data, output->length, 0) == facts.st_size;
    }
    close(object);
    return done;
}

/* These checks do not fork while they compile, so there is nothing to guard. */
static void before_fork(void)
{
}

static void after_fork(bool in_child)
{
    (void)in_child;
}

__attribute__((visibility("default"))) llvm_module_entry fpjit_llvm_module;

const llvm_module *fpjit_llvm_module(void)
{
    static const llvm_module module = {LLVM_MODULE_INTERFACE, "the host's LLVM", compile,
                                       before_fork, after_fork};
    return &module;
}
