#include "gpu/ops/agg/run.h"
#include "gpu/ops/agg/spill.h"

#define KIB UINT64_C(1024)
#define FIRST_SLOTS (8 * KIB)
#define SPARSE_SLOTS (128 * KIB) /* up to here a low load is cheap, and saves mispredictions */
#define CACHED_GROUPS 4096       /* beyond, prefetching pays */
#define MAX_SLOTS (UINT64_C(1) << 28)
#define FIRST_TRIAL_GROUPS (100 * KIB)
#define PREFETCH_ROWS 16

struct agg_slab {
    _Alignas(64) struct agg_slab *older;
    struct workspace *workspace;
};

/* ---- Memory ---- */

static void enter_slab(struct agg_table *table)
{
    table->low = (uint8_t *)(table->slabs + 1);
    table->high = (uint8_t *)table->slabs + table->slabs->workspace->bytes;
}

static int add_slab(struct agg_table *table, uint64_t bytes)
{
    struct workspace *workspace;
    int err = workspace_take(table->worker->run->rows_kind, table->worker, bytes, &workspace);
    if (err)
        return err;
    struct agg_slab *slab = workspace->data;
    *slab = (struct agg_slab){table->slabs, workspace};
    table->slabs = slab;
    table->held += workspace->bytes;
    enter_slab(table);
    return 0;
}

static void drop_slab(struct agg_table *table)
{
    struct workspace *workspace = table->slabs->workspace;
    table->slabs = table->slabs->older;
    table->held -= workspace->bytes;
    workspace_discard(workspace);
}

static int take_reserve(struct agg_table *table)
{
    int err = table->has_reserve ? 0 : agg_charge(table->worker->run, OP_HOST, OP_CHUNK_BYTES);
    table->has_reserve = !err;
    return err;
}

void agg_table_use_reserve(struct agg_table *table)
{
    if (table->has_reserve)
        agg_uncharge(table->worker->run, OP_HOST, OP_CHUNK_BYTES);
    table->has_reserve = false;
}

/* A refusal may have come after a long wait, so do not ask again in this pass. */
static bool refused(struct agg_table *table, int err)
{
    if (!agg_no_room(table->worker->run, err))
        return false;
    table->limit = table->held;
    return true;
}

static struct workspace *take_index(struct agg_table *table, uint64_t bytes)
{
    struct workspace *index = NULL;
    if (table->held + bytes <= table->limit)
        refused(table,
                workspace_take(table->worker->run->index_kind, table->worker, bytes, &index));
    return index;
}

static void replace_index(struct agg_table *table, struct workspace *index)
{
    table->held += index->bytes - table->index->bytes;
    workspace_discard(table->index);
    table->index = index;
}

void agg_table_enlarge_index(struct agg_table *table, uint64_t bytes)
{
    struct workspace *index = bytes > table->index->bytes ? take_index(table, bytes) : NULL;
    if (index)
        replace_index(table, index);
}

static void empty_index(struct agg_table *table)
{
    memset(table->index->data, 0, 8 * table->slots);
    table->groups = table->lookups = 0;
}

int agg_table_open(struct agg_table *table, struct agg_worker *worker)
{
    struct agg_run *run = worker->run;
    uint64_t row_bytes = 8 * (uint64_t)run->plan->layout.row_words;
    uint64_t slab = agg_floor_power(agg_clamp(run->table_bytes / 4, 128 * KIB, 8 * KIB * KIB));

    *table = (struct agg_table){
        .worker = worker,
        .layout = &run->plan->layout,
        .limit = run->table_bytes,
        .partition_count = agg_clamp(slab / (16 * KIB), 8, AGG_MAX_PARTITIONS),
        .slots = FIRST_SLOTS,
        .trial_groups = FIRST_TRIAL_GROUPS,
    };
    table->partition_shift = 64 - __builtin_ctz(table->partition_count);
    table->page_rows = agg_max(slab / 4 / table->partition_count / row_bytes, 1);
    /* An odd number of cache lines spreads the pages' first rows over the cache's sets. */
    table->page_bytes =
        agg_round_up(sizeof(struct agg_page) + table->page_rows * row_bytes, 64) | 64;
    table->first_slab_bytes = agg_max(slab, 16 * table->page_bytes);

    int err = workspace_take(run->index_kind, worker, 8 * FIRST_SLOTS, &table->index);
    if (err)
        return err;
    table->held = table->index->bytes;
    empty_index(table);
    return take_reserve(table) ?: add_slab(table, table->first_slab_bytes);
}

void agg_table_close(struct agg_table *table)
{
    while (table->slabs)
        drop_slab(table);
    workspace_discard(table->index);
    agg_table_use_reserve(table);
    *table = (struct agg_table){0};
}

void agg_table_reset(struct agg_table *table)
{
    while (table->slabs->older)
        drop_slab(table);
    enter_slab(table);
    memset(table->partitions, 0, table->partition_count * sizeof(*table->partitions));
    table->slots = agg_floor_power(table->index->bytes / 8);
    empty_index(table);
    table->added = table->bypass_rows = 0;
    table->repeats = false;
}

int agg_table_give_back(struct agg_table *table)
{
    if (!table->slabs->older)
        return 0;
    table->limit = agg_max(table->held / 2, table->first_slab_bytes);
    return agg_spill_table(table->worker);
}

uint64_t agg_partition_rows(const struct agg_table *table, unsigned partition)
{
    const struct agg_partition *part = &table->partitions[partition];
    return part->pages * table->page_rows - (part->end - part->free) / table->layout->row_words;
}

/* ---- Making room ---- */

/* At worst every key is new and every partition starts a page. */
static uint64_t room_for(const struct agg_table *table, uint64_t count, uint64_t string_bytes)
{
    uint64_t pages = agg_min(count, count / table->page_rows + table->partition_count);
    return pages * table->page_bytes + string_bytes;
}

bool agg_table_takes(const struct agg_table *table, uint64_t count, uint64_t string_bytes)
{
    return count == 1 || room_for(table, count, string_bytes) <= table->first_slab_bytes / 2;
}

static int make_row_room(struct agg_table *table, uint64_t needed)
{
    struct agg_run *run = table->worker->run;
    unsigned attempts = 0;

    while ((uint64_t)(table->high - table->low) < needed) {
        /* A spill of one row gains nothing, so giant rows may pass the limit. */
        bool must = table->added < 2;
        uint64_t least = needed + sizeof(struct agg_slab);
        uint64_t left = table->limit - agg_min(table->limit, table->held);
        uint64_t usual = agg_min(agg_min(table->held, 32 * KIB * KIB), left / 2 + left / 4);
        uint64_t bytes = agg_max(least, usual ? agg_floor_power(usual) : 0);
        int err = 0;

        if (must || (bytes <= left && bytes >= table->first_slab_bytes / 2)) {
            err = take_reserve(table) ?: add_slab(table, must ? least : bytes);
            if (!err)
                break;
            if (!refused(table, err) ||
                (must && !(err == OP_RETRY && agg_back_off(run, &attempts))))
                return agg_fail_room(run, err, "hold a group");
        }
        if (!must && (err = agg_spill_table(table->worker)))
            return err;
    }
    return 0;
}

static bool grow_index(struct agg_table *table, uint64_t slots)
{
    const struct agg_layout *layout = table->layout;
    /* Leave room for the rows that the larger index is meant for. */
    if (slots > MAX_SLOTS || slots * (8 + 2 * (uint64_t)layout->row_words) > table->limit)
        return false;
    struct workspace *index = take_index(table, 8 * slots);
    if (!index)
        return false;

    uint64_t *to = memset(index->data, 0, 8 * slots), *from = table->index->data, count = 0;
    for (uint64_t i = 0; i < table->slots; i++) {
        from[count] = from[i];
        count += from[i] != 0;
    }
    for (uint64_t done = 0; done < count; done += 4 * PREFETCH_ROWS) {
        uint64_t hashes[4 * PREFETCH_ROWS], step = agg_min(count - done, 4 * PREFETCH_ROWS);
        for (uint64_t i = 0; i < step; i++) {
            __builtin_prefetch(agg_entry_row(from[agg_min(done + i + step, count - 1)]));
            hashes[i] = agg_key_hash(layout->key_words, layout->key_strings,
                                     agg_entry_row(from[done + i]), 1, table->worker->run->seed);
            __builtin_prefetch(&to[agg_home_slot(hashes[i], slots - 1)], 1);
        }
        for (uint64_t i = 0; i < step; i++) {
            uint64_t slot = agg_home_slot(hashes[i], slots - 1);
            while (to[slot])
                slot = (slot + 1) & (slots - 1);
            to[slot] = from[done + i];
        }
    }
    replace_index(table, index);
    table->slots = slots;
    return true;
}

static void make_index_room(struct agg_table *table, uint64_t count)
{
    uint64_t wanted = table->groups + count;
    /* Nearly every key is new. Try again later for twice as long, in case keys come in cycles. */
    bool useless = table->groups >= table->trial_groups &&
                   table->lookups - table->groups < table->lookups / 50;

    if (useless) {
        table->bypass_rows = 16 * table->trial_groups;
        table->trial_groups *= 2;
    } else if (wanted <= table->slots / (table->slots < SPARSE_SLOTS ? 8 : 2) ||
               grow_index(table, 4 * table->slots) || grow_index(table, 2 * table->slots) ||
               wanted <= table->slots / 4 * 3) {
        return;
    }
    empty_index(table);
    table->repeats = true;
}

int agg_table_make_room(struct agg_table *table, uint64_t count, uint64_t string_bytes)
{
    int err = make_row_room(table, room_for(table, count, string_bytes));
    if (!err && !table->bypass_rows)
        make_index_room(table, count);
    return err;
}

/* ---- Finding groups ---- */

static void add_page(struct agg_table *table, struct agg_partition *part)
{
    struct agg_page *page = (struct agg_page *)table->low;
    table->low += table->page_bytes;
    page->next = NULL;
    *(part->last ? &part->last->next : &part->first) = page;
    part->last = page;
    part->pages++;
    part->free = page->rows;
    part->end = page->rows + table->page_rows * table->layout->row_words;
}

AGG_INLINE uint64_t *append(struct agg_table *table, uint64_t hash, int32_t words, int32_t strings,
                            const uint64_t *key, int64_t stride)
{
    struct agg_partition *part = &table->partitions[hash >> table->partition_shift];
    int32_t row_words = table->layout->row_words;
    if (part->free == part->end)
        add_page(table, part);

    uint64_t *row = part->free;
    part->free += row_words;
    __builtin_prefetch(row + row_words + 8, 1);
    __builtin_prefetch(row + row_words + 16, 1);
    for (int32_t w = 0; w < words; w++)
        row[w] = key[w * stride];
    for (int32_t w = words; w < row_words; w++)
        ((volatile uint64_t *)row)[w] = 0; /* too few words for a call to memset */
    for (int32_t s = 0; s < strings; s++)
        agg_table_keep_string(table, row + 2 * s);
    return row;
}

AGG_INLINE void look_up(struct agg_table *table, const struct agg_keys *keys, uint64_t count,
                        uint64_t **rows, int32_t words, int32_t strings, bool prefetch)
{
    uint64_t *index = table->index->data, mask = table->slots - 1;
    const uint64_t *hashes = keys->hashes, *key = keys->words;
    int64_t stride = keys->stride, last_word = table->layout->row_words - 1;

    for (uint64_t i = 0; prefetch && i < 2 * PREFETCH_ROWS && i < count; i++)
        __builtin_prefetch(&index[agg_home_slot(hashes[i], mask)]);
    for (uint64_t i = 0; i < count; i++) {
        if (prefetch && i + 2 * PREFETCH_ROWS < count)
            __builtin_prefetch(&index[agg_home_slot(hashes[i + 2 * PREFETCH_ROWS], mask)]);
        if (prefetch && i + PREFETCH_ROWS < count) {
            uint64_t hash = hashes[i + PREFETCH_ROWS], slot = agg_home_slot(hash, mask);
            slot += (index[slot] ^ agg_tag(hash)) > AGG_ADDRESS_MASK;
            const uint64_t *row = agg_entry_row(index[slot & mask] ?: (uintptr_t)index);
            __builtin_prefetch(row, 1);
            __builtin_prefetch(row + last_word, 1);
        }
        uint64_t *entry = agg_probe(index, mask, hashes[i], words, strings, key + i, stride);
        if (__builtin_expect(!*entry, 0)) {
            uint64_t *row = append(table, hashes[i], words, strings, key + i, stride);
            *entry = agg_tag(hashes[i]) | (uintptr_t)row;
            table->groups++;
        }
        rows[i] = agg_entry_row(*entry);
    }
    table->lookups += count;
}

AGG_INLINE void find(struct agg_table *table, const struct agg_keys *keys, uint64_t count,
                     uint64_t **rows, int32_t words, int32_t strings)
{
    uint64_t seed = table->worker->run->seed, *hashes = keys->hashes;
    const uint64_t *key = keys->words;
    int64_t stride = keys->stride;

    for (uint64_t i = 0; i < count; i++)
        hashes[i] = agg_key_hash(words, strings, key + i, stride, seed);
    if (table->bypass_rows) {
        for (uint64_t i = 0; i < count; i++)
            rows[i] = append(table, hashes[i], words, strings, key + i, stride);
        table->bypass_rows -= agg_min(count, table->bypass_rows);
    } else if (table->groups > CACHED_GROUPS) {
        look_up(table, keys, count, rows, words, strings, true);
    } else {
        look_up(table, keys, count, rows, words, strings, false);
    }
}

/* Short strings are plain words. Common widths get loops of their own. */
void agg_table_find(struct agg_table *table, const struct agg_keys *keys, uint64_t count,
                    uint64_t **rows)
{
    int32_t words = table->layout->key_words;
    table->added += count;
    if (keys->any_long)
        find(table, keys, count, rows, words, table->layout->key_strings);
    else if (words == 1)
        find(table, keys, count, rows, 1, 0);
    else if (words == 2)
        find(table, keys, count, rows, 2, 0);
    else if (words == 3)
        find(table, keys, count, rows, 3, 0);
    else if (words == 4)
        find(table, keys, count, rows, 4, 0);
    else
        find(table, keys, count, rows, words, 0);
}
