#include "fs/client/buffer.h"

#include "fs/client/error.h"
#include "fs/client/paths.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MAX_REOPENS 100
#define OWN_TASKS (UINT64_C(1) << 63)

const char *path_or_mount(const char *path)
{
    const char *mount = getenv("SPILLFS_MOUNT");
    if (path || (mount && *mount))
        return path ?: mount;
    client_fail(-EINVAL, "no mount is named; give a path on one, or set SPILLFS_MOUNT");
    return NULL;
}

int buffer_session(const struct spillfs_buffer *buffer, struct session **out)
{
    return session_find(buffer->anchor, buffer->device, buffer->path, out);
}

static int ask_to_keep(const struct spillfs_buffer *buffer, struct session *session)
{
    struct call call;
    return buffer_call(buffer, session, WIRE_KEEP, &(struct spillfs_options){0},
                       (struct wire_range){0}, &call);
}

static int check_node(struct spillfs_buffer *buffer, bool regular, bool keep)
{
    /* None of this can go stale, and asking the daemon would cost more than the view does. */
    struct statx file;
    if (statx(buffer->anchor, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO,
              &file))
        return client_fail_errno(-errno, "cannot open %s", buffer->path);
    buffer->device = makedev(file.stx_dev_major, file.stx_dev_minor);
    buffer->inode = file.stx_ino;
    if (!S_ISREG(file.stx_mode) && (regular || !S_ISDIR(file.stx_mode)))
        return client_fail(S_ISDIR(file.stx_mode) ? -EISDIR : -ESPIPE,
                           "cannot open %s: it is not a regular file", buffer->path);
    if (!keep)
        return 0;
    int access = R_OK | (buffer->writable ? W_OK : 0);
    if (faccessat(AT_FDCWD, fd_path(buffer->anchor).text, access, AT_EACCESS))
        return client_fail_errno(-errno, "cannot open %s", buffer->path);
    struct session *session;
    int error = buffer_session(buffer, &session);
    if (error)
        return error;
    error = ask_to_keep(buffer, session);
    if (error)
        session_put(session);
    else
        buffer->keeper = session;
    return error;
}

static void buffer_free(struct spillfs_buffer *buffer)
{
    if (buffer->anchor >= 0)
        close(buffer->anchor);
    if (buffer->keeper) {
        buffer_give_back(buffer, buffer->keeper, WIRE_DROP, &(struct spillfs_options){0}, 0);
        session_put(buffer->keeper);
    }
    free(buffer);
}

static int open_once(const char *path, const char *name, unsigned access, bool regular,
                     struct spillfs_buffer **out)
{
    size_t name_bytes = strlen(name) + 1;
    struct spillfs_buffer *buffer = malloc(sizeof *buffer + name_bytes);
    if (!buffer)
        return client_fail_errno(-ENOMEM, "cannot open %s", name);
    buffer->references = 1;
    buffer->keeper = NULL;
    buffer->writable = access & SPILLFS_WRITE;
    memcpy(buffer->path, name, name_bytes);
    buffer->anchor = open(path, O_PATH | O_CLOEXEC);
    int error = buffer->anchor < 0 ? client_fail_errno(-errno, "cannot open %s", name)
                                   : check_node(buffer, regular, !(access & SPILLFS_BRIEF));
    if (error)
        buffer_free(buffer);
    else
        *out = buffer;
    return error;
}

/* A rename may replace the file between finding it and keeping it. */
static int open_node(const char *path, const char *name, unsigned access, bool regular,
                     struct spillfs_buffer **out)
{
    int error = -ESTALE;
    for (int tries = 0; error == -ESTALE && tries < MAX_REOPENS; tries++)
        error = open_once(path, name, access, regular, out);
    return error;
}

int buffer_open_node(const char *path, unsigned access, struct spillfs_buffer **out)
{
    return open_node(path, path, access, false, out);
}

int spillfs_open(const char *path, unsigned access, struct spillfs_buffer **out)
{
    if (!path || !out || access & ~(SPILLFS_WRITE | SPILLFS_BRIEF))
        return client_fail(-EINVAL, "spillfs_open needs a path, and SPILLFS_READ or SPILLFS_WRITE");
    return open_node(path, path, access, true, out);
}

void spillfs_close(struct spillfs_buffer *buffer)
{
    if (buffer && --buffer->references == 0)
        buffer_free(buffer);
}

static int make_zeros(const char *path, uint64_t size)
{
    int fd = open(path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    if (fd < 0)
        return client_fail_errno(-errno, "cannot create %s", path);
    struct stat file;
    struct session *session;
    int error = ftruncate(fd, (off_t)size) || fstat(fd, &file)
                    ? client_fail_errno(-errno, "cannot create %s", path)
                    : session_find(fd, file.st_dev, path, &session);
    if (error)
        unlink(path);
    else
        session_put(session);
    close(fd);
    return error;
}

int spillfs_create(const char *path, uint64_t size)
{
    if (!path)
        return client_fail(-EINVAL, "spillfs_create needs a path");
    if (size > INT64_MAX)
        return client_fail_errno(-EFBIG, "cannot create %s", path);
    return make_zeros(path, size);
}

int spillfs_create_temporary(const char *directory, uint64_t size, struct spillfs_buffer **out)
{
    char name[PATH_MAX];
    if (!(directory = path_or_mount(directory)))
        return -EINVAL;
    snprintf(name, sizeof name, "a temporary buffer in %s", directory);
    int fd = open_scratch(directory, size);
    if (fd < 0)
        return client_fail_errno(fd, "cannot create %s", name);
    int error = open_node(fd_path(fd).text, name, SPILLFS_WRITE, true, out);
    close(fd);
    return error;
}

int spillfs_size(const struct spillfs_buffer *buffer, uint64_t *size)
{
    struct stat file;
    if (fstat(buffer->anchor, &file))
        return client_fail_errno(-errno, "cannot measure %s", buffer->path);
    *size = (uint64_t)file.st_size;
    return 0;
}

int spillfs_set_priority(const struct spillfs_buffer *buffer, int64_t priority)
{
    char text[24];
    int length = snprintf(text, sizeof text, "%" PRId64, priority);
    if (setxattr(fd_path(buffer->anchor).text, "user.spillfs.priority", text, (size_t)length, 0))
        return client_fail_errno(-errno, "cannot set the priority of %s", buffer->path);
    return 0;
}

int buffer_prove(const struct spillfs_buffer *buffer, struct session *session, bool write)
{
    char name[64];
    char unused;
    unsigned long long token = session_greeting(session)->token;
    struct fd_path file = fd_path(buffer->anchor);
    snprintf(name, sizeof name, WIRE_XATTR_PREFIX WIRE_PROVE_READ WIRE_TOKEN_FORMAT, token);
    ssize_t result = getxattr(file.text, name, &unused, sizeof unused);
    if (result >= 0 && write) {
        snprintf(name, sizeof name, WIRE_XATTR_PREFIX WIRE_PROVE_WRITE WIRE_TOKEN_FORMAT, token);
        result = setxattr(file.text, name, "", 0, 0);
    }
    if (result >= 0)
        return 0;
    if (errno == ENODATA || errno == ENOTSUP)
        return client_fail(-ENOTSUP, "%s is not a buffer; read it as a file", buffer->path);
    return client_fail_errno(errno == ECONNABORTED ? -ENOTCONN : -errno, "cannot view %s",
                             buffer->path);
}

uint64_t new_task(void)
{
    static atomic_uint_fast64_t last;
    return OWN_TASKS | ++last;
}

int options_read(const struct spillfs_options *given, struct spillfs_options *options)
{
    static _Thread_local uint64_t thread_task;
    *options = (struct spillfs_options){0};
    if (given && given->struct_size < sizeof *options)
        return client_fail(-EINVAL, "set spillfs_options.struct_size to the structure's sizeof");
    for (size_t i = sizeof *options; given && i < given->struct_size; i++)
        if (((const char *)given)[i])
            return client_fail(-EINVAL, "libspillfs %s does not know one of these options",
                               SPILLFS_VERSION);
    if (given)
        *options = *given;
    if (options->tier > SPILLFS_DEVICE)
        return client_fail(-EINVAL, "the tier must be SPILLFS_HOST or SPILLFS_DEVICE");
    if (options->task & OWN_TASKS)
        return client_fail(-EINVAL, "a task's number must be below 2^63");
    if (!thread_task)
        thread_task = new_task();
    if (!options->task)
        options->task = thread_task;
    return 0;
}

void write_header(struct wire_request *request, enum wire_op op,
                  const struct spillfs_options *options, size_t count)
{
    *request = (struct wire_request){.op = op,
                                     .tier = (uint16_t)options->tier,
                                     .count = (uint32_t)count,
                                     .task = options->task,
                                     .priority = options->priority,
                                     .timeout_ms = options->timeout_ms};
}

static void exchange(const struct spillfs_buffer *buffer, struct session *session, enum wire_op op,
                     const struct spillfs_options *options, struct wire_range range,
                     struct call *call)
{
    union {
        struct wire_request request;
        char room[sizeof(struct wire_request) + sizeof range];
    } message;
    write_header(&message.request, op, options, 1);
    range.id = buffer->inode;
    message.request.ranges[0] = range;
    *call = (struct call){0};
    call_start(call, session, &message.request);
    call_await(call, -1);
}

int buffer_call(const struct spillfs_buffer *buffer, struct session *session, enum wire_op op,
                const struct spillfs_options *options, struct wire_range range, struct call *call)
{
    for (int proofs = 0;; proofs++) {
        exchange(buffer, session, op, options, range, call);
        if (call->cause != CAUSE_UNPROVEN || proofs == MAX_PROOF_ROUNDS)
            return call->status ? call_explain(call, buffer->path, options->tier) : 0;
        int error = buffer_prove(buffer, session, false);
        if (error)
            return error;
    }
}

void buffer_give_back(const struct spillfs_buffer *buffer, struct session *session, enum wire_op op,
                      const struct spillfs_options *options, uint64_t bytes)
{
    struct call call;
    exchange(buffer, session, op, options, (struct wire_range){.length = bytes}, &call);
}

static int ask(const struct spillfs_buffer *buffer, enum wire_op op, enum spillfs_tier tier,
               struct wire_range range, struct call *call)
{
    struct spillfs_options options;
    struct session *session;
    int error = options_read(&(struct spillfs_options){sizeof options, .tier = tier}, &options)
                    ?: buffer_session(buffer, &session);
    if (error)
        return error;
    error = buffer_call(buffer, session, op, &options, range, call);
    session_put(session);
    return error;
}

int spillfs_budget(const char *path, enum spillfs_tier tier, uint64_t *bytes)
{
    struct spillfs_buffer *node;
    struct call call;
    int error =
        (path = path_or_mount(path)) ? buffer_open_node(path, SPILLFS_BRIEF, &node) : -EINVAL;
    if (error)
        return error;
    error = ask(node, WIRE_BUDGET, tier, (struct wire_range){0}, &call);
    if (!error)
        *bytes = call.budget;
    buffer_free(node);
    return error;
}

int spillfs_prefetch(const struct spillfs_range *range, enum spillfs_tier tier)
{
    struct call call;
    if (!range || !range->buffer)
        return client_fail(-EINVAL, "spillfs_prefetch needs a range of an open buffer");
    return ask(range->buffer, WIRE_PREFETCH, tier,
               (struct wire_range){.offset = range->offset, .length = range->length}, &call);
}
