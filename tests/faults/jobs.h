/* Work that allocates. A job frees all that it made, and notes each result that it got. */
#ifndef FPJIT_TESTS_FAULTS_JOBS_H
#define FPJIT_TESTS_FAULTS_JOBS_H

#include "fpjit.h"

typedef bool allocating_job(fpjit_error *error);
allocating_job core_job, files_job, sweep_job;

void note_bytes(const void *data, size_t bytes);
void note_text(const char *text);

#endif
