#include "fs/cli/lore/lore.h"

#include "fs/lore/checksum.h"
#include "fs/lore/files.h"
#include "fs/lore/manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

void words_add(json_t *words, const char *word)
{
    if (!word || json_array_append_new(words, json_string_nocheck(word)))
        exit(cli_fail("out of memory"));
}

void words_take(json_t *words, char *word)
{
    words_add(words, word);
    free(word);
}

const char *words_at(const json_t *words, size_t index)
{
    return json_string_value(json_array_get(words, index));
}

struct duration_text format_duration(uint64_t nanoseconds)
{
    struct duration_text duration;
    double seconds = (double)nanoseconds / 1e9;
    if (seconds < 1)
        snprintf(duration.text, sizeof duration.text, "%.1f ms", seconds * 1000);
    else
        snprintf(duration.text, sizeof duration.text, "%.2f s", seconds);
    return duration;
}

int dump_open(const char *path, struct dump *dump, struct lore_error *error)
{
    *dump = (struct dump){.path = realpath(path, NULL), .directory = -1};
    char *slash = dump->path ? strrchr(dump->path, '/') : NULL;
    if (slash && (!strcmp(slash, "/task.json") || !strcmp(slash, "/replay.sh")))
        slash[slash == dump->path] = '\0';
    if (!dump->path ||
        (dump->directory = open(dump->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0) {
        int err = -errno;
        return lore_fail(error, err, "cannot open the dump %s: %s; %s", path, strerror(-err),
                         err == -EACCES ? "only the task's user may read it"
                                        : "'spillfs lore ls' lists the dumps");
    }
    dump->manifest = lore_manifest_load(dump->directory, error);
    return dump->manifest ? 0
                          : lore_fail(error, -EBADMSG, "the dump %s %s", dump->path, error->text);
}

void dump_close(struct dump *dump)
{
    json_decref(dump->manifest);
    lore_close(dump->directory);
    free(dump->path);
}

bool dump_is(const struct dump *dump, const char *member, const char *value)
{
    return !strcmp(lore_string(dump->manifest, member), value);
}

static int verify_file(const struct dump *dump, const json_t *file, const char *path, int fd,
                       struct lore_error *error)
{
    struct stat status = {0};
    struct lore_checksum sum;
    long long expected = lore_integer(file, "bytes");
    int err = fd < 0 || fstat(fd, &status) ? -errno : 0;
    if (err == -ENOENT || err == -ENOTDIR || (!err && !S_ISREG(status.st_mode)))
        return lore_fail(error, -EBADMSG, "the dump %s is incomplete: %s is missing; copy it again",
                         dump->path, path);
    if (!err && status.st_size != expected)
        return lore_fail(
            error, -EBADMSG,
            "the dump %s is incomplete or was altered: %s has %lld bytes, not %lld, so "
            "its checksum cannot match; copy it again",
            dump->path, path, (long long)status.st_size, expected);
    if (err || (err = lore_checksum_of_file(fd, &sum)))
        return lore_fail(error, err, "cannot read %s/%s: %s", dump->path, path, strerror(-err));
    if (strcmp(sum.hex, lore_string(file, "checksum")) != 0)
        return lore_fail(error, -EBADMSG,
                         "the dump %s was altered: %s does not match its checksum; copy it again",
                         dump->path, path);
    return 0;
}

int dump_verify(const struct dump *dump, struct lore_error *error)
{
    const json_t *files = json_object_get(dump->manifest, "files");
    int err = 0;
    for (size_t i = 0; !err && i < json_array_size(files); i++) {
        char *path = lore_text_from_json(json_object_get(json_array_get(files, i), "path"));
        if (!path)
            return lore_fail(error, -ENOMEM, "out of memory");
        int fd = openat(dump->directory, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        err = verify_file(dump, json_array_get(files, i), path, fd, error);
        lore_close(fd);
        free(path);
    }
    return err;
}

json_t *dump_files(const struct dump *dump, const char *side)
{
    json_t *names = json_array(), *file;
    size_t index;
    json_array_foreach (json_object_get(dump->manifest, "files"), index, file) {
        char *path = lore_text_from_json(json_object_get(file, "path"));
        if (path && lore_path_within(path, side))
            words_add(names, lore_path_within(path, side));
        free(path);
    }
    return names;
}
