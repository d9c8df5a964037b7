// Kernels that the GPU tests run on buffers.
#include <cstdint>

// Waits `delay` clock cycles first, so that a test can release a view while this is still queued.
extern "C" __global__ void add_to_bytes(uint8_t *bytes, uint64_t count, uint32_t addend,
                                        int64_t delay)
{
    for (const int64_t start = clock64(); clock64() - start < delay;) {
    }
    const uint64_t stride = uint64_t{gridDim.x} * blockDim.x;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride)
        bytes[i] = static_cast<uint8_t>(bytes[i] + addend);
}
