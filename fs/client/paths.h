/* Small helpers for paths and nameless files. */
#pragma once

#include <limits.h>
#include <sys/types.h>

struct fd_path {
    char text[32];
};

/* A path to an open file, even to a nameless one. Use it in place: open(fd_path(fd).text, …). */
struct fd_path fd_path(int fd);

/* The directory that holds, or would hold, `path`. 0 or -ENAMETOOLONG. */
int parent_directory(const char *path, char directory[PATH_MAX]);

/*
 * Creates a file in `directory` and returns its O_RDWR descriptor, or a negative errno. `name` is
 * left empty, or holds the hidden path that was needed where O_TMPFILE does not work.
 */
int open_unnamed(const char *directory, mode_t mode, char name[PATH_MAX]);

/* A fresh hidden path in `directory`. 0 or a negative errno. */
int hidden_name(const char *directory, char name[PATH_MAX]);

/* A nameless file of zeros: its O_RDWR descriptor, or a negative errno. */
int open_scratch(const char *directory, unsigned long long size);
