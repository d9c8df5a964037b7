/*
 * LORE: dump one task as a directory, and replay it from a shell script.
 *
 *     struct spillfs_lore_options *options = spillfs_lore_options_new();
 *     spillfs_lore_options_set(options, "slower-than", "30s");
 *     struct spillfs_lore_task *task = spillfs_lore_begin(7, 3, options);
 *     int failed = do_the_work();
 *     spillfs_lore_end(task, failed ? "the work failed" : NULL, NULL);
 *
 * Between begin and end the task is current on the calling thread. It then captures the operators
 * called on that thread, and the files on the mount that the thread and its child processes use.
 *
 * Capture never fails a task: a problem is one line on stderr, and the work goes on. Every function
 * that takes a task is thread-safe and accepts NULL.
 */
#ifndef SPILLFS_LORE_H
#define SPILLFS_LORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

struct spillfs_lore_options;
struct spillfs_lore_task;
struct ArrowSchema;
struct ArrowArray;

/* Names a task's output where an input's number is expected. */
#define SPILLFS_LORE_OUTPUT (-1)

/* NULL if out of memory. */
struct spillfs_lore_options *spillfs_lore_options_new(void);
void spillfs_lore_options_free(struct spillfs_lore_options *options);

/*
 * Triggers, of which any one dumps the task:
 *   select       "7[1 3-5], 9[*]"; a range leaves out its end
 *   first        "2": the first tasks of each ID
 *   slower-than  "1.5s"
 *   failed       "true" or "false"
 * Settings:
 *   profile      "true" adds trace.json
 *   out          where dumps go (default: lore/ at the mount's root)
 *   max-size     the cap on the total size of the dumps there (default "16G")
 *   env          names of environment variables to record, separated by commas; adds up
 *   mount        default: $SPILLFS_MOUNT, else the mount of the working directory
 *   partitions   how many partitions the operator has
 *   fingerprint  any text that tells this operator from another with the same ID
 *
 * Returns 0, or -EINVAL with the reason in spillfs_lore_options_error().
 */
int spillfs_lore_options_set(struct spillfs_lore_options *options, const char *name,
                             const char *value);
/* One line, valid until the next call on `options`. */
const char *spillfs_lore_options_error(const struct spillfs_lore_options *options);

/*
 * Starts a task with the triggers in `options` (copied; may be NULL) and those armed on the mount.
 * Returns NULL, and costs nothing more, if none of them can fire. Tasks may nest.
 */
struct spillfs_lore_task *spillfs_lore_begin(uint32_t id, uint32_t partition,
                                             const struct spillfs_lore_options *options);

/*
 * Ends and frees the task. `failure` says why it failed, or is NULL. Returns 1 if it was dumped, 0
 * if no trigger fired, or a negative errno if the dump failed. Unless `dump` is NULL, it receives
 * the dump's path, to be freed with free(), or NULL.
 */
int spillfs_lore_end(struct spillfs_lore_task *task, const char *failure, char **dump);

/*
 * Makes the task current on this thread as well, as for a worker. Leave it on every such thread
 * before it ends. A generator that owns a task may leave it, and enter it again when resumed.
 */
void spillfs_lore_enter(struct spillfs_lore_task *task);
void spillfs_lore_leave(struct spillfs_lore_task *task);

/* Keeps a copy of one record batch of input number `input`, or of SPILLFS_LORE_OUTPUT. */
void spillfs_lore_record_batch(struct spillfs_lore_task *task, int input,
                               const struct ArrowSchema *schema, const struct ArrowArray *batch);
/* The same for a batch that is already the bytes of an Arrow IPC file. */
void spillfs_lore_record_ipc(struct spillfs_lore_task *task, int input, const void *bytes,
                             size_t size, uint64_t rows);
/* Keeps any other bytes that a replay needs, as the file `name` of that input or of the output. */
void spillfs_lore_record_bytes(struct spillfs_lore_task *task, int input, const char *name,
                               const void *bytes, size_t size);

/*
 * The command, ending in NULL, that repeats the task; by default the process's own command line.
 * With `name` NULL, it runs among copies of the files that the task read on the mount. Otherwise
 * `name` labels the task, only recorded batches and bytes are kept, and the command gets two more
 * arguments: a directory that holds input-N/, and the directory to write its batch-N.arrow into.
 */
void spillfs_lore_set_replay(struct spillfs_lore_task *task, const char *name,
                             const char *const *command);

/* Says that something needed could not be recorded. A trigger then reports it, and dumps nothing.
 */
void spillfs_lore_abandon(struct spillfs_lore_task *task, const char *reason);

/* Adds a span to a profiled task's trace. Times are CLOCK_MONOTONIC nanoseconds. */
void spillfs_lore_span(struct spillfs_lore_task *task, const char *category, const char *name,
                       uint64_t start, uint64_t end);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
