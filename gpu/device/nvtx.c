/* NVTX is header-only, so its ranges exist only in a build that found the toolkit. */
#include "gpu/device/gpu.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) ((void)(name))
#define nvtxRangePop() ((void)0)
#endif

void gpu_range_push(const char *name)
{
    nvtxRangePushA(name);
}

void gpu_range_pop(void)
{
    nvtxRangePop();
}
