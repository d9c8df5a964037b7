#include "fs/cli/cli.h"
#include "fs/cli/dashboard.h"
#include "fs/cli/inspect.h"

#include <locale.h>
#include <unistd.h>

enum {
    RATE_WINDOW_MICROSECONDS = 200000,
};

static const char help[] =
    "Usage: spillfs status [--json] MOUNTPOINT\n"
    "Show a mount's tiers, spill and unspill rates, waiters, tenants, pins and largest buffers.\n"
    "MOUNTPOINT may be any path on the mount, and defaults to SPILLFS_MOUNT.\n\n"
    "  --json  the contents of .spillfs/status, with sizes in bytes\n\n"
    "Example:\n"
    "  spillfs status --json /mnt/spill | jq .tiers.host";

int command_status(int argc, char **argv)
{
    bool json = false;
    const char *mount;
    int status = cli_report_options(argc, argv, help, &json);
    if (status != CLI_GO_ON)
        return status;
    if (mount_operand(argc, argv, &mount))
        return EXIT_USAGE;

    struct sample before = {0}, now = {0};
    status = sample_advance(mount, &before, &now);
    if (status == EXIT_DONE && !json) {
        usleep(RATE_WINDOW_MICROSECONDS);
        status = sample_advance(mount, &before, &now);
    }
    if (status == EXIT_DONE && json) {
        cli_put_json(now.status, JSON_INDENT(2));
    } else if (status == EXIT_DONE) {
        setlocale(LC_CTYPE, "");
        struct screen screen = screen_of_stdout();
        screen.rows = 0;
        dashboard_draw(screen, &before, &now);
    }
    json_decref(before.status);
    json_decref(now.status);
    return status;
}
