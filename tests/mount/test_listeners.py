"""Which cores the daemon's threads keep to."""

import contextlib
import os
import threading

import pytest

from tests.support import eventually, get_attr
from tests.support.files import assert_holds, created, in_parallel


def cores_of_threads(pid):
    found = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            found.append(os.sched_getaffinity(int(thread)))
    return found


@pytest.mark.concurrent
def test_listeners_keep_to_a_core_each_only_while_every_core_has_a_caller(make_mount):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    mount = make_mount(launcher=["taskset", "-c", ",".join(map(str, cores))])
    done = threading.Event()

    def bound():
        return sorted(min(found) for found in cores_of_threads(mount.pid) if len(found) == 1)

    def write(name):
        with created(mount / name) as fd:
            os.pwrite(fd, name.encode(), 0)
            while not done.is_set():
                os.pwrite(fd, name.encode(), 0)

    def watch():
        try:
            eventually(lambda: bound() == cores, "a listener on each core", 120)
        finally:
            done.set()

    in_parallel(lambda: write("a"), lambda: write("b"), watch)
    eventually(lambda: get_attr(mount / "a", "tier") and not bound(), "the listeners to roam again")
    assert all(found <= set(cores) for found in cores_of_threads(mount.pid))
    assert_holds(mount / "b", b"b")
