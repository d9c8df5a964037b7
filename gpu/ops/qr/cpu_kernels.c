/* The kernel table on CBLAS and LAPACKE. The schedule supplies the parallelism. */
#include "gpu/ops/qr/blas.h"
#include "gpu/ops/qr/engine.h"

#include <stdio.h>
#include <string.h>

/* Calls the routine in the precision of `block`. */
#define CALL(worker, block, routine, ...)                                                          \
    ((block).element == sizeof(float) ? blas_of(worker)->s.routine(__VA_ARGS__)                    \
                                      : blas_of(worker)->d.routine(__VA_ARGS__))
#define OPERAND(block) (void *)(block).data, (int)(block).ld
#define TRIANGLE(flags)                                                                            \
    BLAS_COLUMN_MAJOR, BLAS_LEFT, (flags)&QR_LOWER ? BLAS_LOWER : BLAS_UPPER,                      \
        (flags)&QR_TRANSPOSE ? BLAS_TRANSPOSE : BLAS_PLAIN,                                        \
        (flags)&QR_UNIT ? BLAS_UNIT : BLAS_NON_UNIT

static const struct blas *blas_of(const struct qr_worker *worker)
{
    return worker->engine->library;
}

static int open_cpu(struct qr_engine *engine, struct qr_machine *machine)
{
    const struct blas *blas = blas_load();
    (void)machine;
    if (!blas)
        return qr_fail(engine, -ENODEV,
                       "cannot load LAPACKE and OpenBLAS; install them "
                       "(on Debian: apt-get install liblapacke libopenblas0)");
    engine->library = (void *)blas;
    blas_keep_to_one_thread(true);
    snprintf(engine->outcome->device_name, sizeof engine->outcome->device_name, "%s", blas->name);
    return 0;
}

static void close_cpu(struct qr_engine *engine)
{
    if (engine->library)
        blas_keep_to_one_thread(false);
}

static int gemm(struct qr_worker *worker, bool transpose_a, struct qr_size size, int64_t depth,
                double alpha, struct qr_block a, struct qr_block b, double beta, struct qr_block c)
{
    CALL(worker, c, gemm, BLAS_COLUMN_MAJOR, transpose_a ? BLAS_TRANSPOSE : BLAS_PLAIN, BLAS_PLAIN,
         size.rows, size.columns, depth, alpha, OPERAND(a), OPERAND(b), beta, OPERAND(c));
    return 0;
}

static int add(struct qr_worker *worker, struct qr_size size, double alpha, struct qr_block a,
               bool replace, struct qr_block c)
{
    for (int64_t column = 0; column < size.columns; column++) {
        void *from = qr_at(a, 0, column).data, *to = qr_at(c, 0, column).data;
        if (replace && alpha == 1) {
            memcpy(to, from, size.rows * c.element);
            continue;
        }
        if (replace)
            memset(to, 0, size.rows * c.element);
        if (alpha != 0)
            CALL(worker, c, axpy, size.rows, alpha, from, 1, to, 1);
    }
    return 0;
}

static int trmm(struct qr_worker *worker, unsigned triangle, struct qr_size size, struct qr_block a,
                struct qr_block b, struct qr_block c)
{
    add(worker, size, 1, b, true, c);
    CALL(worker, c, trmm, TRIANGLE(triangle), size.rows, size.columns, 1, OPERAND(a), OPERAND(c));
    return 0;
}

static int trsm(struct qr_worker *worker, unsigned triangle, struct qr_size size, struct qr_block a,
                struct qr_block b)
{
    CALL(worker, b, trsm, TRIANGLE(triangle), size.rows, size.columns, 1, OPERAND(a), OPERAND(b));
    return 0;
}

static int geqrt(struct qr_worker *worker, struct qr_size size, struct qr_block a,
                 struct qr_block t)
{
    int info =
        CALL(worker, a, geqrt3, BLAS_COLUMN_MAJOR, size.rows, size.columns, OPERAND(a), OPERAND(t));
    return info ? qr_fail(worker->engine, -EIO, "LAPACK's geqrt3 failed with info %d", info) : 0;
}

const struct qr_kernels qr_cpu_kernels = {
    .open = open_cpu,
    .close = close_cpu,
    .gemm = gemm,
    .trmm = trmm,
    .trsm = trsm,
    .add = add,
    .geqrt = geqrt,
};
