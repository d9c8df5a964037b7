#include "tests/device/workspace_cases.h"

#include <stdio.h>

#define EXIT_SKIPPED 77

static struct gpu *gpu;

static int start(void **state)
{
    return gpu_open(0, &gpu) ?: rig_start(state, gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(sixty_four_on_each_of_eight_streams, start, rig_finish),
        cmocka_unit_test_setup_teardown(each_stream_builds_its_own_once, start, rig_finish),
        cmocka_unit_test_setup_teardown(growth_keeps_the_contents, start, rig_finish),
        cmocka_unit_test_setup_teardown(idle_ones_make_room, start, rig_finish),
        cmocka_unit_test_setup_teardown(each_is_sized_by_its_own_request, start, rig_finish),
        cmocka_unit_test_setup_teardown(a_failed_constructor_costs_nothing, start, rig_finish),
        cmocka_unit_test_setup_teardown(leaks_are_reported_by_name, start, rig_finish),
    };
    if (gpu_probe(NULL)) {
        puts(gpu_error());
        return EXIT_SKIPPED;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
