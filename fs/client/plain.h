/* Views of files outside a mount: plain mappings, with no lock and no ledger. */
#pragma once

#include "gpu/ops/op_env.h"

struct plain_view;

/* `range` says which bytes of `fd`; it is not empty. Failures set spillfs_error(). */
int plain_acquire(int fd, const struct op_range *range, enum op_tier tier, struct plain_view **out);
void *plain_data(const struct plain_view *view);
int plain_release(struct plain_view *view, void *stream);
