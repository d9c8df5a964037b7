/*
 * Groups that do not fit are written as records to a few buffers, chosen by their hash. Each buffer
 * is later the input of a pass of its own, with a new hash, which may spill in its turn.
 */
#pragma once

#include "gpu/ops/agg/run.h"

int agg_spill_open(struct agg_run *run);
void agg_spill_close(struct agg_run *run);

/* Writes out all of the worker's rows, and resets its table. */
int agg_spill_table(struct agg_worker *worker);

/*
 * Ends a pass. If any worker spilled, the others do too, the pass's buffers join those that wait,
 * and the tables are left empty.
 */
int agg_spill_end_pass(struct agg_run *run);

bool agg_spill_is_waiting(const struct agg_run *run);
/* Starts a pass: adds the newest waiting buffer to the tables, which must be empty. */
int agg_spill_read_next(struct agg_run *run);
