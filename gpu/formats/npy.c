#include "gpu/formats/npy.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define NATIVE_ORDER (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>')
#define FOREIGN_ORDER ('<' + '>' - NATIVE_ORDER)
#define SAVE_AS_REAL "save it as float32, float64 or integers"

/* The header is a Python dict literal. */
struct parser {
    const char *at, *end;
    struct npy_error *error;
};

__attribute__((format(printf, 2, 3))) static int refuse(struct npy_error *error, const char *format,
                                                        ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    return -EINVAL;
}

static int malformed(struct parser *parser)
{
    return refuse(parser->error, "has a damaged .npy header; save it again with numpy.save");
}

static char peek(struct parser *parser)
{
    while (parser->at < parser->end && *parser->at && strchr(" \t\r\n", *parser->at))
        parser->at++;
    return parser->at < parser->end ? *parser->at : '\0';
}

static bool take(struct parser *parser, const char *word)
{
    size_t length = strlen(word);
    peek(parser);
    if ((size_t)(parser->end - parser->at) < length || memcmp(parser->at, word, length) != 0)
        return false;
    parser->at += length;
    return true;
}

static bool take_string(struct parser *parser, char *out, size_t capacity)
{
    take(parser, "u"); /* as Python 2 wrote some */
    char quote = peek(parser);
    if (quote != '\'' && quote != '"')
        return false;
    size_t length = 0;
    for (parser->at++; parser->at < parser->end && *parser->at != quote; parser->at++) {
        if (length + 1 == capacity || *parser->at < ' ' || *parser->at > '~')
            return false;
        out[length++] = *parser->at;
    }
    out[length] = '\0';
    return parser->at < parser->end && *parser->at++ == quote;
}

static const char *type_family(char kind)
{
    switch (kind) {
    case 'c':
        return " (complex)";
    case 'f':
        return " (half or extended precision)";
    case 'O':
        return " (Python objects)";
    case 'S':
    case 'U':
        return " (text)";
    default:
        return "";
    }
}

static int parse_type(struct parser *parser, struct npy_type *type)
{
    static const char *const known[] = {"f4", "f8", "i1", "i2", "i4", "i8",
                                        "u1", "u2", "u4", "u8", "b1"};
    char text[32];
    if (peek(parser) == '[' || peek(parser) == '(')
        return refuse(parser->error, "has an unsupported dtype (structured); " SAVE_AS_REAL);
    if (!take_string(parser, text, sizeof text) || !*text)
        return malformed(parser);
    const char *code = text + (strchr("<>|=", *text) != NULL);
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (strcmp(code, known[i]) == 0) {
            *type = (struct npy_type){code[0], code[1] - '0', *text == FOREIGN_ORDER};
            return 0;
        }
    }
    return refuse(parser->error, "has the unsupported dtype '%s'%s; " SAVE_AS_REAL, text,
                  type_family(*code));
}

static int parse_shape(struct parser *parser, struct npy_header *header)
{
    int64_t lengths[2] = {0, 1};
    size_t count = 0;
    if (!take(parser, "("))
        return malformed(parser);
    while (!take(parser, ")")) {
        int64_t length = 0;
        if (peek(parser) < '0' || peek(parser) > '9')
            return malformed(parser);
        while (parser->at < parser->end && *parser->at >= '0' && *parser->at <= '9') {
            length = length * 10 + (*parser->at++ - '0');
            if (length > NPY_MAX_LENGTH)
                return refuse(parser->error, "has a dimension beyond the limit of 2^40");
        }
        take(parser, "L");
        if (count < 2)
            lengths[count] = length;
        count++;
        if (!take(parser, ",") && peek(parser) != ')')
            return malformed(parser);
    }
    if (count != 1 && count != 2)
        return refuse(parser->error, "has %zu dimensions; reshape it to a matrix", count);
    header->vector = count == 1;
    header->rows = lengths[0];
    header->columns = lengths[1];
    return 0;
}

static int parse_order(struct parser *parser, bool *fortran_order)
{
    *fortran_order = take(parser, "True");
    return *fortran_order || take(parser, "False") ? 0 : malformed(parser);
}

static int parse_dict(struct parser *parser, struct npy_header *header)
{
    bool has_type = false, has_order = false, has_shape = false;
    if (!take(parser, "{"))
        return malformed(parser);
    while (!take(parser, "}")) {
        char key[16];
        int err;
        if (!take_string(parser, key, sizeof key) || !take(parser, ":"))
            return malformed(parser);
        if (strcmp(key, "descr") == 0) {
            err = parse_type(parser, &header->type);
            has_type = true;
        } else if (strcmp(key, "fortran_order") == 0) {
            err = parse_order(parser, &header->fortran_order);
            has_order = true;
        } else if (strcmp(key, "shape") == 0) {
            err = parse_shape(parser, header);
            has_shape = true;
        } else {
            err = malformed(parser);
        }
        if (err)
            return err;
        if (!take(parser, ",") && peek(parser) != '}')
            return malformed(parser);
    }
    peek(parser);
    return has_type && has_order && has_shape && parser->at == parser->end ? 0 : malformed(parser);
}

static int truncated_header(struct npy_error *error)
{
    return refuse(error, "is truncated inside its header; save or copy it again");
}

int npy_parse(const void *start, size_t size, uint64_t file_size, struct npy_header *out,
              struct npy_error *error)
{
    const uint8_t *bytes = start;
    *out = (struct npy_header){0};
    if (!size)
        return refuse(error, "is empty; save the array with numpy.save");
    if (size >= 2 && memcmp(bytes, "PK", 2) == 0)
        return refuse(error, "is an .npz or zip archive; save one array with numpy.save");
    if (memcmp(bytes, MAGIC, size < MAGIC_BYTES ? size : MAGIC_BYTES) != 0)
        return refuse(error, "is not an .npy file; save the array with numpy.save");
    if (size < 12)
        return truncated_header(error);
    if (bytes[6] < 1 || bytes[6] > 3 || bytes[7])
        return refuse(error, "has .npy version %u.%u; save it as version 1.0, 2.0 or 3.0", bytes[6],
                      bytes[7]);

    size_t prefix = bytes[6] == 1 ? 10 : 12;
    out->data_offset = prefix;
    for (size_t i = 8; i < prefix; i++)
        out->data_offset += (uint64_t)bytes[i] << 8 * (i - 8);
    if (out->data_offset > file_size)
        return truncated_header(error);
    if (out->data_offset > size)
        return refuse(error, "has a header beyond the limit of %zu KiB; " SAVE_AS_REAL,
                      NPY_MAX_HEADER >> 10);

    const char *text = start;
    int err = parse_dict(&(struct parser){text + prefix, text + out->data_offset, error}, out);
    if (err)
        return err;
    uint64_t needed = npy_data_bytes(out), present = file_size - out->data_offset;
    if (needed == UINT64_MAX)
        return refuse(error, "has a shape beyond the limit of 2^56 bytes");
    if (present < needed)
        return refuse(error,
                      "is truncated: it has %" PRIu64 " of its %" PRIu64
                      " bytes of data; save or copy it again",
                      present, needed);
    return 0;
}

uint64_t npy_data_bytes(const struct npy_header *header)
{
    uint64_t bytes;
    if (__builtin_mul_overflow(header->rows, header->columns * header->type.size, &bytes) ||
        bytes > NPY_MAX_BYTES)
        return UINT64_MAX;
    return bytes;
}

void npy_format(const struct npy_header *header, char out[NPY_WRITTEN_HEADER])
{
    const uint8_t prefix[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, NPY_WRITTEN_HEADER - 10, 0};
    char columns[24] = "";
    if (!header->vector)
        snprintf(columns, sizeof columns, " %" PRId64, header->columns);
    memcpy(out, prefix, sizeof prefix);
    size_t used = sizeof prefix;
    used += snprintf(out + used, NPY_WRITTEN_HEADER - used,
                     "{'descr': '%c%c%u', 'fortran_order': %s, 'shape': (%" PRId64 ",%s), }",
                     header->type.swapped ? FOREIGN_ORDER : NATIVE_ORDER, header->type.kind,
                     header->type.size, header->fortran_order ? "True" : "False", header->rows,
                     columns);
    memset(out + used, ' ', NPY_WRITTEN_HEADER - used);
    out[NPY_WRITTEN_HEADER - 1] = '\n';
}
