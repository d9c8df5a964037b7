/*
 * The kernels, as one thread runs them between barriers. kernels.cu puts them together for CUDA,
 * and the tests do the same for CPU threads.
 *
 * A row is added wholly or not at all. One that finds no slot, or no room for its strings, is
 * flagged as pending; the host then grows or drains the table and launches again.
 */
#pragma once

#include "gpu/ops/agg/atomic.h"
#include "gpu/ops/agg/launch.h"

/* A control word is 0 (empty), CLAIMED, or the hash's upper bits with READY and perhaps LOCKED. */
#define AGG_CLAIMED UINT64_C(1)
#define AGG_READY UINT64_C(2)
#define AGG_LOCKED UINT64_C(4)

#define AGG_GLOBAL_PROBES 256
#define AGG_SHARED_PROBES 8
#define AGG_SHARED_MISSES 8 /* after so many keys that did not fit, a thread offers no more */

/* Nanoseconds. A lock in the global table may have 100,000 threads waiting for it. */
#define AGG_FIRST_PAUSE 32U
#define AGG_LONGEST_SHARED_PAUSE 1024U
#define AGG_LONGEST_GLOBAL_PAUSE 32768U

struct agg_thread {
    uint64_t in_block, block_size;
    uint64_t in_grid, grid_size;
    uint64_t *shared;
};

struct agg_wanted {
    const uint64_t *key;
    int64_t stride;
    uint64_t hash;
};

AGG_INLINE uint64_t agg_control(uint64_t hash)
{
    return (hash & ~UINT64_C(7)) | AGG_READY;
}

AGG_INLINE uint64_t *agg_slot(const struct agg_layout *layout, uint64_t *slots, uint64_t capacity,
                              uint64_t hash, uint64_t probe)
{
    return slots + (((hash >> 24) + probe) & (capacity - 1)) * (uint64_t)(layout->row_words + 1);
}

/*
 * Returns the key's slot, or with `claim` an empty one that is now CLAIMED, or else NULL. No thread
 * passes a CLAIMED slot, so giving one up again breaks no chain.
 */
AGG_INLINE uint64_t *agg_seek(bool local, const struct agg_layout *layout, uint64_t *slots,
                              uint64_t capacity, uint64_t probes, struct agg_wanted wanted,
                              bool claim, bool *claimed)
{
    *claimed = false;
    for (uint64_t probe = 0; probe < probes;) {
        uint64_t *slot = agg_slot(layout, slots, capacity, wanted.hash, probe);
        uint64_t control = agg_atomic_load(local, slot, AGG_ACQUIRE);
        if (control == AGG_CLAIMED) {
            agg_pause(AGG_FIRST_PAUSE);
        } else if (control) {
            if ((control & ~AGG_LOCKED) == agg_control(wanted.hash) &&
                agg_key_equal(layout->key_words, layout->key_strings, wanted.key, wanted.stride,
                              slot + 1))
                return slot;
            probe++;
        } else if (!claim) {
            break;
        } else if (agg_atomic_swap_if(local, slot, &control, AGG_CLAIMED)) {
            *claimed = true;
            return slot;
        }
    }
    return NULL;
}

AGG_INLINE void agg_fill_slot(const struct agg_layout *layout, uint64_t *slot, const uint64_t *key,
                              int64_t stride)
{
    for (int32_t w = 0; w < layout->row_words; w++)
        slot[1 + w] = w < layout->key_words ? key[w * stride] : 0;
}

AGG_INLINE bool agg_reserve_heap(const struct agg_device_table *table, uint64_t bytes,
                                 uint8_t **room)
{
    if (!bytes)
        return true;
    uint64_t offset = agg_atomic(add, false, &table->use->heap_bytes, bytes, AGG_RELAXED);
    *room = table->heap + offset;
    return offset + bytes <= table->heap_bytes;
}

AGG_INLINE bool agg_is_full(const struct agg_device_table *table)
{
    return agg_atomic_load(false, &table->use->groups, AGG_RELAXED) >= table->capacity / 2 ||
           agg_atomic_load(false, &table->use->heap_bytes, AGG_RELAXED) > table->heap_bytes;
}

/*
 * Finds or makes the key's slot in the global table, with `*room` for `extra` bytes of strings. A
 * new key takes both in one request, so that an empty table always admits some row whole.
 */
AGG_INLINE uint64_t *agg_global_slot(const struct agg_launch *launch, struct agg_wanted wanted,
                                     uint64_t extra, uint8_t **room)
{
    const struct agg_layout *layout = &launch->layout;
    const struct agg_device_table *table = &launch->table;
    bool claimed;
    uint64_t *slot = agg_seek(false, layout, table->slots, table->capacity, AGG_GLOBAL_PROBES,
                              wanted, false, &claimed);
    /* In a full table, all threads with one key would claim its slot and give it up in turn. */
    if (!slot && !agg_is_full(table))
        slot = agg_seek(false, layout, table->slots, table->capacity, AGG_GLOBAL_PROBES, wanted,
                        true, &claimed);
    if (!claimed)
        return slot && agg_reserve_heap(table, extra, room) ? slot : NULL;

    for (int32_t s = 0; s < layout->key_strings; s++) {
        struct agg_cell cell = {wanted.key[2 * s * wanted.stride], 0};
        extra += agg_heap_bytes(cell);
    }
    if (!agg_reserve_heap(table, extra, room)) {
        agg_atomic_store(false, slot, 0, AGG_RELAXED);
        return NULL;
    }
    agg_fill_slot(layout, slot, wanted.key, wanted.stride);
    for (int32_t s = 0; s < layout->key_strings; s++)
        *room = agg_move_string(slot + 1 + 2 * s, *room);
    agg_atomic_store(false, slot, agg_control(wanted.hash), AGG_RELEASE);
    agg_atomic_add(false, &table->use->groups, 1);
    return slot;
}

/* Atomics on one word queue up, and the holder's would queue behind those of every waiter. */
AGG_INLINE void agg_lock_slot(bool local, uint64_t *slot)
{
    uint32_t pause = AGG_FIRST_PAUSE;
    while (agg_atomic_load(local, slot, AGG_RELAXED) & AGG_LOCKED ||
           agg_atomic(or, local, slot, AGG_LOCKED, AGG_ACQUIRE) & AGG_LOCKED) {
        agg_pause(pause);
        if (pause < (local ? AGG_LONGEST_SHARED_PAUSE : AGG_LONGEST_GLOBAL_PAUSE))
            pause *= 2;
    }
}

AGG_INLINE void agg_merge_into_slot(bool local, const struct agg_state *spec, uint64_t *slot,
                                    const uint64_t *from)
{
    uint64_t *into = slot + 1 + spec->word;
    if (agg_atomic_merge(local, spec->op, into, from))
        return;
    agg_lock_slot(local, slot);
    agg_state_merge(spec, spec->op, into, from);
    agg_atomic(and, local, slot, ~AGG_LOCKED, AGG_RELEASE);
}

/* ---- Adding rows ---- */

AGG_INLINE uint64_t agg_value_heap_bytes(const struct agg_launch *launch, int64_t row)
{
    const struct agg_layout *layout = &launch->layout;
    uint64_t bytes = 0;
    if (launch->projection || layout->string_count == layout->key_strings)
        return 0;
    for (int32_t s = 0; s < layout->state_count; s++) {
        struct agg_cell cell;
        if (agg_state_has_string(&layout->states[s]) &&
            agg_load(&launch->columns[layout->states[s].column], row, &cell))
            bytes += agg_heap_bytes(cell);
    }
    return bytes;
}

/* Strings go to the heap first, so that no merge, now or later, needs memory. */
AGG_INLINE void agg_update_slot(bool local, const struct agg_launch *launch, int64_t row,
                                uint64_t *slot, uint8_t *room)
{
    for (int32_t s = 0; s < launch->layout.state_count && !launch->projection; s++) {
        const struct agg_state spec = launch->layout.states[s];
        uint64_t state[AGG_MAX_STATE_WORDS] = {0};
        if (!agg_state_of_row(&spec, launch->columns, row, launch->ordinal + row, state))
            continue;
        if (agg_state_has_string(&spec))
            room = agg_move_string(state + 1, room);
        agg_merge_into_slot(local, &spec, slot, state);
    }
}

/* A key enters the block's table only once it is in the global one, so flushing cannot fail. */
AGG_INLINE bool agg_add_row(const struct agg_launch *launch, struct agg_thread thread, int64_t row,
                            int *chances)
{
    const struct agg_layout *layout = &launch->layout;
    uint64_t *key = launch->keys + thread.in_grid, *near = NULL, *slot = NULL;
    struct agg_wanted wanted = {key, (int64_t)thread.grid_size, 0};
    uint64_t extra = agg_value_heap_bytes(launch, row);
    uint8_t *room = NULL;
    bool claimed;

    agg_key_encode(layout, launch->columns, row, launch->projection, key, wanted.stride);
    wanted.hash =
        agg_key_hash(layout->key_words, layout->key_strings, key, wanted.stride, agg_hash_seed(0));
    if (launch->shared_slots)
        near = agg_seek(true, layout, thread.shared, launch->shared_slots, AGG_SHARED_PROBES,
                        wanted, false, &claimed);
    if (near ? !agg_reserve_heap(&launch->table, extra, &room)
             : !(slot = agg_global_slot(launch, wanted, extra, &room)))
        return false;

    /* Every thread's first row comes this way, so even that one must stay in the block. */
    if (!near && *chances) {
        near = agg_seek(true, layout, thread.shared, launch->shared_slots, AGG_SHARED_PROBES,
                        wanted, true, &claimed);
        *chances -= !near;
        if (claimed) {
            agg_fill_slot(layout, near, slot + 1, 1);
            agg_atomic_store(true, near, agg_control(wanted.hash), AGG_RELEASE);
        }
    }
    if (near)
        agg_update_slot(true, launch, row, near, room);
    else
        agg_update_slot(false, launch, row, slot, room);
    return true;
}

AGG_INLINE void agg_clear_shared(const struct agg_launch *launch, struct agg_thread thread)
{
    for (uint64_t i = thread.in_block; i < launch->shared_slots; i += thread.block_size)
        thread.shared[i * (uint64_t)(launch->layout.row_words + 1)] = 0;
}

AGG_INLINE void agg_add_rows_of_thread(const struct agg_launch *launch, struct agg_thread thread)
{
    int chances = launch->shared_slots ? AGG_SHARED_MISSES : 0;
    bool deferred = false;
    for (uint64_t i = thread.in_grid; i < launch->count; i += thread.grid_size) {
        if (launch->retry && !launch->pending[i])
            continue;
        bool added = agg_add_row(launch, thread, (int64_t)i, &chances);
        if (!added || launch->retry)
            launch->pending[i] = !added;
        deferred |= !added;
    }
    agg_atomic_flag(false, &launch->report->deferred, deferred);
}

AGG_INLINE void agg_flush_shared(const struct agg_launch *launch, struct agg_thread thread)
{
    const struct agg_layout *layout = &launch->layout;
    for (uint64_t i = thread.in_block; i < launch->shared_slots; i += thread.block_size) {
        const uint64_t *near = thread.shared + i * (uint64_t)(layout->row_words + 1);
        if (!near[0])
            continue;
        struct agg_wanted wanted = {near + 1, 1, near[0]};
        bool claimed;
        uint64_t *slot = agg_seek(false, layout, launch->table.slots, launch->table.capacity,
                                  AGG_GLOBAL_PROBES, wanted, false, &claimed);
        for (int32_t s = 0; s < layout->state_count; s++)
            agg_merge_into_slot(false, &layout->states[s], slot, near + 1 + layout->states[s].word);
    }
}

/* ---- Growing and draining. Nothing is being added meanwhile ---- */

/* Rows whose key lands beyond AGG_GLOBAL_PROBES here find no free slot either, and are deferred. */
AGG_INLINE void agg_rehash_slots(const struct agg_launch *launch, struct agg_thread thread)
{
    const struct agg_layout *layout = &launch->layout;
    for (uint64_t i = thread.in_grid; i < launch->count; i += thread.grid_size) {
        const uint64_t *old = launch->old_slots + i * (uint64_t)(layout->row_words + 1);
        if (!old[0])
            continue;
        uint64_t *slot, probe = 0, empty;
        do {
            slot = agg_slot(layout, launch->table.slots, launch->table.capacity, old[0], probe++);
            empty = 0;
        } while (!agg_atomic_swap_if(false, slot, &empty, old[0]));
        for (int32_t w = 1; w <= layout->row_words; w++)
            slot[w] = old[w];
    }
}

/* Offsets only rise, so the records that fit are contiguous. The others keep their slots. */
AGG_INLINE void agg_export_slots(const struct agg_launch *launch, struct agg_thread thread)
{
    const struct agg_layout *layout = &launch->layout;
    struct agg_launch_report *report = launch->report;
    for (uint64_t i = thread.in_grid; i < launch->count; i += thread.grid_size) {
        uint64_t *slot =
            launch->table.slots + (launch->first + i) * (uint64_t)(layout->row_words + 1);
        if (!slot[0])
            continue;
        uint64_t bytes = agg_record_bytes(layout, slot + 1);
        uint64_t offset = agg_atomic(add, false, &report->export_bytes, bytes, AGG_RELAXED);
        if (offset + bytes <= launch->record_bytes) {
            agg_record_write(layout, slot + 1, launch->records + offset);
            slot[0] = 0;
        } else {
            agg_atomic_raise(false, &report->export_end, ~offset);
            agg_atomic_raise(false, &report->export_needs, bytes);
        }
    }
}
