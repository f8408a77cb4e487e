/* A caller's list of tensors, as if it were a file's. */
#ifndef FPJIT_EXPLORE_ENTRIES_H
#define FPJIT_EXPLORE_ENTRIES_H

#include "files/tensor_file.h"

/* It borrows what the entries point to. One with no tensor gets an empty view. Close the file even
 * if this fails. */
bool tensor_file_of_entries(tensor_file *file, const fpjit_file_entry *entries, size_t count,
                            fpjit_error *error);

#endif
