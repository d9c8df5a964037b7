/*
 * Values, and the Arrow columns that they are read from. Compiled for the CPU and for the GPU.
 *
 * Every value becomes a cell of two words. Integers are widened, floats become doubles, decimals
 * fill both. A string has its length in the first four bytes; up to 12 bytes follow inline, padded
 * with zeros, and a longer one has its address in `high`.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define AGG_INLINE static __device__ __forceinline__
#else
#define AGG_INLINE static inline __attribute__((always_inline))
#endif

#define AGG_SHORT_STRING 12U
#define AGG_SIGN (UINT64_C(1) << 63)
#define AGG_INFINITY UINT64_C(0x7ff0000000000000)
#define AGG_NAN UINT64_C(0x7ff8000000000000)

struct agg_cell {
    uint64_t low, high;
};

enum agg_kind {
    AGG_SIGNED,
    AGG_UNSIGNED,
    AGG_FLOAT,
    AGG_DECIMAL,
    AGG_STRING,
};

enum agg_storage {
    AGG_ALL_NULL,
    AGG_VALIDITY_ONLY, /* the values are not wanted */
    AGG_BITS,
    AGG_FIXED,
    AGG_OFFSETS,
    AGG_VIEWS,
    AGG_CELLS, /* already decoded, on the way to the GPU */
};

struct agg_type {
    enum agg_kind kind;
    enum agg_storage storage;
    int32_t width; /* bytes in a value or an offset */
};

struct agg_array {
    const uint8_t *validity; /* NULL if nothing is null */
    const void *data;
    int64_t offset, length;
};

struct agg_column {
    struct agg_type type;
    struct agg_array values;
    const uint8_t *bytes;          /* AGG_OFFSETS */
    int64_t bytes_end;             /* how far `bytes` may be read ahead; 0 if unknown */
    const uint8_t *const *buffers; /* AGG_VIEWS */
    int64_t buffer_count;
    struct agg_type index_type; /* a width of 0 unless this is a dictionary */
    struct agg_array indices;
};

AGG_INLINE double agg_double(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

AGG_INLINE uint64_t agg_bits(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

/* One NaN and one zero. */
AGG_INLINE uint64_t agg_normal_float(uint64_t bits)
{
    uint64_t magnitude = bits & ~AGG_SIGN;
    if (magnitude > AGG_INFINITY)
        return AGG_NAN;
    return magnitude ? bits : 0;
}

AGG_INLINE uint64_t agg_widen_half(uint16_t half)
{
    uint64_t sign = (uint64_t)(half >> 15) << 63;
    uint64_t exponent = half >> 10 & 31U, fraction = half & 1023U;
    if (exponent == 0)
        return sign | agg_bits((double)fraction / 16777216.0);
    return sign | (exponent == 31 ? 2047 : exponent + 1008) << 52 | fraction << 42;
}

AGG_INLINE uint32_t agg_length(struct agg_cell string)
{
    return (uint32_t)string.low;
}

AGG_INLINE bool agg_is_long(struct agg_cell string)
{
    return agg_length(string) > AGG_SHORT_STRING;
}

AGG_INLINE uint8_t *agg_address(struct agg_cell string)
{
    return (uint8_t *)(uintptr_t)string.high;
}

/* What a string takes up outside its cell. */
AGG_INLINE uint64_t agg_heap_bytes(struct agg_cell string)
{
    return agg_is_long(string) ? ((uint64_t)agg_length(string) + 7) & ~UINT64_C(7) : 0;
}

AGG_INLINE struct agg_cell agg_cell_at(const uint64_t *words)
{
    struct agg_cell cell = {words[0], words[1]};
    return cell;
}

/* Up to eight bytes as a little-endian word, reading no further. */
AGG_INLINE uint64_t agg_read_bytes(const uint8_t *bytes, uint32_t count)
{
    uint64_t word = 0;
#ifndef __CUDACC__
    if (count >= 4) {
        uint32_t head, tail;
        memcpy(&head, bytes, 4);
        memcpy(&tail, bytes + count - 4, 4);
        return head | (uint64_t)tail << (8 * (count - 4));
    }
#endif
    for (uint32_t i = 0; i < count; i++)
        word |= (uint64_t)bytes[i] << (8 * i);
    return word;
}

AGG_INLINE struct agg_cell agg_string(const uint8_t *bytes, uint32_t length)
{
    struct agg_cell cell = {length, 0};
    if (length > AGG_SHORT_STRING) {
        cell.high = (uintptr_t)bytes;
    } else if (length > 4) {
        cell.low |= agg_read_bytes(bytes, 4) << 32;
        cell.high = agg_read_bytes(bytes + 4, length - 4);
    } else {
        cell.low |= agg_read_bytes(bytes, length) << 32;
    }
    return cell;
}

AGG_INLINE uint8_t agg_byte(struct agg_cell string, uint32_t index)
{
    if (agg_is_long(string))
        return agg_address(string)[index];
    return (uint8_t)(index < 4 ? string.low >> (32 + 8 * index) : string.high >> (8 * (index - 4)));
}

/* By unsigned bytes, which for UTF-8 is by code point. */
AGG_INLINE int agg_compare_strings(struct agg_cell a, struct agg_cell b)
{
    uint32_t shared = agg_length(a) < agg_length(b) ? agg_length(a) : agg_length(b);
#ifndef __CUDACC__
    if (agg_is_long(a) && agg_is_long(b)) {
        int order = memcmp(agg_address(a), agg_address(b), shared);
        if (order)
            return order;
        shared = 0;
    }
#endif
    for (uint32_t i = 0; i < shared; i++) {
        int order = (int)agg_byte(a, i) - (int)agg_byte(b, i);
        if (order)
            return order;
    }
    return (agg_length(a) > agg_length(b)) - (agg_length(a) < agg_length(b));
}

AGG_INLINE bool agg_bit(const void *bits, int64_t index)
{
    return ((const uint8_t *)bits)[index >> 3] >> (index & 7) & 1;
}

AGG_INLINE uint64_t agg_load_word(enum agg_kind kind, int32_t width, const void *data, int64_t at)
{
    if (width == 8)
        return ((const uint64_t *)data)[at];
    if (kind == AGG_FLOAT)
        return width == 4 ? agg_bits(((const float *)data)[at])
                          : agg_widen_half(((const uint16_t *)data)[at]);
    if (width == 4)
        return kind == AGG_UNSIGNED ? ((const uint32_t *)data)[at]
                                    : (uint64_t)(int64_t)((const int32_t *)data)[at];
    if (width == 2)
        return kind == AGG_UNSIGNED ? ((const uint16_t *)data)[at]
                                    : (uint64_t)(int64_t)((const int16_t *)data)[at];
    return kind == AGG_UNSIGNED ? ((const uint8_t *)data)[at]
                                : (uint64_t)(int64_t)((const int8_t *)data)[at];
}

AGG_INLINE struct agg_cell agg_load_fixed(struct agg_type type, const void *data, int64_t at)
{
    if (type.kind == AGG_STRING)
        return agg_string((const uint8_t *)data + at * type.width, (uint32_t)type.width);
    if (type.width == 16)
        return agg_cell_at((const uint64_t *)data + 2 * at);
    struct agg_cell cell = {agg_load_word(type.kind, type.width, data, at), 0};
    if (type.kind == AGG_DECIMAL && cell.low >= AGG_SIGN)
        cell.high = UINT64_MAX;
    return cell;
}

AGG_INLINE struct agg_cell agg_load_view(const struct agg_column *column, int64_t at)
{
    const uint32_t *view = (const uint32_t *)column->values.data + 4 * at;
    if (view[0] <= AGG_SHORT_STRING)
        return agg_string((const uint8_t *)(view + 1), view[0]);
    return agg_string(column->buffers[view[2]] + view[3], view[0]);
}

/* Returns false, and a cell of zeros, for a null. An index outside its dictionary reads as null. */
AGG_INLINE bool agg_load(const struct agg_column *column, int64_t row, struct agg_cell *cell)
{
    cell->low = cell->high = 0;
    if (column->index_type.width) {
        row += column->indices.offset;
        if (column->indices.validity && !agg_bit(column->indices.validity, row))
            return false;
        row = (int64_t)agg_load_word(column->index_type.kind, column->index_type.width,
                                     column->indices.data, row);
        if ((uint64_t)row >= (uint64_t)column->values.length)
            return false;
    }
    row += column->values.offset;
    if (column->values.validity && !agg_bit(column->values.validity, row))
        return false;

    const void *data = column->values.data;
    switch (column->type.storage) {
    case AGG_ALL_NULL:
        return false;
    case AGG_VALIDITY_ONLY:
        break;
    case AGG_BITS:
        cell->low = agg_bit(data, row);
        break;
    case AGG_FIXED:
        *cell = agg_load_fixed(column->type, data, row);
        break;
    case AGG_OFFSETS: {
        uint64_t start = agg_load_word(AGG_SIGNED, column->type.width, data, row);
        uint64_t end = agg_load_word(AGG_SIGNED, column->type.width, data, row + 1);
        if (end > start)
            *cell = agg_string(column->bytes + start, (uint32_t)(end - start));
        break;
    }
    case AGG_VIEWS:
        *cell = agg_load_view(column, row);
        break;
    case AGG_CELLS:
        *cell = agg_cell_at((const uint64_t *)data + 2 * row);
        break;
    }
    return true;
}
