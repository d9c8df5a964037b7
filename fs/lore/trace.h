/*
 * A profiled task's spans. They are appended to a memory file, which operators in child processes
 * reach through the path in LORE_TRACE_VARIABLE.
 */
#pragma once

#include <stdint.h>

#define LORE_TRACE_VARIABLE "SPILLFS_LORE_TRACE"

/* These return a descriptor, or a negative errno. */
int lore_trace_create(void);
int lore_trace_inherit(void);

/* Spans past the first half million are dropped. */
void lore_trace_add(int trace, const char *category, const char *name, uint64_t start,
                    uint64_t end);
/* Writes Chrome's trace event JSON, which Perfetto opens, with the whole task as a span `title`. */
int lore_trace_write(int trace, const char *title, uint64_t start, uint64_t end, int out);
