#include "llvm/module.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The source has explicit vectors and loops, so a full pipeline would only cost time. */
#define PASSES "function(mem2reg,early-cse,instcombine<no-verify-fixpoint>)"

typedef struct loaded_object {
    struct loaded_object *next;
    LLVMOrcResourceTrackerRef tracker;
    const void *address;
    size_t users;
    char symbol[];
} loaded_object;

/* Compiles share this lock. Loading and fork take it alone, because a child that is forked while
 * another thread is inside LLVM would inherit LLVM's own locks held. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static LLVMOrcLLJITRef jit;
static loaded_object *objects;

static bool succeeded(LLVMErrorRef failure, llvm_message *message)
{
    if (!failure)
        return true;
    char *reason = LLVMGetErrorMessage(failure);
    snprintf(message->text, sizeof message->text, "%s", reason);
    LLVMDisposeErrorMessage(reason);
    return false;
}

static bool succeeded_unless(LLVMBool failed, char **reason, llvm_message *message)
{
    if (failed)
        snprintf(message->text, sizeof message->text, "%s", *reason ? *reason : "LLVM failed");
    LLVMDisposeMessage(*reason);
    *reason = NULL;
    return !failed;
}

static bool optimise(LLVMModuleRef module, LLVMTargetMachineRef machine, llvm_message *message)
{
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine);
    LLVMSetModuleDataLayout(module, layout);
    LLVMDisposeTargetData(layout);

    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    bool done = succeeded(LLVMRunPasses(module, PASSES, machine, options), message);
    LLVMDisposePassBuilderOptions(options);
    return done;
}

static bool generate(LLVMModuleRef module, LLVMTargetMachineRef machine, const llvm_job *job,
                     llvm_output *output, llvm_message *message)
{
    char *reason = NULL;
    LLVMMemoryBufferRef code = NULL;
    LLVMCodeGenFileType kind = job->wants_assembly ? LLVMAssemblyFile : LLVMObjectFile;
    if (!succeeded_unless(
            LLVMTargetMachineEmitToMemoryBuffer(machine, module, kind, &reason, &code), &reason,
            message))
        return false;
    output->length = LLVMGetBufferSize(code);
    output->data = malloc(output->length);
    if (output->data)
        memcpy(output->data, LLVMGetBufferStart(code), output->length);
    else
        snprintf(message->text, sizeof message->text, "out of memory");
    LLVMDisposeMemoryBuffer(code);
    return output->data != NULL;
}

static bool compile_locked(const llvm_job *job, llvm_output *output, llvm_message *message)
{
    char *reason = NULL;
    LLVMTargetRef target = NULL;
    if (!succeeded_unless(LLVMGetTargetFromTriple(job->triple, &target, &reason), &reason, message))
        return false;
    LLVMTargetMachineRef machine =
        LLVMCreateTargetMachine(target, job->triple, job->cpu, "", LLVMCodeGenLevelDefault,
                                LLVMRelocPIC, LLVMCodeModelSmall);
    LLVMContextRef context = LLVMContextCreate();

    LLVMModuleRef module = NULL;
    LLVMMemoryBufferRef source =
        LLVMCreateMemoryBufferWithMemoryRange(job->source, job->length, "fpjit", true);
    bool done = succeeded_unless(LLVMParseIRInContext(context, source, &module, &reason), &reason,
                                 message) &&
                succeeded_unless(LLVMVerifyModule(module, LLVMReturnStatusAction, &reason), &reason,
                                 message) &&
                optimise(module, machine, message) &&
                generate(module, machine, job, output, message);

    LLVMContextDispose(context);
    LLVMDisposeTargetMachine(machine);
    return done;
}

static bool compile(const llvm_job *job, llvm_output *output, llvm_message *message)
{
    pthread_rwlock_rdlock(&lock);
    bool done = compile_locked(job, output, message);
    pthread_rwlock_unlock(&lock);
    return done;
}

static void discard(loaded_object *object)
{
    LLVMConsumeError(LLVMOrcResourceTrackerRemove(object->tracker));
    LLVMOrcReleaseResourceTracker(object->tracker);
    LLVMOrcSymbolStringPoolClearDeadEntries(
        LLVMOrcExecutionSessionGetSymbolStringPool(LLVMOrcLLJITGetExecutionSession(jit)));
    free(object);
}

/* ORC would print these. The lookup that caused one fails too, and that is reported. */
static void ignore_error(void *unused, LLVMErrorRef failure)
{
    (void)unused;
    LLVMConsumeError(failure);
}

static loaded_object *link_object(const void *code, size_t length, const char *symbol,
                                  llvm_message *message)
{
    if (!jit) {
        if (!succeeded(LLVMOrcCreateLLJIT(&jit, NULL), message))
            return NULL;
        LLVMOrcExecutionSessionSetErrorReporter(LLVMOrcLLJITGetExecutionSession(jit), ignore_error,
                                                NULL);
    }
    loaded_object *object = calloc(1, sizeof *object + strlen(symbol) + 1);
    if (!object) {
        snprintf(message->text, sizeof message->text, "out of memory");
        return NULL;
    }
    memcpy(object->symbol, symbol, strlen(symbol) + 1);
    object->tracker = LLVMOrcJITDylibCreateResourceTracker(LLVMOrcLLJITGetMainJITDylib(jit));

    LLVMOrcExecutorAddress address = 0;
    LLVMMemoryBufferRef copy = LLVMCreateMemoryBufferWithMemoryRangeCopy(code, length, symbol);
    if (!succeeded(LLVMOrcLLJITAddObjectFileWithRT(jit, object->tracker, copy), message) ||
        !succeeded(LLVMOrcLLJITLookup(jit, &address, symbol), message)) {
        discard(object);
        return NULL;
    }
    object->address = (const void *)(uintptr_t)address;
    object->next = objects;
    objects = object;
    return object;
}

static const void *load(const void *code, size_t length, const char *symbol, llvm_message *message)
{
    pthread_rwlock_wrlock(&lock);
    loaded_object *object = objects;
    while (object && strcmp(object->symbol, symbol) != 0)
        object = object->next;
    if (!object)
        object = link_object(code, length, symbol, message);
    if (object)
        object->users++;
    pthread_rwlock_unlock(&lock);
    return object ? object->address : NULL;
}

static void unload(const void *address)
{
    pthread_rwlock_wrlock(&lock);
    loaded_object **link = &objects;
    while ((*link)->address != address)
        link = &(*link)->next;
    loaded_object *object = *link;
    if (--object->users == 0) {
        *link = object->next;
        discard(object);
    }
    pthread_rwlock_unlock(&lock);
}

static void before_fork(void)
{
    pthread_rwlock_wrlock(&lock);
}

static void after_fork(bool in_child)
{
    /* The child is a new thread to the lock, so it cannot simply unlock it. */
    if (in_child)
        pthread_rwlock_init(&lock, NULL);
    else
        pthread_rwlock_unlock(&lock);
}

/* Called once, by libfpjit under its own lock. */
__attribute__((visibility("default"))) llvm_module_entry fpjit_llvm_module;

const llvm_module *fpjit_llvm_module(void)
{
    static const llvm_module module = {.interface = LLVM_MODULE_INTERFACE,
                                       .version = "LLVM " LLVM_VERSION_STRING,
                                       .options = PASSES,
                                       .compile = compile,
                                       .load = load,
                                       .unload = unload,
                                       .before_fork = before_fork,
                                       .after_fork = after_fork};
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
    return &module;
}
