/* The one device, its context, and the faults. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/device/libcuda/stand_in.h"

static struct stand_in_control private_control;
struct stand_in_control *stand_in_control = &private_control;
static _Thread_local int context_depth;

void require(bool condition, const char *rule)
{
    if (condition)
        return;
    fprintf(stderr, "stand-in device: %s\n", rule);
    abort();
}

__attribute__((constructor)) static void map_control(void)
{
    const char *path = getenv("STAND_IN_CONTROL");
    if (!path)
        return;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    stand_in_control =
        mmap(NULL, sizeof *stand_in_control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(stand_in_control != MAP_FAILED, "STAND_IN_CONTROL must name a file");
    close(fd);
}

bool has_context(void)
{
    return context_depth > 0;
}

bool fault_fires(void)
{
    int64_t left = stand_in_control->fail_at;
    do {
        if (left == 0)
            return false;
        if (left == 1 && stand_in_control->lasting)
            break;
    } while (!atomic_compare_exchange_weak(&stand_in_control->fail_at, &left, left - 1));
    stand_in_control->faults += left == 1;
    return left == 1;
}

void count_up(_Atomic int64_t *counter, _Atomic int64_t *peak, int64_t amount)
{
    int64_t now = atomic_fetch_add(counter, amount) + amount;
    for (int64_t was = *peak; now > was && !atomic_compare_exchange_weak(peak, &was, now);) {
    }
}

cu_result cuInit(unsigned flags)
{
    return flags ? CU_INVALID_VALUE : CU_OK;
}

cu_result cuGetErrorString(cu_result result, const char **text)
{
    *text = result == CU_OUT_OF_MEMORY ? "out of memory" : "the stand-in failed";
    return CU_OK;
}

cu_result cuDeviceGetCount(int *count)
{
    *count = 1;
    return CU_OK;
}

cu_result cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal ? CU_INVALID_DEVICE : CU_OK;
}

cu_result cuDeviceGetName(char *name, int size, int device)
{
    snprintf(name, size, "stand-in for tests");
    return CU_OK;
}

cu_result cuDeviceGetUuid_v2(struct cu_uuid *uuid, int device)
{
    memset(uuid, 0x51, sizeof *uuid);
    return CU_OK;
}

cu_result cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    int64_t capacity = stand_in_control->capacity;
    *bytes = capacity ? capacity : 1 << 30;
    return CU_OK;
}

cu_result cuMemGetInfo_v2(size_t *available, size_t *total)
{
    cuDeviceTotalMem_v2(total, 0);
    size_t allocated = stand_in_control->allocated;
    *available = allocated < *total ? *total - allocated : 0;
    return has_context() ? CU_OK : CU_INVALID_CONTEXT;
}

cu_result cuDeviceGetAttribute(int *value, unsigned attribute, int device)
{
    *value = attribute == CU_HAS_VIRTUAL_MEMORY || attribute == CU_HAS_DESCRIPTOR_HANDLES;
    return CU_OK;
}

cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device)
{
    *context = (cu_context)&private_control;
    return CU_OK;
}

cu_result cuCtxPushCurrent_v2(cu_context context)
{
    require(context == (cu_context)&private_control, "only the primary context exists");
    context_depth++;
    return CU_OK;
}

cu_result cuCtxPopCurrent_v2(cu_context *context)
{
    require(context_depth-- > 0, "a pop must follow a push");
    return cuDevicePrimaryCtxRetain(context, 0);
}

cu_result cuModuleLoadData(cu_module *module, const void *image)
{
    return CU_NO_BINARY_FOR_GPU;
}

cu_result cuModuleGetFunction(cu_function *function, cu_module module, const char *name)
{
    return CU_NO_BINARY_FOR_GPU;
}

cu_result cuFuncSetAttribute(cu_function function, unsigned attribute, int value)
{
    return CU_NO_BINARY_FOR_GPU;
}

cu_result cuLaunchKernel(cu_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_bytes, cu_stream stream, void **arguments, void **extra)
{
    return CU_NO_BINARY_FOR_GPU;
}
