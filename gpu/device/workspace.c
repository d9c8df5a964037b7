#include "gpu/device/workspace.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#define LARGEST_REQUEST (UINT64_C(1) << 56) /* keeps rounding from overflowing */
#define DEVICE_SMALL_UNIT 512
#define GUARD_BYTES 256
#define GUARD_VALUE 0xa5

/* A slot is on its lane's `held` or `idle` list, or on neither while it is built or destroyed. */
struct slot {
    struct workspace public;
    struct workspace_kind *kind;
    struct lane *lane;
    LIST_ENTRY(slot) link;
    size_t capacity; /* allocated and charged */
    bool constructed;
};
LIST_HEAD(slots, slot);

struct lane {
    LIST_ENTRY(lane) link;
    void *stream;
    struct slots held, idle;
    uint64_t held_count;
};

struct workspace_kind {
    LIST_ENTRY(workspace_kind) link;
    struct workspace_pool *pool;
    struct workspace_definition definition;
    char name[];
};

struct workspace_pool {
    struct workspace_options options;
    enum op_tier tier;
    pthread_mutex_t lock; /* everything below, and the lanes */
    LIST_HEAD(, workspace_kind) kinds;
    LIST_HEAD(, lane) lanes;
    struct workspace_stats stats;
};

static void raise_peak(uint64_t *peak, uint64_t value)
{
    if (value > *peak)
        *peak = value;
}

uint64_t workspace_cost(enum op_tier tier, uint64_t bytes)
{
    if (bytes > LARGEST_REQUEST)
        return bytes;
    /* The driver packs small allocations together and gives large ones whole pages. */
    uint64_t device_unit = bytes > GPU_PAGE_BYTES / 2 ? GPU_PAGE_BYTES : DEVICE_SMALL_UNIT;
    uint64_t unit = tier == OP_HOST ? (uint64_t)getpagesize() : device_unit;
    return (bytes + unit - 1) / unit * unit;
}

/* ---- The ledger ---- */

static size_t destroy_idle(struct workspace_pool *pool, bool every_stream, const void *stream);

static int charge(struct workspace_pool *pool, uint64_t bytes)
{
    const struct workspace_options *options = &pool->options;
    if (bytes && options->charge) {
        int error = options->charge(options->context, pool->tier, bytes);
        if ((error == OP_RETRY || error == OP_SPLIT_AND_RETRY) && destroy_idle(pool, true, NULL))
            error = options->charge(options->context, pool->tier, bytes);
        if (error)
            return error;
    }
    pthread_mutex_lock(&pool->lock);
    pool->stats.charged += bytes;
    raise_peak(&pool->stats.peak_charged, pool->stats.charged);
    pthread_mutex_unlock(&pool->lock);
    return 0;
}

static void uncharge(struct workspace_pool *pool, uint64_t bytes)
{
    pthread_mutex_lock(&pool->lock);
    pool->stats.charged -= bytes;
    pthread_mutex_unlock(&pool->lock);
    if (bytes && pool->options.uncharge)
        pool->options.uncharge(pool->options.context, pool->tier, bytes);
}

/* ---- Scratch memory ---- */

static void free_scratch(struct slot *slot)
{
    struct workspace_pool *pool = slot->kind->pool;
    if (!slot->capacity)
        return;
    if (pool->options.gpu) {
        /* Not the stream alone, which its owner may have destroyed by now. */
        (void)gpu_wait(pool->options.gpu);
        gpu_free(pool->options.gpu, slot->public.data);
    } else {
        munmap(slot->public.data, slot->capacity);
    }
    uncharge(pool, slot->capacity);
    slot->public.data = NULL;
    slot->public.bytes = slot->capacity = 0;
}

/* Pages move instead of being copied, so only the difference is charged. */
static int enlarge_on_host(struct slot *slot, size_t capacity)
{
    int error = charge(slot->kind->pool, capacity - slot->capacity);
    if (error)
        return error;
    void *data =
        slot->capacity
            ? mremap(slot->public.data, slot->capacity, capacity, MREMAP_MAYMOVE)
            : mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        uncharge(slot->kind->pool, capacity - slot->capacity);
        return -ENOMEM;
    }
    if (capacity >= OP_CHUNK_BYTES)
        (void)madvise(data, capacity, MADV_HUGEPAGE);
    slot->public.data = data;
    slot->capacity = capacity;
    return 0;
}

static int enlarge_on_device(struct slot *slot, size_t capacity)
{
    struct workspace_pool *pool = slot->kind->pool;
    struct gpu *gpu = pool->options.gpu;
    int error = charge(pool, capacity);
    if (error)
        return error;
    void *data = NULL;
    error = gpu_alloc(gpu, capacity, &data);
    if (error == -ENOMEM && destroy_idle(pool, true, NULL))
        error = gpu_alloc(gpu, capacity, &data);
    if (!error && slot->public.bytes) {
        void *stream = slot->public.stream;
        error = gpu_copy_on_device(gpu, data, slot->public.data, slot->public.bytes, stream);
        error = error ?: gpu_stream_wait(gpu, stream);
    }
    if (error) {
        gpu_free(gpu, data);
        uncharge(pool, capacity);
        return error;
    }
    free_scratch(slot);
    slot->public.data = data;
    slot->capacity = capacity;
    return 0;
}

static void set_guard(const struct slot *slot)
{
    struct gpu *gpu = slot->kind->pool->options.gpu;
    char *guard = (char *)slot->public.data + slot->public.bytes;
    if (gpu) /* if this fails, the guard reads as broken */
        (void)gpu_fill(gpu, guard, GUARD_VALUE, GUARD_BYTES, slot->public.stream);
    else
        memset(guard, GUARD_VALUE, GUARD_BYTES);
}

static void check_guard(const struct slot *slot)
{
    struct workspace_pool *pool = slot->kind->pool;
    struct gpu *gpu = pool->options.gpu;
    if (!pool->options.guarded || !slot->capacity)
        return;
    const char *guard = (const char *)slot->public.data + slot->public.bytes;
    uint8_t found[GUARD_BYTES] = {0};
    if (!gpu)
        memcpy(found, guard, sizeof found);
    else if (gpu_copy_to_host(gpu, found, guard, sizeof found, slot->public.stream) == 0)
        (void)gpu_stream_wait(gpu, slot->public.stream);
    if (found[0] == GUARD_VALUE && memcmp(found, found + 1, sizeof found - 1) == 0)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stats.overruns++;
    pthread_mutex_unlock(&pool->lock);
}

static size_t capacity_for(const struct workspace_pool *pool, size_t bytes)
{
    return workspace_cost(pool->tier, bytes + (pool->options.guarded ? GUARD_BYTES : 0));
}

static int resize(struct slot *slot, size_t bytes)
{
    const struct workspace_options *options = &slot->kind->pool->options;
    size_t capacity = capacity_for(slot->kind->pool, bytes);
    if (capacity > slot->capacity) {
        int error =
            options->gpu ? enlarge_on_device(slot, capacity) : enlarge_on_host(slot, capacity);
        if (error)
            return error;
    }
    slot->public.bytes = options->guarded ? bytes : slot->capacity;
    if (options->guarded && slot->public.data)
        set_guard(slot);
    return 0;
}

/* ---- Objects ---- */

static int construct(struct slot *slot)
{
    struct workspace_pool *pool = slot->kind->pool;
    const struct workspace_definition *definition = &slot->kind->definition;
    struct gpu *gpu = pool->options.gpu;
    int error = charge(pool, definition->object_bytes);
    if (error)
        return error;
    if (definition->construct && (!gpu || (error = gpu_enter(gpu)) == 0)) {
        error =
            definition->construct(definition->argument, slot->public.stream, &slot->public.object);
        if (gpu)
            gpu_leave(gpu);
    }
    if (error) {
        uncharge(pool, definition->object_bytes);
        return error;
    }
    slot->constructed = true;
    pthread_mutex_lock(&pool->lock);
    pool->stats.alive++;
    pool->stats.built++;
    pthread_mutex_unlock(&pool->lock);
    return 0;
}

static void destruct(struct slot *slot)
{
    struct workspace_pool *pool = slot->kind->pool;
    const struct workspace_definition *definition = &slot->kind->definition;
    struct gpu *gpu = pool->options.gpu;
    if (definition->destruct) {
        bool entered = gpu && gpu_enter(gpu) == 0;
        if (entered)
            (void)gpu_wait(gpu);
        definition->destruct(definition->argument, slot->public.stream, slot->public.object);
        if (entered)
            gpu_leave(gpu);
    }
    uncharge(pool, definition->object_bytes);
    pthread_mutex_lock(&pool->lock);
    pool->stats.alive--;
    pthread_mutex_unlock(&pool->lock);
}

static void destroy(struct slot *slot)
{
    if (slot->constructed)
        destruct(slot);
    free_scratch(slot);
    free(slot);
}

static size_t destroy_all(struct slot *first)
{
    size_t count = 0;
    for (struct slot *slot = first, *next = NULL; slot; slot = next, count++) {
        next = LIST_NEXT(slot, link);
        destroy(slot);
    }
    return count;
}

/* ---- Lanes ---- */

static size_t destroy_idle(struct workspace_pool *pool, bool every_stream, const void *stream)
{
    struct slots doomed = LIST_HEAD_INITIALIZER(doomed);
    pthread_mutex_lock(&pool->lock);
    for (struct lane *lane = LIST_FIRST(&pool->lanes), *next = NULL; lane; lane = next) {
        next = LIST_NEXT(lane, link);
        if (!every_stream && lane->stream != stream)
            continue;
        while (!LIST_EMPTY(&lane->idle)) {
            struct slot *slot = LIST_FIRST(&lane->idle);
            LIST_REMOVE(slot, link);
            LIST_INSERT_HEAD(&doomed, slot, link);
        }
        if (!lane->held_count) {
            LIST_REMOVE(lane, link);
            free(lane);
        }
    }
    pthread_mutex_unlock(&pool->lock);
    return destroy_all(LIST_FIRST(&doomed));
}

static struct lane *lane_for(struct workspace_pool *pool, void *stream)
{
    for (struct lane *lane = LIST_FIRST(&pool->lanes); lane; lane = LIST_NEXT(lane, link))
        if (lane->stream == stream)
            return lane;
    struct lane *lane = calloc(1, sizeof *lane);
    if (lane) {
        lane->stream = stream;
        LIST_INSERT_HEAD(&pool->lanes, lane, link);
    }
    return lane;
}

/* The smallest that is large enough, or else the largest, which will be replaced. */
static struct slot *best_idle(struct lane *lane, const struct workspace_kind *kind, size_t capacity)
{
    struct slot *best = NULL;
    for (struct slot *slot = LIST_FIRST(&lane->idle); slot; slot = LIST_NEXT(slot, link)) {
        if (slot->kind != kind)
            continue;
        if (slot->capacity == capacity)
            return slot;
        if (!best || (best->capacity < capacity
                          ? slot->capacity > best->capacity
                          : slot->capacity > capacity && slot->capacity < best->capacity))
            best = slot;
    }
    return best;
}

static struct slot *claim(struct workspace_kind *kind, void *stream, size_t capacity)
{
    struct workspace_pool *pool = kind->pool;
    pthread_mutex_lock(&pool->lock);
    struct lane *lane = lane_for(pool, stream);
    struct slot *slot = lane ? best_idle(lane, kind, capacity) : NULL;
    if (slot)
        LIST_REMOVE(slot, link);
    else if (lane && (slot = malloc(sizeof *slot)))
        *slot = (struct slot){.public.stream = stream, .kind = kind, .lane = lane};
    if (slot) {
        LIST_INSERT_HEAD(&lane->held, slot, link);
        lane->held_count++;
        pool->stats.held++;
    }
    pthread_mutex_unlock(&pool->lock);
    return slot;
}

static void unclaim(struct slot *slot, bool keep)
{
    struct workspace_pool *pool = slot->kind->pool;
    pthread_mutex_lock(&pool->lock);
    assert(slot->lane->held_count > 0);
    LIST_REMOVE(slot, link);
    slot->lane->held_count--;
    pool->stats.held--;
    if (keep)
        LIST_INSERT_HEAD(&slot->lane->idle, slot, link);
    pthread_mutex_unlock(&pool->lock);
    if (!keep)
        destroy(slot);
}

/* ---- The interface ---- */

int workspace_take(struct workspace_kind *kind, void *stream, size_t bytes, struct workspace **out)
{
    struct workspace_pool *pool = kind->pool;
    *out = NULL;
    if (bytes > LARGEST_REQUEST)
        return OP_SPLIT_AND_RETRY;
    size_t capacity = capacity_for(pool, bytes);
    struct slot *slot = claim(kind, stream, capacity);
    if (!slot)
        return -ENOMEM;
    /* One far too large would keep memory charged that its taker has not planned for. */
    if (slot->capacity < capacity || slot->capacity / 2 > capacity + OP_CHUNK_BYTES)
        free_scratch(slot);
    int error = resize(slot, bytes);
    if (!error && !slot->constructed)
        error = construct(slot);
    if (error) {
        unclaim(slot, false);
        return error;
    }
    pthread_mutex_lock(&pool->lock);
    raise_peak(&pool->stats.peak_held, pool->stats.held);
    raise_peak(&pool->stats.peak_held_on_one_stream, slot->lane->held_count);
    pthread_mutex_unlock(&pool->lock);
    *out = &slot->public;
    return 0;
}

int workspace_grow(struct workspace *workspace, size_t bytes)
{
    if (bytes <= workspace->bytes)
        return 0;
    if (bytes > LARGEST_REQUEST)
        return OP_SPLIT_AND_RETRY;
    check_guard((struct slot *)workspace);
    return resize((struct slot *)workspace, bytes);
}

void workspace_give(struct workspace *workspace)
{
    if (!workspace)
        return;
    check_guard((struct slot *)workspace);
    unclaim((struct slot *)workspace, true);
}

void workspace_discard(struct workspace *workspace)
{
    if (!workspace)
        return;
    check_guard((struct slot *)workspace);
    unclaim((struct slot *)workspace, false);
}

void workspace_trim(struct workspace_pool *pool)
{
    destroy_idle(pool, true, NULL);
}

void workspace_trim_stream(struct workspace_pool *pool, void *stream)
{
    destroy_idle(pool, false, stream);
}

static struct workspace_kind *find_locked(struct workspace_pool *pool, const char *name)
{
    struct workspace_kind *kind = LIST_FIRST(&pool->kinds);
    while (kind && strcmp(kind->name, name) != 0)
        kind = LIST_NEXT(kind, link);
    return kind;
}

int workspace_register(struct workspace_pool *pool, const struct workspace_definition *definition,
                       struct workspace_kind **out)
{
    if (!definition->name || !definition->name[0])
        return -EINVAL;
    size_t name_bytes = strlen(definition->name) + 1;
    struct workspace_kind *kind = malloc(sizeof *kind + name_bytes);
    if (!kind)
        return -ENOMEM;
    *kind = (struct workspace_kind){.pool = pool, .definition = *definition};
    kind->definition.name = memcpy(kind->name, definition->name, name_bytes);

    pthread_mutex_lock(&pool->lock);
    bool taken = find_locked(pool, kind->name) != NULL;
    if (!taken)
        LIST_INSERT_HEAD(&pool->kinds, kind, link);
    pthread_mutex_unlock(&pool->lock);
    if (taken) {
        free(kind);
        return -EEXIST;
    }
    *out = kind;
    return 0;
}

struct workspace_stats workspace_stats(struct workspace_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct workspace_stats stats = pool->stats;
    pthread_mutex_unlock(&pool->lock);
    return stats;
}

int workspace_pool_create(const struct workspace_options *options, struct workspace_pool **out)
{
    struct workspace_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return -ENOMEM;
    pool->options = *options;
    pool->tier = options->gpu ? OP_DEVICE : OP_HOST;
    pthread_mutex_init(&pool->lock, NULL);
    *out = pool;
    return 0;
}

size_t workspace_pool_destroy(struct workspace_pool *pool, workspace_leak_fn *report, void *context)
{
    if (!pool)
        return 0;
    size_t leaks = 0;
    for (struct lane *lane = LIST_FIRST(&pool->lanes), *next = NULL; lane; lane = next) {
        next = LIST_NEXT(lane, link);
        struct slot *held = LIST_FIRST(&lane->held);
        for (struct slot *slot = held; slot && report; slot = LIST_NEXT(slot, link))
            report(context, slot->kind->name, lane->stream, slot->public.bytes);
        leaks += destroy_all(held);
        destroy_all(LIST_FIRST(&lane->idle));
        free(lane);
    }
    for (struct workspace_kind *kind = LIST_FIRST(&pool->kinds), *next = NULL; kind; kind = next) {
        next = LIST_NEXT(kind, link);
        free(kind);
    }
    assert(pool->stats.charged == 0 && pool->stats.alive == 0);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
    return leaks;
}
