#include "gpu/ops/agg/staging.h"

/* Returns NULL where it does not fit. `*device` gets its address on the GPU either way. */
static void *reserve(struct agg_staging *staging, uint64_t bytes, const void **device)
{
    uint64_t offset = staging->used;
    staging->used += (bytes + 15) & ~UINT64_C(15);
    *device = (const void *)(staging->device + offset);
    return staging->used <= staging->capacity ? staging->host + offset : NULL;
}

static const void *pack(struct agg_staging *staging, const void *base, int64_t offset,
                        uint64_t bytes)
{
    const void *device;
    void *to = reserve(staging, bytes, &device);
    if (to && bytes)
        memcpy(to, (const uint8_t *)base + offset, bytes);
    return device;
}

/* Dictionaries and views may point anywhere, so only the values that the slice uses are taken. */
static struct agg_column decode(struct agg_staging *staging, const struct agg_column *column,
                                const struct agg_slice *slice)
{
    struct agg_column packed = {.type = column->type};
    const void *device_validity;
    uint8_t *validity = reserve(staging, (slice->count + 7) / 8, &device_validity);
    struct agg_cell *cells = reserve(staging, slice->count * sizeof(*cells), &packed.values.data);

    packed.type.storage = AGG_CELLS;
    packed.values.validity = device_validity;
    if (!cells)
        return packed;
    memset(validity, 0, (slice->count + 7) / 8);
    for (int64_t i = 0; i < slice->count; i++) {
        struct agg_cell cell;
        validity[i / 8] |= agg_load(column, slice->first + i, &cell) << i % 8;
        if (column->type.kind == AGG_STRING && agg_is_long(cell))
            cell.high = (uintptr_t)pack(staging, agg_address(cell), 0, agg_length(cell));
        cells[i] = cell;
    }
    return packed;
}

/* Copies from the last row that begins a byte of a bitmap, so no bits need shifting. */
static struct agg_column copy(struct agg_staging *staging, const struct agg_column *column,
                              const struct agg_slice *slice)
{
    const struct agg_array *values = &column->values;
    int64_t lead = (values->offset + slice->first) % 8,
            start = values->offset + slice->first - lead;
    int64_t rows = lead + slice->count, width = column->type.width;
    struct agg_column packed = {.type = column->type, .values.offset = lead};

    if (values->validity)
        packed.values.validity = pack(staging, values->validity, start / 8, (rows + 7) / 8);
    if (column->type.storage == AGG_BITS) {
        packed.values.data = pack(staging, values->data, start / 8, (rows + 7) / 8);
    } else if (column->type.storage == AGG_FIXED) {
        packed.values.data = pack(staging, values->data, start * width, rows * width);
    } else if (column->type.storage == AGG_OFFSETS) {
        uint64_t from = agg_load_word(AGG_SIGNED, width, values->data, start + lead);
        uint64_t to = agg_load_word(AGG_SIGNED, width, values->data, start + rows);
        packed.values.data = pack(staging, values->data, start * width, (rows + 1) * width);
        packed.bytes =
            (const uint8_t *)((uintptr_t)pack(staging, column->bytes, from, to - from) - from);
    }
    return packed;
}

static struct agg_column *begin(struct agg_staging *staging, int32_t columns)
{
    const void *device;
    staging->used = 0;
    return reserve(staging, (columns + 1) * sizeof(struct agg_column), &device);
}

void agg_stage_slice(struct agg_staging *staging, const struct agg_slice *slice, int32_t columns)
{
    struct agg_column *packed = begin(staging, columns);
    for (int32_t i = 0; packed && i < columns; i++) {
        const struct agg_column *column = &slice->columns[i];
        bool scattered = column->index_type.width || column->type.storage == AGG_VIEWS;
        packed[i] = scattered ? decode(staging, column, slice) : copy(staging, column, slice);
    }
}

void agg_stage_descriptions(struct agg_staging *staging, const struct agg_slice *slice,
                            int32_t columns)
{
    struct agg_column *packed = begin(staging, columns);
    for (int32_t i = 0; packed && i < columns; i++) {
        packed[i] = slice->columns[i];
        *(packed[i].index_type.width ? &packed[i].indices.offset : &packed[i].values.offset) +=
            slice->first;
        packed[i].buffers =
            pack(staging, packed[i].buffers, 0, packed[i].buffer_count * sizeof(void *));
    }
}
