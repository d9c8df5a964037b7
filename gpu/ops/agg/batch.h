/* Writes groups as an Arrow batch: keys, then states or results. */
#pragma once

#include "gpu/ops/agg/run.h"

/* The batch owns its memory, and any of its columns may be moved out of it. */
int agg_batch_write(struct agg_run *run, uint64_t *const *rows, uint64_t count,
                    struct ArrowArray *batch);

/* Depends on the values and types of the user's keys alone. It is part of the state's version. */
uint32_t agg_output_partition(const struct agg_plan *plan, const uint64_t *row);
