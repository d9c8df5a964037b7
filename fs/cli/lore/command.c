#include "fs/cli/lore/lore.h"

#include <string.h>

static const char help[] =
    "Usage: spillfs lore COMMAND [ARGUMENT...]\n"
    "Dump one task of many as a directory, and run it again anywhere.\n\n"
    "  run     run a command as a task\n"
    "  arm     set triggers for every task on a mount\n"
    "  disarm  remove them\n"
    "  ls      list dumps\n"
    "  show    explain a dump\n"
    "  replay  run a dump again and compare; this is what its replay.sh does\n"
    "  diff    show where two outputs differ\n\n" LORE_TRIGGER_HELP "\n"
    "Each has --help. Example:\n"
    "  cd /mnt/spill\n"
    "  spillfs lore run --id 7 --partition 3 --slower-than 30s -- sort -o sorted rows\n"
    "  sh lore/loreId-7/partition-3/replay.sh --wrap 'perf record'\n";

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"lore run", lore_run},       {"lore arm", lore_arm},
    {"lore disarm", lore_disarm}, {"lore ls", lore_ls},
    {"lore show", lore_show},     {"lore replay", lore_replay},
    {"lore diff", lore_diff},     {"lore collect", lore_collect_command},
};

int command_lore(int argc, char **argv)
{
    if (argc < 2)
        return cli_usage("lore needs a command: run, arm, disarm, ls, show, replay or diff");
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h"))
        return cli_help(help);
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        if (!strcmp(argv[1], commands[i].name + strlen("lore "))) {
            argv[1] = (char *)commands[i].name;
            return commands[i].run(argc - 1, argv + 1);
        }
    return cli_usage("unknown command 'lore %s'; see 'spillfs lore --help'", argv[1]);
}
