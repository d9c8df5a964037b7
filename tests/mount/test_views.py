"""A view pins its buffer for exactly as long as any handle or mapping can reach it."""

import contextlib
import errno
import os
import random
import threading

import pytest

import spillfs
from tests.support import (
    CHUNK,
    MIB,
    SOAK,
    eventually,
    get_attr,
    get_count,
    noise,
    raises_errno,
    run,
    set_attr,
)
from tests.support.files import (
    Mapping,
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    assert_same,
    await_unpinned,
    buffer_bytes,
    in_parallel,
    opened,
    press,
    put,
    spill,
    sync,
)


@pytest.mark.parametrize("access", ["stream", "view"])
def test_a_mapping_whose_descriptor_is_closed_survives_pressure(mount, access):
    path = mount / "file"
    data = bytearray(put(path, noise(5 * MIB), access=access))
    with Mapping.of(path) as mapping:
        for offset in 0, 3 * MIB:
            press(mount)
            assert_same(mapping.read(), data)
            mapping.write(offset, b"stored")
            data[offset : offset + 6] = b"stored"
    spill(path)
    assert_holds(path, data)


@pytest.mark.passthrough
def test_a_pinned_buffer_stays_while_others_spill(mount):
    put(mount / "pinned", noise(6 * MIB), tier="disk", access="view")
    put(mount / "idle", noise(6 * MIB))
    with Mapping.of(mount / "pinned", writable=False):
        press(mount)
        assert get_attr(mount / "pinned", "tier") == "host"
        assert get_attr(mount / "idle", "tier") == "disk"
        assert get_count(mount / "pinned", "pins") >= 1
        assert mount.tier("host")["pinned"] == 6 * MIB
        with raises_errno(errno.EBUSY):
            set_attr(mount / "pinned", "tier", "disk")
    spill(mount / "pinned")
    assert mount.tier("host")["pinned"] == 0


@pytest.mark.concurrent
def test_mapping_races_with_spilling(mount):
    path = mount / "file"
    put(path, bytes(8) + noise(100_000), access="view")
    done = threading.Event()

    def count_through_mappings():
        try:
            for number in range(20_000 if SOAK else 500):
                with Mapping.of(path) as mapping:
                    assert int.from_bytes(mapping.read(0, 8), "little") == number
                    mapping.write(0, (number + 1).to_bytes(8, "little"))
        finally:
            done.set()

    def keep_spilling():
        while not done.is_set():
            try:
                set_attr(path, "tier", "disk")
            except OSError as error:
                assert error.errno == errno.EBUSY

    in_parallel(count_through_mappings, keep_spilling)
    assert_same(path.read_bytes()[8:], noise(100_000))


@pytest.mark.parametrize("opened_as", ["view", "joining a reader"])
def test_stores_after_fsync_are_not_lost(mount, opened_as):
    path = mount / "file"
    data = bytearray(put(path, noise(4 * MIB)))
    sync(path)
    with contextlib.ExitStack() as held:
        if opened_as == "view":
            set_attr(path, "access", "view")
        else:
            held.enter_context(opened(path, os.O_RDONLY))
        mapping = held.enter_context(Mapping.of(path))
        mapping.write(0, b"before")
        sync(path)
        mapping.write(CHUNK, b"after")
    data[:6], data[CHUNK : CHUNK + 5] = b"before", b"after"
    spill(path)
    assert_holds(path, data)


@pytest.mark.concurrent
def test_opens_of_every_kind_mix_on_one_file(mount):
    path = mount / "file"
    data = put(path, noise(100_000))

    def open_at_random(seed):
        choose = random.Random(seed).choice
        for _ in range(300):
            with opened(path, choose([os.O_RDONLY, os.O_RDONLY, os.O_RDWR])) as fd:
                assert os.pread(fd, 100, 5000) == data[5000:5100]
                mapping = Mapping(fd, writable=False)
            with mapping:
                set_attr(path, "access", choose(["auto", "auto", "stream"]))
                assert mapping.read(9000, 100) == data[9000:9100]

    in_parallel(*(lambda seed=seed: open_at_random(seed) for seed in range(4)))
    spill(path)


def test_a_move_right_after_a_read_is_not_busy(mount):
    data = put(mount / "file", noise(100_000))
    for _ in range(100):
        assert_holds(mount / "file", data)
        set_attr(mount / "file", "tier", "disk")
    run("sh", "-c", "cat file >/dev/null && spillfs move --to disk file", cwd=mount)
    assert get_attr(mount / "file", "tier") == "disk"


@pytest.mark.passthrough
@pytest.mark.parametrize(
    ("size", "tier", "flags", "pins"),
    [
        (3 * CHUNK, "host", os.O_RDONLY, 1),
        (CHUNK, "disk", os.O_RDONLY, 1),
        (3 * CHUNK, "disk", os.O_RDONLY, 0),
        (CHUNK, "host", os.O_RDWR, 0),
        (0, "host", os.O_RDONLY, 0),
        (8 * CHUNK, "host", os.O_RDONLY, 0),
    ],
)
def test_which_opens_become_views(mount, size, tier, flags, pins):
    put(mount / "file", noise(size), tier=tier)
    mount.status()
    with opened(mount / "file", flags) as fd:
        assert get_count(fd, "pins") == pins


@pytest.mark.passthrough
def test_a_view_charges_its_holes_and_grows_only_within_the_pin_budget(make_mount):
    mount = make_mount("--wait", "1h")
    put(mount / "file", b"", access="view")
    os.truncate(mount / "file", 8 * MIB)
    with opened(mount / "file") as fd:
        assert buffer_bytes(mount) == 8 * MIB
        os.pwrite(fd, noise(4 * MIB), 8 * MIB)
        os.ftruncate(fd, 16 * MIB)
        with Mapping(fd) as mapping:
            mapping.write(0, noise(16 * MIB))
        assert mount.tier("host")["pinned"] == 16 * MIB
        assert_ledger_covers_the_kernel(mount)
        with raises_errno(errno.ENOSPC):
            os.ftruncate(fd, 32 * MIB)
        with raises_errno(errno.ENOSPC):
            os.pwrite(fd, b"x", 32 * MIB)
    assert_holds(mount / "file", noise(16 * MIB))


def test_a_reader_sees_what_a_later_writer_appends(mount):
    path = mount / "file"
    put(path, b"first")
    with opened(path, os.O_RDONLY) as reader:
        with opened(path, os.O_WRONLY | os.O_APPEND) as writer:
            os.write(writer, noise(3 * MIB))
        assert_same(os.read(reader, 4 * MIB), b"first" + noise(3 * MIB))
        put(path, b"rewritten")
        assert os.pread(reader, 100, 0) == b"rewritten"


@pytest.mark.passthrough
def test_an_unlinked_view_stays_charged_until_its_mapping_ends(mount):
    data = put(mount / "file", noise(6 * MIB), access="view")
    with Mapping.of(mount / "file") as mapping:
        (mount / "file").unlink()
        press(mount)
        assert mount.tier("host")["pinned"] == 6 * MIB
        assert_same(mapping.read(), data)
    assert_empty(mount)


@pytest.mark.passthrough
def test_a_view_outlives_a_killed_daemon(mount):
    path = mount / "file"
    data = bytearray(put(path, noise(6 * MIB), tier="disk", access="view"))
    with Mapping.of(path) as mapping:
        mapping.write(0, b"one")
        mount.kill()
        mapping.write(CHUNK, b"two")
        mount.start()
        assert mount.tier("host")["pinned"] == 6 * MIB
        sync(path)
        press(mount)
        mapping.write(2 * CHUNK, b"end")
        data[:3], data[CHUNK : CHUNK + 3], data[2 * CHUNK : 2 * CHUNK + 3] = b"one", b"two", b"end"
        assert_same(mapping.read(), data)
    spill(path)
    assert_holds(path, data)


def test_a_library_view_keeps_its_pin_and_refreshes_cached_pages(mount):

    path = mount / "file"
    put(path, b"a" * MIB, access="stream")
    with Mapping.of(path, writable=False) as mapping:
        mapping.read()
    with spillfs.acquire(write=[path], timeout=20) as views:
        press(mount)
        memoryview(views[0])[:] = b"b" * MIB
    await_unpinned(path)
    with Mapping.of(path, writable=False) as mapping:
        assert_same(mapping.read(), b"b" * MIB)
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"end")
    spill(path)
    assert_holds(path, b"b" * MIB + b"end")


@pytest.mark.passthrough
def test_a_view_grows_into_the_pins_of_a_mapping_that_has_just_ended(make_mount):
    mount = make_mount()
    put(mount / "old", noise(20 * MIB), access="view")
    put(mount / "new", b"", access="view")
    with opened(mount / "new") as fd:
        with Mapping.of(mount / "old"), raises_errno(errno.ENOSPC):
            os.ftruncate(fd, 20 * MIB)
        os.ftruncate(fd, 20 * MIB)
        assert get_count(fd, "host_bytes") == 20 * MIB


def test_a_range_view_that_outlives_the_daemon_pins_only_its_own_chunks(make_mount):
    mount = make_mount("--wait", "10s")
    data = bytearray(put(mount / "file", noise(24 * MIB)))
    with spillfs.acquire(write=[spillfs.Range(mount / "file", 10 * MIB, CHUNK)]) as (view,):
        mount.kill()
        mount.start()
        assert mount.tier("host")["pinned"] <= 2 * CHUNK
        put(mount / "other", noise(48 * MIB, 1))
        memoryview(view)[:4] = data[10 * MIB : 10 * MIB + 4] = b"late"
    spill(mount / "file")
    assert_holds(mount / "file", bytes(data))


def test_a_workspace_is_granted_beside_writers_that_take_every_free_chunk(make_mount):
    mount = make_mount("--wait", "10s", "--compress", "never", host_quota="64M")
    block, done = noise(MIB), threading.Event()

    def flood(path):
        with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
            turn = 0
            while not done.is_set():
                os.pwrite(fd, block, turn % 128 * MIB)
                turn += 1

    def charge():
        try:
            eventually(lambda: mount.tier("disk")["used"], "spilling")
            with spillfs.WorkspacePool(mount.path, tier="host") as pool:
                pool.register("scratch")
                with pool.take("scratch", 32 * MIB):
                    assert mount.tier("host")["workspaces"] >= 32 * MIB
        finally:
            done.set()

    in_parallel(charge, lambda: flood(mount / "one"), lambda: flood(mount / "two"))
