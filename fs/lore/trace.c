#include "fs/lore/trace.h"

#include "fs/lore/files.h"
#include "fs/lore/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MAX_SPANS = 500000,
    MAX_LANES = 64,
};

struct span {
    uint64_t start, end;
    int32_t thread;
    char category[20];
    char name[88];
};

int lore_trace_create(void)
{
    int fd = memfd_create("lore-trace", MFD_CLOEXEC);
    if (fd < 0)
        return -errno;
    fcntl(fd, F_SETFL, O_APPEND);
    return fd;
}

int lore_trace_inherit(void)
{
    const char *path = secure_getenv(LORE_TRACE_VARIABLE);
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK) : -1;
    /* A process that outlives its task may find another file at that path. */
    if (fd >= 0 && fcntl(fd, F_GET_SEALS) >= 0)
        return fd;
    lore_close(fd);
    return -ENOENT;
}

static void copy_label(char *label, size_t size, const char *text)
{
    size_t length = text ? strnlen(text, size - 1) : 0;
    while (length && (text[length] & 0xc0) == 0x80)
        length--;
    if (length)
        memcpy(label, text, length);
}

void lore_trace_add(int trace, const char *category, const char *name, uint64_t start, uint64_t end)
{
    struct span span = {.start = start, .end = end < start ? start : end, .thread = gettid()};
    copy_label(span.category, sizeof span.category, category);
    copy_label(span.name, sizeof span.name, name);
    if (lseek(trace, 0, SEEK_END) >= (off_t)(MAX_SPANS * sizeof span))
        return;
    sigset_t mask;
    lore_hold_write_signals(&mask);
    lore_write_all(trace, &span, sizeof span);
    lore_release_write_signals(&mask);
}

static int compare_tracks(const struct span *a, const struct span *b)
{
    if (a->thread != b->thread)
        return a->thread < b->thread ? -1 : 1;
    return strncmp(a->category, b->category, sizeof a->category);
}

static int compare_spans(const void *left, const void *right)
{
    const struct span *a = left, *b = right;
    int order = compare_tracks(a, b);
    return order ? order : (a->start > b->start) - (a->start < b->start);
}

static void put_label(FILE *out, const char *text)
{
    json_t *value = json_string(text);
    if (!value || json_dumpf(value, out, JSON_ENCODE_ANY))
        fputs("\"?\"", out);
    json_decref(value);
}

static void put_track(FILE *out, unsigned track, const char *name)
{
    fprintf(out, ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":1,\"tid\":%u,", track);
    fputs("\"args\":{\"name\":", out);
    put_label(out, name);
    fputs("}}", out);
}

/* Whole microseconds and a fraction, because %f would follow the program's locale. */
static void put_time(FILE *out, const char *key, unsigned long long nanoseconds)
{
    fprintf(out, ",\"%s\":%llu.%03llu", key, nanoseconds / 1000, nanoseconds % 1000);
}

static void put_span(FILE *out, unsigned track, const struct span *span, uint64_t origin)
{
    fprintf(out, ",\n{\"ph\":\"X\",\"pid\":1,\"tid\":%u,\"cat\":", track);
    put_label(out, span->category);
    fputs(",\"name\":", out);
    put_label(out, span->name);
    put_time(out, "ts", span->start > origin ? span->start - origin : 0);
    put_time(out, "dur", span->end - span->start);
    fputc('}', out);
}

/* Spans that overlap, as kernels on several streams do, cannot share a track in a viewer. */
static void put_spans(FILE *out, struct span *spans, size_t count, uint64_t origin)
{
    uint64_t lane_ends[MAX_LANES];
    unsigned first_track = 2, lanes = 0;
    for (size_t i = 0; i < count; i++) {
        struct span *span = &spans[i];
        span->category[sizeof span->category - 1] = span->name[sizeof span->name - 1] = '\0';
        if (i && compare_tracks(span, span - 1)) {
            first_track += lanes;
            lanes = 0;
        }
        unsigned lane = 0;
        while (lane < lanes && lane < MAX_LANES - 1 && lane_ends[lane] > span->start)
            lane++;
        if (lane == lanes) {
            char name[64];
            snprintf(name, sizeof name, "%s, thread %d", span->category, span->thread);
            put_track(out, first_track + lanes++, name);
        }
        lane_ends[lane] = span->end;
        put_span(out, first_track + lane, span, origin);
    }
}

static int write_events(FILE *out, const struct span *task, struct span *spans, size_t count)
{
    qsort(spans, count, sizeof *spans, compare_spans);
    fputs("{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":1,", out);
    fputs("\"args\":{\"name\":", out);
    put_label(out, task->name);
    fputs("}}", out);
    put_track(out, 1, "task");
    put_span(out, 1, task, task->start);
    put_spans(out, spans, count, task->start);
    fprintf(out, "\n],\"otherData\":{\"truncated\":%s}}\n", count >= MAX_SPANS ? "true" : "false");
    return fflush(out) || ferror(out) ? -errno : 0;
}

int lore_trace_write(int trace, const char *title, uint64_t start, uint64_t end, int out)
{
    struct span task = {.start = start, .end = end, .category = "task"};
    copy_label(task.name, sizeof task.name, title);
    struct stat status;
    if (fstat(trace, &status))
        return -errno;
    size_t count = (size_t)status.st_size / sizeof task;
    struct span *spans = calloc(count + 1, sizeof *spans);
    int err = spans ? lore_read_all(trace, spans, count * sizeof *spans, 0) : -ENOMEM;
    if (!err) {
        int copy = fcntl(out, F_DUPFD_CLOEXEC, 0);
        FILE *stream = fdopen(copy, "w");
        err = stream ? write_events(stream, &task, spans, count) : -errno;
        if (stream)
            fclose(stream);
        else
            lore_close(copy);
    }
    free(spans);
    return err;
}
