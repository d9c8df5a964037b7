/* How a test steers and watches the stand-in. stand_in.py mirrors this structure. */
#pragma once

#include <stdint.h>

/* Shared by every process whose STAND_IN_CONTROL names the same file. */
struct stand_in_control {
    _Atomic int64_t delay_us;    /* before each queued copy */
    _Atomic int64_t paused;      /* queued copies wait while it is set */
    _Atomic int64_t fail_at;     /* counts down with each call that can fail; it fails at 1 */
    _Atomic int64_t lasting;     /* and so does every call after it */
    _Atomic int64_t no_register; /* refuse to register host memory */
    _Atomic int64_t capacity;    /* of the device; 0 is 1 GiB */

    _Atomic int64_t faults;
    _Atomic int64_t allocated, peak_allocated;
    _Atomic int64_t registered, registrations;
    _Atomic int64_t stale_registrations; /* pages were punched out while they were registered */
    _Atomic int64_t registered_copy_bytes, pageable_copy_bytes;
    _Atomic int64_t copying, peak_copying;
};
