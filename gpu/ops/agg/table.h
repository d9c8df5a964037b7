/*
 * A worker's groups. Rows are appended to pages of their hash partition and never move. The index
 * over them is only a cache: when it is full or finds nothing it is emptied, a key then gets a
 * second row, and the merge combines the two.
 *
 * Room for a whole vector is made beforehand, spilling if need be, so adding one cannot fail. The
 * first slab is never given back, so a table that has spilled can go on without asking for more.
 */
#pragma once

#include "gpu/device/workspace.h"
#include "gpu/ops/agg/row.h"

#define AGG_MAX_PARTITIONS 256
#define AGG_VECTOR_ROWS 1024

/* An index entry is 0, or 16 bits of the hash above a row's address. */
#define AGG_ADDRESS_MASK ((UINT64_C(1) << 48) - 1)

struct agg_worker;

struct agg_page {
    struct agg_page *next;
    _Alignas(64) uint64_t rows[];
};

struct agg_partition {
    uint64_t *free, *end; /* in the last page */
    struct agg_page *first, *last;
    uint64_t pages;
};

struct agg_table {
    struct agg_worker *worker;
    const struct agg_layout *layout;
    uint64_t limit, held; /* bytes of slabs and index */
    bool has_reserve;     /* a chunk is charged for the view that a spill will need */

    struct agg_slab *slabs; /* the newest first */
    uint8_t *low, *high;    /* free space: pages grow up, strings down */
    uint64_t first_slab_bytes, page_bytes, page_rows;
    unsigned partition_count, partition_shift;
    struct agg_partition partitions[AGG_MAX_PARTITIONS];

    struct workspace *index;
    uint64_t slots, groups, lookups; /* the last two since the index was emptied */
    uint64_t trial_groups;           /* how many it takes to judge that the index is no use */
    uint64_t bypass_rows;            /* still to be appended without a lookup */
    uint64_t added;                  /* keys since the last reset */
    bool repeats;                    /* a key may have two rows */
};

/* Keys, column by column: word `w` of key `i` is words[w * stride + i]. */
struct agg_keys {
    uint64_t *words, *hashes;
    int64_t stride;
    bool any_long;
};

/* Fails as workspace_take does. Close the table either way. */
int agg_table_open(struct agg_table *table, struct agg_worker *worker);
void agg_table_close(struct agg_table *table);
/* Forgets every row, and frees what it can. */
void agg_table_reset(struct agg_table *table);
/* Spills, if that would free memory for someone else. */
int agg_table_give_back(struct agg_table *table);
/* Uncharges the reserve, just before its view is acquired. */
void agg_table_use_reserve(struct agg_table *table);
/* Makes the index workspace this large if there is room. Its contents are lost. */
void agg_table_enlarge_index(struct agg_table *table, uint64_t bytes);

/* False if the caller should halve its vector. */
bool agg_table_takes(const struct agg_table *table, uint64_t count, uint64_t string_bytes);
int agg_table_make_room(struct agg_table *table, uint64_t count, uint64_t string_bytes);
/* Gives each key's row, adding one with empty states where there is none. */
void agg_table_find(struct agg_table *table, const struct agg_keys *keys, uint64_t count,
                    uint64_t **rows);

uint64_t agg_partition_rows(const struct agg_table *table, unsigned partition);

AGG_INLINE const uint64_t *agg_page_end(const struct agg_table *table, unsigned partition,
                                        const struct agg_page *page)
{
    return page->next ? page->rows + table->page_rows * table->layout->row_words
                      : table->partitions[partition].free;
}

/* Copies the cell's string, if it is long, into room that was made for it. */
AGG_INLINE void agg_table_keep_string(struct agg_table *table, uint64_t *cell)
{
    table->high -= agg_heap_bytes(agg_cell_at(cell));
    agg_move_string(cell, table->high);
}

/* The partition is the hash's top byte, so the slot and the tag come from below it. */
AGG_INLINE uint64_t agg_home_slot(uint64_t hash, uint64_t mask)
{
    return hash >> 24 & mask;
}

AGG_INLINE uint64_t agg_tag(uint64_t hash)
{
    return hash << 40 & ~AGG_ADDRESS_MASK;
}

AGG_INLINE uint64_t *agg_entry_row(uint64_t entry)
{
    return (uint64_t *)(uintptr_t)(entry & AGG_ADDRESS_MASK);
}

/* Returns the slot of the key's entry, or else the empty slot where it belongs. */
AGG_INLINE uint64_t *agg_probe(uint64_t *index, uint64_t mask, uint64_t hash, int32_t words,
                               int32_t strings, const uint64_t *key, int64_t stride)
{
    uint64_t tag = agg_tag(hash);
    for (uint64_t slot = agg_home_slot(hash, mask);; slot = (slot + 1) & mask) {
        uint64_t entry = index[slot];
        if (!entry || ((entry ^ tag) <= AGG_ADDRESS_MASK &&
                       agg_key_equal(words, strings, key, stride, agg_entry_row(entry))))
            return &index[slot];
    }
}
