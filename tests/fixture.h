/* For a suite whose tests each need a context of two threads on the tested device, and an error. */
#ifndef FPJIT_TESTS_FIXTURE_H
#define FPJIT_TESTS_FIXTURE_H

#include "harness.h"

static fpjit_context *context;
static fpjit_error error;

static inline void set_up(void)
{
    context = must_create_context(tested_device(), 2);
}

static inline void clean_up(void)
{
    fpjit_context_free(context);
}

#endif
