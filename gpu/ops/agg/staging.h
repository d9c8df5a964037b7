/* Packs a slice of columns into one block of pinned memory, to reach the GPU in one copy. */
#pragma once

#include "gpu/ops/agg/vector.h"

struct agg_staging {
    uint8_t *host;
    uintptr_t device; /* where the block will lie; the packed pointers point there */
    uint64_t capacity;
    uint64_t used; /* may pass the capacity, in which case the block is incomplete */
};

/* The block begins with the columns, whose row 0 is the slice's first. */
void agg_stage_slice(struct agg_staging *staging, const struct agg_slice *slice, int32_t columns);
/* For columns that are on the device already: only their descriptions are packed. */
void agg_stage_descriptions(struct agg_staging *staging, const struct agg_slice *slice,
                            int32_t columns);
