/* Runs on the host, for the emulated library: LLVM IR on standard input, an object on output.
 *
 *     fpjit-compile-for TRIPLE CPU */
#include "os/process.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    const llvm_module *llvm = NULL;
    fpjit_error error = {.message = "usage: fpjit-compile-for TRIPLE CPU < SOURCE > OBJECT"};
    if (argc != 3 || process_llvm(&llvm, &error) != FPJIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    char *source = NULL;
    size_t capacity = 0;
    ssize_t length = getdelim(&source, &capacity, '\0', stdin);
    llvm_output object = {0};
    llvm_message message = {"no source"};
    bool done =
        length > 0 && llvm->compile(&(llvm_job){source, (size_t)length, argv[1], argv[2], false},
                                    &object, &message);
    if (done)
        done = fwrite(object.data, 1, object.length, stdout) == object.length;
    else
        fprintf(stderr, "%s\n", message.text);
    free(object.data);
    free(source);
    return !done;
}
