#include "tests/device/workspace_cases.h"

static int start(void **state)
{
    return rig_start(state, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WORKSPACE_CASES(start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
