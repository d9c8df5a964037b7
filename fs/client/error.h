/* The per-thread message behind spillfs_error(). Every public function that fails sets it. */
#pragma once

#include <errno.h>

/* Sets the message, which may quote spillfs_error(), and returns `err`, a negative errno. */
int client_fail(int err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The same, followed by ": " and the text of `err`. */
int client_fail_errno(int err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Shows the compiler and the analyser that neither returns 0. */
static inline int client_failure(int err)
{
    return err ? err : -EIO;
}
#define client_fail(...) client_failure(client_fail(__VA_ARGS__))
#define client_fail_errno(...) client_failure(client_fail_errno(__VA_ARGS__))
