/* Reads the input stream on the caller's thread, and hands slices of its batches to the workers. */
#pragma once

#include "gpu/ops/agg/run.h"

/* Adds all of the input to the workers' tables, or to the GPU's. */
int agg_feed_input(struct agg_run *run);
