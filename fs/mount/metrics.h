/* Prometheus text, made from the JSON of .spillfs/status, and the HTTP server that offers it. */
#pragma once

#include <jansson.h>

/* The text, for the caller to free, or NULL if memory is short. */
char *metrics_render(const json_t *status);

struct metrics_server;

/* Binds `HOST:PORT` or `[IPV6]:PORT` and starts no thread, so the caller may still fork.
 * Returns 0, -EINVAL for text of another form, -ELIBACC without libmicrohttpd, or bind's error. */
int metrics_listen(const char *address, struct metrics_server **server);

/* Answers GET /metrics from a thread of its own. `snapshot` returns a new reference or NULL. */
int metrics_serve(struct metrics_server *server, json_t *(*snapshot)(void *context), void *context);

/* Waits for requests in progress and frees the server, which may be NULL or not yet serving. */
void metrics_stop(struct metrics_server *server);
