TEST_PROGRAMS += $(BUILD)/tests/arrow/transcode
