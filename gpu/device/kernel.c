/* Loads embedded fatbins and launches their kernels. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/device/driver.h"

struct gpu_kernel {
    struct gpu_kernel *next;
    const struct gpu *gpu;
    const struct gpu_image *image;
    cu_module module;
    cu_function function;
    unsigned shared_limit; /* the dynamic shared memory that it has been allowed so far */
    char name[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the list, and each shared_limit */
static struct gpu_kernel *kernels;

static int find_locked(struct gpu *gpu, const struct gpu_image *image, const char *name,
                       struct gpu_kernel **out)
{
    cu_module module = NULL;
    for (*out = kernels; *out; *out = (*out)->next) {
        if ((*out)->gpu != gpu || (*out)->image != image)
            continue;
        if (strcmp((*out)->name, name) == 0)
            return 0;
        module = (*out)->module;
    }
    cu_function function = NULL;
    int error = 0;
    if (!module)
        error = GPU_CALL(gpu, cu.module_load(&module, image->data), "load the GPU kernels");
    if (!error)
        error = GPU_CALL(gpu, cu.module_function(&function, module, name), "find a GPU kernel");
    if (error)
        return error;

    size_t name_bytes = strlen(name) + 1;
    struct gpu_kernel *kernel = malloc(sizeof *kernel + name_bytes);
    if (!kernel)
        return gpu_fail(-ENOMEM, "out of memory");
    *kernel = (struct gpu_kernel){kernels, gpu, image, module, function, 0};
    memcpy(kernel->name, name, name_bytes);
    *out = kernels = kernel;
    return 0;
}

int gpu_kernel_find(struct gpu *gpu, const struct gpu_image *image, const char *name,
                    struct gpu_kernel **out)
{
    if (!image->bytes)
        return gpu_fail(-ENODEV, "this build has no GPU kernels; build again with nvcc on PATH");
    pthread_mutex_lock(&lock);
    int error = find_locked(gpu, image, name, out);
    pthread_mutex_unlock(&lock);
    return error;
}

/* More than 48 KiB must be asked for. The limit only rises, so launches may race. */
static int allow_shared(struct gpu *gpu, struct gpu_kernel *kernel, unsigned bytes)
{
    int error = 0;
    pthread_mutex_lock(&lock);
    if (bytes > kernel->shared_limit) {
        error =
            GPU_CALL(gpu, cu.function_set(kernel->function, CU_DYNAMIC_SHARED_LIMIT, (int)bytes),
                     "give a kernel its shared memory");
        if (!error)
            kernel->shared_limit = bytes;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

int gpu_launch(struct gpu *gpu, struct gpu_kernel *kernel, const struct gpu_shape *shape,
               void *stream, void **arguments)
{
    const unsigned *grid = shape->grid;
    const unsigned *block = shape->block;
    int error = allow_shared(gpu, kernel, shape->shared_bytes);
    if (error || !grid[0])
        return error;
    return GPU_CALL(gpu,
                    cu.launch(kernel->function, grid[0], grid[1] ?: 1, grid[2] ?: 1, block[0],
                              block[1] ?: 1, block[2] ?: 1, shape->shared_bytes, stream, arguments,
                              NULL),
                    "launch a GPU kernel");
}
