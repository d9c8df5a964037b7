"""Cost as the mount grows. Time is the daemon's processor time, which load barely changes."""

import ctypes
import os
import random
import time

import pytest

from tests.support import GIB, KIB, MIB, SOAK, noise, run
from tests.support.files import (
    assert_empty,
    created,
    libc,
    process_memory,
    put,
    space_taken,
    sync,
)
from tests.support.paths import SANITIZED

pytestmark = pytest.mark.skipif(SANITIZED, reason="a sanitizer changes what things cost")


def daemon_seconds(mount):
    clock = ctypes.c_int()
    assert libc.clock_getcpuclockid(mount.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cost_of(mount, work):
    def once():
        sync(mount)
        before = daemon_seconds(mount)
        work()
        return daemon_seconds(mount) - before

    return min(once() for _ in range(3))


def metadata_bytes(mount):
    return process_memory(mount.pid, "RssAnon") + space_taken(mount.host_dir / "catalog")


def add_files(folder, numbers, data):
    for number in numbers:
        if number % 1000 == 0:
            (folder / str(number // 1000)).mkdir(parents=True)
        put(folder / f"{number // 1000}/shuffle_{number}_0.data", data)


def test_memory_levels_off_over_rounds_of_files(make_mount):
    # The heap is trimmed every 16,000 files or so, and each half must span that cycle.
    count, half = (100_000, 3) if SOAK else (2000, 10)
    mount = make_mount(host_quota="1G")
    levels = []
    for _ in range(2 * half):
        add_files(mount / "round", range(count), b"data")
        run("rm", "-r", mount / "round", timeout=1200)
        assert_empty(mount)
        levels.append(metadata_bytes(mount))
    print(f"bytes after each round: {levels}")
    assert max(levels[half:]) - max(levels[:half]) < count * 20 + MIB


@pytest.mark.soak
def test_from_a_hundred_thousand_files_to_a_million(make_mount):
    mount = make_mount(host_quota="8G", disk_quota="8G")
    empty = metadata_bytes(mount)
    files, operation, mounting = 0, [], []

    def work():
        for number in random.Random(0).sample(range(files), 3000):
            path = mount / f"{number // 1000}/shuffle_{number}_0.data"
            put(path.with_suffix(".new"), path.read_bytes())
            path.with_suffix(".new").rename(path)

    for goal in 100_000, 1_000_000:
        add_files(mount.path, range(files, goal), b"data")
        files = goal
        operation.append(cost_of(mount, work))
        sync(mount)
        each = (metadata_bytes(mount) - empty) / files
        mount.kill()
        mounting.append(daemon_seconds(mount.start()))
        print(f"{files} files: {each:.0f} bytes each, work {operation}, mount {mounting}")
        assert each < KIB
    assert operation[1] <= 2 * operation[0]
    assert mounting[1] <= 10 * mounting[0] * 1.5


@pytest.mark.soak
def test_a_spilled_file_takes_under_a_kibibyte_too(make_mount):
    mount = make_mount(host_quota="16M")
    empty = metadata_bytes(mount)
    add_files(mount.path, range(100_000), b"data")
    sync(mount)
    each = (metadata_bytes(mount) - empty) / 100_000
    print(f"{each:.0f} bytes each")
    assert each < KIB


@pytest.mark.soak
def test_from_one_gibibyte_spilled_to_ten(make_mount):
    mount = make_mount(host_quota="64M", disk_quota="12G")
    block = noise(MIB)
    size, operation, mounting = 0, [], []
    for goal in GIB, 10 * GIB:
        with created(mount / str(goal)) as fd:
            for _ in range((goal - size) // MIB):
                os.write(fd, block)

            def work(fd=fd, blocks=(goal - size) // MIB):
                for number in random.sample(range(blocks), 300):
                    assert os.pread(fd, MIB, number * MIB) == block
                    os.pwrite(fd, block, number * MIB)

            operation.append(cost_of(mount, work))
        size = goal
        mounting.append(daemon_seconds(mount.remount()))
        print(f"{size // GIB} GiB: work {operation}, mount {mounting}")
    assert operation[1] <= 2 * operation[0]
    assert mounting[1] <= 10 * mounting[0]
