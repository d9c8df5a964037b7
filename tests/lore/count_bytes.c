/* count_bytes IN OUT: a user's program with a task scope. It prints where it was dumped. */
#include <spillfs.h>

#include <stdio.h>
#include <stdlib.h>

static const char *count(const char *from, const char *to)
{
    FILE *in = fopen(from, "r");
    if (!in)
        return "cannot read";
    long size = 0;
    while (fgetc(in) != EOF)
        size++;
    fclose(in);
    FILE *out = fopen(to, "w");
    if (!out)
        return "cannot write";
    fprintf(out, "%ld\n", size);
    return fclose(out) ? "cannot write" : NULL;
}

int main(int argc, char **argv)
{
    struct spillfs_lore_options *options = spillfs_lore_options_new();
    if (argc != 3 || !options || spillfs_lore_options_set(options, "select", "7[3]"))
        return 2;
    struct spillfs_lore_task *task = spillfs_lore_begin(7, 3, options);
    spillfs_lore_options_free(options);
    const char *failure = count(argv[1], argv[2]);
    char *dump;
    if (spillfs_lore_end(task, failure, &dump) > 0)
        puts(dump);
    free(dump);
    return failure != NULL;
}
