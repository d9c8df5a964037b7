/* The mount command's arguments, as flags and under -o. */
#pragma once

#include "fs/mount/fs.h"

#define MAX_DISK_OPTIONS 32

struct mount_options {
    struct fs_config config;
    const char *disks[MAX_DISK_OPTIONS];
    /* As typed: a percentage means nothing until its tier's total is known. */
    const char *disk_quota, *device_quota;
    const char *log;
    bool foreground;
};

/* CLI_GO_ON, or an exit status. The strings point into argv. */
int mount_options_parse(int argc, char **argv, struct mount_options *options);
