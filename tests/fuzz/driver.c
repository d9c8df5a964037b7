/* Runs a libFuzzer target on each file named, then on seeded mutations of it, without libFuzzer. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_INPUT = 1 << 20,
    MUTATIONS = 50
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerInitialize(int *argc, char ***argv) __attribute__((weak));

/* The copy has its exact size, so that a sanitizer sees a read past the end. */
static void run_changed(const uint8_t *input, size_t size, unsigned changes, unsigned *seed)
{
    uint8_t *copy = malloc(size ? size : 1);
    if (!copy)
        abort();
    memcpy(copy, input, size);
    for (unsigned i = 0; size && i < changes; i++)
        copy[(size_t)rand_r(seed) % size] = (uint8_t)rand_r(seed);
    LLVMFuzzerTestOneInput(copy, size);
    free(copy);
}

int main(int argc, char **argv)
{
    static uint8_t input[MAX_INPUT];
    if (LLVMFuzzerInitialize)
        LLVMFuzzerInitialize(&argc, &argv);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        if (!file) {
            perror(argv[i]);
            return 1;
        }
        size_t size = fread(input, 1, sizeof input, file);
        fclose(file);
        fprintf(stderr, "%s\n", argv[i]);
        unsigned seed = (unsigned)size;
        run_changed(input, size, 0, &seed);
        for (unsigned round = 0; size && round < MUTATIONS; round++)
            run_changed(input, round % 8 ? size : (size_t)rand_r(&seed) % size, 1 + round % 4,
                        &seed);
    }
    return 0;
}
