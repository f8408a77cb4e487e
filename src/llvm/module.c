#include "llvm/module.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Compiles share this lock. A fork takes it alone, because a child that is forked while another
 * thread is inside LLVM would inherit LLVM's own locks held. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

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
    bool done = succeeded(LLVMRunPasses(module, LLVM_PASSES, machine, options), message);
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
                                       .compile = compile,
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
