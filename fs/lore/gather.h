/* Puts a task's inputs and outputs into a draft. */
#pragma once

#include "fs/lore/store.h"

/* Adds files, directories, removed, rows and bytes to `manifest`. 0 or a negative errno. */
int lore_gather(const struct lore_draft *draft, bool may_split, json_t *manifest,
                struct lore_error *error);
