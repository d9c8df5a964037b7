#include "fs/client/env.h"

#include "fs/client/error.h"
#include "fs/client/paths.h"
#include "fs/client/plain.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

struct env {
    struct op_env ops;
    void (*trace)(void *, const char *, const char *, uint64_t, uint64_t);
    void *trace_context;
    pthread_mutex_t lock; /* guards the rest */
    struct env_counters counters;
};

struct op_buffer {
    int fd;
    uint64_t size;
};

static int wrap(int fd, uint64_t size, struct op_buffer **out)
{
    *out = malloc(sizeof **out);
    if (!*out) {
        close(fd);
        return client_fail_errno(-ENOMEM, "cannot open a buffer");
    }
    **out = (struct op_buffer){fd, size};
    return 0;
}

static int create(void *context, uint64_t size, struct op_buffer **out)
{
    (void)context;
    const char *directory = getenv("TMPDIR");
    if (!directory || !*directory)
        directory = "/var/tmp";
    int fd = open_scratch(directory, size);
    if (fd < 0)
        return client_fail_errno(fd, "cannot make a temporary file in %s (TMPDIR)", directory);
    return wrap(fd, size, out);
}

static void destroy(void *context, struct op_buffer *buffer)
{
    (void)context;
    if (buffer)
        close(buffer->fd);
    free(buffer);
}

static void release(void *context, struct op_view *view, void *stream)
{
    (void)context;
    if (view->handle)
        plain_release(view->handle, stream);
    *view = (struct op_view){0};
}

static int acquire(void *context, const struct op_range *ranges, size_t count, enum op_tier tier,
                   struct op_view *views)
{
    struct env *env = context;
    for (size_t i = 0; i < count; i++) {
        const struct op_range *range = &ranges[i];
        struct plain_view *view = NULL;
        int err = 0;
        if (range->offset > range->buffer->size ||
            range->length > range->buffer->size - range->offset)
            err = client_fail(-ERANGE, "a range ends past its buffer");
        else if (range->length)
            err = plain_acquire(range->buffer->fd, range, tier, &view);
        if (err) {
            while (i--)
                release(env, &views[i], NULL);
            return err;
        }
        views[i] = (struct op_view){view ? plain_data(view) : NULL, range->length, view};
        pthread_mutex_lock(&env->lock);
        env->counters.viewed[tier] += range->length;
        pthread_mutex_unlock(&env->lock);
    }
    return 0;
}

static void prefetch(void *context, const struct op_range *range, enum op_tier tier)
{
    (void)context, (void)tier;
    posix_fadvise(range->buffer->fd, (off_t)range->offset, (off_t)range->length,
                  POSIX_FADV_WILLNEED);
}

static int charge(void *context, enum op_tier tier, uint64_t bytes)
{
    (void)context, (void)tier, (void)bytes;
    return 0;
}

static void uncharge(void *context, enum op_tier tier, uint64_t bytes)
{
    (void)context, (void)tier, (void)bytes;
}

static uint64_t budget(void *context, enum op_tier tier)
{
    (void)context, (void)tier;
    return UINT64_MAX;
}

static void forward_trace(void *context, const char *category, const char *name, uint64_t start,
                          uint64_t end)
{
    struct env *env = context;
    env->trace(env->trace_context, category, name, start, end);
}

int env_open(const char *const *paths, size_t count, struct env **out)
{
    (void)paths, (void)count;
    struct env *env = calloc(1, sizeof *env);
    if (!env)
        return client_fail_errno(-ENOMEM, "cannot start");
    env->ops = (struct op_env){env,      create, destroy,  acquire, release,
                               prefetch, charge, uncharge, budget,  NULL};
    pthread_mutex_init(&env->lock, NULL);
    *out = env;
    return 0;
}

void env_close(struct env *env)
{
    free(env);
}

const struct op_env *env_ops(struct env *env)
{
    return &env->ops;
}

bool env_on_mount(const struct env *env)
{
    (void)env;
    return false;
}

struct env_counters env_counters(struct env *env)
{
    pthread_mutex_lock(&env->lock);
    struct env_counters counters = env->counters;
    pthread_mutex_unlock(&env->lock);
    return counters;
}

void env_set_trace(struct env *env,
                   void (*trace)(void *, const char *, const char *, uint64_t, uint64_t),
                   void *context)
{
    env->trace = trace;
    env->trace_context = context;
    env->ops.trace = trace ? forward_trace : NULL;
}

int env_open_buffer(struct env *env, const char *path, bool write, struct op_buffer **out,
                    uint64_t *size)
{
    (void)env;
    struct stat file;
    if (stat(path, &file))
        return client_fail_errno(-errno, "cannot open %s", path);
    if (!S_ISREG(file.st_mode))
        return client_fail(S_ISDIR(file.st_mode) ? -EISDIR : -ESPIPE,
                           "cannot open %s: it is not a regular file", path);
    int fd = open(path, (write ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (fd < 0)
        return client_fail_errno(-errno, "cannot open %s", path);
    if (size)
        *size = (uint64_t)file.st_size;
    return wrap(fd, (uint64_t)file.st_size, out);
}
