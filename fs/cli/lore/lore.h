/* The subcommands of `spillfs lore`. Each is called with "lore NAME" as argv[0]. */
#pragma once

#include "fs/cli/cli.h"
#include "fs/lore/text.h"

int lore_run(int argc, char **argv);
int lore_collect_command(int argc, char **argv);
int lore_arm(int argc, char **argv);
int lore_disarm(int argc, char **argv);
int lore_ls(int argc, char **argv);
int lore_show(int argc, char **argv);
int lore_replay(int argc, char **argv);
int lore_diff(int argc, char **argv);

#define LORE_TRIGGER_HELP                                                                          \
    "Triggers; any one dumps the task:\n"                                                          \
    "  --select '7[1 3-5], 9[*]'  these IDs and partitions; a range leaves out its end\n"          \
    "  --first K                  the first K tasks of each ID\n"                                  \
    "  --slower-than DURATION     a task still running by then; dumped at once, and at its end\n"  \
    "  --failed                   a task that fails or is killed\n"                                \
    "Settings:\n"                                                                                  \
    "  --profile                  add trace.json, which Perfetto opens\n"                          \
    "  --out DIR                  where dumps go (default: lore/ at the mount's root)\n"           \
    "  --max-size SIZE            the cap on the total size of the dumps there (default 16G)\n"    \
    "  --env NAME                 record this environment variable; repeatable\n"                  \
    "  --mount DIR                default: $SPILLFS_MOUNT, else the working directory's mount\n"

struct dump {
    char *path; /* absolute */
    int directory;
    json_t *manifest;
};

/* `path` may also name its task.json or replay.sh. 0 or a negative errno. Close it either way. */
int dump_open(const char *path, struct dump *dump, struct lore_error *error);
/* Reads every file and checks its size and checksum. */
int dump_verify(const struct dump *dump, struct lore_error *error);
void dump_close(struct dump *dump);
bool dump_is(const struct dump *dump, const char *member, const char *value);
/* The names of its files below `side`, such as "output", in their order: a new list of words. */
json_t *dump_files(const struct dump *dump, const char *side);

/* Lists of words are JSON arrays of strings that may hold any bytes. */
void words_add(json_t *words, const char *word);
/* Takes `word` over. */
void words_take(json_t *words, char *word);
const char *words_at(const json_t *words, size_t index);

struct duration_text {
    char text[32];
};

struct duration_text format_duration(uint64_t nanoseconds);
