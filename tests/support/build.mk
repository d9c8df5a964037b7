# Never instrumented: it runs before a sanitizer's runtime has started.
TEST_PROGRAMS += $(BUILD)/tests/fault_shim.so
$(BUILD)/tests/fault_shim.so: tests/support/fault_shim.c
	@mkdir -p $(@D)
	$(CC) -D_GNU_SOURCE -std=gnu11 -O1 -g -Wall -Wextra -Werror -fPIC -shared $< -o $@ -ldl
