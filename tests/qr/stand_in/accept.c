/* Linked into a copy of the command, so that it takes the stand-in driver where a GPU belongs. */
#include "gpu/device/gpu.h"

int __wrap_gpu_probe(struct gpu_info *info);

int __wrap_gpu_probe(struct gpu_info *info)
{
    struct gpu *gpu;
    int err = gpu_open(0, &gpu);
    if (!err && info)
        *info = *gpu_describe(gpu);
    return err;
}
