#include "gpu/ops/machine.h"

#include <sched.h>
#include <stdlib.h>

unsigned machine_cores(void)
{
    const char *setting = getenv("SPILLFS_THREADS");
    long count = setting ? strtol(setting, NULL, 10) : 0;
    return count < 1 ? machine_usable_cores() : count > CPU_SETSIZE ? CPU_SETSIZE : (unsigned)count;
}
