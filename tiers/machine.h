/* What this process may use of the machine. The library has these too, for operators' defaults. */
#pragma once

#include <stdint.h>

/* The RAM, or the limit of the process's control group if that is less. */
uint64_t machine_memory(void);

/* The cores that the process may run on. */
unsigned machine_usable_cores(void);
