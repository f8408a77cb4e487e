#include "explore/loss.h"

#include <math.h>

void loss_add(fpjit_loss *total, const fpjit_loss *more)
{
    total->values += more->values;
    total->bytes += more->bytes;
    total->not_finite += more->not_finite;
    total->signal += more->signal;
    total->noise += more->noise;
    total->error_sum += more->error_sum;
    total->largest_error = fmax(total->largest_error, more->largest_error);
    total->clipped += more->clipped;
    total->flushed += more->flushed;
    total->became_not_finite += more->became_not_finite;
}

double loss_rms(const fpjit_loss *loss)
{
    uint64_t counted = loss->values - loss->not_finite;
    return counted ? sqrt(loss->noise / (double)counted) : NAN;
}

double loss_sqnr(const fpjit_loss *loss)
{
    if (loss->values == loss->not_finite)
        return NAN;
    if (loss->noise == 0 || isinf(loss->noise))
        return loss->noise == 0 ? INFINITY : -INFINITY;
    return 10 * log10(loss->signal / loss->noise);
}
