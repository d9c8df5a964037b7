#include "fs/cli/absolute_path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int append(char resolved[PATH_MAX], const char *name)
{
    char joined[PATH_MAX];
    if (snprintf(joined, sizeof joined, "%s/%s", strcmp(resolved, "/") ? resolved : "", name) >=
        PATH_MAX)
        return -ENAMETOOLONG;
    if (realpath(joined, resolved))
        return 0;
    if (strcmp(name, "..") == 0) {
        *strrchr(joined, '/') = '\0';
        char *slash = strrchr(joined, '/');
        if (slash)
            slash[slash == joined] = '\0';
    }
    memcpy(resolved, joined, PATH_MAX);
    return 0;
}

int absolute_path(const char *path, char resolved[PATH_MAX])
{
    int error = strlen(path) < PATH_MAX ? 0 : -ENAMETOOLONG;
    memcpy(resolved, "/", 2);
    if (error || (*path != '/' && !getcwd(resolved, PATH_MAX)))
        return error ? error : -errno;
    for (char *rest = strdupa(path), *name; !error && (name = strsep(&rest, "/"));)
        if (*name && strcmp(name, ".") != 0)
            error = append(resolved, name);
    return error;
}

bool path_contains(const char *folder, const char *path)
{
    size_t length = strcmp(folder, "/") ? strlen(folder) : 0;
    return strncmp(folder, path, length) == 0 && (path[length] == '/' || !path[length]);
}
