/* Selectors such as `7[1 3-5], 9[*]`. A range leaves out its end, and a bare ID means ID[*]. */
#pragma once

#include "fs/lore/text.h"

/* 1 if the task is selected, 0 if not, or -EINVAL with a message that shows where the fault is. */
int lore_selector_match(const char *selector, uint32_t id, uint32_t partition,
                        struct lore_error *error);
