#include "fs/client/plain.h"

#include "fs/client/error.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct plain_view {
    char *mapping;
    size_t mapped, lead;
};

int plain_acquire(int fd, const struct op_range *range, enum op_tier tier, struct plain_view **out)
{
    if (tier != OP_HOST)
        return client_fail(-ENODEV, "no GPU is available; use the CPU");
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
    *out = view;
    return 0;
}

void *plain_data(const struct plain_view *view)
{
    return view->mapping + view->lead;
}

int plain_release(struct plain_view *view, void *stream)
{
    (void)stream;
    munmap(view->mapping, view->mapped);
    free(view);
    return 0;
}
