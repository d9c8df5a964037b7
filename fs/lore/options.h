/* Triggers and settings, from flags, the library or `lore arm`. */
#pragma once

#include "fs/lore/text.h"

#include <spillfs/lore.h>

#define LORE_DEFAULT_MAX_SIZE (UINT64_C(16) << 30)

struct spillfs_lore_options {
    char *select, *out, *mount, *fingerprint;
    char *env; /* names, separated by commas */
    uint32_t first, partitions;
    bool failed, profile, has_slower_than;
    uint64_t slower_than; /* nanoseconds */
    uint64_t max_size;    /* 0 unless set */
    json_t *given;        /* each name with its value as text: what `lore arm` stores */
    struct lore_error error;
};

bool lore_options_have_trigger(const struct spillfs_lore_options *options);
/* Sets each member of `given`. Names that this version does not know are passed over. */
void lore_options_load(struct spillfs_lore_options *options, json_t *given);
