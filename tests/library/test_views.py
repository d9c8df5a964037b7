"""A view shows a buffer's bytes in place, and what is stored through it stays."""

import errno
import os
import random

import pytest

import spillfs
from tests.library.actors import assert_nothing_held, contents, in_background, python
from tests.support import CHUNK, MIB, eventually, get_attr, get_count, noise, raises_errno
from tests.support.files import assert_holds, assert_same, press, put, spill


def test_a_new_buffer_is_zeros_and_takes_no_memory(mount):
    spillfs.create(mount / "a", 1 << 40)
    assert (mount / "a").stat().st_size == 1 << 40
    assert get_count(mount / "a", "host_bytes") == 0
    assert contents((mount / "a", 1 << 39, 100)) == bytes(100)
    with pytest.raises(FileExistsError):
        spillfs.create(mount / "a", 1)


def test_views_come_in_order_and_stores_reach_the_file(mount):
    rows = put(mount / "rows", noise(5000))
    spillfs.create(mount / "data", 8)
    spillfs.create(mount / "empty", 0)
    before = (mount / "data").stat().st_mtime_ns
    with spillfs.acquire(read=[mount / "rows"], write=[mount / "data", mount / "empty"]) as views:
        assert [len(view) for view in views] == [8, 0, 5000]
        assert bytes(views[1]) == b"" and bytes(views[2]) == rows
        memoryview(views[0])[:4] = b"abcd"
        assert memoryview(views[2]).readonly
        assert get_count(mount / "data", "pins") == 1
    assert get_count(mount / "data", "pins") == 0
    assert (mount / "data").read_bytes() == b"abcd\0\0\0\0"
    eventually(lambda: (mount / "data").stat().st_mtime_ns > before, "the new time")
    mount.remount()
    assert contents(mount / "data") == b"abcd\0\0\0\0"


def test_nested_write_locks_on_spilled_buffers_then_a_read(mount):
    """The new bytes come back, and the reload is charged."""
    paths = [mount / "data", mount / "offsets"]
    fresh = [noise(3 * MIB, 1), noise(MIB + 5, 2)]
    for path, data in zip(paths, fresh, strict=True):
        spillfs.create(path, len(data))
        spill(path)
    for _ in range(2):
        with spillfs.acquire(write=[paths[0]]) as (outer,):
            with spillfs.acquire(write=[paths[1]]) as (inner,):
                memoryview(inner)[:] = fresh[1]
                press(mount)
                memoryview(outer)[:] = fresh[0]
            assert_same(contents(paths[0]), fresh[0])
        for path in paths:
            spill(path)
        with spillfs.acquire(read=paths) as views:
            assert mount.tier("host")["pinned"] >= sum(map(len, fresh))
            for path, view, data in zip(paths, views, fresh, strict=True):
                assert_same(bytes(view), data)
                assert get_count(path, "host_bytes") >= len(data)
        for path in paths:
            spill(path)
        fresh = [data[::-1] for data in fresh]


def test_ranges_walk_a_buffer_far_larger_than_the_quota(make_mount):
    mount = make_mount(host_quota="16M")
    block, count = noise(3 * MIB + 7), 40
    spillfs.create(mount / "big", len(block) * count)
    with spillfs.Buffer(mount / "big", write=True) as big:
        # The next range is taken before the last is let go, so the file is never unmapped.
        previous = spillfs.acquire()
        for index in range(count):
            views = spillfs.acquire(write=[(big, index * len(block), len(block))])
            memoryview(views[0])[:] = bytes([index]) + block[1:]
            previous.release()
            previous = views
        previous.release()
        for index in range(count):
            found = contents(spillfs.Range(big, index * len(block), len(block)))
            assert_same(found, bytes([index]) + block[1:])


def test_random_ranges_agree_with_a_bytearray(make_mount):
    mount = make_mount(host_quota="16M")
    dice, path = random.Random(3), mount / "f"
    model = bytearray(put(path, noise(24 * MIB + 123)))
    for step in range(120):
        offset = dice.choice([dice.randrange(len(model)), dice.randrange(12) * CHUNK])
        length = min(dice.choice([0, 1, 4097, CHUNK, 3 * MIB]), len(model) - offset)
        with spillfs.acquire(write=[(path, offset, length)]) as (view,):
            assert_same(bytes(view), model[offset : offset + length], f"step {step}")
            model[offset : offset + length] = memoryview(view)[:] = bytes([step]) * length
        if step % 30 == 0:
            spill(path)
    assert_holds(path, model)


def test_a_pinned_buffer_cannot_be_moved_and_status_says_by_whom(mount):
    put(mount / "f", noise(MIB))
    with spillfs.acquire(write=[mount / "f"]):
        with raises_errno(errno.EBUSY):
            os.setxattr(mount / "f", "user.spillfs.tier", b"disk")
        (pin,) = [pin for pin in mount.status()["pins"] if pin["kind"] == "library"]
        assert (pin["pid"], pin["path"], pin["writable"]) == (os.getpid(), "/f", True)
        assert pin["bytes"] >= MIB


def test_a_buffer_follows_its_file_through_rename_and_unlink(mount):
    data = put(mount / "f", noise(MIB))
    with spillfs.Buffer(mount / "f") as buffer:
        (mount / "f").rename(mount / "g")
        put(mount / "f", b"another")
        assert_same(contents(buffer), data)
        (mount / "g").unlink()
        views = spillfs.acquire(read=[buffer])
    press(mount)
    assert_same(bytes(views[0]), data)
    views.release()


@pytest.mark.concurrent
def test_a_file_that_keeps_being_replaced_is_always_there(mount):
    put(mount / "f", b"x")

    def replace():
        for _ in range(150):
            put(mount / "next", b"x")
            (mount / "next").rename(mount / "f")

    replacer = in_background(replace)
    while not replacer.done():
        with spillfs.Buffer(mount / "f") as buffer:
            assert contents(buffer) == contents(mount / "f") == b"x"
    replacer.result()


def test_a_temporary_buffer_has_no_name_and_goes_with_its_last_user(mount):
    used = mount.tier("host")["used"]
    with spillfs.Buffer.temporary(3 * MIB, mount) as buffer:
        with spillfs.acquire(write=buffer) as (view,):
            memoryview(view)[-2:] = b"ok"
        assert buffer.size == 3 * MIB and os.listdir(mount) == []
        assert contents((buffer, 3 * MIB - 2, None)) == b"ok"
    eventually(lambda: mount.tier("host")["used"] == used, "its memory to be freed")


def test_prefetch_and_priority(mount):
    put(mount / "f", noise(4 * MIB), tier="disk")
    spillfs.prefetch(mount / "f")
    eventually(lambda: get_attr(mount / "f", "tier") == "host", "the prefetch")
    assert get_count(mount / "f", "pins") == 0
    spillfs.set_priority(mount / "f", -7)
    assert get_attr(mount / "f", "priority") == "-7"


def test_bad_targets_are_named_and_nothing_stays_held(mount, tmp_path, make_mount):
    put(mount / "f", b"1234")
    put(tmp_path / "outside", b"1234")
    other = make_mount()
    put(other / "f", b"1234")
    for target, code, words in [
        (mount / "missing", errno.ENOENT, "missing"),
        (mount.path, errno.EISDIR, "not a regular file"),
        (tmp_path / "outside", errno.ENOTSUP, "not on a spillfs mount"),
        (mount / ".spillfs/status", errno.ENOTSUP, "not a buffer"),
        ((mount / "f", 2, 3), errno.ERANGE, "past the end"),
        ((mount / "f", 5, None), errno.ERANGE, "past the end"),
        ((mount / "f", 2**63 - 1, 2**63 - 1), errno.ERANGE, "past the end"),
        (other / "f", errno.EXDEV, "different mounts"),
    ]:
        with raises_errno(code) as caught:
            spillfs.acquire(write=[mount / "f"], read=[target])
        assert words in str(caught.value)
    with raises_errno(errno.ENOTSUP):
        spillfs.create(tmp_path / "new", 1)
    assert not (tmp_path / "new").exists()
    with spillfs.Buffer(mount / "f") as read_only, raises_errno(errno.EBADF):
        spillfs.acquire(write=[read_only])
    for options in [{"tier": "disk"}, {"timeout": -1}, {"timeout": float("nan")}, {"task": 0}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            spillfs.acquire(read=[mount / "f"], **options)
    for target in [(mount / "f", -1, 1), f"{mount}/f\0"]:
        with pytest.raises(ValueError):
            spillfs.acquire(read=[target])
    assert_nothing_held(mount)


def test_without_a_gpu_the_device_is_enodev(mount):
    if mount.tier("device")["quota"]:
        pytest.skip("this machine has a GPU")
    put(mount / "f", b"1234")
    for attempt in (
        lambda: spillfs.acquire(read=[mount / "f"], tier="device"),
        lambda: spillfs.prefetch(mount / "f", tier="device"),
        lambda: spillfs.WorkspacePool(mount, tier="device"),
    ):
        with raises_errno(errno.ENODEV):
            attempt()


def test_views_cost_no_descriptors_and_running_out_of_them_is_an_error(mount):
    put(mount / "f", b"1234")
    python(
        """
        import errno, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        buffer = spillfs.Buffer(sys.argv[1])
        spillfs.acquire(read=[buffer] * 200).release()
        spare = []
        try:
            while True:
                spare.append(os.dup(0))
        except OSError:
            pass
        try:
            spillfs.acquire(read=[buffer])
            sys.exit("granted without a descriptor")
        except OSError as error:
            assert error.errno == errno.EMFILE, error
        assert os.getxattr(sys.argv[1], "user.spillfs.pins") == b"0"
        os.close(spare.pop())
        assert bytes(spillfs.acquire(read=[buffer])[0]) == b"1234"
        """,
        mount / "f",
    )
