#include "gpu/ops/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

/* Lowers `*limit` to the number in the file, if there is one. */
static void lower_to(const char *group, const char *name, uint64_t *limit)
{
    char path[PATH_MAX + 64], text[32];
    snprintf(path, sizeof path, CGROUP_ROOT "%s/%s", group, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    uint64_t value = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
    fclose(file);
    if (value && value < *limit)
        *limit = value;
}

uint64_t machine_memory(void)
{
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();
    char line[PATH_MAX];
    lower_to("/memory", "memory.limit_in_bytes", &bytes); /* version 1, as a container sees it */
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        if (strncmp(line, "0::", 3) != 0)
            continue;
        char *group = line + 3;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = '\0';
            lower_to(group, "memory.max", &bytes);
        }
    }
    if (groups)
        fclose(groups);
    return bytes;
}

unsigned machine_cores(void)
{
    const char *setting = getenv("SPILLFS_THREADS");
    long count = setting ? strtol(setting, NULL, 10) : 0;
    cpu_set_t cores;
    if (count < 1)
        count = sched_getaffinity(0, sizeof cores, &cores) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                           : CPU_COUNT(&cores);
    return count < 1 ? 1 : count > CPU_SETSIZE ? CPU_SETSIZE : (unsigned)count;
}
