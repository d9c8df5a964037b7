#include "fs/lore/checksum.h"

#include "fs/lore/files.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static struct lore_checksum to_hex(XXH128_hash_t hash)
{
    struct lore_checksum sum;
    snprintf(sum.hex, sizeof sum.hex, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
    return sum;
}

static void add_word(XXH3_state_t *state, uint64_t word)
{
    word = htole64(word);
    XXH3_128bits_update(state, &word, sizeof word);
}

int lore_checksum_of_blocks(uint64_t size, lore_block_sum *block_sum, void *context,
                            struct lore_checksum *out)
{
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        return -ENOMEM;
    XXH3_128bits_reset(state);
    int err = 0;
    for (uint64_t index = 0; !err && index * LORE_CHECKSUM_BLOCK < size; index++) {
        uint64_t sum = 0;
        err = block_sum(context, index, &sum);
        add_word(state, sum);
    }
    add_word(state, size);
    *out = to_hex(XXH3_128bits_digest(state));
    XXH3_freeState(state);
    return err;
}

struct file_reader {
    int fd;
    uint64_t size;
    char *block;
};

static int read_block_sum(void *context, uint64_t index, uint64_t *sum)
{
    static const char zeros[256];
    const struct file_reader *file = context;
    uint64_t offset = index * LORE_CHECKSUM_BLOCK, left = file->size - offset;
    size_t length = left < LORE_CHECKSUM_BLOCK ? left : LORE_CHECKSUM_BLOCK;
    int err = lore_read_all(file->fd, file->block, length, offset);
    if (err)
        return err;
    while (length >= sizeof zeros &&
           !memcmp(file->block + length - sizeof zeros, zeros, sizeof zeros))
        length -= sizeof zeros;
    while (length && !file->block[length - 1])
        length--;
    *sum = XXH3_64bits(file->block, length);
    return 0;
}

int lore_checksum_of_file(int fd, struct lore_checksum *out)
{
    struct stat status;
    if (fstat(fd, &status))
        return -errno;
    struct file_reader file = {fd, (uint64_t)status.st_size, malloc(LORE_CHECKSUM_BLOCK)};
    int err = file.block ? lore_checksum_of_blocks(file.size, read_block_sum, &file, out) : -ENOMEM;
    free(file.block);
    return err;
}

struct lore_checksum lore_checksum_of_text(const char *text)
{
    return to_hex(XXH3_128bits(text, strlen(text)));
}
