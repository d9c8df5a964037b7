/* The input of an aggregate: IPC files and pipes, one after another, with only the used columns. */
#pragma once

#include "gpu/formats/ipc_reader.h"

#include <spillfs/agg.h>

struct arrow_scan {
    const struct op_env *env;
    const char *const *paths;
    size_t count;

    /* All optional. */
    void (*warn)(const char *text);
    void (*will_open)(void *context, const char *path);
    /* `batch` is NULL for an input that has none. */
    void (*did_read)(void *context, const struct ArrowSchema *schema,
                     const struct ArrowArray *batch);
    void *context;
};

/*
 * Opens the first input; each of the others is opened, and held to the first's types, in its turn.
 * The scan takes its share of `options->memory`, and leaves the aggregate's there.
 * What `scan` points at is copied, but for `env` and `context`.
 */
int arrow_scan_open(const struct arrow_scan *scan, struct spillfs_agg_options *options,
                    struct ArrowArrayStream *out, struct arrow_error *error);
