#pragma once

#include <limits.h>
#include <stdbool.h>

/* Like realpath, but the end of the path need not exist, and may be a dead mount. 0 or -errno. */
int absolute_path(const char *path, char resolved[PATH_MAX]);

/* For absolute paths. A folder contains itself. */
bool path_contains(const char *folder, const char *path);
