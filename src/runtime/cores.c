/* How many threads this process can keep busy. */
#include "runtime/pool.h"

#include "base/numbers.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Reads up to two numbers. A word such as "max" reads as 0, which stands for no limit. */
static void read_numbers(const char *directory, const char *name, int64_t numbers[2])
{
    char path[PATH_MAX + 64], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    char *rest = NULL;
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t quota_in(const char *directory)
{
    int64_t limit[2], period[2];
    read_numbers(directory, "cpu.max", limit);
    if (limit[0] <= 0) {
        read_numbers(directory, "cpu.cfs_quota_us", limit);
        read_numbers(directory, "cpu.cfs_period_us", period);
        limit[1] = period[0];
    }
    return limit[0] > 0 && limit[1] > 0 ? divide_up(limit[0], limit[1]) : INT64_MAX;
}

int64_t cgroup_cores(const char *membership_path, const char *root)
{
    FILE *membership = fopen(membership_path, "re");
    if (!membership)
        return INT64_MAX;
    int64_t cores = INT64_MAX;
    char line[PATH_MAX / 2], directory[PATH_MAX];
    /* Each line is id:controllers:path. Version 2 names no controller. */
    while (fgets(line, sizeof line, membership)) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        if (*controllers && !strstr(controllers, "cpu"))
            continue;
        /* A group's ancestors limit it too. */
        for (char *slash = group + strlen(group); slash; slash = strrchr(group, '/')) {
            *slash = '\0';
            snprintf(directory, sizeof directory, "%s/%s%s", root, controllers, group);
            cores = min64(cores, quota_in(directory));
        }
    }
    fclose(membership);
    return cores;
}

int usable_cores(void)
{
    cpu_set_t allowed;
    int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : sysconf(_SC_NPROCESSORS_ONLN);
    cores = min64(cores, cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
    return (int)max64(1, min64(cores, MOST_THREADS));
}
