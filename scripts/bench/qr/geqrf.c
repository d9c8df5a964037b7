/*
 * The peers of `spillfs qr`, from the very libraries that it loads: `geqrf cpu|gpu ROWS COLUMNS`
 * reads column-major doubles from standard input, and prints the seconds that dgeqrf took in core,
 * then the magnitude of R's last diagonal entry. On the GPU, the time includes both transfers.
 */
#include "gpu/device/gpu.h"
#include "gpu/ops/qr/blas.h"
#include "gpu/ops/qr/cuda_libraries.h"

#include <dlfcn.h>
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MUST(call) ((call) ? errx(1, "%s failed. %s", #call, gpu_error()) : (void)0)

struct matrix {
    double *data;
    int rows, columns;
    size_t bytes;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double on_cpu(struct matrix *a)
{
    const struct blas *blas = blas_load();
    MUST(!blas || !(a->data = malloc(a->bytes)) || fread(a->data, a->bytes, 1, stdin) != 1);
    int (*dgeqrf)(int, int, int, double *, int, double *, double *, int) =
        dlsym(blas->lapacke, "LAPACKE_dgeqrf_work");
    double wanted, *tau = malloc(a->columns * sizeof *tau);
    MUST(dgeqrf(BLAS_COLUMN_MAJOR, a->rows, a->columns, a->data, a->rows, tau, &wanted, -1));
    double *work = malloc((size_t)wanted * sizeof *work), start = now();
    MUST(dgeqrf(BLAS_COLUMN_MAJOR, a->rows, a->columns, a->data, a->rows, tau, work, (int)wanted));
    double seconds = now() - start;
    free(work);
    free(tau);
    return seconds;
}

static double on_gpu(struct matrix *a)
{
    const struct cuda_libraries *cuda = cuda_libraries_load();
    struct gpu *gpu;
    void *stream, *handle, *params, *device, *tau, *info, *scratch, *host_scratch;
    size_t device_bytes, host_bytes;
    MUST(!cuda || gpu_open(0, &gpu) || gpu_enter(gpu) || gpu_stream_create(gpu, &stream));
    MUST(gpu_alloc_pinned(gpu, a->bytes, (void **)&a->data));
    MUST(fread(a->data, a->bytes, 1, stdin) != 1);
    MUST(cuda->solver_create(&handle) || cuda->solver_set_stream(handle, stream) ||
         cuda->params_create(&params));
    MUST(gpu_alloc(gpu, a->bytes, &device) || gpu_alloc(gpu, a->columns * sizeof(double), &tau) ||
         gpu_alloc(gpu, sizeof(int), &info));
    MUST(cuda->geqrf_bytes(handle, params, a->rows, a->columns, CUDA_DOUBLE, device, a->rows,
                           CUDA_DOUBLE, tau, CUDA_DOUBLE, &device_bytes, &host_bytes));
    MUST(gpu_alloc(gpu, device_bytes + 1, &scratch) || !(host_scratch = malloc(host_bytes + 1)));

    double start = 0;
    for (int timed = 0; timed < 2; timed++) { /* the first round loads the kernels */
        start = now();
        MUST(gpu_copy_to_device(gpu, device, a->data, a->bytes, stream));
        MUST(cuda->geqrf(handle, params, a->rows, a->columns, CUDA_DOUBLE, device, a->rows,
                         CUDA_DOUBLE, tau, CUDA_DOUBLE, scratch, device_bytes, host_scratch,
                         host_bytes, info));
        MUST(timed && gpu_copy_to_host(gpu, a->data, device, a->bytes, stream));
        MUST(gpu_stream_wait(gpu, stream));
    }
    double seconds = now() - start;
    MUST(cuda->params_destroy(params) || cuda->solver_destroy(handle));
    free(host_scratch);
    return seconds;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: geqrf cpu|gpu ROWS COLUMNS < DOUBLES");
    static struct matrix a;
    a = (struct matrix){.rows = atoi(argv[2]), .columns = atoi(argv[3])};
    MUST(a.columns < 1 || a.rows < a.columns);
    a.bytes = sizeof(double) * a.rows * a.columns;
    double seconds = strcmp(argv[1], "gpu") == 0 ? on_gpu(&a) : on_cpu(&a);
    printf("%.9f %.17g\n", seconds, fabs(a.data[(size_t)(a.columns - 1) * (a.rows + 1)]));
    return 0;
}
