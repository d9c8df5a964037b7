#pragma once

#include "gpu/ops/agg/plan.h"

/* The plan as a tree with LORE IDs, to be freed with free(). NULL if out of memory. */
char *agg_explain(struct agg_plan *const plans[2], const struct ArrowSchema *input);

const char *agg_mode_name(struct agg_stage stage);
