/* Each stream is a thread that runs its queue in order, late, and sometimes wrongly. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/device/libcuda/stand_in.h"

#define LAST_BUILT_IN_STREAM 2 /* 0, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD */

/* One recording of an event. */
struct mark {
    unsigned references;
    bool reached;
    cu_result error;
};

struct CUevent_st {
    struct mark *latest;
};

struct job {
    struct job *next;
    struct mark *reach;
    void *to;
    const void *from; /* NULL: fill with `value` */
    size_t bytes;
    int value;
    bool to_device, from_device, fails;
};

struct CUstream_st {
    struct CUstream_st *next;
    pthread_t thread;
    pthread_cond_t queued;
    struct job *first, *last;
    cu_result error; /* until a wait reports it */
    bool closing;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static cu_stream streams;
static cu_stream default_stream;

static void drop_mark(struct mark *mark)
{
    if (mark && --mark->references == 0)
        free(mark);
}

static void check_job(const struct job *job)
{
    if (job->to_device)
        check_device_range(to_address(job->to), job->bytes, true);
    if (job->from_device)
        check_device_range(to_address(job->from), job->bytes, false);
}

/* Keeps large sparse buffers cheap. Only shareable memory allows it. */
static bool zero_by_freeing(const struct job *job)
{
    return job->bytes % GPU_PAGE_BYTES == 0 && madvise(job->to, job->bytes, MADV_REMOVE) == 0;
}

static void run_copy(const struct job *job)
{
    struct stand_in_control *control = stand_in_control;
    count_up(&control->copying, &control->peak_copying, 1);
    if (control->delay_us)
        usleep(control->delay_us);
    while (control->paused)
        usleep(500);
    check_job(job);
    if (job->fails)
        memset(job->to, UNINITIALISED_BYTE, job->bytes);
    else if (job->from)
        memcpy(job->to, job->from, job->bytes);
    else if (job->value || !zero_by_freeing(job))
        memset(job->to, job->value, job->bytes);
    control->copying--;
}

static void run_job(cu_stream stream, const struct job *job)
{
    if (job->reach) {
        job->reach->reached = true;
        job->reach->error = stream->error;
        drop_mark(job->reach);
    }
    if (!job->bytes)
        return;
    pthread_mutex_unlock(&lock);
    run_copy(job);
    pthread_mutex_lock(&lock);
    if (job->fails)
        stream->error = CU_LAUNCH_FAILED;
}

static void *run_stream(void *argument)
{
    cu_stream stream = argument;
    pthread_mutex_lock(&lock);
    while (stream->first || !stream->closing) {
        struct job *job = stream->first;
        if (!job) {
            pthread_cond_wait(&stream->queued, &lock);
            continue;
        }
        run_job(stream, job);
        stream->first = job->next;
        free(job);
        pthread_cond_broadcast(&progressed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static cu_stream start_stream(void)
{
    cu_stream stream = calloc(1, sizeof *stream);
    if (!stream)
        abort();
    pthread_cond_init(&stream->queued, NULL);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    require(pthread_create(&stream->thread, NULL, run_stream, stream) == 0, "out of threads");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    stream->next = streams;
    return streams = stream;
}

static cu_stream resolve(cu_stream stream)
{
    require(has_context(), "a stream needs a context");
    if (to_address(stream) <= LAST_BUILT_IN_STREAM)
        return default_stream ?: (default_stream = start_stream());
    cu_stream live = streams;
    while (live && live != stream)
        live = live->next;
    require(live, "the stream was destroyed, or never made");
    return stream;
}

static void enqueue(cu_stream stream, struct job job)
{
    struct job *copy = malloc(sizeof *copy);
    if (!copy)
        abort();
    *copy = job;
    stream = resolve(stream);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    pthread_cond_signal(&stream->queued);
}

/* Faults alternate between refusing a copy and letting it write rubbish. */
static cu_result queue_copy(cu_stream stream, struct job job)
{
    check_job(&job);
    job.fails = fault_fires();
    if (job.fails && stand_in_control->faults % 2 == 0)
        return CU_LAUNCH_FAILED;
    if (job.from && job.to_device != job.from_device)
        *(host_is_registered(job.to_device ? job.from : job.to, job.bytes)
              ? &stand_in_control->registered_copy_bytes
              : &stand_in_control->pageable_copy_bytes) += job.bytes;
    pthread_mutex_lock(&lock);
    enqueue(stream, job);
    pthread_mutex_unlock(&lock);
    return CU_OK;
}

cu_result cuMemcpyHtoDAsync_v2(cu_address to, const void *from, size_t bytes, cu_stream stream)
{
    return queue_copy(
        stream, (struct job){.to = to_pointer(to), .from = from, .bytes = bytes, .to_device = 1});
}

cu_result cuMemcpyDtoHAsync_v2(void *to, cu_address from, size_t bytes, cu_stream stream)
{
    return queue_copy(
        stream, (struct job){.to = to, .from = to_pointer(from), .bytes = bytes, .from_device = 1});
}

cu_result cuMemcpyDtoDAsync_v2(cu_address to, cu_address from, size_t bytes, cu_stream stream)
{
    struct job job = {.to = to_pointer(to), .from = to_pointer(from), .bytes = bytes};
    job.to_device = job.from_device = true;
    return queue_copy(stream, job);
}

cu_result cuMemsetD8Async(cu_address to, unsigned char value, size_t bytes, cu_stream stream)
{
    return queue_copy(
        stream, (struct job){.to = to_pointer(to), .value = value, .bytes = bytes, .to_device = 1});
}

cu_result cuStreamCreate(cu_stream *stream, unsigned flags)
{
    if (fault_fires())
        return CU_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    *stream = start_stream();
    pthread_mutex_unlock(&lock);
    return CU_OK;
}

cu_result cuStreamDestroy_v2(cu_stream stream)
{
    pthread_mutex_lock(&lock);
    resolve(stream)->closing = true;
    pthread_cond_signal(&stream->queued);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);

    pthread_mutex_lock(&lock);
    cu_stream *link = &streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    pthread_mutex_unlock(&lock);
    pthread_cond_destroy(&stream->queued);
    free(stream);
    return CU_OK;
}

static cu_result take_error(cu_stream stream)
{
    cu_result error = stream->error;
    stream->error = CU_OK;
    return error;
}

cu_result cuStreamSynchronize(cu_stream stream)
{
    pthread_mutex_lock(&lock);
    stream = resolve(stream);
    while (stream->first)
        pthread_cond_wait(&progressed, &lock);
    cu_result error = take_error(stream);
    pthread_mutex_unlock(&lock);
    return error;
}

/* A failure stays with its stream too, as it would in a real context. */
cu_result cuCtxSynchronize(void)
{
    cu_result error = CU_OK;
    pthread_mutex_lock(&lock);
    for (cu_stream stream = streams; stream;) {
        error = error ?: stream->error;
        if (stream->first) {
            pthread_cond_wait(&progressed, &lock);
            stream = streams;
        } else {
            stream = stream->next;
        }
    }
    pthread_mutex_unlock(&lock);
    return error;
}

cu_result cuEventCreate(cu_event *event, unsigned flags)
{
    *event = fault_fires() ? NULL : calloc(1, sizeof **event);
    return *event ? CU_OK : CU_OUT_OF_MEMORY;
}

cu_result cuEventDestroy_v2(cu_event event)
{
    pthread_mutex_lock(&lock);
    drop_mark(event->latest);
    pthread_mutex_unlock(&lock);
    free(event);
    return CU_OK;
}

cu_result cuEventRecord(cu_event event, cu_stream stream)
{
    struct mark *mark = calloc(1, sizeof *mark);
    if (!mark)
        return CU_OUT_OF_MEMORY;
    mark->references = 2;
    pthread_mutex_lock(&lock);
    drop_mark(event->latest);
    event->latest = mark;
    enqueue(stream, (struct job){.reach = mark});
    pthread_mutex_unlock(&lock);
    return CU_OK;
}

cu_result cuEventSynchronize(cu_event event)
{
    pthread_mutex_lock(&lock);
    while (event->latest && !event->latest->reached)
        pthread_cond_wait(&progressed, &lock);
    cu_result result = event->latest ? event->latest->error : CU_OK;
    pthread_mutex_unlock(&lock);
    return result;
}
