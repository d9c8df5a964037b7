#include "fs/cli/lore_flags.h"

#include "fs/cli/cli.h"
#include "fs/lore/task.h"

#include <stdlib.h>

int lore_flags_set(struct lore_flags *flags, const char *name, const char *value)
{
    if (!flags->options && !(flags->options = spillfs_lore_options_new()))
        return cli_usage("out of memory");
    if (spillfs_lore_options_set(flags->options, name, value))
        return cli_usage("%s", spillfs_lore_options_error(flags->options));
    return 0;
}

static int take_number(const char *flag, const char *value, uint32_t *number, bool *given)
{
    if (!lore_parse_number(value, number))
        return cli_usage("%s cannot be '%s'; give a whole number from 0 to %u", flag, value,
                         UINT32_MAX);
    *given = true;
    return 0;
}

int lore_flags_take(struct lore_flags *flags, int option, const char *value)
{
    static const char *const names[] = {"select", "first",    "slower-than", "failed", "profile",
                                        "out",    "max-size", "env",         "mount"};
    _Static_assert(sizeof names / sizeof *names == LORE_FLAG_END - LORE_FLAG_SELECT, "a name each");
    if (option == LORE_FLAG_ID)
        return take_number("--id", value, &flags->id, &flags->has_id);
    if (option == LORE_FLAG_PARTITION)
        return take_number("--partition", value, &flags->partition, &flags->has_partition);
    if (option == LORE_FLAG_MOUNT)
        flags->mount = value;
    bool is_switch = option == LORE_FLAG_FAILED || option == LORE_FLAG_PROFILE;
    return lore_flags_set(flags, names[option - LORE_FLAG_SELECT], is_switch ? "true" : value);
}

static bool is_mount(const char *path)
{
    struct lore_mount mount;
    struct lore_error unused;
    int err = lore_mount_open(path, &mount, &unused);
    lore_mount_close(&mount);
    return !err;
}

struct spillfs_lore_task *lore_flags_begin(const struct lore_flags *flags, uint32_t id,
                                           uint32_t partition, const char *path)
{
    /* Under `lore run`, an operator with no identity of its own is part of that task. */
    if (getenv(LORE_TASK_VARIABLE) && !flags->has_id && !lore_options_have_trigger(flags->options))
        return lore_task_begin_trace_only();
    /* The operator refuses a wrong --mount itself, and one line is enough. */
    if (flags->mount && !is_mount(flags->mount))
        return lore_task_begin_trace_only();
    char *program = realpath("/proc/self/exe", NULL);
    struct spillfs_lore_task *task = lore_task_begin(&(struct lore_start){.id = id,
                                                                          .partition = partition,
                                                                          .options = flags->options,
                                                                          .path = path,
                                                                          .program = program});
    free(program);
    return task;
}

void lore_flags_end(struct spillfs_lore_task *task, int status)
{
    char *dump;
    struct lore_outcome outcome = {.state = status ? LORE_FAILED : LORE_FINISHED,
                                   .has_exit_status = true,
                                   .exit_status = status};
    if (lore_task_end(task, outcome, &dump) > 0 && dump)
        lore_warn("dumped to %s", dump);
    free(dump);
}

void lore_flags_free(struct lore_flags *flags)
{
    spillfs_lore_options_free(flags->options);
    flags->options = NULL;
}
