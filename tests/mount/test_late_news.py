"""What the daemon and the kernel learn from each other late, or not at all."""

import os
import signal

import pytest

import spillfs
from tests.library.actors import in_background
from tests.support import MIB, noise, set_attr
from tests.support.files import assert_holds, put


def test_the_signal_of_a_broken_lease_is_ignored(mount):
    os.kill(mount.pid, signal.SIGIO)
    assert_holds(mount / "file", put(mount / "file", b"served"))


@pytest.mark.passthrough
def test_a_move_waits_for_a_release_that_is_on_its_way(mount):
    put(mount / "file", noise(MIB), access="view")

    def moved():
        fd = os.open(mount / "file", os.O_RDONLY)
        move = in_background(set_attr, mount / "file", "tier", "disk")
        while not (waited := mount.status()["waiters"]) and not move.done():
            pass
        os.close(fd)
        return move.exception() is None and waited

    # On a busy machine, the close may miss the move's brief wait.
    assert any(moved() for _ in range(10))


def test_a_library_view_refreshes_cached_attributes(mount):
    put(mount / "file", b"old")
    os.utime(mount / "file", (1, 1))
    with spillfs.acquire(write=[mount / "file"]) as (view,):
        assert (mount / "file").stat().st_mtime == 1
        memoryview(view)[:] = b"new"
    assert (mount / "file").stat().st_mtime > 1
