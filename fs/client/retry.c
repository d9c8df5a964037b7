#include "fs/client/retry.h"

#include "fs/client/buffer.h"

#include <poll.h>

/*
 * Work that acquires in steps gets SPILLFS_RETRY, not SPILLFS_SPLIT_AND_RETRY, when the steps
 * together can never fit. So it is halved too if it is refused while alone, or again and again.
 */
#define RETRIES_ALONE 3
#define RETRIES_BEFORE_HALVING 16
#define RETRIES_OF_ONE_ITEM 1000
#define LONGEST_PAUSE_MS 16

int retry_advance(struct retry_loop *loop, int result)
{
    if (result == SPILLFS_RETRY) {
        loop->alone = last_retry_was_alone() ? loop->alone + 1 : 0;
        unsigned limit = loop->step > 1 ? RETRIES_BEFORE_HALVING : RETRIES_OF_ONE_ITEM;
        if (loop->alone < RETRIES_ALONE && loop->retries < limit) {
            poll(NULL, 0, loop->retries < LONGEST_PAUSE_MS ? (int)loop->retries : LONGEST_PAUSE_MS);
            loop->retries++;
            return 0;
        }
    }
    if (result == 0)
        loop->first += loop->step;
    else if ((result == SPILLFS_RETRY || result == SPILLFS_SPLIT_AND_RETRY) && loop->step > 1)
        loop->step -= loop->step / 2;
    else
        return result;
    if (loop->step > loop->count - loop->first)
        loop->step = loop->count - loop->first;
    loop->retries = loop->alone = 0;
    return 0;
}

int spillfs_with_retry(uint64_t count, int (*work)(void *context, uint64_t first, uint64_t count),
                       void *context)
{
    struct retry_loop loop = {.count = count, .step = count};
    int error = 0;
    while (loop.step && !error)
        error = retry_advance(&loop, work(context, loop.first, loop.step));
    return error;
}
