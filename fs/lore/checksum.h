/*
 * A file's checksum in a dump. Each block of 128 KiB, without its trailing zeros, has an XXH3-64.
 * The file's is an XXH3-128 of those, then of its size, as little-endian words. The disk tier keeps
 * the blocks' sums, so the daemon gets a spilled file's checksum without reading it.
 */
#pragma once

#include <stdint.h>

#define LORE_CHECKSUM_BLOCK (UINT64_C(128) << 10)

struct lore_checksum {
    char hex[33];
};

/* Called for each block in order. */
typedef int lore_block_sum(void *context, uint64_t index, uint64_t *sum);

/* These return 0 or a negative errno. */
int lore_checksum_of_blocks(uint64_t size, lore_block_sum *block_sum, void *context,
                            struct lore_checksum *out);
/* Reads the whole file. */
int lore_checksum_of_file(int fd, struct lore_checksum *out);
struct lore_checksum lore_checksum_of_text(const char *text);
