/*
 * Atomic words for the kernels: CUDA's on the GPU, and the C compiler's where the tests run the
 * same kernels on threads. `local` is true for a word in a block's shared memory.
 */
#pragma once

#include "gpu/ops/agg/state.h"

#ifdef __CUDACC__
#include <cuda/atomic>

#define AGG_RELAXED cuda::memory_order_relaxed
#define AGG_ACQUIRE cuda::memory_order_acquire
#define AGG_RELEASE cuda::memory_order_release
#define AGG_ON(type, local, word, call)                                                            \
    ((local) ? cuda::atomic_ref<type, cuda::thread_scope_block>(*(type *)(word)).call              \
             : cuda::atomic_ref<type, cuda::thread_scope_device>(*(type *)(word)).call)
#define agg_atomic_load(local, word, order) AGG_ON(uint64_t, local, word, load(order))
#define agg_atomic_store(local, word, value, order)                                                \
    AGG_ON(uint64_t, local, word, store(value, order))
#define agg_atomic(op, local, word, value, order)                                                  \
    AGG_ON(uint64_t, local, word, fetch_##op(value, order))
#define agg_atomic_swap_if(local, word, expected, value)                                           \
    AGG_ON(uint64_t, local, word, compare_exchange_strong(*(expected), value, AGG_RELAXED))
#define agg_pause(nanoseconds) __nanosleep(nanoseconds)

AGG_INLINE void agg_atomic_raise(bool local, uint64_t *word, uint64_t value)
{
    if (agg_atomic_load(local, word, AGG_RELAXED) < value)
        agg_atomic(max, local, word, value, AGG_RELAXED);
}

AGG_INLINE void agg_atomic_add_double(bool local, uint64_t *word, double value)
{
    if (local)
        atomicAdd_block((double *)word, value);
    else
        atomicAdd((double *)word, value);
}
#else
#include <sched.h>

#define AGG_RELAXED __ATOMIC_RELAXED
#define AGG_ACQUIRE __ATOMIC_ACQUIRE
#define AGG_RELEASE __ATOMIC_RELEASE
#define agg_atomic_load(local, word, order) ((void)(local), __atomic_load_n(word, order))
#define agg_atomic_store(local, word, value, order)                                                \
    ((void)(local), __atomic_store_n(word, value, order))
#define agg_atomic(op, local, word, value, order)                                                  \
    ((void)(local), __atomic_fetch_##op(word, value, order))
#define agg_atomic_swap_if(local, word, expected, value)                                           \
    ((void)(local),                                                                                \
     __atomic_compare_exchange_n(word, expected, value, false, AGG_RELAXED, AGG_RELAXED))
#define agg_pause(nanoseconds) ((void)(nanoseconds), sched_yield())

AGG_INLINE void agg_atomic_raise(bool local, uint64_t *word, uint64_t value)
{
    uint64_t seen = agg_atomic_load(local, word, AGG_RELAXED);
    while (seen < value && !agg_atomic_swap_if(local, word, &seen, value))
        continue;
}

AGG_INLINE void agg_atomic_add_double(bool local, uint64_t *word, double value)
{
    uint64_t seen = agg_atomic_load(local, word, AGG_RELAXED);
    while (!agg_atomic_swap_if(local, word, &seen, agg_bits(agg_double(seen) + value)))
        continue;
}
#endif

AGG_INLINE void agg_atomic_add(bool local, uint64_t *word, uint64_t value)
{
    if (value)
        agg_atomic(add, local, word, value, AGG_RELAXED);
}

/* The flag is nearly always set already, and a load is cheaper than an atomic. */
AGG_INLINE void agg_atomic_flag(bool local, uint64_t *word, uint64_t flag)
{
    if (flag && !(agg_atomic_load(local, word, AGG_RELAXED) & flag))
        agg_atomic(or, local, word, flag, AGG_RELAXED);
}

/*
 * agg_state_merge without a lock. Each carry is found by the thread that caused it, so the words
 * agree once all threads are done. Returns false, having done nothing, for a state that needs one.
 */
AGG_INLINE bool agg_atomic_merge(bool local, enum agg_op op, uint64_t *into, const uint64_t *from)
{
    switch (op) {
    case AGG_COUNT:
        agg_atomic_add(local, into, from[0]);
        return true;
    case AGG_SUM_INTEGER: {
        uint64_t old = agg_atomic(add, local, into, from[0], AGG_RELAXED);
        agg_atomic_add(local, into + 1, agg_integer_carry(old, from[0]) + (from[1] & ~UINT64_C(1)));
        agg_atomic_flag(local, into + 1, from[1] & 1);
        return true;
    }
    case AGG_SUM_FLOAT:
        agg_atomic_add_double(local, into, agg_double(from[0]));
        agg_atomic_add(local, into + 1, from[1]);
        return true;
    case AGG_SUM_DECIMAL: {
        uint64_t carry = 0;
        for (int i = 0; i < 3; i++) {
            uint64_t addend = from[i] + carry;
            carry = addend < carry;
            if (addend)
                carry = agg_atomic(add, local, into + i, addend, AGG_RELAXED) + addend < addend;
        }
        agg_atomic_add(local, into + 3, from[3]);
        agg_atomic_flag(local, into + 4, from[4]);
        return true;
    }
    case AGG_EXTREME:
        agg_atomic_raise(local, into, from[0]);
        agg_atomic_flag(local, into + 1, from[1]);
        return true;
    default:
        return false;
    }
}
