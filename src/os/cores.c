/* How many threads this process can keep busy, and on which cores. */
#include "os/pool.h"

#include "base/numbers.h"
#include "os/process.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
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

static int find_openmp(struct dl_phdr_info *library, size_t size, void *path)
{
    (void)size;
    const char *name = basename(library->dlpi_name);
    if (strncmp(name, "libgomp", 7) != 0 && strncmp(name, "libomp.", 7) != 0 &&
        strncmp(name, "libomp-", 7) != 0 && strncmp(name, "libiomp5", 8) != 0)
        return 0;
    snprintf(path, PATH_MAX, "%s", library->dlpi_name);
    return 1;
}

/* Under these settings, OpenMP pins the thread that loads it to the first of its places. Together
 * the places are what the process was given. */
static void add_openmp_places(cpu_set_t *allowed)
{
    char path[PATH_MAX];
    bool binds = process_setting("OMP_PROC_BIND") || process_setting("OMP_PLACES") ||
                 process_setting("GOMP_CPU_AFFINITY") || process_setting("KMP_AFFINITY");
    void *library =
        binds && dl_iterate_phdr(find_openmp, path) ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return;
    int (*count_places)(void), (*count_cores)(int), cores[CPU_SETSIZE];
    void (*list_cores)(int, int *);
    *(void **)&count_places = dlsym(library, "omp_get_num_places");
    *(void **)&count_cores = dlsym(library, "omp_get_place_num_procs");
    *(void **)&list_cores = dlsym(library, "omp_get_place_proc_ids");
    int places = count_places && count_cores && list_cores ? count_places() : 0;
    for (int place = 0; place < places && count_cores(place) <= CPU_SETSIZE; place++) {
        list_cores(place, cores);
        for (int i = 0, count = count_cores(place); i < count; i++)
            CPU_SET((size_t)cores[i], allowed);
    }
    dlclose(library);
}

bool allowed_cores(cpu_set_t *allowed)
{
    if (sched_getaffinity(0, sizeof *allowed, allowed) != 0)
        return false;
    add_openmp_places(allowed);
    return true;
}

int usable_cores(void)
{
    cpu_set_t allowed;
    int64_t cores = allowed_cores(&allowed) ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    cores = min64(cores, cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
    return (int)max64(1, min64(cores, MOST_THREADS));
}
