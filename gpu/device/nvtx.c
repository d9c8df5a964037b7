/* NVTX is header-only, so its ranges exist only in a build that found the toolkit. */
#include "gpu/device/gpu.h"

#include <pthread.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) ((void)(name))
#define nvtxRangePop() ((void)0)
#endif

/* NVTX fills in its table on first use, while other threads may already be reading it. */
static void start_nvtx(void)
{
    nvtxRangePushA("spillfs");
    nvtxRangePop();
}

void gpu_range_push(const char *name)
{
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_nvtx);
    nvtxRangePushA(name);
}

void gpu_range_pop(void)
{
    nvtxRangePop();
}
