/*
 * The LORE flags of an operator's command.
 *
 *     static const struct option options[] = {{"by", ...}, LORE_FLAG_OPTIONS, {0}};
 *     struct lore_flags lore = {0};
 *     ...
 *     default:
 *         if (!lore_is_flag(option))
 *             return cli_bad_option(option, argv);
 *         if (lore_flags_take(&lore, option, optarg))
 *             return EXIT_USAGE;
 *     ...
 *     struct spillfs_lore_task *task = lore_flags_begin(&lore, id, partition, first_input);
 *     status = run();
 *     lore_flags_end(task, status);
 *     lore_flags_free(&lore);
 */
#pragma once

#include "fs/lore/record.h"

#include <getopt.h>

enum lore_flag {
    LORE_FLAG_ID = 0x4c00,
    LORE_FLAG_PARTITION,
    LORE_FLAG_SELECT,
    LORE_FLAG_FIRST,
    LORE_FLAG_SLOWER_THAN,
    LORE_FLAG_FAILED,
    LORE_FLAG_PROFILE,
    LORE_FLAG_OUT,
    LORE_FLAG_MAX_SIZE,
    LORE_FLAG_ENV,
    LORE_FLAG_MOUNT,
    LORE_FLAG_END,
};

/* clang-format off */
#define LORE_FLAG_OPTIONS                                          \
    {"id", required_argument, NULL, LORE_FLAG_ID},                 \
    {"partition", required_argument, NULL, LORE_FLAG_PARTITION},   \
    {"select", required_argument, NULL, LORE_FLAG_SELECT},         \
    {"first", required_argument, NULL, LORE_FLAG_FIRST},           \
    {"slower-than", required_argument, NULL, LORE_FLAG_SLOWER_THAN}, \
    {"failed", no_argument, NULL, LORE_FLAG_FAILED},               \
    {"profile", no_argument, NULL, LORE_FLAG_PROFILE},             \
    {"lore-out", required_argument, NULL, LORE_FLAG_OUT},          \
    {"lore-max-size", required_argument, NULL, LORE_FLAG_MAX_SIZE}, \
    {"lore-env", required_argument, NULL, LORE_FLAG_ENV},          \
    {"mount", required_argument, NULL, LORE_FLAG_MOUNT}
/* clang-format on */

#define LORE_FLAG_HELP                                                                             \
    "Dumping the task (see 'spillfs lore --help'):\n"                                              \
    "  --id N, --partition P   the task's identity\n"                                              \
    "  --select '7[1 3-5]', --first K, --slower-than DURATION, --failed\n"                         \
    "                          triggers; any one dumps it\n"                                       \
    "  --profile               add a trace to the dump\n"                                          \
    "  --lore-out DIR          where dumps go (default: lore/ on the mount)\n"                     \
    "  --lore-max-size SIZE    the cap on their total size (default 16G)\n"                        \
    "  --lore-env NAME         record this environment variable\n"                                 \
    "  --mount DIR             the mount (default: $SPILLFS_MOUNT, else the input's)\n"

struct lore_flags {
    bool has_id, has_partition;
    uint32_t id, partition;               /* 0 unless given */
    const char *mount;                    /* NULL unless given */
    struct spillfs_lore_options *options; /* NULL until a flag or lore_flags_set() needs it */
};

static inline bool lore_is_flag(int option)
{
    return option >= LORE_FLAG_ID && option < LORE_FLAG_END;
}

/* Returns 0, or prints one line and returns EXIT_USAGE. */
int lore_flags_take(struct lore_flags *flags, int option, const char *value);
/* The same for any name that spillfs_lore_options_set() knows, such as "partitions". */
int lore_flags_set(struct lore_flags *flags, const char *name, const char *value);

/*
 * Begins a task on this thread; call it even without flags, for the sake of `lore arm`. Pass
 * flags->id and flags->partition, or those of the plan's operator. `path` (may be NULL) finds the
 * mount when nothing else names one. It may be called many times. NULL if nothing can fire.
 */
struct spillfs_lore_task *lore_flags_begin(const struct lore_flags *flags, uint32_t id,
                                           uint32_t partition, const char *path);
/* Ends it with the command's exit status, and names the dump on stderr if there is one. */
void lore_flags_end(struct spillfs_lore_task *task, int status);
void lore_flags_free(struct lore_flags *flags);
