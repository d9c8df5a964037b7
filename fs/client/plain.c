#include "fs/client/plain.h"

#include "fs/client/error.h"
#include "gpu/device/gpu.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct plain_view {
    char *mapping;
    size_t mapped, lead;
    struct gpu *gpu;
    void *copy; /* on the device; a writer's goes back at the release */
    bool write;
};

static void discard(struct plain_view *view)
{
    if (view->copy)
        gpu_free(view->gpu, view->copy);
    munmap(view->mapping, view->mapped);
    free(view);
}

static int upload(struct plain_view *view)
{
    size_t bytes = view->mapped - view->lead;
    /* The copy keeps the offset's alignment, as a view on a mount does. */
    int err = gpu_open(0, &view->gpu) ?: gpu_alloc(view->gpu, view->mapped, &view->copy)
              ?: gpu_copy_to_device(view->gpu, plain_data(view), view->mapping + view->lead, bytes, NULL)
              ?: gpu_stream_wait(view->gpu, NULL);
    return err ? client_fail(err == -ENOMEM ? OP_SPLIT_AND_RETRY : err, "%s", gpu_error()) : 0;
}

int plain_acquire(int fd, const struct op_range *range, enum op_tier tier, struct plain_view **out)
{
    /* A store into a hole on a full disk would be SIGBUS. */
    if (range->write &&
        fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)range->offset, (off_t)range->length) &&
        errno != EOPNOTSUPP)
        return client_fail_errno(-errno, "cannot make room for an output or a file in TMPDIR");
    struct plain_view *view = calloc(1, sizeof *view);
    if (!view)
        return client_fail_errno(-ENOMEM, "cannot map a file");
    view->lead = range->offset % (uint64_t)getpagesize();
    view->mapped = view->lead + range->length;
    view->mapping = mmap(NULL, view->mapped, PROT_READ | (range->write ? PROT_WRITE : 0),
                         MAP_SHARED, fd, (off_t)(range->offset - view->lead));
    if (view->mapping == MAP_FAILED) {
        int err = client_fail_errno(-errno, "cannot map a file");
        free(view);
        return err;
    }
    view->write = range->write;
    int err = tier == OP_DEVICE ? upload(view) : 0;
    if (err)
        discard(view);
    else
        *out = view;
    return err;
}

void *plain_data(const struct plain_view *view)
{
    return (view->copy ? (char *)view->copy : view->mapping) + view->lead;
}

int plain_release(struct plain_view *view, void *stream)
{
    int err = 0;
    if (stream && (view->gpu || gpu_open(0, &view->gpu) == 0))
        err = gpu_stream_wait(view->gpu, stream);
    if (!err && view->copy && view->write)
        err = gpu_copy_to_host(view->gpu, view->mapping + view->lead, plain_data(view),
                               view->mapped - view->lead, NULL)
                  ?: gpu_stream_wait(view->gpu, NULL);
    if (err)
        client_fail(err, "%s", gpu_error());
    discard(view);
    return err;
}
