/* The retry-and-halve loop, a step at a time. */
#pragma once

#include <stdint.h>

/* Start with `count` and `step` equal. The next items are [first, first + step); none at the end.
 */
struct retry_loop {
    uint64_t count, first, step;
    uint32_t retries, alone;
};

/* Takes the result of working on the next items. 0, or the error that ends the loop. May pause. */
int retry_advance(struct retry_loop *loop, int result);
