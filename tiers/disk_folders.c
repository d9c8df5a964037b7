/* Finds the disk tier's folders and the segment files in them. */
#include "tiers/disk.h"
#include "tiers/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define MAX_DISKS 64
#define DISK_LIST_BYTES ((size_t)MAX_DISKS * PATH_MAX)

struct segment_name {
    char text[24];
};

static struct segment_name segment_name(uint64_t id)
{
    struct segment_name name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 ".seg", id);
    return name;
}

int segment_open(const struct segment *segment, int flags)
{
    struct disk *disk = segment->disk;
    if (!disk)
        return -ENOENT;
    for (;;) {
        bool direct = !disk->buffered;
        int file = openat(disk->folder, segment_name(segment->id).text,
                          flags | O_CLOEXEC | (direct ? O_DIRECT : 0), 0600);
        if (file >= 0 || errno != EINVAL || !direct)
            return file >= 0 ? file : -errno;
        disk->buffered = true;
    }
}

int segment_unlink(const struct segment *segment)
{
    if (!segment->disk || unlinkat(segment->disk->folder, segment_name(segment->id).text, 0) == 0)
        return 0;
    return errno == ENOENT ? 0 : -errno;
}

static int enter_segment(void *context, int folder, const char *name)
{
    struct disk_store *store = context;
    uint64_t id = strtoull(name, NULL, 16);
    (void)folder;
    if (!id || strcmp(name, segment_name(id).text) != 0)
        return 0;
    struct segment *segment = segment_find_or_add(store, id);
    if (!segment)
        return -ENOMEM;
    segment->disk = &store->disks[store->disk_count - 1];
    return 0;
}

/* A link or a bind mount gives one folder two paths. */
static bool is_known(const struct disk_store *store, const char *path)
{
    struct stat wanted, known;
    bool exists = stat(path, &wanted) == 0;
    for (size_t i = 0; i < store->disk_count; i++)
        if (strcmp(store->disks[i].path, path) == 0 ||
            (exists && fstat(store->disks[i].folder, &known) == 0 &&
             known.st_dev == wanted.st_dev && known.st_ino == wanted.st_ino))
            return true;
    return false;
}

static int add_disk(struct tiers *tiers, const char *path, bool takes_writes,
                    struct failure *failure)
{
    struct disk_store *store = tiers->disk;
    if (is_known(store, path))
        return 0;
    if (store->disk_count == MAX_DISKS)
        return fail(failure, -E2BIG, "a state directory can have at most %d disk folders",
                    MAX_DISKS);
    struct disk *disk = &store->disks[store->disk_count];
    *disk = (struct disk){.path = strdup(path), .folder = -1, .takes_writes = takes_writes};
    if (!disk->path)
        return fail(failure, -ENOMEM, "out of memory");
    store->disk_count++;
    list_init(&disk->appendable);
    int error = takes_writes ? make_directories(path, 0700) : 0;
    if (!error && (disk->folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        error = -errno;
    if (!error && takes_writes && faccessat(disk->folder, ".", W_OK, AT_EACCESS) != 0)
        error = -errno;
    if (error && !takes_writes && disk->folder < 0) {
        if (store->disk_count > 1 && tiers->config.mode == TIERS_SERVE)
            log_message(LOG_WARNING, "disk folder %s: %s", path, strerror(-error));
        return 0;
    }
    if (!error && flock(disk->folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(
            failure, -EBUSY,
            "disk folder %s is in use by a copy of this state directory; unmount that first", path);
    if (!error)
        error = for_each_name(disk->folder, enter_segment, store);
    return error ? fail(failure, error, "cannot use disk folder %s: %s", path, strerror(-error))
                 : 0;
}

static bool is_listed(const char *list, size_t size, const char *path)
{
    for (size_t at = 0; at < size; at += strlen(list + at) + 1)
        if (strcmp(list + at, path) == 0)
            return true;
    return false;
}

/* STATE_DIR/disks lists every outside folder ever used, so that leaving out a --disk loses nothing.
 */
static int add_remembered_disks(struct tiers *tiers, char *list, struct failure *failure)
{
    struct disk_store *store = tiers->disk;
    ssize_t size = read_small_file(tiers->state.directory, "disks", list, DISK_LIST_BYTES);
    int error = size < 0 && size != -ENOENT ? (int)size : 0;
    size_t known = size > 0 ? (size_t)size : 0, used = known;
    for (size_t i = 1; !error && i < store->disk_count; i++) {
        const char *path = store->disks[i].path;
        size_t length = strlen(path) + 1;
        if (!is_listed(list, known, path) && used + length < DISK_LIST_BYTES)
            used = (size_t)((char *)mempcpy(list + used, path, length) - list);
    }
    if (!error && used > known)
        error = write_small_file(tiers->state.directory, "disks", list, used, true);
    if (error)
        return fail(failure, error, "cannot use %s/disks: %s", tiers->config.state_dir,
                    strerror(-error));
    for (size_t at = 0; !error && at < known; at += strlen(list + at) + 1)
        error = add_disk(tiers, list + at, false, failure);
    return error;
}

int disk_open(struct tiers *tiers, struct failure *failure)
{
    const struct tiers_config *config = &tiers->config;
    struct disk_store *store = tiers->disk = calloc(1, sizeof *store);
    char *text = malloc(DISK_LIST_BYTES);
    if (!store || !text || !(store->disks = calloc(MAX_DISKS, sizeof *store->disks))) {
        free(text);
        return fail(failure, -ENOMEM, "out of memory");
    }
    list_init(&store->unsynced);
    list_init(&store->reapable);
    snprintf(text, PATH_MAX, "%s/disk", config->state_dir);
    int error =
        add_disk(tiers, text, !config->disk_count && config->mode != TIERS_INSPECT, failure);
    for (size_t i = 0; !error && i < config->disk_count; i++) {
        snprintf(text, PATH_MAX, "%s/spillfs-%s", config->disks[i], tiers->state.identity);
        error = add_disk(tiers, text, true, failure);
    }
    if (!error)
        error = add_remembered_disks(tiers, text, failure);
    free(text);
    return error;
}

void disk_close(struct tiers *tiers)
{
    struct disk_store *store = tiers->disk;
    if (!store)
        return;
    struct segment *segment;
    for (size_t at = 0; (segment = idmap_next(&store->segments, &at));)
        segment_free(NULL, segment);
    idmap_free(&store->segments);
    for (size_t i = 0; i < store->disk_count; i++) {
        if (store->disks[i].folder >= 0)
            close(store->disks[i].folder);
        free(store->disks[i].path);
    }
    free(store->disks);
    free(store);
}

uint64_t tiers_disk_available(struct tiers *tiers)
{
    struct disk_store *store = tiers->disk;
    dev_t counted[MAX_DISKS];
    size_t count = 0;
    uint64_t available = 0;
    for (size_t i = 0; i < store->disk_count; i++) {
        struct statvfs space;
        struct stat status;
        if (!store->disks[i].takes_writes || fstat(store->disks[i].folder, &status) ||
            fstatvfs(store->disks[i].folder, &space))
            continue;
        size_t seen = 0;
        while (seen < count && counted[seen] != status.st_dev)
            seen++;
        if (seen == count) {
            counted[count++] = status.st_dev;
            available += (uint64_t)space.f_bavail * space.f_frsize;
        }
    }
    return available;
}
