/* Adds input to a worker's table, a vector of rows at a time and one column after another. */
#pragma once

#include "gpu/ops/agg/table.h"

struct agg_slice {
    const struct agg_column *columns;
    int64_t first, count;
    uint64_t ordinal; /* in the whole input, of the columns' row 0 */
};

struct agg_vector {
    struct workspace *workspace;
    uint64_t capacity;
    struct agg_keys keys;
    uint64_t **rows;
    uint64_t *values; /* a widened column, or each record's address */
};

/* Fails as workspace_take does. */
int agg_vector_open(struct agg_vector *vector, struct agg_worker *worker);
void agg_vector_close(struct agg_vector *vector);

int agg_add_rows(struct agg_worker *worker, const struct agg_slice *slice);
int agg_add_records(struct agg_worker *worker, const uint8_t *records, uint64_t bytes);
