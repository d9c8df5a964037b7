/* A file or directory on a mount, and the requests that name one. Failures set spillfs_error(). */
#pragma once

#include "fs/client/session.h"

#include <stdatomic.h>

/* A chmod between a proof and its request voids the proof, so one round may not do. */
#define MAX_PROOF_ROUNDS 8

struct spillfs_buffer {
    atomic_uint references;
    int anchor; /* O_PATH: it keeps the inode, yet is not a handle that would exclude views */
    dev_t device;
    uint64_t inode;
    struct session *keeper; /* whose daemon keeps the file for us, if one does */
    bool writable;
    char path[]; /* for messages */
};

/* `path`, or else $SPILLFS_MOUNT; NULL, with a message, if neither is set. */
const char *path_or_mount(const char *path);

/* spillfs_open for any kind of file. */
int buffer_open_node(const char *path, unsigned access, struct spillfs_buffer **out);
int buffer_session(const struct spillfs_buffer *buffer, struct session **out);
/* Has the kernel show the daemon that this process may read the file, and write it if `write`. */
int buffer_prove(const struct spillfs_buffer *buffer, struct session *session, bool write);

/* Copies the caller's options, which may be NULL or of another version, and names the task. */
int options_read(const struct spillfs_options *given, struct spillfs_options *options);
/* A task that is no thread and no caller's number. */
uint64_t new_task(void);
void write_header(struct wire_request *request, enum wire_op op,
                  const struct spillfs_options *options, size_t count);

/* Makes a request about one range of `buffer` and waits for it, proving access if need be. */
int buffer_call(const struct spillfs_buffer *buffer, struct session *session, enum wire_op op,
                const struct spillfs_options *options, struct wire_range range, struct call *call);

/* WIRE_DROP or WIRE_UNCHARGE. It sets no message, so as not to hide the failure being unwound. */
void buffer_give_back(const struct spillfs_buffer *buffer, struct session *session, enum wire_op op,
                      const struct spillfs_options *options, uint64_t bytes);

/* Sets the message for a call that failed over `path`, and returns its status. */
int call_explain(const struct call *call, const char *path, enum spillfs_tier tier);
/* Whether this thread's last SPILLFS_RETRY came while no other task held any room. */
bool last_retry_was_alone(void);
