/* The header of NumPy's .npy files, for vectors and matrices of real numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NPY_MAX_HEADER ((size_t)128 << 10) /* no more of a file is needed to parse it */
#define NPY_WRITTEN_HEADER 128
#define NPY_MAX_LENGTH (INT64_C(1) << 40) /* of one dimension */
#define NPY_MAX_BYTES (UINT64_C(1) << 56)

struct npy_type {
    char kind;    /* 'f', 'i', 'u' or 'b' */
    uint8_t size; /* bytes */
    bool swapped; /* not in this machine's byte order */
};

struct npy_header {
    struct npy_type type;
    bool fortran_order;
    bool vector; /* of `rows` elements; `columns` is then 1 */
    int64_t rows, columns;
    uint64_t data_offset;
};

struct npy_error {
    char text[200]; /* follows the file's name: "is truncated: ..." */
};

/*
 * Parses the first `size` bytes of a file of `file_size`, and checks that all of its data is there.
 * Returns 0 or -EINVAL.
 */
int npy_parse(const void *start, size_t size, uint64_t file_size, struct npy_header *out,
              struct npy_error *error);

/* The bytes after the header, or UINT64_MAX if they would pass NPY_MAX_BYTES. */
uint64_t npy_data_bytes(const struct npy_header *header);

/* Writes a version 1.0 header. The data follows it at once. */
void npy_format(const struct npy_header *header, char out[NPY_WRITTEN_HEADER]);
