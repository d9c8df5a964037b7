/* The status as text, for `status` and `top`. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

struct sample {
    json_t *status;
    double seconds; /* when it was read, on the monotonic clock */
};

/* Moves `now` to `before`, and reads a new `now`. Returns an exit status, as read_status does. */
int sample_advance(const char *mount, struct sample *before, struct sample *now);

struct screen {
    FILE *stream;
    int columns, rows; /* 0: no limit */
    bool redraw;       /* paint over the previous frame */
};

/* The size of the terminal on standard output, if there is one. */
struct screen screen_of_stdout(void);

/* Rates are those between the samples; with no `before`, they are left out. */
void dashboard_draw(struct screen screen, const struct sample *before, const struct sample *now);
