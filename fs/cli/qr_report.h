/* What the commands of the QR family print. */
#pragma once

#include <spillfs/qr.h>

#include <stdbool.h>

void qr_print_report(const char *command, const struct spillfs_qr_report *report, bool json);

/* For a terminal on stderr. `context` points to a struct qr_meter that starts as zeros. */
int qr_show_progress(const struct spillfs_qr_progress *progress);

struct qr_meter {
    unsigned calls;
};

void qr_clear_progress(const struct qr_meter *meter);
