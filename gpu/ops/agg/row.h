/*
 * A group's row: its keys packed into words, then its states. Compiled for the CPU and for the GPU,
 * so both hash, compare and store groups alike.
 *
 * A long string key carries a hash of its bytes beside its length, so hashing a row never follows
 * a pointer. A record is a row followed by its long strings in order, each padded to eight bytes:
 * the form in which groups are spilled, and leave the GPU.
 */
#pragma once

#include "gpu/ops/agg/state.h"

/* A string of no length that has a byte: no real string looks like it. */
#define AGG_NULL_STRING (UINT64_C(1) << 32)

struct agg_key {
    enum agg_kind kind;
    int32_t column;
    int32_t word, shift;
    bool wide;     /* takes two words */
    uint64_t mask; /* of the value's bits, before the shift */
    int32_t null_word;
    uint64_t null_bit;
    int32_t projection; /* null in all projections but this; -1 if it is in all */
};

/*
 * For count(distinct), as with Spark's Expand, each input row is added once per projection: one
 * for each distinct column, in which that column is a key, and one that feeds the other states.
 */
struct agg_layout {
    const struct agg_key *keys;
    const struct agg_state *states;
    const int32_t *strings; /* the word of each string cell in a row, keys first */
    int32_t key_count, state_count, string_count;
    int32_t key_strings; /* these keys take the row's first words */
    int32_t key_words, row_words;
    int32_t projections; /* states are fed by the first */
};

AGG_INLINE uint64_t agg_hash_word(uint64_t hash, uint64_t word)
{
    const uint64_t factor = UINT64_C(0x9e3779b97f4a7c15);
    word ^= hash;
#ifdef __CUDACC__
    return word * factor ^ __umul64hi(word, factor);
#else
    unsigned __int128 product = (unsigned __int128)word * factor;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
#endif
}

/* One more round, without which keys that differ in a few bits crowd together. */
AGG_INLINE uint64_t agg_hash_finish(uint64_t hash)
{
    return (hash ^ hash >> 29) * UINT64_C(0xbf58476d1ce4e5b9);
}

/* Each level of repartitioning needs a hash of its own. */
AGG_INLINE uint64_t agg_hash_seed(uint32_t level)
{
    return agg_hash_word(UINT64_C(0x243f6a8885a308d3), level);
}

AGG_INLINE uint32_t agg_hash_bytes(const uint8_t *bytes, uint32_t length)
{
    uint64_t hash = agg_hash_seed(0) + length;
    for (uint32_t at = 0; at + 8 < length; at += 8)
        hash = agg_hash_word(hash, agg_read_bytes(bytes + at, 8));
    hash = agg_hash_word(hash, agg_read_bytes(bytes + length - 8, 8));
    return (uint32_t)(agg_hash_finish(hash) >> 32);
}

/* Makes keys that are equal in SQL equal in their bits, a long string's address aside. */
AGG_INLINE struct agg_cell agg_key_cell(enum agg_kind kind, struct agg_cell cell)
{
    if (kind == AGG_FLOAT)
        cell.low = agg_normal_float(cell.low);
    else if (kind == AGG_STRING && agg_is_long(cell))
        cell.low = agg_length(cell) | (uint64_t)agg_hash_bytes(agg_address(cell), agg_length(cell))
                                          << 32;
    return cell;
}

/* Here and below, word `w` of a key is key[w * stride]. */
AGG_INLINE void agg_key_encode(const struct agg_layout *layout, const struct agg_column *columns,
                               int64_t row, int32_t projection, uint64_t *key, int64_t stride)
{
    for (int32_t w = 0; w < layout->key_words; w++)
        key[w * stride] = 0;
    for (int32_t k = 0; k < layout->key_count; k++) {
        const struct agg_key *spec = &layout->keys[k];
        struct agg_cell cell;
        if ((spec->projection >= 0 && spec->projection != projection) ||
            !agg_load(&columns[spec->column], row, &cell)) {
            key[spec->null_word * stride] |= spec->null_bit;
            continue;
        }
        cell = agg_key_cell(spec->kind, cell);
        key[spec->word * stride] |= (cell.low & spec->mask) << spec->shift;
        if (spec->wide)
            key[(spec->word + 1) * stride] = cell.high;
    }
}

/* Integers come back without their sign extension. */
AGG_INLINE bool agg_key_decode(const struct agg_key *spec, const uint64_t *row,
                               struct agg_cell *cell)
{
    cell->low = row[spec->word] >> spec->shift & spec->mask;
    cell->high = spec->wide ? row[spec->word + 1] : 0;
    if (spec->kind != AGG_STRING)
        return !(row[spec->null_word] & spec->null_bit);
    return cell->low != AGG_NULL_STRING;
}

/* The hash's high half is the better one. */
AGG_INLINE uint64_t agg_key_hash(int32_t words, int32_t strings, const uint64_t *key,
                                 int64_t stride, uint64_t seed)
{
    uint64_t hash = seed;
    int32_t w = 0;
    for (; w < 2 * strings; w += 2) {
        struct agg_cell cell = {key[w * stride], key[(w + 1) * stride]};
        hash = agg_hash_word(agg_hash_word(hash, cell.low), agg_is_long(cell) ? 0 : cell.high);
    }
    for (; w < words; w++)
        hash = agg_hash_word(hash, key[w * stride]);
    return agg_hash_finish(hash);
}

AGG_INLINE bool agg_key_equal(int32_t words, int32_t strings, const uint64_t *key, int64_t stride,
                              const uint64_t *row)
{
    uint64_t difference = 0;
    int32_t w = 0;
    for (; w < 2 * strings; w += 2) {
        struct agg_cell cell = {key[w * stride], key[(w + 1) * stride]};
        difference |= cell.low ^ row[w];
        if (cell.high != row[w + 1] &&
            (difference || !agg_is_long(cell) || agg_compare_strings(cell, agg_cell_at(row + w))))
            return false;
    }
    for (; w < words; w++)
        difference |= key[w * stride] ^ row[w];
    return !difference;
}

AGG_INLINE uint64_t agg_record_bytes(const struct agg_layout *layout, const uint64_t *row)
{
    uint64_t bytes = 8 * (uint64_t)layout->row_words;
    for (int32_t s = 0; s < layout->string_count; s++)
        bytes += agg_heap_bytes(agg_cell_at(row + layout->strings[s]));
    return bytes;
}

/* Copies a long string to `to`, points its cell there, and returns where the next one goes. */
AGG_INLINE uint8_t *agg_move_string(uint64_t *cell, uint8_t *to)
{
    struct agg_cell string = agg_cell_at(cell);
    if (!agg_is_long(string))
        return to;
    uint64_t padded = agg_heap_bytes(string);
    ((uint64_t *)to)[padded / 8 - 1] = 0;
    memcpy(to, agg_address(string), agg_length(string));
    cell[1] = (uintptr_t)to;
    return to + padded;
}

/* Returns the record's end. */
AGG_INLINE uint8_t *agg_record_write(const struct agg_layout *layout, const uint64_t *row,
                                     uint8_t *to)
{
    uint64_t *copy = (uint64_t *)to;
    for (int32_t w = 0; w < layout->row_words; w++)
        copy[w] = row[w];
    to += 8 * (uint64_t)layout->row_words;
    for (int32_t s = 0; s < layout->string_count; s++)
        to = agg_move_string(copy + layout->strings[s], to);
    return to;
}
