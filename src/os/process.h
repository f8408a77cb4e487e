/* The little state that belongs to the whole process, and its care across fork. */
#ifndef FPJIT_OS_PROCESS_H
#define FPJIT_OS_PROCESS_H

#include "base/error.h"
#include "llvm/module.h"

/* Guards the memory caches and the list of pools. It is held briefly, and never while compiling.
 * fork waits for it, so a child finds those whole. */
void process_lock(void);
void process_unlock(void);
/* Guards the opening of the driver, NVRTC and each GPU, which can take seconds. */
void process_lock_cuda(void);
void process_unlock_cuda(void);

/* An environment variable. An empty one counts as unset, and so do all in a setuid host, which
 * must not run code that its caller chose. */
const char *process_setting(const char *name);
/* The one that holds the library. */
const char *process_own_directory(void);

/* Of the LLVM that this library was built with. It is known without opening that. */
extern const char process_llvm_version[];
/* Opens the LLVM module on first use. It is never closed. */
fpjit_status process_llvm(const llvm_module **module, fpjit_error *error);

double monotonic_seconds(void);

#endif
