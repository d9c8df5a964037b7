#include "gpu/ops/agg/run.h"

#define KEY_BYTES (96 << 10) /* a vector's keys should stay in the second-level cache */

int agg_vector_open(struct agg_vector *vector, struct agg_worker *worker)
{
    uint64_t words = worker->run->plan->layout.key_words;
    uint64_t capacity = agg_clamp(KEY_BYTES / 8 / words, 8, AGG_VECTOR_ROWS);
    uint64_t stride = capacity + 8; /* keeps a key's words out of one cache set */
    int err = workspace_take(worker->run->vector_kind, worker, 8 * stride * (words + 3),
                             &vector->workspace);
    if (err)
        return err;
    vector->capacity = capacity;
    vector->values = vector->workspace->data;
    vector->rows = (uint64_t **)(vector->values + stride);
    vector->keys = (struct agg_keys){
        .hashes = vector->values + 2 * stride,
        .words = vector->values + 3 * stride,
        .stride = stride,
    };
    return 0;
}

void agg_vector_close(struct agg_vector *vector)
{
    workspace_discard(vector->workspace);
    vector->workspace = NULL;
}

/* ---- Columns ---- */

/* Whether the column is a plain array of integers or floats. */
static bool is_plain(const struct agg_column *column)
{
    return column->type.storage == AGG_FIXED && !column->index_type.width &&
           column->type.kind != AGG_STRING && column->type.kind != AGG_DECIMAL;
}

AGG_INLINE void widen_as(enum agg_kind kind, int32_t width, const void *data, int64_t first,
                         uint64_t count, uint64_t *restrict to)
{
    for (uint64_t i = 0; i < count; i++)
        to[i] = agg_load_word(kind, width, data, first + (int64_t)i);
}

static const uint64_t *widen(struct agg_type type, const struct agg_array *array, int64_t first,
                             uint64_t count, uint64_t *scratch)
{
    first += array->offset;
    if (type.width == 8)
        return (const uint64_t *)array->data + first;
    if (type.width == 4 && type.kind == AGG_SIGNED)
        widen_as(AGG_SIGNED, 4, array->data, first, count, scratch);
    else if (type.width == 4 && type.kind == AGG_UNSIGNED)
        widen_as(AGG_UNSIGNED, 4, array->data, first, count, scratch);
    else if (type.width == 4)
        widen_as(AGG_FLOAT, 4, array->data, first, count, scratch);
    else
        widen_as(type.kind, type.width, array->data, first, count, scratch);
    return scratch;
}

/* ---- Keys: agg_key_encode, a column at a time ---- */

struct key_column {
    const struct agg_key *spec;
    const struct agg_column *column;
    int64_t first;
    uint64_t count;
    uint64_t *low, *high, *nulls;
};

static void encode_plain(const struct key_column *key, uint64_t *scratch)
{
    const struct agg_array *array = &key->column->values;
    const uint64_t *restrict values =
        widen(key->column->type, array, key->first, key->count, scratch);
    uint64_t mask = key->spec->mask, count = key->count;
    int32_t shift = key->spec->shift;

    if (!array->validity && key->spec->kind != AGG_FLOAT) {
        uint64_t *restrict low = key->low;
        for (uint64_t i = 0; i < count; i++)
            low[i] |= (values[i] & mask) << shift;
        return;
    }
    for (uint64_t i = 0; i < count; i++) {
        uint64_t value = key->spec->kind == AGG_FLOAT ? agg_normal_float(values[i]) : values[i];
        uint64_t null =
            array->validity && !agg_bit(array->validity, array->offset + key->first + (int64_t)i);
        key->low[i] |= (value & mask & (null - 1)) << shift;
        key->nulls[i] |= key->spec->null_bit & -null;
    }
}

static uint64_t encode_any(const struct key_column *key, uint64_t i)
{
    struct agg_cell cell;
    if (!agg_load(key->column, key->first + (int64_t)i, &cell)) {
        key->nulls[i] |= key->spec->null_bit;
        return 0;
    }
    cell = agg_key_cell(key->spec->kind, cell);
    key->low[i] |= (cell.low & key->spec->mask) << key->spec->shift;
    if (key->spec->wide)
        key->high[i] = cell.high;
    return key->spec->kind == AGG_STRING ? agg_heap_bytes(cell) : 0;
}

/* A short string that is not at the very end of its buffer is read whole and masked. */
AGG_INLINE uint64_t encode_strings(const struct key_column *key, int32_t width,
                                   const uint64_t *indices)
{
    static const uint8_t ones[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    const struct agg_column column = *key->column;
    const int64_t first = key->first;
    uint64_t *restrict low = key->low, *restrict high = key->high, heap = 0;

    for (uint64_t i = 0, count = key->count; i < count; i++) {
        int64_t row = first + (int64_t)i;
        if (indices && column.indices.validity &&
            !agg_bit(column.indices.validity, column.indices.offset + row)) {
            low[i] = AGG_NULL_STRING;
            continue;
        }
        row = column.values.offset + (indices ? (int64_t)indices[i] : row);
        if (column.values.validity && !agg_bit(column.values.validity, row)) {
            low[i] = AGG_NULL_STRING;
            continue;
        }
        int64_t start = (int64_t)agg_load_word(AGG_SIGNED, width, column.values.data, row);
        uint64_t length = agg_load_word(AGG_SIGNED, width, column.values.data, row + 1) - start;
        const uint8_t *bytes = column.bytes + start;
        struct agg_cell cell;
        if (length <= AGG_SHORT_STRING && start + AGG_SHORT_STRING <= column.bytes_end) {
            const uint8_t *mask = ones + AGG_SHORT_STRING - length;
            cell.low = length | (agg_read_bytes(bytes, 4) & agg_read_bytes(mask, 4)) << 32;
            cell.high = agg_read_bytes(bytes + 4, 8) & agg_read_bytes(mask + 4, 8);
        } else {
            cell = agg_key_cell(AGG_STRING, agg_string(bytes, (uint32_t)length));
            heap += agg_heap_bytes(cell);
        }
        low[i] = cell.low;
        high[i] = cell.high;
    }
    return heap;
}

/* Returns the bytes of its long strings. */
static uint64_t encode_key(const struct key_column *key, uint64_t *scratch)
{
    const struct agg_column *column = key->column;
    uint64_t heap = 0;

    if (is_plain(column)) {
        encode_plain(key, scratch);
    } else if (column->type.storage != AGG_OFFSETS) {
        for (uint64_t i = 0; i < key->count; i++)
            heap += encode_any(key, i);
    } else if (column->index_type.width) {
        heap = encode_strings(
            key, column->type.width,
            widen(column->index_type, &column->indices, key->first, key->count, scratch));
    } else {
        heap =
            column->type.width == 4 ? encode_strings(key, 4, NULL) : encode_strings(key, 8, NULL);
    }
    return heap;
}

static uint64_t encode_keys(struct agg_worker *worker, const struct agg_slice *slice,
                            int32_t projection)
{
    const struct agg_layout *layout = worker->table.layout;
    struct agg_keys *keys = &worker->vector.keys;
    uint64_t heap = 0;

    for (int32_t w = 0; w < layout->key_words; w++)
        memset(keys->words + w * keys->stride, 0, 8 * slice->count);
    for (int32_t k = 0; k < layout->key_count; k++) {
        const struct agg_key *spec = &layout->keys[k];
        const struct key_column key = {
            .spec = spec,
            .column = &slice->columns[spec->column],
            .first = slice->first,
            .count = slice->count,
            .low = keys->words + spec->word * keys->stride,
            .high = keys->words + (spec->word + 1) * keys->stride,
            .nulls = keys->words + spec->null_word * keys->stride,
        };
        if (spec->projection < 0 || spec->projection == projection)
            heap += encode_key(&key, worker->vector.values);
        else
            for (uint64_t i = 0; i < key.count; i++)
                key.nulls[i] |= spec->null_bit;
    }
    keys->any_long = heap != 0;
    return heap;
}

/* ---- States ---- */

/* `from` may point at a string that is about to go away. */
AGG_INLINE void absorb(struct agg_table *table, const struct agg_state *spec, uint64_t *into,
                       const uint64_t *from)
{
    if (!agg_state_has_string(spec)) {
        agg_state_merge(spec, spec->op, into, from);
        return;
    }
    struct agg_cell old = agg_cell_at(into + 1);
    if (!agg_state_merge(spec, spec->op, into, from))
        return;
    if (agg_heap_bytes(agg_cell_at(into + 1)) <= agg_heap_bytes(old))
        agg_move_string(into + 1, agg_address(old));
    else
        agg_table_keep_string(table, into + 1);
}

AGG_INLINE void update_as(struct agg_state spec, enum agg_op op, enum agg_kind kind, int32_t width,
                          const void *values, const uint8_t *validity, int64_t first,
                          uint64_t count, uint64_t *const *rows)
{
    for (uint64_t i = 0; i < count; i++) {
        uint64_t state[AGG_MAX_STATE_WORDS];
        if (validity && !agg_bit(validity, first + (int64_t)i))
            continue;
        struct agg_cell cell = {
            op == AGG_COUNT ? 0 : agg_load_word(kind, width, values, (int64_t)i), 0};
        agg_state_of_value(&spec, op, kind, cell, true, 0, state);
        agg_state_merge(&spec, op, rows[i] + spec.word, state);
    }
}

AGG_INLINE void update_plain(const struct agg_state *spec, enum agg_op op,
                             const struct agg_slice *slice, struct agg_vector *vector)
{
    const struct agg_column *column = &slice->columns[spec->column];
    const uint8_t *validity = column->values.validity;
    int64_t first = column->values.offset + slice->first;

    if (spec->kind == AGG_SIGNED && column->type.width == 4 && !validity) {
        const int32_t *narrow = (const int32_t *)column->values.data + first;
        update_as(*spec, op, AGG_SIGNED, 4, narrow, NULL, 0, slice->count, vector->rows);
        return;
    }
    const uint64_t *values =
        widen(column->type, &column->values, slice->first, slice->count, vector->values);

    if (spec->kind == AGG_SIGNED && !validity)
        update_as(*spec, op, AGG_SIGNED, 8, values, NULL, 0, slice->count, vector->rows);
    else if (spec->kind == AGG_FLOAT && !validity)
        update_as(*spec, op, AGG_FLOAT, 8, values, NULL, 0, slice->count, vector->rows);
    else
        update_as(*spec, op, spec->kind, 8, values, validity, first, slice->count, vector->rows);
}

static void update(struct agg_worker *worker, const struct agg_state *spec,
                   const struct agg_slice *slice)
{
    struct agg_vector *vector = &worker->vector;
    const struct agg_column *column = &slice->columns[spec->column < 0 ? 0 : spec->column];
    bool plain = spec->column >= 0 && !spec->from_state && is_plain(column);

    if (spec->column < 0) {
        update_as(*spec, AGG_COUNT, AGG_SIGNED, 0, NULL, NULL, 0, slice->count, vector->rows);
    } else if (column->type.storage == AGG_VALIDITY_ONLY && !column->index_type.width) {
        update_as(*spec, AGG_COUNT, AGG_SIGNED, 0, NULL, column->values.validity,
                  column->values.offset + slice->first, slice->count, vector->rows);
    } else if (plain && spec->op == AGG_SUM_INTEGER) {
        update_plain(spec, AGG_SUM_INTEGER, slice, vector);
    } else if (plain && spec->op == AGG_SUM_FLOAT) {
        update_plain(spec, AGG_SUM_FLOAT, slice, vector);
    } else if (plain && spec->op == AGG_EXTREME) {
        update_plain(spec, AGG_EXTREME, slice, vector);
    } else if (plain && spec->op == AGG_MOMENTS) {
        update_plain(spec, AGG_MOMENTS, slice, vector);
    } else {
        for (int64_t i = 0, row = slice->first; i < slice->count; i++, row++) {
            uint64_t state[AGG_MAX_STATE_WORDS] = {0};
            if (agg_state_of_row(spec, slice->columns, row, slice->ordinal + row, state))
                absorb(&worker->table, spec, vector->rows[i] + spec->word, state);
        }
    }
}

static uint64_t state_string_bytes(const struct agg_layout *layout, const struct agg_slice *slice)
{
    uint64_t bytes = 0;
    for (int32_t s = 0; s < layout->state_count; s++) {
        const struct agg_state *spec = &layout->states[s];
        for (int64_t i = 0; agg_state_has_string(spec) && i < slice->count; i++) {
            struct agg_cell cell;
            agg_load(&slice->columns[spec->column], slice->first + i, &cell);
            bytes += agg_heap_bytes(cell);
        }
    }
    return bytes;
}

/* After a vector was halved, try a little more next time rather than start from the top. */
static uint64_t next_length(const struct agg_vector *vector, uint64_t length)
{
    return agg_min(length + length / 8 + 1, vector->capacity);
}

static int add_projection(struct agg_worker *worker, const struct agg_slice *slice,
                          int32_t projection)
{
    struct agg_table *table = &worker->table;
    const struct agg_layout *layout = table->layout;
    struct agg_slice part = *slice;
    uint64_t length = worker->vector.capacity;

    while (part.first < slice->first + slice->count) {
        part.count = agg_min(length, slice->first + slice->count - part.first);
        uint64_t heap = encode_keys(worker, &part, projection);
        heap += projection == 0 ? state_string_bytes(layout, &part) : 0;
        if (!agg_table_takes(table, part.count, heap)) {
            length = part.count / 2;
            continue;
        }
        int err = agg_table_make_room(table, part.count, heap);
        if (err)
            return err;
        agg_table_find(table, &worker->vector.keys, part.count, worker->vector.rows);
        for (int32_t s = 0; s < layout->state_count && projection == 0; s++)
            update(worker, &layout->states[s], &part);
        part.first += part.count;
        length = next_length(&worker->vector, length);
    }
    return 0;
}

int agg_add_rows(struct agg_worker *worker, const struct agg_slice *slice)
{
    int err = 0;
    for (int32_t p = 0; p < worker->table.layout->projections && !err; p++)
        err = add_projection(worker, slice, p);
    return err;
}

/* ---- Records ---- */

/* Copies the keys of as many records as the table takes. Returns their number; `*at` moves on. */
static uint64_t gather_records(struct agg_worker *worker, const uint8_t **at, const uint8_t *end,
                               uint64_t *heap)
{
    const struct agg_layout *layout = worker->table.layout;
    struct agg_keys *keys = &worker->vector.keys;
    uint64_t count = 0, most = worker->vector.capacity, row_bytes = 8 * (uint64_t)layout->row_words;

    while (!agg_table_takes(&worker->table, most, 0))
        most /= 2;
    keys->any_long = false;
    for (*heap = 0; *at < end && count < most; count++) {
        const uint64_t *record = (const uint64_t *)*at;
        uint64_t strings = agg_record_bytes(layout, record) - row_bytes;
        if (strings && !agg_table_takes(&worker->table, count + 1, *heap + strings))
            break;
        worker->vector.values[count] = (uintptr_t)record;
        for (int32_t w = 0; w < layout->key_words; w++)
            keys->words[w * keys->stride + count] = record[w];
        const uint8_t *string = *at + row_bytes;
        for (int32_t s = 0; strings && s < layout->key_strings; s++) {
            struct agg_cell cell = agg_cell_at(record + 2 * s);
            if (!agg_is_long(cell))
                continue;
            keys->words[(2 * s + 1) * keys->stride + count] = (uintptr_t)string;
            keys->any_long = true;
            string += agg_heap_bytes(cell);
        }
        *heap += strings;
        *at += row_bytes + strings;
    }
    return count;
}

static void absorb_record(struct agg_table *table, uint64_t *row, const uint64_t *record)
{
    const struct agg_layout *layout = table->layout;
    const uint8_t *string = (const uint8_t *)(record + layout->row_words);

    for (int32_t s = 0; s < layout->key_strings; s++)
        string += agg_heap_bytes(agg_cell_at(record + 2 * s));
    for (int32_t s = 0; s < layout->state_count; s++) {
        const struct agg_state *spec = &layout->states[s];
        const uint64_t *from = record + spec->word;
        uint64_t moved[AGG_MAX_STATE_WORDS] = {0};
        if (agg_state_has_string(spec) && agg_is_long(agg_cell_at(from + 1))) {
            moved[0] = from[0];
            moved[1] = from[1];
            moved[2] = (uintptr_t)string;
            string += agg_heap_bytes(agg_cell_at(from + 1));
            from = moved;
        }
        absorb(table, spec, row + spec->word, from);
    }
}

int agg_add_records(struct agg_worker *worker, const uint8_t *records, uint64_t bytes)
{
    struct agg_vector *vector = &worker->vector;
    for (const uint8_t *at = records; at < records + bytes;) {
        uint64_t heap, count = gather_records(worker, &at, records + bytes, &heap);
        int err = agg_table_make_room(&worker->table, count, heap);
        if (err)
            return err;
        agg_table_find(&worker->table, &vector->keys, count, vector->rows);
        for (uint64_t i = 0; i < count; i++)
            absorb_record(&worker->table, vector->rows[i],
                          (const uint64_t *)(uintptr_t)vector->values[i]);
    }
    return 0;
}
