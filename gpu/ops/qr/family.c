/* Least squares and the checks, made from the sweeps and products. */
#include "gpu/ops/qr/engine.h"

#include <inttypes.h>

int qr_least_squares(struct qr_engine *engine, const struct qr_factors *factors, bool wide,
                     const char *a_name, const struct qr_matrix *b, const struct qr_matrix *x)
{
    int64_t dependent, order = factors->columns, block_rows = factors->tiling.block_rows;
    int err = qr_find_dependent(engine, factors, &dependent);
    if (err)
        return err;
    if (dependent >= 0)
        return qr_fail(engine, -EDOM,
                       "%s is singular: %s %" PRId64 " is zero or, to within rounding, a "
                       "combination of the others; remove it%s or regularise the problem",
                       a_name, wide ? "row" : "column", dependent,
                       factors->type.size == sizeof(float) ? ", use float64," : "");

    struct qr_matrix r = qr_factors_r(factors), lower = qr_transposed(r), y = {0};
    int64_t rows = wide || order <= block_rows ? order : factors->rows;
    err = qr_create(engine, rows, qr_columns(b), block_rows, factors->type.size, &y);
    if (!err && wide)
        err = qr_solve_triangle(engine, &lower, b, &y) ?: qr_apply(engine, factors, false, &y, x);
    else if (!err)
        err = qr_apply(engine, factors, true, b, &y) ?: qr_solve_triangle(engine, &r, &y, x);
    qr_destroy(engine, &y);
    return err;
}

/* An exact result passes even where the scale is zero. */
static double ratio_of(long double error, long double scale, int64_t element)
{
    return error == 0 ? 0 : (double)(error / (scale * qr_epsilon(element)));
}

static int norm_of_difference(struct qr_engine *engine, const struct qr_matrix *addend,
                              const struct qr_matrix *left, const struct qr_matrix *right,
                              bool transpose, long double *norm)
{
    struct qr_matrix difference = {0};
    int err = qr_subtract_product(engine, addend, left, right, &difference);
    difference.transposed = transpose;
    err = err ?: qr_norm(engine, &difference, NULL, norm);
    qr_destroy(engine, &difference);
    return err;
}

int qr_check_residual(struct qr_engine *engine, const struct qr_matrix *a,
                      const struct qr_matrix *q, const struct qr_matrix *r, bool lq, double *ratio)
{
    struct qr_matrix original = lq ? qr_transposed(*a) : *a;
    long double error = 0, size = 0;
    int err = norm_of_difference(engine, a, q, r, lq, &error);
    err = err ?: qr_norm(engine, &original, NULL, &size);
    if (!err)
        *ratio = ratio_of(error, size * qr_rows(r), q->type.size);
    return err;
}

int qr_check_orthogonality(struct qr_engine *engine, const struct qr_matrix *q, double *ratio)
{
    int64_t order = qr_columns(q);
    struct qr_matrix identity = qr_identity(order, order), transposed = qr_transposed(*q);
    long double error = 0;
    int err = norm_of_difference(engine, &identity, &transposed, q, false, &error);
    if (!err)
        *ratio = ratio_of(error, order, q->type.size);
    return err;
}

int qr_check_solution(struct qr_engine *engine, const struct qr_matrix *a,
                      const struct qr_matrix *b, const struct qr_matrix *x, double *ratio)
{
    struct qr_matrix residual = {0}, transposed = qr_transposed(*a);
    long double error = 0, a_size = 0, b_size = 0, x_size = 0;
    int err = qr_subtract_product(engine, b, a, x, &residual);
    err = err ?: norm_of_difference(engine, NULL, &transposed, &residual, false, &error);
    qr_destroy(engine, &residual);
    err = err ?: qr_norm(engine, a, NULL, &a_size);
    err = err ?: qr_norm(engine, b, NULL, &b_size);
    err = err ?: qr_norm(engine, x, NULL, &x_size);
    if (!err)
        *ratio = ratio_of(error, (a_size * x_size + b_size) * qr_columns(a), x->type.size);
    return err;
}

int qr_check_apply(struct qr_engine *engine, const struct qr_factors *factors, bool transpose,
                   const struct qr_matrix *c, const struct qr_matrix *out, double *ratio)
{
    struct qr_matrix undone = {0};
    long double error = 0, size = 0;
    int err = qr_create(engine, factors->rows, qr_columns(c), factors->tiling.block_rows,
                        out->type.size, &undone);
    err = err ?: qr_apply(engine, factors, !transpose, out, &undone);
    err = err ?: qr_norm(engine, &undone, c, &error);
    qr_destroy(engine, &undone);
    err = err ?: qr_norm(engine, c, NULL, &size);
    if (!err)
        *ratio = ratio_of(error, size * factors->rows, factors->type.size);
    return err;
}
