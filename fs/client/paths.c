#include "fs/client/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

struct fd_path fd_path(int fd)
{
    struct fd_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

int parent_directory(const char *path, char directory[PATH_MAX])
{
    const char *slash = strrchr(path, '/');
    if (strlen(path) >= PATH_MAX)
        return -ENAMETOOLONG;
    if (slash)
        snprintf(directory, PATH_MAX, "%.*s", slash == path ? 1 : (int)(slash - path), path);
    else
        snprintf(directory, PATH_MAX, ".");
    return 0;
}

int hidden_name(const char *directory, char name[PATH_MAX])
{
    unsigned long long suffix;
    if (getrandom(&suffix, sizeof suffix, 0) < 0)
        return -errno;
    int length = snprintf(name, PATH_MAX, "%s/.spillfs-%016llx.tmp", directory, suffix);
    return length < PATH_MAX ? 0 : -ENAMETOOLONG;
}

int open_unnamed(const char *directory, mode_t mode, char name[PATH_MAX])
{
    name[0] = '\0';
    int fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (fd >= 0)
        return fd;
    if (errno != EOPNOTSUPP && errno != EISDIR)
        return -errno;
    int err = hidden_name(directory, name);
    if (!err) {
        fd = open(name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
        if (fd >= 0)
            return fd;
        err = -errno;
    }
    name[0] = '\0';
    return err;
}

int open_scratch(const char *directory, unsigned long long size)
{
    char name[PATH_MAX];
    if (size > INT64_MAX)
        return -EFBIG;
    int fd = open_unnamed(directory, 0600, name);
    if (name[0])
        unlink(name);
    if (fd >= 0 && ftruncate(fd, (off_t)size)) {
        int err = -errno;
        close(fd);
        return err;
    }
    return fd;
}
