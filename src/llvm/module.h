/* The interface of libfpjit-llvm, which holds a private copy of LLVM. Two visible LLVMs in one
 * process crash, so the module exports this one table and libfpjit opens it when first needed. */
#ifndef FPJIT_LLVM_MODULE_H
#define FPJIT_LLVM_MODULE_H

#include <stdbool.h>
#include <stddef.h>

#define LLVM_MODULE_FILE "libfpjit-llvm.so"
#define LLVM_MODULE_SYMBOL "fpjit_llvm_module"

/* Raise it with any change to this file. */
enum { LLVM_MODULE_INTERFACE = 2 };

/* The source has explicit vectors and loops, so a full pipeline would only cost time. */
#define LLVM_PASSES "function(mem2reg,early-cse,instcombine<no-verify-fixpoint>)"

typedef struct llvm_message {
    char text[400];
} llvm_message;

/* From malloc. */
typedef struct llvm_output {
    char *data;
    size_t length;
} llvm_output;

typedef struct llvm_job {
    const char *source; /* Followed by a NUL. */
    size_t length;
    const char *triple, *cpu;
    bool wants_assembly;
} llvm_job;

/* Any thread may call these at any time. */
typedef struct llvm_module {
    int interface;
    const char *version;
    bool (*compile)(const llvm_job *job, llvm_output *output, llvm_message *message);
    void (*before_fork)(void);
    void (*after_fork)(bool in_child);
} llvm_module;

typedef const llvm_module *llvm_module_entry(void);

#endif
