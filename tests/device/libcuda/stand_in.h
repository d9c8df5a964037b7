/*
 * A stand-in for libcuda.so.1, so that the real device code runs where there is no GPU. Device
 * memory is host memory, streams are threads, and no kernel runs. It is stricter than the driver:
 * every copy is asynchronous, and misuse that a GPU might let pass aborts.
 */
#pragma once

#include "gpu/device/driver.h"
#include "tests/device/libcuda/control.h"

#pragma GCC visibility push(default)
#define DECLARE(name, symbol, ...) cu_result symbol(__VA_ARGS__);
DRIVER_CALLS(DECLARE)
#undef DECLARE
extern struct stand_in_control *stand_in_control;
#pragma GCC visibility pop

#define UNINITIALISED_BYTE 0xcd

void require(bool condition, const char *rule);
bool has_context(void);
bool fault_fires(void);
void count_up(_Atomic int64_t *counter, _Atomic int64_t *peak, int64_t amount);

/* Both abort unless the bytes lie within one allocation, mapping or registration. */
void check_device_range(cu_address address, size_t bytes, bool write);
bool host_is_registered(const void *host, size_t bytes);
