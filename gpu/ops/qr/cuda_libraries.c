#include "gpu/ops/qr/cuda_libraries.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>

static struct cuda_libraries libraries;
static bool complete;

static void *open_library(const char *name, int flags)
{
    char path[128];
    snprintf(path, sizeof path, "/usr/local/cuda/lib64/%s", name);
    return dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)
               ?: dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
}

static void bind(void *blas, void *solver)
{
    complete = true;
#define BIND(library, member, symbol)                                                              \
    complete &= (libraries.member = dlsym(library, #symbol)) != NULL;
#define BIND_BLAS(member, symbol) BIND(blas, member, symbol)
#define BIND_SOLVER(member, symbol) BIND(solver, member, symbol)
    CUDA_BLAS_SYMBOLS(BIND_BLAS)
    CUDA_SOLVER_SYMBOLS(BIND_SOLVER)
}

static void load(void)
{
    static const char *const releases[][2] = {
        {"libcublas.so.13", "libcusolver.so.12"},
        {"libcublas.so.12", "libcusolver.so.11"},
    };
    /* A release that the process already uses, through PyTorch say, is known to suit the driver. */
    for (int loaded_only = 1; loaded_only >= 0; loaded_only--) {
        for (size_t i = 0; !complete && i < sizeof releases / sizeof *releases; i++) {
            void *blas = open_library(releases[i][0], loaded_only ? RTLD_NOLOAD : 0);
            void *solver = blas ? open_library(releases[i][1], 0) : NULL;
            if (solver)
                bind(blas, solver);
        }
    }
}

const struct cuda_libraries *cuda_libraries_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return complete ? &libraries : NULL;
}
