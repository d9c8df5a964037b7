/* The promises of workspace.h, as cmocka cases that run on the host, the stand-in and a GPU. */
#pragma once

#include <stdatomic.h>

#include "gpu/device/workspace.h"
#include "tests/device/cmocka_all.h"

#define RIG_STREAMS 8

struct rig {
    struct gpu *gpu;
    struct workspace_pool *pool;
    struct workspace_kind *scratch, *handle;
    void *streams[RIG_STREAMS];
    uint64_t quota;
    _Atomic uint64_t charged;
    atomic_int objects;
    int constructor_error;
};

/* Set-up: `gpu` is NULL for the host. */
int rig_start(void **state, struct gpu *gpu);
/* Teardown: fails unless nothing is held, charged or left undestroyed. */
int rig_finish(void **state);

void sixty_four_on_each_of_eight_streams(void **state);
void each_stream_builds_its_own_once(void **state);
void growth_keeps_the_contents(void **state);
void idle_ones_make_room(void **state);
void each_is_sized_by_its_own_request(void **state);
void a_failed_constructor_costs_nothing(void **state);
void leaks_are_reported_by_name(void **state);

/* Every case above, as entries of a CMUnitTest array. `start` calls rig_start. */
#define WORKSPACE_CASES(start)                                                                     \
    cmocka_unit_test_setup_teardown(sixty_four_on_each_of_eight_streams, start, rig_finish),       \
        cmocka_unit_test_setup_teardown(each_stream_builds_its_own_once, start, rig_finish),       \
        cmocka_unit_test_setup_teardown(growth_keeps_the_contents, start, rig_finish),             \
        cmocka_unit_test_setup_teardown(idle_ones_make_room, start, rig_finish),                   \
        cmocka_unit_test_setup_teardown(each_is_sized_by_its_own_request, start, rig_finish),      \
        cmocka_unit_test_setup_teardown(a_failed_constructor_costs_nothing, start, rig_finish),    \
        cmocka_unit_test_setup_teardown(leaks_are_reported_by_name, start, rig_finish)
