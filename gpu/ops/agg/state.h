/*
 * What each function remembers about a group, and how two such states combine. Compiled for the
 * CPU and for the GPU.
 *
 * A state is a few 64-bit words, so any mix of them is aligned, and all zeros is the empty state.
 * An input row is turned into a state of its own and merged in: there is no separate update.
 */
#pragma once

#include "gpu/ops/agg/cell.h"

#define AGG_MAX_STATE_WORDS 5

enum agg_op {
    AGG_COUNT,        /* count */
    AGG_SUM_INTEGER,  /* sum modulo 2^64, then 2 * net carries + 1 once there is a value */
    AGG_SUM_FLOAT,    /* sum, count */
    AGG_SUM_DECIMAL,  /* a sum of three words, count, whether an earlier stage overflowed */
    AGG_MOMENTS,      /* count, mean, sum of squared deviations: all doubles */
    AGG_EXTREME,      /* the greatest rank (agg_rank), 1 once there is a value */
    AGG_WIDE_EXTREME, /* 1 once there is a value, then its cell */
    AGG_PICK,         /* the greatest 2 * (rank of the row) + (is null), then its cell */
};

struct agg_state {
    enum agg_op op;
    enum agg_kind kind; /* of the values */
    int32_t word;       /* where it lies in a row */
    int32_t column;     /* the argument, or the first of a state's columns; -1 for count(*) */
    bool from_state;
    bool greatest;   /* max rather than min, last rather than first */
    bool keep_nulls; /* first and last */
    bool counted;    /* an average: its state has a count column */
    double unit;     /* 10^scale, to turn a decimal into a double */
};

AGG_INLINE int agg_state_words(enum agg_op op)
{
    switch (op) {
    case AGG_COUNT:
        return 1;
    case AGG_SUM_INTEGER:
    case AGG_SUM_FLOAT:
    case AGG_EXTREME:
        return 2;
    case AGG_SUM_DECIMAL:
        return 5;
    default:
        return 3;
    }
}

/* If so, the cell is the state's second and third word. */
AGG_INLINE bool agg_state_has_string(const struct agg_state *spec)
{
    return spec->kind == AGG_STRING && (spec->op == AGG_WIDE_EXTREME || spec->op == AGG_PICK);
}

/* Maps a value to a word that is greater for the value that min or max should keep. */
AGG_INLINE uint64_t agg_rank(enum agg_kind kind, bool greatest, uint64_t value)
{
    if (kind == AGG_FLOAT) {
        value = agg_normal_float(value);
        value = value >= AGG_SIGN ? ~value : value | AGG_SIGN;
    } else if (kind == AGG_SIGNED) {
        value ^= AGG_SIGN;
    }
    return greatest ? value : ~value;
}

AGG_INLINE uint64_t agg_unrank(enum agg_kind kind, bool greatest, uint64_t rank)
{
    rank = greatest ? rank : ~rank;
    if (kind == AGG_FLOAT)
        return rank >= AGG_SIGN ? rank ^ AGG_SIGN : ~rank;
    return kind == AGG_SIGNED ? rank ^ AGG_SIGN : rank;
}

AGG_INLINE double agg_to_double(enum agg_kind kind, double unit, struct agg_cell cell)
{
    if (kind == AGG_FLOAT)
        return agg_double(cell.low);
    if (kind == AGG_UNSIGNED)
        return (double)cell.low;
    if (kind == AGG_SIGNED)
        return (double)(int64_t)cell.low;
    /* With a signed low word, small negative values lose nothing. */
    double high = (double)(int64_t)(cell.high + (cell.low >> 63));
    return (high * 18446744073709551616.0 + (double)(int64_t)cell.low) / unit;
}

/*
 * The state of one value; null only for a pick that keeps nulls. `op` and `kind` repeat the spec's,
 * so that a caller that passes constants gets a loop with no switch in it.
 */
AGG_INLINE void agg_state_of_value(const struct agg_state *spec, enum agg_op op, enum agg_kind kind,
                                   struct agg_cell cell, bool valid, uint64_t ordinal,
                                   uint64_t *state)
{
    switch (op) {
    case AGG_COUNT:
        state[0] = 1;
        break;
    case AGG_SUM_INTEGER:
        state[0] = cell.low;
        state[1] = kind == AGG_UNSIGNED && cell.low >= AGG_SIGN ? 3 : 1;
        break;
    case AGG_SUM_FLOAT:
        state[0] = agg_bits(agg_to_double(kind, spec->unit, cell));
        state[1] = 1;
        break;
    case AGG_SUM_DECIMAL:
        state[0] = cell.low;
        state[1] = cell.high;
        state[2] = cell.high >= AGG_SIGN ? UINT64_MAX : 0;
        state[3] = 1;
        state[4] = 0;
        break;
    case AGG_MOMENTS:
        state[0] = agg_bits(1);
        state[1] = agg_bits(agg_to_double(kind, spec->unit, cell));
        state[2] = (state[1] & ~AGG_SIGN) >= AGG_INFINITY ? AGG_NAN : 0;
        break;
    case AGG_EXTREME:
        state[0] = agg_rank(kind, spec->greatest, cell.low);
        state[1] = 1;
        break;
    case AGG_WIDE_EXTREME:
        state[0] = 1;
        state[1] = cell.low;
        state[2] = cell.high;
        break;
    case AGG_PICK:
        state[0] = (spec->greatest ? ordinal + 1 : (UINT64_C(1) << 62) - ordinal) << 1 | !valid;
        state[1] = cell.low;
        state[2] = cell.high;
        break;
    }
}

/* Reads a row of input, raw or a state table. Returns false if it adds nothing. */
AGG_INLINE bool agg_state_of_row(const struct agg_state *spec, const struct agg_column *columns,
                                 int64_t row, uint64_t ordinal, uint64_t *state)
{
    struct agg_cell cell = {0, 0}, second = {0, 0}, third = {0, 0};
    bool valid = spec->column < 0 || agg_load(&columns[spec->column], row, &cell);

    agg_state_of_value(spec, spec->op, spec->kind, cell, valid, ordinal, state);
    if (!spec->from_state)
        return valid || spec->keep_nulls;

    if (spec->counted || spec->op == AGG_SUM_DECIMAL || spec->op == AGG_MOMENTS ||
        spec->op == AGG_PICK)
        agg_load(&columns[spec->column + 1], row, &second);
    switch (spec->op) {
    case AGG_COUNT:
        state[0] = cell.low;
        return valid;
    case AGG_SUM_FLOAT:
        state[1] = spec->counted ? second.low : valid;
        return state[1] != 0;
    case AGG_SUM_DECIMAL: /* the second column is the count, or isEmpty */
        state[3] = spec->counted ? second.low : !second.low;
        state[4] = !valid;
        return state[3] != 0;
    case AGG_MOMENTS:
        agg_load(&columns[spec->column + 2], row, &third);
        state[0] = cell.low;
        state[1] = second.low;
        state[2] = third.low;
        return agg_double(cell.low) > 0;
    case AGG_PICK: /* the second column is valueSet */
        return second.low != 0;
    default:
        return valid;
    }
}

/* What adding `addend` to `sum` adds to the second word of an integer sum. */
AGG_INLINE uint64_t agg_integer_carry(uint64_t sum, uint64_t addend)
{
    uint64_t total = sum + addend;
    if (__builtin_expect(((sum ^ total) & (addend ^ total)) < AGG_SIGN, 1))
        return 0;
    return addend >= AGG_SIGN ? (uint64_t)-2 : 2;
}

AGG_INLINE void agg_merge_moments(uint64_t *into, const uint64_t *from)
{
    double left = agg_double(into[0]), right = agg_double(from[0]);
    if (right == 0)
        return;
    if (left == 0) {
        into[1] = from[1];
        into[2] = from[2];
    } else {
        double delta = agg_double(from[1]) - agg_double(into[1]);
        double step = delta / (left + right) * right;
        into[1] = agg_bits(agg_double(into[1]) + step);
        into[2] = agg_bits(agg_double(into[2]) + agg_double(from[2]) + delta * step * left);
    }
    into[0] = agg_bits(left + right);
}

/* For a wide extreme or a pick: whether `from` should replace `into`. */
AGG_INLINE bool agg_state_wins(const struct agg_state *spec, enum agg_op op, const uint64_t *into,
                               const uint64_t *from)
{
    if (op == AGG_PICK || !from[0] || !into[0])
        return from[0] > into[0];
    int order;
    if (spec->kind == AGG_STRING)
        order = agg_compare_strings(agg_cell_at(from + 1), agg_cell_at(into + 1));
    else if (from[2] != into[2])
        order = (int64_t)from[2] > (int64_t)into[2] ? 1 : -1;
    else
        order = (from[1] > into[1]) - (from[1] < into[1]);
    return spec->greatest ? order > 0 : order < 0;
}

/* Returns true if `into` took the cell of `from`, and so may now point at its string. */
AGG_INLINE bool agg_state_merge(const struct agg_state *spec, enum agg_op op, uint64_t *into,
                                const uint64_t *from)
{
    switch (op) {
    case AGG_COUNT:
        into[0] += from[0];
        break;
    case AGG_SUM_INTEGER: {
        uint64_t carry = agg_integer_carry(into[0], from[0]);
        into[0] += from[0];
        into[1] = (into[1] + carry + (from[1] & ~UINT64_C(1))) | (from[1] & 1);
        break;
    }
    case AGG_SUM_FLOAT:
        into[0] = agg_bits(agg_double(into[0]) + agg_double(from[0]));
        into[1] += from[1];
        break;
    case AGG_SUM_DECIMAL: {
        uint64_t carry = 0;
        for (int i = 0; i < 3; i++) {
            uint64_t addend = from[i] + carry;
            into[i] += addend;
            carry = addend < carry || into[i] < addend;
        }
        into[3] += from[3];
        into[4] |= from[4];
        break;
    }
    case AGG_MOMENTS:
        agg_merge_moments(into, from);
        break;
    case AGG_EXTREME:
        into[0] = from[0] > into[0] ? from[0] : into[0];
        into[1] |= from[1];
        break;
    case AGG_WIDE_EXTREME:
    case AGG_PICK:
        if (!agg_state_wins(spec, op, into, from))
            break;
        into[0] = from[0];
        into[1] = from[1];
        into[2] = from[2];
        return true;
    }
    return false;
}
