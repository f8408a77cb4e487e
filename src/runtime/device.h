/* Devices as the API names them. */
#ifndef FPJIT_RUNTIME_DEVICE_H
#define FPJIT_RUNTIME_DEVICE_H

#include "base/error.h"

static const fpjit_device the_host = {FPJIT_CPU};

typedef struct device_text {
    char text[24];
} device_text;

/* That it could exist, without asking any driver. */
fpjit_status device_check(fpjit_device device, fpjit_error *error);
device_text device_spell(fpjit_device device);

static inline bool device_equal(fpjit_device a, fpjit_device b)
{
    return a.kind == b.kind && a.index == b.index;
}

#endif
