#include "fs/client/arrow_scan.h"

#include "fs/client/agg.h"
#include "fs/client/arrow_input.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Larger batches are no faster. */
#define MAX_READER_MEMORY (UINT64_C(192) << 20)

struct scanner {
    struct arrow_scan scan;
    char **paths;
    size_t next_path;
    uint64_t memory;
    bool reads_states, has_batches, is_retry;
    struct ipc_reader *reader;
    struct ArrowSchema schema; /* of the first input's used columns */
    struct arrow_error error;
};

static int no_memory(struct arrow_error *error)
{
    return arrow_fail(error, -ENOMEM, "cannot read the input: %s", strerror(ENOMEM));
}

static int open_next(struct scanner *scanner)
{
    const struct arrow_scan *scan = &scanner->scan;
    const char *path = scanner->paths[scanner->next_path];
    if (scan->will_open && !scanner->is_retry)
        scan->will_open(scan->context, path);
    scanner->has_batches = false;
    scanner->next_path++;
    return arrow_open_path(scan->env, path, scanner->memory, scan->warn, &scanner->reader,
                           &scanner->error);
}

static const char *current_name(const struct scanner *scanner)
{
    return arrow_path_name(scanner->paths[scanner->next_path - 1]);
}

static bool is_state(const struct ArrowSchema *field)
{
    return strcmp(field->name, SPILLFS_AGG_PARTITION_COLUMN) != 0;
}

static int choose_first(struct scanner *scanner, const struct spillfs_agg_options *options,
                        size_t *columns, size_t *count)
{
    const struct ArrowSchema *input = ipc_reader_schema(scanner->reader);
    struct spillfs_agg_error cause;
    bool *used = calloc((size_t)input->n_children + 1, sizeof *used);
    if (!used)
        return no_memory(&scanner->error);
    int err = agg_input_columns(options, input, used, &cause);
    if (err)
        arrow_error_set(&scanner->error, "%s: %s", current_name(scanner), cause.message);
    for (int64_t i = 0; i < input->n_children; i++)
        if (scanner->reads_states ? is_state(input->children[i]) : used[i])
            columns[(*count)++] = (size_t)i;
    free(used);
    return err;
}

static int match_states(struct scanner *scanner, size_t *columns, size_t *count)
{
    const struct ArrowSchema *input = ipc_reader_schema(scanner->reader), *first = &scanner->schema;
    for (int64_t i = 0; i < input->n_children; i++)
        if (is_state(input->children[i]))
            columns[(*count)++] = (size_t)i;
    bool same = *count == (size_t)first->n_children;
    for (size_t i = 0; same && i < *count; i++)
        same = !strcasecmp(input->children[columns[i]]->name, first->children[i]->name);
    if (same)
        return 0;
    return arrow_fail(&scanner->error, -EINVAL,
                      "%s does not hold the same states as %s; make both with the same --by and "
                      "--agg. Its columns are: %s",
                      current_name(scanner), arrow_path_name(scanner->paths[0]),
                      agg_schema_list(input).text);
}

static int match_rows(struct scanner *scanner, size_t *columns, size_t *count)
{
    const struct ArrowSchema *input = ipc_reader_schema(scanner->reader);
    for (int64_t i = 0; i < scanner->schema.n_children; i++) {
        struct agg_field field;
        int err =
            agg_schema_resolve(input, scanner->schema.children[i]->name, &field, &scanner->error);
        if (err)
            return arrow_fail(&scanner->error, err, "%s: %s", current_name(scanner),
                              scanner->error.text);
        columns[(*count)++] = (size_t)field.position;
    }
    return 0;
}

static int check_types(struct scanner *scanner)
{
    const struct ArrowSchema *chosen = ipc_reader_schema(scanner->reader);
    for (int64_t i = 0; i < chosen->n_children; i++) {
        const struct ArrowSchema *field = chosen->children[i], *first = scanner->schema.children[i];
        if (!arrow_same_type(field, first))
            return arrow_fail(&scanner->error, -EINVAL,
                              "the inputs do not match: column '%s' is %s in %s but %s in %s; cast "
                              "one of them",
                              first->name, arrow_type_name(first).text,
                              arrow_path_name(scanner->paths[0]), arrow_type_name(field).text,
                              current_name(scanner));
    }
    return 0;
}

/* `options` is given for the first input, which the others follow. */
static int select_columns(struct scanner *scanner, const struct spillfs_agg_options *options)
{
    int64_t most = MAX(ipc_reader_schema(scanner->reader)->n_children, scanner->schema.n_children);
    size_t *columns = calloc((size_t)most + 1, sizeof *columns), count = 0;
    if (!columns)
        return no_memory(&scanner->error);
    int err = options                 ? choose_first(scanner, options, columns, &count)
              : scanner->reads_states ? match_states(scanner, columns, &count)
                                      : match_rows(scanner, columns, &count);
    if (!err)
        err = ipc_reader_select(scanner->reader, columns, count, &scanner->error);
    free(columns);
    return err || options ? err : check_types(scanner);
}

static int next_batch(struct scanner *scanner, struct ArrowArray *batch)
{
    const struct arrow_scan *scan = &scanner->scan;
    *batch = (struct ArrowArray){0};
    while (scanner->reader || scanner->next_path < scan->count) {
        int err = 0;
        if (!scanner->reader) {
            err = open_next(scanner);
            scanner->is_retry = err == OP_RETRY;
            if (scanner->is_retry)
                scanner->next_path--;
            if (!err)
                err = select_columns(scanner, NULL);
        }
        if (!err)
            err = ipc_reader_next(scanner->reader, batch, &scanner->error);
        if (err)
            return err;
        if (scan->did_read && (batch->release || !scanner->has_batches))
            scan->did_read(scan->context, &scanner->schema, batch->release ? batch : NULL);
        scanner->has_batches = true;
        if (batch->release)
            break;
        ipc_reader_close(scanner->reader);
        scanner->reader = NULL;
    }
    return 0;
}

static int scan_schema(struct ArrowArrayStream *stream, struct ArrowSchema *out)
{
    const struct scanner *scanner = stream->private_data;
    return -arrow_schema_copy(&scanner->schema, out);
}

static int scan_next(struct ArrowArrayStream *stream, struct ArrowArray *out)
{
    return -next_batch(stream->private_data, out);
}

static const char *scan_error(struct ArrowArrayStream *stream)
{
    const struct scanner *scanner = stream->private_data;
    return *scanner->error.text ? scanner->error.text : NULL;
}

static void scan_release(struct ArrowArrayStream *stream)
{
    struct scanner *scanner = stream->private_data;
    ipc_reader_close(scanner->reader);
    arrow_schema_release(&scanner->schema);
    for (size_t i = 0; scanner->paths && i < scanner->scan.count; i++)
        free(scanner->paths[i]);
    free((void *)scanner->paths);
    free(scanner);
    stream->release = NULL;
}

static int start(struct scanner *scanner, const struct spillfs_agg_options *options)
{
    const struct arrow_scan *scan = &scanner->scan;
    if (!scan->count)
        return arrow_fail(&scanner->error, -EINVAL, "there is no input; name at least one file");
    scanner->paths = (char **)calloc(scan->count, sizeof *scanner->paths);
    if (!scanner->paths)
        return no_memory(&scanner->error);
    for (size_t i = 0; i < scan->count; i++) {
        scanner->paths[i] = strdup(scan->paths[i]);
        if (!scanner->paths[i])
            return no_memory(&scanner->error);
    }
    int err = open_next(scanner);
    if (!err)
        err = select_columns(scanner, options);
    if (err)
        return err;
    if (arrow_schema_copy(ipc_reader_schema(scanner->reader), &scanner->schema))
        return no_memory(&scanner->error);
    for (int64_t i = 0; scan->count > 1 && i < scanner->schema.n_children; i++)
        scanner->schema.children[i]->flags |= ARROW_FLAG_NULLABLE; /* a later input's may be */
    return 0;
}

int arrow_scan_open(const struct arrow_scan *scan, struct spillfs_agg_options *options,
                    struct ArrowArrayStream *out, struct arrow_error *error)
{
    struct scanner *scanner = calloc(1, sizeof *scanner);
    if (!scanner)
        return no_memory(error);
    uint64_t total = options->memory ? options->memory : agg_default_memory(scan->env);
    total = MIN(total, scan->env->budget(scan->env->context, OP_HOST));
    scanner->scan = *scan;
    scanner->memory = MAX(MIN(total / 4, MAX_READER_MEMORY), 1);
    scanner->reads_states =
        options->mode == SPILLFS_AGG_MERGE || options->mode == SPILLFS_AGG_FINAL;
    if (options->memory > scanner->memory)
        options->memory -= scanner->memory;

    *out = (struct ArrowArrayStream){scan_schema, scan_next, scan_error, scan_release, scanner};
    int err = start(scanner, options);
    if (err) {
        *error = scanner->error;
        scan_release(out);
    }
    return err;
}
