/* The per-thread message behind spillfs_error(). Every public function that fails sets it. */
#pragma once

/* Sets the message, which may quote spillfs_error(), and returns `err`, a negative errno. */
int client_fail(int err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The same, followed by ": " and the text of `err`. */
int client_fail_errno(int err, const char *format, ...) __attribute__((format(printf, 2, 3)));
