#include "tune/order.h"

#include <math.h>

/* Being 5% slower counts as much as one more change. */
static double loss_of(double slowness)
{
    return 20 * log(slowness);
}

static bool setting_equal(setting a, setting b)
{
    return a.value == b.value && a.second == b.second;
}

/* Two neighbouring knobs that move together are one change. `last` gets the first of them. */
static double count_changes(const gemm_schedule *a, const gemm_schedule *b, int *last)
{
    double changes = 0;
    for (int i = 0; i < MOST_KNOBS; i++) {
        setting x = a->settings[i], y = b->settings[i];
        if (setting_equal(x, y) ||
            (i > 0 && setting_equal(x, a->settings[i - 1]) && setting_equal(y, b->settings[i - 1])))
            continue;
        double octaves = fabs(log2((double)x.value / y.value)) +
                         (x.second ? fabs(log2((double)x.second / y.second)) : 0);
        changes += 1 + fmin(octaves, 4) / 5;
        *last = i;
    }
    return changes;
}

void tune_order_favour(tune_order *order, const gemm_schedule *s)
{
    for (int i = 1; i < order->count; i++)
        if (schedule_equal(&order->schedules[i], s))
            order->prospects[i].remoteness = -1e6;
}

tune_order tune_order_start(const schedule_space *space, const gemm_case *product, arena *memory)
{
    tune_order order = {0};
    order.schedules = schedule_list(space, product, &order.count, memory);
    order.prospects = ARENA_NEW(memory, prospect, (size_t)order.count);
    for (int i = 0; i < order.count; i++)
        order.prospects[i] = (prospect){.remoteness = i ? 1e3 : -INFINITY, .parent = -1};
    for (const skeleton *const *each = space->skeletons; *each; each++) {
        gemm_schedule usual = {*each};
        space->complete(product, &usual);
        tune_order_favour(&order, &usual);
    }
    return order;
}

int tune_order_next(const tune_order *order)
{
    int next = -1;
    double least = INFINITY;
    for (int i = 0; i < order->count; i++) {
        const prospect *p = &order->prospects[i];
        if (p->slowness == 0 && p->remoteness + p->penalty < least) {
            least = p->remoteness + p->penalty;
            next = i;
        }
    }
    return next;
}

void tune_order_learn(tune_order *order, int tried, double slowness)
{
    const gemm_schedule *s = &order->schedules[tried];
    prospect *own = &order->prospects[tried];
    own->slowness = slowness;
    int changed = 0, unused = 0;
    bool has_one_change =
        own->parent >= 0 && count_changes(s, &order->schedules[own->parent], &changed) < 2;
    double blame =
        has_one_change ? fmin(loss_of(slowness / order->prospects[own->parent].slowness), 3) : 0;

    for (int i = 0; i < order->count; i++) {
        const gemm_schedule *other = &order->schedules[i];
        prospect *p = &order->prospects[i];
        if (other->skeleton != s->skeleton || p->slowness != 0)
            continue;
        if (blame > 0 && setting_equal(other->settings[changed], s->settings[changed]))
            p->penalty += blame;
        double remoteness = count_changes(other, s, &unused) + loss_of(slowness);
        if (remoteness < p->remoteness) {
            p->remoteness = remoteness;
            p->parent = tried;
        }
    }
}
