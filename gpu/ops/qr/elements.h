/* The inner loops of copies between stored elements and floats or doubles. */
#pragma once

#include "gpu/ops/qr/matrix.h"

/* `count` lines of `length` stored elements each. They need not be aligned. */
struct qr_lines {
    char *data;
    struct npy_type type;
    int64_t count, length;
    int64_t stride;  /* bytes */
    bool transposed; /* a line is a row of the block, not a column */
};

struct qr_position {
    int64_t line, index;
};

/* Both return false at the first NaN or infinity that they meet, and say where it is. */
bool qr_lines_read(const struct qr_lines *lines, struct qr_block to, struct qr_position *bad);
/* The lines must be of the block's own type. */
bool qr_lines_write(const struct qr_lines *lines, struct qr_block from, struct qr_position *bad);
