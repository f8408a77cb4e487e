/* Totals of losses, and the two figures that every report gives. */
#ifndef FPJIT_EXPLORE_LOSS_H
#define FPJIT_EXPLORE_LOSS_H

#include "fpjit.h"

void loss_add(fpjit_loss *total, const fpjit_loss *more);
/* Both are over the finite values, and NaN if there are none. The second is in dB. */
double loss_rms(const fpjit_loss *loss);
double loss_sqnr(const fpjit_loss *loss);

#endif
