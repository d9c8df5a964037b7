"""Assertions about what happens in time, or fails."""

import contextlib
import errno
import time

import pytest


def eventually(probe, what="the condition", timeout=20):
    """Polls until probe() is true, and returns its value."""
    end = time.monotonic() + timeout
    pause = 0.002
    while not (value := probe()):
        assert time.monotonic() < end, f"waited {timeout} s for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


@contextlib.contextmanager
def raises_errno(*codes):
    """The block must raise OSError with one of these numbers."""
    with pytest.raises(OSError) as caught:
        yield caught
    expected = " or ".join(errno.errorcode[code] for code in codes)
    assert caught.value.errno in codes, f"expected {expected}, got {caught.value!r}"
