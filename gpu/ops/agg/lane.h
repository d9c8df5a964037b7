/* The state behind device.h, and one lane's memory and launches. */
#pragma once

#include "gpu/ops/agg/device.h"
#include "gpu/ops/agg/launch.h"

#define AGG_MAX_HEAPS 48

/* What a lane reads back after each launch. It lies at the start of the pinned block. */
struct agg_readback {
    struct agg_launch_report report;
    struct agg_table_use use;
};

struct agg_lane {
    struct agg_run *run;
    void *stream;
    struct workspace *pinned; /* on the host: the readback, then a slice or exported records */
    bool registered;
    struct workspace *scratch, *input, *records;
    struct agg_launch_report *report; /* these three are in `scratch` */
    uint64_t *keys;
    uint8_t *pending;
    uint64_t slice_rows; /* how many fitted last time */
};

struct agg_device {
    struct gpu *gpu;
    struct gpu_kernel *kernels[AGG_KERNELS];
    struct workspace_pool *pool;
    struct workspace_kind *table_kind, *lane_kind;
    uint64_t limit; /* for slots and heaps together */
    unsigned lane_count, most_blocks;
    uint64_t slice_rows, slot_bytes, shared_slots;
    bool locks;                  /* some state is merged under its slot's lock */
    struct workspace *constants; /* the table's use, then the layout's arrays */
    struct agg_layout layout;

    pthread_rwlock_t lock; /* the rest: read while adding, write to grow or drain */
    struct agg_device_table table;
    struct workspace *slots, *heaps[AGG_MAX_HEAPS]; /* only the last heap takes new strings */
    unsigned heap_count;
    uint64_t held;
    uint64_t generation;
    bool repeats; /* it was drained before, so a key may leave in two records */

    _Atomic uint64_t groups;    /* at the last readback */
    _Atomic uint64_t next_slot; /* while draining */
};

/* Fails the run with gpu_error(), unless `err` is 0. */
int agg_gpu_failed(struct agg_run *run, int err);

/* These two return a lack of room without failing the run. */
int agg_lane_open(struct agg_worker *worker, uint64_t bytes);
/* Gives the pinned block, and `*block` on the device, room for `bytes`. Contents are lost. */
int agg_lane_enlarge(struct agg_lane *lane, struct workspace **block, uint64_t bytes);
void agg_lane_close(struct agg_worker *worker);

uint8_t *agg_lane_host(const struct agg_lane *lane);
uint64_t agg_lane_capacity(const struct agg_lane *lane, const struct workspace *block);

/* Fills in the layout, table and scratch, runs the kernel and waits. Hold the device's lock. */
int agg_lane_run(struct agg_lane *lane, enum agg_kernel kernel, struct agg_launch *launch,
                 struct agg_readback *result);
