#include "fs/lore/batches.h"

#include <spillfs.h>

#include <unistd.h>

int lore_batches_open(int fd, const char *name, struct lore_batches *batches,
                      struct arrow_error *error)
{
    *batches = (struct lore_batches){0};
    int err = env_open(NULL, 0, &batches->env);
    if (err)
        return arrow_fail(error, err, "%s", spillfs_error());
    lseek(fd, 0, SEEK_SET);
    struct ipc_source source = {
        .name = name, .env = env_ops(batches->env), .fd = fd, .memory = UINT64_MAX};
    err = ipc_reader_open(&source, &batches->reader, error);
    if (err)
        batches->reader = NULL;
    else
        batches->schema = ipc_reader_schema(batches->reader);
    return err;
}

int lore_batches_next(struct lore_batches *batches, struct arrow_error *error)
{
    arrow_array_release(&batches->batch);
    int err = ipc_reader_next(batches->reader, &batches->batch, error);
    return err ? err : batches->batch.release != NULL;
}

void lore_batches_close(struct lore_batches *batches)
{
    arrow_array_release(&batches->batch);
    if (batches->reader)
        ipc_reader_close(batches->reader);
    env_close(batches->env);
}
