/* The command line of `spillfs agg`. */
#pragma once

#include "fs/cli/lore_flags.h"

#include <spillfs/agg.h>

struct agg_command {
    struct spillfs_agg_options options;
    char *by, *aggs; /* what `options` points at */
    const char *const *inputs;
    size_t input_count;
    const char *output;
    bool explain, json, quiet;
    struct lore_flags lore;
};

/* CLI_GO_ON or an exit status. Free the command in any case. */
int agg_command_parse(int argc, char **argv, struct agg_command *command);
void agg_command_free(struct agg_command *command);
