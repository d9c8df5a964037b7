/* Paths, trees and copies. Functions return a descriptor or 0, or a negative errno. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

/* A new string, with links resolved as far as the path exists; NULL with errno set. */
char *lore_absolute_path(const char *path);
/* What follows `directory/` in `path`: "" if they are the same, NULL if it lies elsewhere. */
const char *lore_path_within(const char *path, const char *directory);
/* Relative, and with no empty, `.` or `..` component. */
bool lore_path_is_plain(const char *path);

/* Opens a directory, making what is missing with `mode`. Links are followed only if `follow`. */
int lore_make_directories(int at, const char *path, mode_t mode, bool follow);
/* Creates a file that does not exist yet, with its directories, following no link. */
int lore_create_file(int at, const char *path, mode_t mode);

/* Visits all below `at`, a directory after its contents. A nonzero result ends the walk. */
typedef int lore_visitor(void *context, int at, const char *name, const char *path,
                         const struct stat *status);
int lore_walk(int at, const char *directory, lore_visitor *visit, void *context);
int lore_remove_tree(int at, const char *name);
/* The sizes of the regular files that the caller can see. */
uint64_t lore_tree_bytes(int at, const char *name);

int lore_write_all(int fd, const void *bytes, size_t size);
/* -ENODATA if the file ends first. */
int lore_read_all(int fd, void *bytes, size_t size, uint64_t offset);
/* Fills the empty file `to`, keeping holes, and sharing extents where the filesystem can. */
int lore_copy_range(int from, uint64_t offset, uint64_t size, int to);

/* Closes `fd` unless it is negative. */
void lore_close(int fd);

/* In between, `ulimit -f` or a closed pipe fails this thread's write, and kills nobody. */
void lore_hold_write_signals(sigset_t *saved);
void lore_release_write_signals(const sigset_t *saved);
