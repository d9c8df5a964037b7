#include "fs/cli/lore/rows.h"

#include "fs/lore/batches.h"
#include "gpu/formats/csv_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* One for each field of the schema, at every depth. */
struct printer {
    struct arrow_type type;
    struct ArrowSchema table, *field; /* a leaf as the one column of a table */
    struct csv_writer *csv;
    int8_t union_children[ARROW_UNION_IDS];
    struct printer *children; /* or the one for a dictionary's values */
    int64_t child_count;
};

struct loader {
    FILE *text, *floats;
    struct printer root;
    uint32_t column;
    bool in_key;
};

static void free_printer(struct printer *printer)
{
    for (int64_t i = 0; i < printer->child_count; i++)
        free_printer(&printer->children[i]);
    free(printer->children);
    csv_writer_close(printer->csv);
}

static int make_printer(struct printer *printer, struct ArrowSchema *field, FILE *text)
{
    if (arrow_type_parse(field->format, &printer->type))
        return -EINVAL;
    int64_t count = field->dictionary ? 1 : field->n_children;
    if (!(printer->children = calloc((size_t)count + 1, sizeof *printer->children)))
        return -ENOMEM;
    int err = 0;
    for (; !err && printer->child_count < count; printer->child_count++)
        err = make_printer(
            &printer->children[printer->child_count],
            field->dictionary ? field->dictionary : field->children[printer->child_count], text);
    if (printer->type.kind == ARROW_UNION)
        arrow_union_children(&printer->type, printer->union_children);
    struct arrow_error unused;
    printer->field = field;
    printer->table = (struct ArrowSchema){.n_children = 1, .children = &printer->field};
    if (!csv_writer_open(text, true, &printer->table, &printer->csv, &unused))
        csv_writer_finish(printer->csv); /* gets the header out of the way */
    return err;
}

static void put_cell(struct loader *loader, const struct printer *printer,
                     const struct ArrowArray *array, int64_t index);

static void put_items(struct loader *loader, const struct printer *printer,
                      const struct ArrowArray *array, int64_t row)
{
    int width = printer->type.width;
    int64_t first = row * width, count = width;
    if (printer->type.layout != ARROW_LAYOUT_FIXED_LIST) {
        first = arrow_integer(array->buffers[1], row, width, true);
        count = printer->type.layout == ARROW_LAYOUT_LIST
                    ? arrow_integer(array->buffers[1], row + 1, width, true) - first
                    : arrow_integer(array->buffers[2], row, width, true);
    }
    fputc('[', loader->text);
    for (int64_t i = 0; i < count; i++) {
        fputs(i ? ", " : "", loader->text);
        put_cell(loader, printer->children, array->children[0], first + i);
    }
    fputc(']', loader->text);
}

static void put_run(struct loader *loader, const struct printer *printer,
                    const struct ArrowArray *array, int64_t row)
{
    const struct ArrowArray *ends = array->children[0];
    int64_t low = 0, high = ends->length - 1;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (arrow_integer(ends->buffers[1], middle, printer->children->type.width, true) > row)
            high = middle;
        else
            low = middle + 1;
    }
    put_cell(loader, &printer->children[1], array->children[1], low);
}

static void put_escaped(FILE *text, const char *bytes, int64_t length)
{
    fputc('"', text);
    for (int64_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)bytes[i];
        fprintf(text, byte < ' ' || byte > '~' || byte == '"' || byte == '\\' ? "\\x%02X" : "%c",
                byte);
    }
    fputc('"', text);
}

static void put_leaf(struct loader *loader, const struct printer *printer,
                     const struct ArrowArray *array, int64_t row)
{
    const struct arrow_type *type = &printer->type;
    if (type->kind == ARROW_FLOAT && type->width >= 4 && !loader->in_key) {
        struct row_float number = {.column = loader->column, .is_single = type->width == 4};
        number.value = number.is_single ? ((const float *)array->buffers[1])[row]
                                        : ((const double *)array->buffers[1])[row];
        fwrite(&number, sizeof number, 1, loader->floats);
        fputc(ROW_FLOAT_MARK, loader->text);
    } else if (printer->csv) {
        struct ArrowArray *column = (struct ArrowArray *)array;
        csv_writer_put(
            printer->csv,
            &(struct ArrowArray){.length = 1, .offset = row, .n_children = 1, .children = &column});
        fseek(loader->text, -1, SEEK_CUR); /* over the end of the line */
    } else if (type->layout == ARROW_LAYOUT_BYTE_VIEWS) {
        const struct arrow_byte_view *view =
            (const struct arrow_byte_view *)array->buffers[1] + row;
        put_escaped(loader->text,
                    view->length <= ARROW_VIEW_INLINE
                        ? (const char *)view + offsetof(struct arrow_byte_view, prefix)
                        : (const char *)array->buffers[2 + view->buffer] + view->offset,
                    view->length);
    } else {
        put_escaped(loader->text, (const char *)array->buffers[1] + row * type->width, type->width);
    }
}

/* The reader's arrays have no offset at any depth. */
static void put_cell(struct loader *loader, const struct printer *printer,
                     const struct ArrowArray *array, int64_t index)
{
    const struct arrow_type *type = &printer->type;
    if (type->kind == ARROW_UNION) {
        int child =
            (unsigned char)printer->union_children[((const uint8_t *)array->buffers[0])[index]];
        bool dense = type->layout == ARROW_LAYOUT_DENSE_UNION;
        fprintf(loader->text, "%d=", child);
        put_cell(loader, &printer->children[child], array->children[child],
                 dense ? ((const int32_t *)array->buffers[1])[index] : index);
    } else if (type->layout == ARROW_LAYOUT_RUN_END) {
        put_run(loader, printer, array, index);
    } else if (type->kind == ARROW_NULL ||
               (array->buffers[0] && !arrow_bit(array->buffers[0], index))) {
        fputs("\\N", loader->text);
    } else if (array->dictionary) {
        put_cell(loader, printer->children, array->dictionary,
                 arrow_integer(array->buffers[1], index, type->width, type->is_signed));
    } else if (type->layout == ARROW_LAYOUT_STRUCT) {
        fputc('{', loader->text);
        for (int64_t i = 0; i < printer->child_count; i++) {
            fputs(i ? ", " : "", loader->text);
            put_cell(loader, &printer->children[i], array->children[i], index);
        }
        fputc('}', loader->text);
    } else if (type->layout >= ARROW_LAYOUT_LIST) {
        put_items(loader, printer, array, index);
    } else {
        put_leaf(loader, printer, array, index);
    }
}

static void put_batch(struct loader *loader, const struct ArrowArray *batch, unsigned key_count)
{
    for (int64_t row = 0; row < batch->length; row++) {
        for (uint32_t column = 0; column < batch->n_children; column++) {
            loader->column = column;
            loader->in_key = column < key_count;
            if (column && column != key_count)
                fputs(", ", loader->text);
            put_cell(loader, &loader->root.children[column], batch->children[column], row);
            if (column + 1 == key_count)
                fputc(ROW_KEY_END, loader->text);
        }
        fputc('\0', loader->text);
    }
}

static int load_file(struct loader *loader, const char *path, unsigned key_count, struct rows *rows,
                     struct arrow_error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return arrow_fail(error, -EIO, "cannot open %s: %s", path, strerror(errno));
    struct lore_batches batches;
    int err = lore_batches_open(fd, path, &batches, error);
    if (!err && !rows->schema.release) {
        if ((err = arrow_schema_copy(batches.schema, &rows->schema)) ||
            (err = make_printer(&loader->root, &rows->schema, loader->text)))
            arrow_error_set(error, "cannot compare %s: %s", path, strerror(-err));
        rewind(loader->text);
    } else if (!err && !arrow_same_type(batches.schema, &rows->schema)) {
        err = arrow_fail(error, -EINVAL, "%s has other types than the batches before it", path);
    }
    while (!err && (err = lore_batches_next(&batches, error)) > 0) {
        put_batch(loader, &batches.batch, key_count);
        rows->count += (size_t)batches.batch.length;
        err = 0;
    }
    lore_batches_close(&batches);
    close(fd);
    return err;
}

static int compare_rows(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    int order = strcmp(a->text, b->text);
    for (size_t i = 0; !order && i < a->float_count; i++) {
        double x = a->floats[i].value, y = b->floats[i].value;
        order = isnan(x) || isnan(y) ? !!isnan(x) - !!isnan(y) : (x > y) - (x < y);
    }
    return order;
}

static int sort_rows(struct rows *rows)
{
    if (!(rows->sorted = calloc(rows->count + 1, sizeof *rows->sorted)))
        return -ENOMEM;
    const char *at = rows->text;
    for (size_t i = 0; i < rows->count; i++, at++) {
        struct row *row = &rows->sorted[i];
        *row = (struct row){.text = at, .floats = rows->floats + rows->float_count};
        for (; *at; at++)
            row->float_count += *at == ROW_FLOAT_MARK;
        rows->float_count += row->float_count;
    }
    qsort(rows->sorted, rows->count, sizeof *rows->sorted, compare_rows);
    return 0;
}

static bool close_stream(FILE *stream)
{
    bool sound = stream && !ferror(stream);
    return stream && !fclose(stream) && sound;
}

int rows_load(char *const *paths, unsigned key_count, struct rows *rows, struct arrow_error *error)
{
    *rows = (struct rows){0};
    size_t text_size, float_size;
    char *floats = NULL;
    struct loader loader = {.text = open_memstream(&rows->text, &text_size),
                            .floats = open_memstream(&floats, &float_size)};
    int err = 0;
    for (; !err && loader.text && loader.floats && *paths; paths++)
        err = load_file(&loader, *paths, key_count, rows, error);
    free_printer(&loader.root);
    bool complete = close_stream(loader.text);
    complete = close_stream(loader.floats) && complete;
    rows->floats = (struct row_float *)floats;
    if (!err && (!complete || sort_rows(rows)))
        err = arrow_fail(error, -ENOMEM, "the outputs do not fit in memory to be compared");
    return err;
}

void rows_free(struct rows *rows)
{
    arrow_schema_release(&rows->schema);
    free(rows->sorted);
    free(rows->text);
    free(rows->floats);
}

void row_print(const struct row *row, FILE *out)
{
    const struct row_float *number = row->floats;
    for (const char *at = row->text; *at; at++) {
        if (*at == ROW_FLOAT_MARK) {
            fprintf(out, "%.*g", number->is_single ? 9 : 17, number->value);
            number++;
        } else if (*at == ROW_KEY_END) {
            fputs(at[1] ? ": " : "", out);
        } else {
            fputc(*at, out);
        }
    }
}
