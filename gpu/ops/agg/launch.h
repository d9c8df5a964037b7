/* What the host tells the kernels, and what they report. All pointers in it are the device's. */
#pragma once

#include "gpu/ops/agg/row.h"

#define AGG_BLOCK_THREADS 512

enum agg_kernel {
    AGG_KERNEL_ADD,
    AGG_KERNEL_REHASH,
    AGG_KERNEL_EXPORT,
    AGG_KERNELS,
};

struct agg_table_use {
    uint64_t groups;
    uint64_t heap_bytes; /* asked for; beyond the heap's size once a request has failed */
};

/* Open addressing. A slot is a control word and then a row; long strings lie in a heap. */
struct agg_device_table {
    uint64_t *slots;
    uint64_t capacity; /* a power of two */
    uint8_t *heap;
    uint64_t heap_bytes;
    struct agg_table_use *use;
};

/* Zeroed before each launch. */
struct agg_launch_report {
    uint64_t deferred;     /* add: nonzero if some row found no room */
    uint64_t export_bytes; /* asked for */
    uint64_t export_end;   /* the complement of the first offset that did not fit, or 0 */
    uint64_t export_needs; /* the longest record that did not fit */
};

struct agg_launch {
    struct agg_layout layout;
    struct agg_device_table table;
    struct agg_launch_report *report;
    uint64_t count; /* rows to add, or slots to rehash or export */

    const struct agg_column *columns;
    uint64_t ordinal;
    int32_t projection;
    bool retry;            /* add only the pending rows */
    uint8_t *pending;      /* a flag per row; all clear between slices */
    uint64_t *keys;        /* room for a key per thread */
    uint64_t shared_slots; /* of each block's own table; 0 for none */

    const uint64_t *old_slots;

    uint64_t first; /* slot to export */
    uint8_t *records;
    uint64_t record_bytes;
};

struct gpu_shape;

/* The tests put one of their own in place of CUDA's, which runs the kernels' code on the CPU. */
struct agg_launcher {
    int (*launch)(void *context, enum agg_kernel kernel, const struct gpu_shape *shape,
                  void *stream, const struct agg_launch *launch);
    void *context;
};
