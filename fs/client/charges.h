/* One task's workspace charges on a mount. Thread-safe; failures set spillfs_error(). */
#pragma once

#include "fs/client/buffer.h"

struct charges {
    struct spillfs_buffer *node; /* whose account is charged */
    struct session *session;
    struct spillfs_options options;
};

/* `options` have been through options_read. -ENOTSUP if `path` is not on a mount. */
int charges_open(struct charges *charges, const char *path, const struct spillfs_options *options);
void charges_close(struct charges *charges);

int charges_add(const struct charges *charges, enum spillfs_tier tier, uint64_t bytes);
void charges_remove(const struct charges *charges, enum spillfs_tier tier, uint64_t bytes);
int charges_budget(const struct charges *charges, enum spillfs_tier tier, uint64_t *bytes);
