/* Norms and the rank of R. Both take a pass or two over a matrix, so the calling thread does them.
 */
#include "gpu/ops/qr/engine.h"

#include <math.h>

static int read_doubles(struct qr_engine *engine, const struct qr_matrix *matrix,
                        struct qr_region region, double *to)
{
    struct qr_move move = {matrix, region, {(char *)to, region.rows, sizeof *to}, false};
    return qr_worker_copy(engine->mover, &move);
}

/* ---- The infinity norm ---- */

struct norm {
    struct qr_engine *engine;
    const struct qr_matrix *matrix, *minus;
    double *values, *others;
    long double *sums; /* they must not overflow where the entries do not */
};

static int add_to_sums(const struct norm *norm, struct qr_region piece)
{
    int err = read_doubles(norm->engine, norm->matrix, piece, norm->values);
    if (!err && norm->minus)
        err = read_doubles(norm->engine, norm->minus, piece, norm->others);
    for (int64_t i = 0; !err && norm->minus && i < piece.rows * piece.columns; i++)
        norm->values[i] -= norm->others[i];
    for (int64_t row = 0; !err && row < piece.rows; row++) {
        long double sum = 0;
        for (int64_t column = 0; column < piece.columns; column++)
            sum += fabs(norm->values[row + column * piece.rows]);
        norm->sums[row] += sum;
    }
    return err;
}

int qr_norm(struct qr_engine *engine, const struct qr_matrix *matrix, const struct qr_matrix *minus,
            long double *norm)
{
    int64_t rows = qr_rows(matrix), columns = qr_columns(matrix);
    *norm = 0;
    if (!rows || !columns)
        return 0;
    struct workspace *held;
    char *stage = NULL;
    int err = qr_take_stage(engine->mover, &held, &stage);
    if (err)
        return err;
    int64_t capacity = engine->plan.stage / (sizeof(long double) + 2 * sizeof(double));
    struct norm state = {engine, matrix, minus, .sums = (long double *)stage};
    state.values = (double *)(state.sums + capacity);
    state.others = state.values + capacity;
    int64_t height =
        matrix->transposed ? qr_max(capacity / columns, 1) : qr_min(matrix->block_rows, capacity);
    int64_t width = capacity / height;

    qr_begin_phase(engine, "checking", (double)rows * columns);
    for (int64_t row = 0; !err && row < rows; row += height) {
        int64_t count = qr_min(height, rows - row);
        for (int64_t i = 0; i < count; i++)
            state.sums[i] = 0;
        for (int64_t column = 0; !err && column < columns; column += width) {
            struct qr_region piece = {row, column, count, qr_min(width, columns - column)};
            err = add_to_sums(&state, piece)
                      ?: qr_report_progress(engine, (double)row * columns + (double)count * column);
        }
        for (int64_t i = 0; i < count; i++)
            *norm = fmaxl(*norm, state.sums[i]);
    }
    workspace_give(held);
    return err;
}

/*
 * ---- The rank ----
 *
 * R's diagonal can hide a dependence, and a small entry on it may only mean a small column. So R's
 * columns are scaled to length 1, and one step of inverse iteration bounds the least singular value
 * from above. The bound is close wherever that value stands apart, as a dependence makes it.
 */

struct estimate {
    double *x, *lengths;
    double limit; /* growth beyond it proves a dependence */
    int64_t dependent;
};

static double length_of(const double *vector, int64_t count)
{
    long double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (long double)vector[i] * vector[i];
    return (double)sqrtl(squares);
}

/* Solves R' x = z, choosing each z as 1 or -1 so that x grows. */
static void forward_step(struct estimate *estimate, double *column, int64_t index, int64_t order)
{
    double length = estimate->lengths[index] = length_of(column, index + 1), sum = 0;
    if (length == 0 || fabs(column[index] / length) * estimate->limit <= 1) {
        estimate->dependent = index;
        return;
    }
    for (int64_t i = 0; i < index; i++)
        sum -= column[i] / length * estimate->x[i];
    estimate->x[index] = (sum + copysign(1, sum)) / (column[index] / length);
    if (fabs(estimate->x[index]) >= estimate->limit * sqrt((double)order))
        estimate->dependent = index;
}

static void backward_step(struct estimate *estimate, const double *column, int64_t index)
{
    double length = estimate->lengths[index];
    double value = estimate->x[index] /= column[index] / length;
    if (fabs(value) >= estimate->limit)
        estimate->dependent = index;
    for (int64_t i = 0; i < index; i++)
        estimate->x[i] -= column[i] / length * value;
}

static int substitute(struct qr_engine *engine, const struct qr_matrix *r, bool forward,
                      double *stage, struct estimate *estimate)
{
    int64_t order = qr_rows(r), batch = engine->plan.stage / sizeof *stage / order;
    int64_t batches = qr_ceil(order, batch);
    int err = 0;
    qr_begin_phase(engine, "checking the rank", batches);
    for (int64_t i = 0; !err && estimate->dependent < 0 && i < batches; i++) {
        int64_t first = (forward ? i : batches - 1 - i) * batch;
        int64_t count = qr_min(batch, order - first), rows = first + count;
        err = read_doubles(engine, r, (struct qr_region){0, first, rows, count}, stage);
        for (int64_t j = 0; !err && estimate->dependent < 0 && j < count; j++) {
            int64_t at = forward ? j : count - 1 - j;
            if (forward)
                forward_step(estimate, stage + at * rows, first + at, order);
            else
                backward_step(estimate, stage + at * rows, first + at);
        }
        err = err ?: qr_report_progress(engine, i);
    }
    return err;
}

static int64_t largest_entry(const double *vector, int64_t count)
{
    int64_t largest = 0;
    for (int64_t i = 1; i < count; i++)
        if (fabs(vector[i]) >= fabs(vector[largest]))
            largest = i;
    return largest;
}

int qr_find_dependent(struct qr_engine *engine, const struct qr_factors *factors, int64_t *column)
{
    struct qr_matrix r = qr_factors_r(factors);
    int64_t order = qr_rows(&r);
    *column = -1;
    if (!order)
        return 0;
    /* What rounding leaves of a dependent column grows with the length of the sums. */
    double noise = fmin(fmax(sqrt((double)factors->rows), 16), 1024);
    double *vectors = engine->vectors->data;
    struct estimate estimate = {vectors, vectors + order,
                                1 / (noise * qr_epsilon(factors->type.size)), -1};
    struct workspace *held;
    char *stage = NULL;
    int err = qr_take_stage(engine->mover, &held, &stage);
    err = err ?: substitute(engine, &r, true, (double *)stage, &estimate);
    if (!err && estimate.dependent < 0) {
        double length = length_of(estimate.x, order);
        for (int64_t i = 0; i < order; i++)
            estimate.x[i] /= length;
        err = substitute(engine, &r, false, (double *)stage, &estimate);
    }
    if (!err && estimate.dependent < 0 && length_of(estimate.x, order) >= estimate.limit)
        estimate.dependent = largest_entry(estimate.x, order);
    workspace_give(held);
    *column = estimate.dependent;
    return err;
}
