/* The threads of a warp wait for each other's slots, which needs sm_70 or later. */
#include "gpu/ops/agg/kernels.h"

#define KERNEL extern "C" __global__ __launch_bounds__(AGG_BLOCK_THREADS, 2) void

static __device__ agg_thread this_thread(uint64_t *shared)
{
    return {threadIdx.x, blockDim.x, (uint64_t)blockIdx.x * blockDim.x + threadIdx.x,
            (uint64_t)gridDim.x * blockDim.x, shared};
}

KERNEL agg_add(const __grid_constant__ agg_launch launch)
{
    extern __shared__ uint64_t shared[];
    const agg_thread thread = this_thread(shared);
    agg_clear_shared(&launch, thread);
    __syncthreads();
    agg_add_rows_of_thread(&launch, thread);
    __syncthreads();
    agg_flush_shared(&launch, thread);
}

KERNEL agg_rehash(const __grid_constant__ agg_launch launch)
{
    agg_rehash_slots(&launch, this_thread(nullptr));
}

KERNEL agg_export(const __grid_constant__ agg_launch launch)
{
    agg_export_slots(&launch, this_thread(nullptr));
}
