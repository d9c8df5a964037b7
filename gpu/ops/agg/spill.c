#include "gpu/ops/agg/spill.h"

#include <stdlib.h>

#define MAX_FANOUT 32
#define MAX_LEVEL 64
#define BUFFER_BYTES (UINT64_C(1) << 39) /* sparse */

/* Whole records that start on a chunk, and end within it unless the first is longer than that. */
struct block {
    uint64_t offset, bytes;
};

struct spill_file {
    struct spill_file *next;
    pthread_mutex_t lock; /* held while appending */
    struct op_buffer *buffer;
    struct block *blocks;
    size_t block_count, block_capacity;
    uint32_t level; /* of the pass that will read it */
};

struct agg_spill {
    pthread_mutex_t lock; /* `writing` */
    struct spill_file *writing[MAX_FANOUT];
    unsigned fanout;
    struct spill_file *waiting, *reading;
    atomic_size_t next_block;
};

struct writer {
    struct agg_run *run;
    struct spill_file *file;
    struct op_view view;
    uint8_t *at, *end; /* NULL while there is no view */
};

int agg_spill_open(struct agg_run *run)
{
    if (!(run->spill = calloc(1, sizeof(*run->spill))))
        return -ENOMEM;
    pthread_mutex_init(&run->spill->lock, NULL);
    /* An append should be a good part of a chunk, which it may have to bring back from disk. */
    uint64_t fanout = agg_floor_power(agg_clamp(run->table_bytes >> 19, 8, MAX_FANOUT));
    run->spill->fanout = agg_min(fanout, run->workers[0].table.partition_count);
    return 0;
}

static void destroy_file(struct agg_run *run, struct spill_file *file)
{
    if (!file)
        return;
    if (file->buffer)
        run->config.env->destroy(run->config.env->context, file->buffer);
    pthread_mutex_destroy(&file->lock);
    free(file->blocks);
    free(file);
}

void agg_spill_close(struct agg_run *run)
{
    struct agg_spill *spill = run->spill;
    if (!spill)
        return;
    for (unsigned i = 0; i < spill->fanout; i++)
        destroy_file(run, spill->writing[i]);
    for (struct spill_file *file = spill->waiting, *next; file; file = next) {
        next = file->next;
        destroy_file(run, file);
    }
    pthread_mutex_destroy(&spill->lock);
    free(spill);
    run->spill = NULL;
}

/* ---- Writing ---- */

static struct spill_file *file_for(struct agg_run *run, unsigned number)
{
    struct agg_spill *spill = run->spill;
    pthread_mutex_lock(&spill->lock);
    struct spill_file *file = spill->writing[number];
    if (!file && (file = spill->writing[number] = calloc(1, sizeof(*file)))) {
        pthread_mutex_init(&file->lock, NULL);
        file->level = run->level + 1;
    }
    pthread_mutex_unlock(&spill->lock);
    return file;
}

static void close_view(struct writer *writer)
{
    if (!writer->at)
        return;
    uint64_t written = writer->at - (uint8_t *)writer->view.data;
    writer->file->blocks[writer->file->block_count - 1].bytes += written;
    writer->run->config.counters->spilled_bytes += written;
    agg_unview(writer->run, &writer->view);
    writer->at = writer->end = NULL;
}

/* Makes the file's last block one with room for `bytes`. */
static int choose_block(struct spill_file *file, uint64_t bytes)
{
    uint64_t offset = 0;
    if (file->block_count) {
        const struct block *last = &file->blocks[file->block_count - 1];
        if (last->bytes + bytes <= OP_CHUNK_BYTES)
            return 0;
        offset = last->offset + agg_round_up(last->bytes, OP_CHUNK_BYTES);
    }
    if (offset + bytes > BUFFER_BYTES)
        return -EFBIG;
    if (file->block_count == file->block_capacity) {
        size_t capacity = 2 * file->block_capacity + 4;
        struct block *blocks = reallocarray(file->blocks, capacity, sizeof(*blocks));
        if (!blocks)
            return -ENOMEM;
        file->blocks = blocks;
        file->block_capacity = capacity;
    }
    file->blocks[file->block_count++] = (struct block){offset, 0};
    return 0;
}

static int open_view(struct writer *writer, uint64_t bytes)
{
    const struct op_env *env = writer->run->config.env;
    struct spill_file *file = writer->file;
    unsigned attempts = 0;

    close_view(writer);
    int err = file->buffer ? 0 : env->create(env->context, BUFFER_BYTES, &file->buffer);
    if (err || (err = choose_block(file, bytes)))
        return err;
    const struct block *block = &file->blocks[file->block_count - 1];
    const struct op_range range = {
        .buffer = file->buffer,
        .offset = block->offset + block->bytes,
        .length = agg_max(bytes, OP_CHUNK_BYTES - block->bytes),
        .write = true,
    };
    /* Nothing can be released before it is written, so on Retry all there is to do is wait. */
    do
        err = agg_view(writer->run, range, &writer->view);
    while (agg_no_room(writer->run, err) && err == OP_RETRY &&
           agg_back_off(writer->run, &attempts));
    if (!err) {
        writer->at = writer->view.data;
        writer->end = writer->at + range.length;
    }
    return err;
}

static int write_partition(struct writer *writer, const struct agg_table *table, unsigned partition)
{
    const struct agg_layout *layout = table->layout;
    for (struct agg_page *page = table->partitions[partition].first; page; page = page->next) {
        const uint64_t *end = agg_page_end(table, partition, page);
        for (const uint64_t *row = page->rows; row < end; row += layout->row_words) {
            uint64_t bytes = agg_record_bytes(layout, row);
            bool fits = writer->at && (uint64_t)(writer->end - writer->at) >= bytes;
            int err = fits ? 0 : open_view(writer, bytes);
            if (err)
                return err;
            writer->at = agg_record_write(layout, row, writer->at);
        }
    }
    return 0;
}

int agg_spill_table(struct agg_worker *worker)
{
    struct agg_run *run = worker->run;
    struct agg_table *table = &worker->table;
    unsigned fanout = run->spill->fanout, share = table->partition_count / fanout;
    uint64_t start = agg_trace_start(run);
    int err = 0;

    if (run->level == MAX_LEVEL)
        return agg_fail(run, -ENOMEM, "a few groups are larger than the memory limit; raise it");
    agg_table_use_reserve(table);
    for (unsigned i = 0; i < fanout && !err; i++) {
        /* Workers start at different files, so that they seldom wait for each other. */
        unsigned number = (i + worker->number * fanout / run->worker_count) % fanout;
        struct writer writer = {.run = run, .file = file_for(run, number)};
        if (!writer.file)
            return agg_fail_room(run, -ENOMEM, "spill");
        pthread_mutex_lock(&writer.file->lock);
        for (unsigned p = number * share; p < (number + 1) * share && !err; p++)
            err = write_partition(&writer, table, p);
        close_view(&writer);
        pthread_mutex_unlock(&writer.file->lock);
    }
    if (err)
        return agg_fail_room(run, err, "spill");
    agg_table_reset(table);
    agg_raise(&run->config.counters->spill_depth, run->level + 1);
    run->spilled = true;
    agg_trace(run, "spill", "repartition", start);
    return 0;
}

int agg_spill_end_pass(struct agg_run *run)
{
    struct agg_spill *spill = run->spill;
    if (!spill->writing[0])
        return 0;
    int err = agg_in_parallel(run, run->worker_count, agg_spill_table);
    for (unsigned i = 0; i < spill->fanout && !err; i++) {
        struct spill_file *file = spill->writing[i];
        spill->writing[i] = NULL;
        if (file->block_count) {
            file->next = spill->waiting;
            spill->waiting = file;
        } else {
            destroy_file(run, file);
        }
    }
    return err;
}

/* ---- Reading ---- */

static struct op_range range_of(const struct spill_file *file, size_t block)
{
    return (struct op_range){file->buffer, file->blocks[block].offset, file->blocks[block].bytes,
                             false};
}

static int read_block(struct agg_worker *worker, struct op_range range)
{
    struct agg_run *run = worker->run;
    struct op_view view;
    unsigned attempts = 0;
    int err;

    while ((err = agg_view(run, range, &view))) {
        bool can_free =
            worker->table.slabs && worker->table.held > 2 * worker->table.first_slab_bytes;
        if (!agg_no_room(run, err) || (err != OP_RETRY && !can_free) ||
            !agg_back_off(run, &attempts))
            return agg_fail_room(run, err, "read spilled groups");
        if ((err = agg_table_give_back(&worker->table)))
            return err;
    }
    err = agg_add_records(worker, view.data, range.length);
    agg_unview(run, &view);
    return err;
}

static int read_job(struct agg_worker *worker)
{
    struct agg_run *run = worker->run;
    const struct op_env *env = run->config.env;
    const struct spill_file *file = run->spill->reading;
    int err = 0;

    for (size_t block;
         !err && !run->status && (block = run->spill->next_block++) < file->block_count;) {
        if (block + run->worker_count < file->block_count) {
            struct op_range ahead = range_of(file, block + run->worker_count);
            env->prefetch(env->context, &ahead, OP_HOST);
        }
        err = read_block(worker, range_of(file, block));
    }
    return err;
}

bool agg_spill_is_waiting(const struct agg_run *run)
{
    return run->spill->waiting;
}

int agg_spill_read_next(struct agg_run *run)
{
    struct agg_spill *spill = run->spill;
    uint64_t start = agg_trace_start(run);

    spill->reading = spill->waiting;
    spill->waiting = spill->reading->next;
    spill->next_block = 0;
    run->level = spill->reading->level;
    run->seed = agg_hash_seed(run->level);
    int err =
        agg_in_parallel(run, agg_min(run->worker_count, spill->reading->block_count), read_job);
    destroy_file(run, spill->reading);
    spill->reading = NULL;
    agg_trace(run, "spill", "read back", start);
    return err;
}
