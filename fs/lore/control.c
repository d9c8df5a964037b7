#include "fs/lore/control.h"

#include "fs/client/paths.h"
#include "fs/lore/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

struct request {
    char name[128];
};

static struct request request(const char *verb, uint64_t a, uint64_t b)
{
    struct request request;
    snprintf(request.name, sizeof request.name, LORE_XATTR_PREFIX "%s.%" PRIu64 ".%" PRIu64, verb,
             a, b);
    return request;
}

ssize_t lore_get(int fd, const char *verb, uint64_t a, uint64_t b, void *reply, size_t size)
{
    ssize_t length = TEMP_FAILURE_RETRY(fgetxattr(fd, request(verb, a, b).name, reply, size));
    return length < 0 ? -errno : length;
}

int lore_ask(int fd, const char *verb, uint64_t a, uint64_t b, uint64_t *number)
{
    uint64_t unused;
    ssize_t length = lore_get(fd, verb, a, b, number ? number : &unused, sizeof unused);
    return length < 0 ? (int)length : 0;
}

int lore_ask_by_path(const char *path, const char *verb, uint64_t a, uint64_t b)
{
    uint64_t unused;
    ssize_t length =
        TEMP_FAILURE_RETRY(getxattr(path, request(verb, a, b).name, &unused, sizeof unused));
    return length < 0 ? -errno : 0;
}

int lore_set(int fd, const char *verb, uint64_t a, uint64_t b, const char *value)
{
    int result =
        (int)TEMP_FAILURE_RETRY(fsetxattr(fd, request(verb, a, b).name, value, strlen(value), 0));
    return result ? -errno : 0;
}

json_t *lore_armed(const struct lore_mount *mount)
{
    char *reply = mount->root < 0 ? NULL : malloc(LORE_REPLY_BYTES);
    ssize_t length = reply ? lore_get(mount->root, "armed", 0, 0, reply, LORE_REPLY_BYTES) : -1;
    json_t *armed = length < 0 ? NULL : json_loadb(reply, (size_t)length, 0, NULL);
    free(reply);
    return armed;
}

/* Shortens an absolute path to the top of its filesystem. */
static void climb_to_root(char *path, dev_t device)
{
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        struct stat status;
        *slash = '\0';
        if (stat(path, &status) || status.st_dev != device) {
            *slash = '/';
            return;
        }
    }
}

int lore_mount_open(const char *path, struct lore_mount *mount, struct lore_error *error)
{
    struct statfs filesystem;
    struct stat status;
    struct lore_counters counters;
    mount->root = -1;
    mount->path = NULL;
    if (statfs(path, &filesystem) || stat(path, &status)) {
        int err = -errno;
        return lore_fail(error, err, "cannot reach the mount %s: %s; see 'spillfs mount --help'",
                         path, strerror(-err));
    }
    if (filesystem.f_type == FUSE_SUPER_MAGIC && (mount->path = realpath(path, NULL))) {
        climb_to_root(mount->path, status.st_dev);
        mount->root = open(mount->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        mount->device = status.st_dev;
        if (lore_get(mount->root, "counters", 0, 0, &counters, sizeof counters) > 0)
            return 0;
    }
    lore_mount_close(mount);
    return lore_fail(error, -ENOTSUP, "%s is not on a spillfs mount; see 'spillfs mount --help'",
                     path);
}

int lore_mount_find(const char *named, const char *hint, struct lore_mount *mount,
                    struct lore_error *error)
{
    if (!named)
        named = getenv("SPILLFS_MOUNT");
    if (named && *named)
        return lore_mount_open(named, mount, error);
    if (!hint || lore_mount_open(hint, mount, error))
        lore_mount_open(".", mount, error);
    return 0;
}

void lore_mount_close(struct lore_mount *mount)
{
    lore_close(mount->root);
    free(mount->path);
    mount->root = -1;
    mount->path = NULL;
}

bool lore_mount_holds(const struct lore_mount *mount, int fd)
{
    struct stat status;
    return mount->root >= 0 && !fstat(fd, &status) && status.st_dev == mount->device;
}

static void set_lowest_priority(int fd)
{
    static const char lowest[] = "-2147483648";
    fsetxattr(fd, "user.spillfs.priority", lowest, sizeof lowest - 1, 0);
}

int lore_mount_temporary(const struct lore_mount *mount)
{
    char dumps[PATH_MAX];
    snprintf(dumps, sizeof dumps, "%s/lore", mount->path);
    const char *places[] = {mount->path, dumps, "."};
    int first_error = 0;
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        struct stat status;
        if (stat(places[i], &status) || status.st_dev != mount->device)
            continue;
        int fd = open_scratch(places[i], 0);
        if (fd >= 0) {
            set_lowest_priority(fd);
            return fd;
        }
        first_error = first_error ? first_error : fd;
    }
    return first_error ? first_error : -ENOTCONN;
}
