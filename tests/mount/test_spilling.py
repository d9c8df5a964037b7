"""What spills, when, and what it costs in each tier."""

import errno
import functools
import os
import shutil

import pytest

from tests.support import (
    CHUNK,
    GIB,
    KIB,
    MIB,
    compressible,
    eventually,
    get_attr,
    get_count,
    noise,
    raises_errno,
    run,
    set_attr,
)
from tests.support.faults import Action, Site
from tests.support.files import (
    Mapping,
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    assert_same,
    buffer_bytes,
    created,
    in_parallel,
    opened,
    press,
    process_memory,
    put,
    space_taken,
    spill,
    sync,
    write_at,
)
from tests.support.paths import SANITIZED


@pytest.mark.parametrize("filled_by", ["write", "stream", "view"])
@pytest.mark.parametrize("before", ["empty", "zeros", "other bytes"])
def test_two_buffers_spilled_then_filled_read_back_exactly(mount, before, filled_by):
    size = 3 * MIB
    buffers = {mount / "data": noise(size, 1), mount / "offsets": noise(size, 2)}
    for path in buffers:
        put(path, noise(size) if before == "other bytes" else b"")
        if before == "zeros":
            os.truncate(path, size)
        spill(path)
        set_attr(path, "access", "view" if filled_by == "view" else "stream")
    assert buffer_bytes(mount) == 0

    with opened(mount / "data") as outer, opened(mount / "offsets") as inner:
        for fd, data in zip((outer, inner), buffers.values(), strict=True):
            if filled_by == "write":
                os.write(fd, data)
                continue
            os.ftruncate(fd, size)
            with Mapping(fd) as mapping:
                mapping.write(0, data)
    eventually(lambda: buffer_bytes(mount) >= 2 * size, "the new bytes to be charged")

    for path in buffers:
        spill(path)
    assert buffer_bytes(mount) == 0
    for count, (path, data) in enumerate(buffers.items(), 1):
        set_attr(path, "tier", "host")
        assert buffer_bytes(mount) >= count * size, "the unspill was not charged"
        assert_holds(path, data)
    assert_ledger_covers_the_kernel(mount)


def test_a_file_fifty_times_the_quota_in_bounded_memory(make_mount):
    mount = make_mount(host_quota="16M")
    block = noise(MIB // 2) + compressible(MIB // 2)
    most = 0

    def numbered(number):
        return number.to_bytes(8, "little") + block[8:]

    with created(mount / "large") as fd:
        for number in range(800):
            os.write(fd, numbered(number))
            most = max(most, process_memory(mount.pid, "RssAnon"))
        for number in range(800):
            assert_same(os.pread(fd, MIB, number * MIB), numbered(number), f"block {number}")
            most = max(most, process_memory(mount.pid, "RssAnon"))
    assert_ledger_covers_the_kernel(mount)
    assert SANITIZED or most <= 32 * MIB + mount.tier("host")["staging"]


def test_a_gibibyte_of_zeros_takes_no_disk(mount):
    run("dd", "if=/dev/zero", f"of={mount}/zeros", "bs=1M", "count=1024")
    spill(mount / "zeros")
    sync(mount / "zeros")
    assert space_taken(mount.state) < MIB
    run("cmp", "-n", GIB, "/dev/zero", mount / "zeros")


@pytest.mark.parametrize(("mode", "least", "most"), [("always", 0.2, 0.5), ("never", 1, 1.02)])
def test_compression_follows_its_option(make_mount, mode, least, most):
    mount = make_mount("--compress", mode)
    data = put(mount / "text", compressible(8 * MIB), tier="disk")
    assert least <= get_count(mount / "text", "disk_bytes") / len(data) <= most
    put(mount / "noise", noise(8 * MIB), tier="disk")
    assert get_count(mount / "noise", "disk_bytes") <= 8 * MIB * 1.02
    assert_holds(mount / "text", data)


def test_a_filling_disk_compresses_all_that_shrinks(make_mount):
    mount = make_mount(host_quota="16M", disk_quota="64M")
    data = put(mount / "text", b"".join(noise(KIB, seed) * 128 for seed in range(800)))
    sync(mount / "text")
    assert_holds(mount / "text", data)


def test_the_lowest_priority_spills_first_then_the_coldest(make_mount):
    mount = make_mount(host_quota="64M")
    for name, priority in ("precious", 5), ("cold", 0), ("warm", 0), ("cheap", -5):
        put(mount / name, noise(8 * MIB), access="stream")
        set_attr(mount / name, "priority", priority)
    order = []
    with created(mount / "pressure") as fd:
        set_attr(fd, "priority", 9)
        while len(order) < 4:
            os.write(fd, noise(MIB))
            resident = {
                name: get_count(mount / name, "host_bytes")
                for name in ("precious", "warm", "cold", "cheap")
                if name not in order
            }
            order += [name for name in reversed(resident) if resident[name] <= 4 * MIB]
    assert order == ["cheap", "cold", "warm", "precious"]


def test_one_scan_does_not_flush_the_hot_set(mount):
    scanned = put(mount / "scanned", noise(64 * MIB), tier="disk")
    hot = put(mount / "hot", noise(8 * MIB, 1), access="stream")
    for _ in range(3):
        assert_holds(mount / "hot", hot)
    assert_holds(mount / "scanned", scanned)
    assert get_attr(mount / "hot", "tier") == "host"


def test_reading_unspills(mount):
    data = put(mount / "file", noise(8 * MIB), tier="disk")
    assert_holds(mount / "file", data)
    eventually(lambda: get_attr(mount / "file", "tier") == "host", "the file to be resident")


def test_needless_disk_traffic_is_avoided(make_faulty_mount):
    mount, faults = make_faulty_mount()
    put(mount / "file", noise(2 * CHUNK), tier="disk")
    writes = faults.calls(Site.DISK_WRITE)
    set_attr(mount / "file", "tier", "host")
    spill(mount / "file")
    assert faults.calls(Site.DISK_WRITE) == writes > 0, "a clean chunk was written again"
    reads = faults.calls(Site.DISK_READ)
    with opened(mount / "file") as fd:
        os.ftruncate(fd, CHUNK)
        os.pwrite(fd, noise(CHUNK, 1), 0)
    assert faults.calls(Site.DISK_READ) == reads > 0, "a chunk was read only to be overwritten"
    assert_holds(mount / "file", noise(CHUNK, 1))


def test_small_files_cost_their_pages(mount):
    for number in range(500):
        put(mount / str(number), b"small")
    assert buffer_bytes(mount) == 500 * 4096
    assert_ledger_covers_the_kernel(mount)


def test_several_disks_share_the_spills(make_mount):
    mount = make_mount(start=False)
    disks = [mount.scratch / "one", mount.scratch / "two"]
    for disk in disks:
        disk.mkdir()
        mount.options += ["--disk", disk]
    data = put(mount.start() / "file", noise(48 * MIB), tier="disk")
    assert all(space_taken(disk) >= 8 * MIB for disk in disks)
    assert_holds(mount.remount() / "file", data)


def test_a_full_disk_is_prompt_loses_nothing_and_recovers_after_rm(make_mount):
    mount = make_mount("--wait", "1h", host_quota="16M", disk_quota="32M")
    old = put(mount / "old", noise(20 * MIB))
    block, written = noise(MIB, 1), 0
    with created(mount / "filler") as fd, raises_errno(errno.ENOSPC):
        while written < 64 * MIB:
            written += os.write(fd, block)
    assert_holds(mount / "old", old)
    assert_holds(mount / "filler", (block * 64)[:written])
    (mount / "filler").unlink()
    new = put(mount / "new", noise(8 * MIB, 2))
    sync(mount / "new")
    assert_holds(mount / "new", new)


def test_df_and_du_return_to_baseline_after_churn(mount):
    baseline = shutil.disk_usage(mount)
    assert 4 * GIB <= baseline.total <= 4 * GIB + 32 * MIB
    for round_number in range(3):
        for number in range(6):
            put(mount / str(number), noise((number + round_number) * MIB + 1, number))
        spill(mount / "3")
        write_at(mount / "3", MIB, b"changed")
        os.truncate(mount / "4", MIB)
        (mount / "5").rename(mount / "0")
    size = sum(path.stat().st_size for path in mount.path.iterdir())
    assert size <= int(run("du", "-sB1", mount).stdout.split()[0]) <= size + 5 * CHUNK
    assert shutil.disk_usage(mount).used - baseline.used >= size
    for path in mount.path.iterdir():
        path.unlink()
    assert_empty(mount)
    assert shutil.disk_usage(mount).used == baseline.used
    assert int(run("du", "-sB1", mount).stdout.split()[0]) <= 4096


@pytest.mark.concurrent
def test_sixteen_spillers_with_slow_copies_and_the_least_staging(make_faulty_mount):
    mount, faults = make_faulty_mount("-o", "spill_workers=16", host_quota="16M")
    assert mount.tier("host")["staging"] <= 2 * MIB
    files = {mount / str(n): noise(MIB, n) + compressible(2 * MIB, n) for n in range(16)}
    with faults.armed(Site.DISK_WRITE, Action.DELAY, argument=3):
        in_parallel(*(functools.partial(put, *file, tier="disk") for file in files.items()))
    for path, data in files.items():
        assert_holds(path, data)


@pytest.mark.concurrent
def test_one_worker_a_full_quota_and_sixteen_readers(make_mount):
    mount = make_mount("-o", "spill_workers=1", host_quota="16M")
    files = {mount / str(n): noise(5 * MIB, n) for n in range(16)}
    for path, data in files.items():
        put(path, data)
    readers = [functools.partial(assert_holds, *file) for file in files.items()]
    in_parallel(lambda: press(mount), *readers)


@pytest.mark.concurrent
@pytest.mark.parametrize("change", ["none", "write", "truncate", "unlink"])
def test_a_file_stays_whole_during_a_paused_spill(make_faulty_mount, change):
    mount, faults = make_faulty_mount()
    path = mount / "file"
    data = bytearray(put(path, noise(4 * MIB), access="stream"))
    with opened(path) as fd:

        def use_meanwhile():
            try:
                eventually(lambda: faults.fired(Site.DISK_WRITE), "the spill to begin")
                assert_same(os.pread(fd, 5 * MIB, 0), data)
            finally:
                faults.arm(Site.DISK_WRITE, Action.DELAY, argument=20)
            if change == "write":
                data[5:10] = b"newer"
                os.pwrite(fd, b"newer", 5)
            elif change == "truncate":
                data[100:] = bytes(len(data) - 100)
                os.ftruncate(fd, 100)
                os.ftruncate(fd, len(data))
            elif change == "unlink":
                path.unlink()

        # Pressure starts the spill: a move would hold the kernel's lock on the file.
        faults.arm(Site.DISK_WRITE, Action.HOLD)
        in_parallel(lambda: press(mount), use_meanwhile)
        set_attr(fd, "tier", "disk")
        assert_same(os.pread(fd, 5 * MIB, 0), data)


@pytest.mark.concurrent
def test_truncate_racing_release_ends(mount):
    path = mount / "file"
    put(path, b"")

    def write_and_close():
        for _ in range(300):
            write_at(path, CHUNK - 10, b"x" * 20)
            path.read_bytes()

    def truncate():
        for number in range(600):
            os.truncate(path, number % 3 * MIB)

    in_parallel(write_and_close, write_and_close, truncate)
    assert set(path.read_bytes()) <= {0, ord("x")}
    path.unlink()
    assert_empty(mount)
