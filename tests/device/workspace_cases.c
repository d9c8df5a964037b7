#include "tests/device/workspace_cases.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)
#define PER_STREAM 64
#define HANDLE_BYTES 4096

static int charge(void *context, enum op_tier tier, uint64_t bytes)
{
    struct rig *rig = context;
    if (tier != (rig->gpu ? OP_DEVICE : OP_HOST))
        return -EINVAL;
    if (bytes > rig->quota)
        return OP_SPLIT_AND_RETRY;
    if (atomic_fetch_add(&rig->charged, bytes) + bytes <= rig->quota)
        return 0;
    rig->charged -= bytes;
    return OP_RETRY;
}

static void uncharge(void *context, enum op_tier tier, uint64_t bytes)
{
    (void)tier;
    ((struct rig *)context)->charged -= bytes;
}

static int construct(void *argument, void *stream, void **object)
{
    struct rig *rig = argument;
    *object = stream;
    rig->objects += !rig->constructor_error;
    return rig->constructor_error;
}

static void destruct(void *argument, void *stream, void *object)
{
    ((struct rig *)argument)->objects -= object == stream;
}

int rig_start(void **state, struct gpu *gpu)
{
    struct rig *rig = *state = calloc(1, sizeof *rig);
    *rig = (struct rig){.gpu = gpu, .quota = 64 * MIB};
    struct workspace_options options = {gpu, rig, charge, uncharge, .guarded = true};
    struct workspace_definition scratch = {.name = "scratch"};
    struct workspace_definition handle = {"handle", construct, destruct, rig, HANDLE_BYTES};
    int error = workspace_pool_create(&options, &rig->pool);
    error = error ?: workspace_register(rig->pool, &scratch, &rig->scratch);
    error = error ?: workspace_register(rig->pool, &handle, &rig->handle);
    for (int i = 0; i < RIG_STREAMS && !error; i++) {
        rig->streams[i] = &rig->streams[i];
        if (gpu)
            error = gpu_stream_create(gpu, &rig->streams[i]);
    }
    return error;
}

int rig_finish(void **state)
{
    struct rig *rig = *state;
    bool clean = workspace_pool_destroy(rig->pool, NULL, NULL) == 0;
    clean = clean && rig->charged == 0 && rig->objects == 0;
    for (int i = 0; i < RIG_STREAMS && rig->gpu; i++)
        gpu_stream_destroy(rig->gpu, rig->streams[i]);
    free(rig);
    return clean ? 0 : -1;
}

static bool paint(struct rig *rig, struct workspace *workspace, uint8_t value, size_t bytes)
{
    if (rig->gpu)
        return gpu_fill(rig->gpu, workspace->data, value, bytes, workspace->stream) == 0;
    memset(workspace->data, value, bytes);
    return true;
}

static bool is_painted(struct rig *rig, struct workspace *workspace, uint8_t value, size_t bytes)
{
    uint8_t *copy = calloc(1, bytes);
    bool same = true;
    if (rig->gpu)
        same = !gpu_copy_to_host(rig->gpu, copy, workspace->data, bytes, workspace->stream) &&
               !gpu_stream_wait(rig->gpu, workspace->stream);
    else
        memcpy(copy, workspace->data, bytes);
    same = same && copy[0] == value && memcmp(copy, copy + 1, bytes - 1) == 0;
    free(copy);
    return same;
}

struct worker {
    pthread_t thread;
    struct rig *rig;
    pthread_barrier_t *all_held;
    int index, faults;
};

static void *hold_sixty_four(void *argument)
{
    struct worker *worker = argument;
    struct rig *rig = worker->rig;
    struct workspace *held[PER_STREAM];
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < PER_STREAM; i++) {
            size_t bytes = 1000 + 100 * i;
            struct workspace_kind *kind = i % 2 ? rig->handle : rig->scratch;
            worker->faults += workspace_take(kind, rig->streams[worker->index], bytes, &held[i]) ||
                              !paint(rig, held[i], worker->index * 31 + i, bytes);
        }
        pthread_barrier_wait(worker->all_held);
        for (int i = 0; i < PER_STREAM && held[i]; i++) {
            worker->faults += !is_painted(rig, held[i], worker->index * 31 + i, held[i]->bytes) ||
                              (uintptr_t)held[i]->data % 256;
            workspace_give(held[i]);
        }
    }
    return NULL;
}

void sixty_four_on_each_of_eight_streams(void **state)
{
    struct rig *rig = *state;
    struct worker workers[RIG_STREAMS];
    pthread_barrier_t all_held;
    pthread_barrier_init(&all_held, NULL, RIG_STREAMS);
    for (int i = 0; i < RIG_STREAMS; i++) {
        workers[i] = (struct worker){.rig = rig, .all_held = &all_held, .index = i};
        assert_int_equal(pthread_create(&workers[i].thread, NULL, hold_sixty_four, &workers[i]), 0);
    }
    int faults = 0;
    for (int i = 0; i < RIG_STREAMS; i++) {
        pthread_join(workers[i].thread, NULL);
        faults += workers[i].faults;
    }
    assert_int_equal(faults, 0);
    struct workspace_stats stats = workspace_stats(rig->pool);
    assert_int_equal(stats.peak_held, RIG_STREAMS * PER_STREAM);
    assert_int_equal(stats.peak_held_on_one_stream, PER_STREAM);
    assert_int_equal(stats.built, RIG_STREAMS * PER_STREAM);
    assert_int_equal(stats.held, 0);
    assert_int_equal(stats.overruns, 0);
    assert_int_equal(stats.charged, rig->charged);
    workspace_trim(rig->pool);
    assert_int_equal(workspace_stats(rig->pool).alive, 0);
    assert_int_equal(rig->charged, 0);
}

static struct workspace *take(struct workspace_kind *kind, void *stream, size_t bytes)
{
    struct workspace *workspace = NULL;
    assert_int_equal(workspace_take(kind, stream, bytes, &workspace), 0);
    return workspace;
}

void each_stream_builds_its_own_once(void **state)
{
    struct rig *rig = *state;
    assert_int_equal(rig->objects, 0);
    for (int i = 0; i < 3 * RIG_STREAMS; i++) {
        struct workspace *workspace = take(rig->handle, rig->streams[i % RIG_STREAMS], i * 1000);
        assert_ptr_equal(workspace->object, rig->streams[i % RIG_STREAMS]);
        workspace_give(workspace);
    }
    assert_int_equal(workspace_stats(rig->pool).built, RIG_STREAMS);
    workspace_trim_stream(rig->pool, rig->streams[2]);
    assert_int_equal(rig->objects, RIG_STREAMS - 1);

    struct workspace_kind *again = NULL;
    struct workspace_definition same_name = {.name = "handle"};
    assert_int_equal(workspace_register(rig->pool, &same_name, &again), -EEXIST);
}

void growth_keeps_the_contents(void **state)
{
    struct rig *rig = *state;
    struct workspace *workspace = take(rig->scratch, rig->streams[0], 5000);
    assert_true(paint(rig, workspace, 7, 5000));
    assert_int_equal(workspace_grow(workspace, 9 * MIB), 0);
    assert_true(is_painted(rig, workspace, 7, 5000));
    assert_true(paint(rig, workspace, 8, 9 * MIB));
    assert_in_range(rig->charged, 9 * MIB, 10 * MIB);

    uint64_t before = rig->charged;
    assert_int_equal(workspace_grow(workspace, 2 * rig->quota), OP_SPLIT_AND_RETRY);
    assert_int_equal(workspace_grow(workspace, SIZE_MAX), OP_SPLIT_AND_RETRY);
    assert_int_equal(rig->charged, before);
    assert_true(is_painted(rig, workspace, 8, 9 * MIB));
    workspace_discard(workspace);
    assert_int_equal(rig->charged, 0);
}

void idle_ones_make_room(void **state)
{
    struct rig *rig = *state;
    rig->quota = 8 * MIB;
    struct workspace *first = take(rig->scratch, rig->streams[0], 5 * MIB);
    struct workspace *second = NULL;
    assert_int_equal(workspace_take(rig->scratch, rig->streams[1], 5 * MIB, &second), OP_RETRY);
    /* The low 32 bits of this size would fit. */
    assert_int_equal(workspace_take(rig->scratch, rig->streams[1], 4096 * MIB + 8, &second),
                     OP_SPLIT_AND_RETRY);
    assert_true(paint(rig, first, 1, 5 * MIB)); /* still queued when it is given back */
    workspace_give(first);
    workspace_give(take(rig->scratch, rig->streams[1], 5 * MIB));
    assert_int_equal(workspace_stats(rig->pool).alive, 1);
    assert_true(workspace_stats(rig->pool).peak_charged <= rig->quota);
}

void each_is_sized_by_its_own_request(void **state)
{
    struct rig *rig = *state;
    const size_t sizes[] = {100, 70000, 300, 3 * MIB};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        struct workspace *workspace = take(rig->scratch, rig->streams[0], sizes[i]);
        assert_true(paint(rig, workspace, 1, sizes[i]));
        workspace_give(workspace);
    }
    assert_int_equal(workspace_stats(rig->pool).overruns, 0);
    struct workspace *workspace = take(rig->scratch, rig->streams[0], 100);
    assert_true(paint(rig, workspace, 1, 101));
    workspace_give(workspace);
    assert_int_equal(workspace_stats(rig->pool).overruns, 1);
}

void a_failed_constructor_costs_nothing(void **state)
{
    struct rig *rig = *state;
    struct workspace *workspace = NULL;
    rig->constructor_error = -EDOM;
    assert_int_equal(workspace_take(rig->handle, rig->streams[0], MIB, &workspace), -EDOM);
    assert_int_equal(rig->charged, 0);
    rig->constructor_error = 0;
    workspace_give(take(rig->handle, rig->streams[0], MIB));
}

static void note_leak(void *context, const char *kind, void *stream, size_t bytes)
{
    (void)stream;
    snprintf(context, 64, "%s of %zu", kind, bytes);
}

void leaks_are_reported_by_name(void **state)
{
    struct rig *rig = *state;
    char report[64] = "";
    workspace_give(take(rig->scratch, rig->streams[0], 10));
    take(rig->handle, rig->streams[3], 77);
    assert_int_equal(workspace_pool_destroy(rig->pool, note_leak, report), 1);
    assert_string_equal(report, "handle of 77");
    rig->pool = NULL;
}
