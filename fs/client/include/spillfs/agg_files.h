/* The hash aggregate of spillfs/agg.h, reading Arrow IPC files as `spillfs agg` does. */
#pragma once

#include <spillfs/agg.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Like spillfs_agg, with the files at `paths` as its input. They are read through range views, so
 * they may be far larger than memory. It also fails, here or in output->get_next, with -EBADMSG for
 * a file that is damaged or not Arrow IPC, and with -ENOTSUP for one past a limit of the reader.
 */
__attribute__((visibility("default"))) int
spillfs_agg_files(const struct spillfs_agg_options *options, const char *const *paths, size_t count,
                  struct ArrowArrayStream *output, struct spillfs_agg_error *error);

#ifdef __cplusplus
}
#endif
