#ifndef FPJIT_FILES_API_PACK_H
#define FPJIT_FILES_API_PACK_H

#include "files/tensor_file.h"

/* Checks the planes of a tensor in the host's memory, and copies them bit for bit from any layout
 * into a new file's tensor, which is still all zeros. */
bool tensor_pack(const fpjit_tensor *source, const named_tensor *result, fpjit_error *error);

#endif
