/* The peaks that a scale rule tries. */
#include "ir/spec.h"

#include "base/numbers.h"

#include <float.h>
#include <math.h>

double spec_peak(const spec *type)
{
    if (type->peak_count)
        return type->peaks[0];
    return type->rule == RULE_MINMAX ? (double)low_bits(type->element.bits)
                                     : format_largest(&type->element);
}

/* The last step of the format, as a share of its peak. */
static double last_step(const spec *type)
{
    const format *f = &type->element;
    if (type->rule == RULE_MINMAX)
        return 1 / spec_peak(type);
    double below = f->table ? table_ranked(f->table, f->table->ranks - 2)
                            : format_magnitude(f, format_largest_code(f) - 1);
    return 1 - below / format_largest(f);
}

/* In average steps. The longer a block is, the further its maximum lies beyond the rest of it. */
static double most_clipped(const spec *type)
{
    enum { SHORTEST = 16, LONGEST = 1024 };
    int64_t length = saturating_multiply(type->block.rows, type->block.columns);
    double steps = ilogb((double)max64(min64(length, LONGEST), SHORTEST)) - 2.5;
    return ldexp(steps, 1 - type->element.bits);
}

static void add_peak(peak_list *list, double peak)
{
    list->values[list->count++] = (float)fmax(fmin(peak, FLT_MAX), FLT_TRUE_MIN);
}

peak_list spec_peaks(const spec *type)
{
    peak_list list = {0};
    double peak = spec_peak(type);
    add_peak(&list, peak);
    for (int i = 1; i < type->peak_count; i++)
        add_peak(&list, type->peaks[i]);
    if (type->searches && type->scale.mantissa_bits == 0) {
        add_peak(&list, peak / 2);
        add_peak(&list, peak * 2);
    } else if (type->searches) {
        /* With zero points, each scale is tried three times. */
        int gaps = (type->rule == RULE_MINMAX ? SEARCHED_PEAKS / 2 : SEARCHED_PEAKS) - 1;
        double least = fmax(1 - 1.25 * last_step(type), 0.5), most = 1 + most_clipped(type);
        for (int i = 0; i <= gaps; i++)
            add_peak(&list, peak * (least + (most - least) * i / gaps));
    }
    return list;
}

double spec_least_peak(const spec *type)
{
    peak_list list = spec_peaks(type);
    double least = spec_peak(type);
    for (int i = 1; i < list.count; i++)
        least = list.values[i] < least ? list.values[i] : least;
    return least;
}
