/* `views path|buffer|mmap read|write FILE COUNT`: prints the seconds that COUNT mappings took. */
#include <fcntl.h>
#include <spillfs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char *path;
static unsigned access_mode;
static size_t size;

static bool by_mmap(void)
{
    int fd = open(path, access_mode == SPILLFS_WRITE ? O_RDWR : O_RDONLY);
    int protection = PROT_READ | (access_mode == SPILLFS_WRITE ? PROT_WRITE : 0);
    void *data = mmap(NULL, size, protection, MAP_SHARED, fd, 0);
    return data != MAP_FAILED && munmap(data, size) == 0 && close(fd) == 0;
}

static bool by_buffer(struct spillfs_buffer *buffer)
{
    struct spillfs_range range = {buffer, 0, SPILLFS_TO_END, access_mode, 0};
    struct spillfs_view *view;
    return spillfs_acquire(&range, 1, NULL, &view) == 0 && spillfs_view_size(view) == size &&
           spillfs_release(view, NULL) == 0;
}

static bool by_path(void)
{
    struct spillfs_buffer *buffer = NULL;
    bool worked =
        spillfs_open(path, access_mode | SPILLFS_BRIEF, &buffer) == 0 && by_buffer(buffer);
    spillfs_close(buffer);
    return worked;
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    struct spillfs_buffer *buffer = NULL;
    struct stat file;
    if (argc != 5 || stat(argv[3], &file))
        return 2;
    path = argv[3];
    size = (size_t)file.st_size;
    access_mode = strcmp(argv[2], "write") == 0 ? SPILLFS_WRITE : SPILLFS_READ;
    bool kernel = strcmp(argv[1], "mmap") == 0;
    bool worked = strcmp(argv[1], "buffer") != 0 || spillfs_open(path, access_mode, &buffer) == 0;
    double start = seconds();
    for (long left = atol(argv[4]); worked && left > 0; left--)
        worked = kernel ? by_mmap() : buffer ? by_buffer(buffer) : by_path();
    if (worked)
        printf("%.9f\n", seconds() - start);
    else
        fprintf(stderr, "%s\n", kernel ? strerror(errno) : spillfs_error());
    spillfs_close(buffer);
    return !worked;
}
