#include "gpu/ops/qr/elements.h"

#include <assert.h>
#include <math.h>
#include <string.h>

/* Transposing goes through a patch that stays in the first-level cache. */
#define PATCH_LINES 16
#define PATCH_LENGTH 128
/* Straight copies are checked while they are still in the cache. */
#define RUN_LENGTH 2048

union patch {
    float singles[PATCH_LINES * PATCH_LENGTH];
    double doubles[PATCH_LINES * PATCH_LENGTH];
};

static uint64_t load_bits(const char *from, struct npy_type type)
{
    uint16_t two;
    uint32_t four;
    uint64_t eight;
    switch (type.size) {
    case 1:
        return (uint8_t)*from;
    case 2:
        memcpy(&two, from, sizeof two);
        return type.swapped ? __builtin_bswap16(two) : two;
    case 4:
        memcpy(&four, from, sizeof four);
        return type.swapped ? __builtin_bswap32(four) : four;
    default:
        memcpy(&eight, from, sizeof eight);
        return type.swapped ? __builtin_bswap64(eight) : eight;
    }
}

static double load(const char *from, struct npy_type type)
{
    uint64_t bits = load_bits(from, type);
    unsigned unused = 64 - 8 * type.size;
    if (type.kind == 'i')
        return (double)((int64_t)(bits << unused) >> unused);
    if (type.kind == 'u')
        return (double)bits;
    if (type.kind == 'b')
        return bits != 0;
    if (type.size == sizeof(float)) {
        float single;
        memcpy(&single, &(uint32_t){(uint32_t)bits}, sizeof single);
        return single;
    }
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void convert(const char *from, struct npy_type type, void *to, int64_t element,
                    int64_t count)
{
    if (type.kind == 'f' && type.size == element && !type.swapped) {
        memcpy(to, from, count * element);
    } else if (element == sizeof(float)) {
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] = (float)load(from + i * type.size, type);
    } else {
        for (int64_t i = 0; i < count; i++)
            ((double *)to)[i] = load(from + i * type.size, type);
    }
}

/* The index of the first NaN or infinity, or -1. Only a full exponent carries into the sign. */
static int64_t find_not_finite(const char *values, int64_t element, int64_t count)
{
    uint64_t doubles = 0;
    uint32_t singles = 0;
    if (element == sizeof(float)) {
        for (int64_t i = 0; i < count; i++) {
            uint32_t bits;
            memcpy(&bits, values + i * sizeof bits, sizeof bits);
            singles |= (bits & 0xffU << 23) + (1U << 23);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            uint64_t bits;
            memcpy(&bits, values + i * sizeof bits, sizeof bits);
            doubles |= (bits & UINT64_C(0x7ff) << 52) + (UINT64_C(1) << 52);
        }
    }
    for (int64_t i = 0; (singles >> 31 || doubles >> 63) && i < count; i++)
        if (!isfinite(load(values + i * element, qr_real(element))))
            return i;
    return -1;
}

static void transpose(struct qr_block from, struct qr_block to, int64_t rows, int64_t columns)
{
    for (int64_t row = 0; row < rows; row++) {
        const char *source = qr_at(from, row, 0).data;
        char *target = qr_at(to, 0, row).data;
        if (from.element == sizeof(float))
            for (int64_t i = 0; i < columns; i++)
                ((float *)target)[i] = ((const float *)source)[i * from.ld];
        else
            for (int64_t i = 0; i < columns; i++)
                ((double *)target)[i] = ((const double *)source)[i * from.ld];
    }
}

/* Copies the lines and indices of `part` to or from the columns of `block`. */
static bool copy_straight(const struct qr_lines *lines, struct qr_region part,
                          struct qr_block block, bool write, struct qr_position *bad)
{
    for (int64_t line = 0; line < part.columns; line++) {
        char *stored = lines->data + (part.column + line) * lines->stride;
        for (int64_t index = 0; index < part.rows; index += RUN_LENGTH) {
            int64_t count = qr_min(RUN_LENGTH, part.rows - index);
            char *there = stored + (part.row + index) * lines->type.size;
            char *here = qr_at(block, index, line).data;
            if (write)
                memcpy(there, here, count * block.element);
            else
                convert(there, lines->type, here, block.element, count);
            int64_t found = find_not_finite(here, block.element, count);
            if (found >= 0) {
                *bad = (struct qr_position){part.column + line, part.row + index + found};
                return false;
            }
        }
    }
    return true;
}

static bool copy(const struct qr_lines *lines, struct qr_block block, bool write,
                 struct qr_position *bad)
{
    if (!lines->transposed)
        return copy_straight(lines, (struct qr_region){0, 0, lines->length, lines->count}, block,
                             write, bad);
    union patch storage;
    struct qr_block patch = {(char *)&storage, PATCH_LENGTH, block.element};
    for (int64_t line = 0; line < lines->count; line += PATCH_LINES) {
        for (int64_t index = 0; index < lines->length; index += PATCH_LENGTH) {
            struct qr_region part = {index, line, qr_min(PATCH_LENGTH, lines->length - index),
                                     qr_min(PATCH_LINES, lines->count - line)};
            if (write)
                transpose(qr_at(block, line, index), patch, part.columns, part.rows);
            if (!copy_straight(lines, part, patch, write, bad))
                return false;
            if (!write)
                transpose(patch, qr_at(block, line, index), part.rows, part.columns);
        }
    }
    return true;
}

bool qr_lines_read(const struct qr_lines *lines, struct qr_block to, struct qr_position *bad)
{
    return copy(lines, to, false, bad);
}

bool qr_lines_write(const struct qr_lines *lines, struct qr_block from, struct qr_position *bad)
{
    assert(lines->type.kind == 'f' && lines->type.size == from.element && !lines->type.swapped);
    return copy(lines, from, true, bad);
}
