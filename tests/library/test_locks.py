"""Readers share, a writer excludes, and tasks that block each other are told to give way."""

import errno
import os
import signal
import threading

import pytest

import spillfs
from tests.library.actors import assert_nothing_held, await_waiters, contents, in_background
from tests.support import CHUNK, MIB, eventually, get_count, raises_errno, set_attr
from tests.support.caps import call_capped
from tests.support.files import in_parallel, put

pytestmark = pytest.mark.concurrent


def make(mount, size, *names):
    for name in names:
        spillfs.create(mount / name, size)
    return [mount / name for name in names]


def share(mount, parts):
    """A size of which `parts` buffers fit together, and one more does not."""
    size = spillfs.budget(mount) // parts // CHUNK * CHUNK
    assert size * (parts + 1) > spillfs.budget(mount)
    return size


def test_readers_share_and_a_writer_excludes(mount, actor):
    (path,) = make(mount, 100, "f")
    other = actor()
    other.hold(read=[path])
    spillfs.acquire(read=[path], timeout=0).release()
    with pytest.raises(TimeoutError, match="another task has a view"):
        spillfs.acquire(write=[path], timeout=0.05)
    other.release()
    other.hold(write=[(path, 10, 10)], store=b"0123456789")
    spillfs.acquire(write=[(path, 0, 10), (path, 20, 80)], timeout=0).release()
    with pytest.raises(TimeoutError):
        spillfs.acquire(read=[(path, 19, 1)], timeout=0)
    waiter = in_background(contents, (path, 10, 10))
    await_waiters(mount, 1)
    other.release()
    assert waiter.result() == b"0123456789"


def test_threads_are_tasks_unless_they_share_a_number(mount):
    (path,) = make(mount, 100, "f")
    with spillfs.acquire(write=[path]), spillfs.acquire(write=[path], read=[path], timeout=0):
        assert isinstance(in_background(contents, path, timeout=0).exception(), TimeoutError)
    views = spillfs.acquire(write=[path], task=7)
    assert in_background(contents, path, timeout=0, task=7).result() == bytes(100)
    in_background(views.release).result()
    assert_nothing_held(mount)


def test_a_waiting_request_holds_none_of_its_buffers(mount, actor):
    free, taken = make(mount, MIB, "free", "taken")
    holder, waiter = actor(), actor()
    holder.hold(write=[taken])
    waiter.ask(write=[free, taken])
    await_waiters(mount, 1)
    assert get_count(free, "pins") == 0
    spillfs.acquire(write=[free], timeout=0).release()
    holder.release()
    assert waiter.answer() is None


@pytest.mark.parametrize("low_asks_first", [False, True])
@pytest.mark.parametrize("contested", ["locks", "room"])
def test_when_every_holder_waits_the_lowest_gets_retry(mount, actor, contested, low_asks_first):
    a, b, c, d = make(mount, share(mount, 2), *"abcd")
    low, high = actor(), actor()
    low.hold(write=[a])
    high.hold(write=[b])
    asks = [(low, b, -1), (high, a, 5)] if contested == "locks" else [(low, c, -1), (high, d, 5)]
    first, second = asks if low_asks_first else asks[::-1]
    first[0].ask(write=[first[1]], priority=first[2])
    await_waiters(mount, 1)
    second[0].ask(write=[second[1]], priority=second[2])
    assert isinstance(low.answer(), spillfs.Retry)
    await_waiters(mount, 1)
    assert not high.has_answered()
    low.release()
    assert high.answer() is None


def test_two_readers_that_both_upgrade(mount, actor):
    (path,) = make(mount, 100, "f")
    older, newer = actor(), actor()
    older.hold(read=[path])
    newer.hold(read=[path])
    older.ask(write=[path])
    await_waiters(mount, 1)
    newer.ask(write=[path])
    assert isinstance(newer.answer(), spillfs.Retry)
    newer.release()
    assert older.answer() is None


@pytest.mark.parametrize("tenant", [False, True])
def test_an_idle_bystander_does_not_hide_a_deadlock(mount, actor, tenant):
    folder = mount / "job"
    folder.mkdir()
    if tenant:
        set_attr(folder, "host_quota", "12M")
    held, wanted = make(folder, (spillfs.budget(folder) // CHUNK - 1) * CHUNK, "held", "wanted")
    actor().hold(read=make(mount, 10, "small"))
    with spillfs.acquire(write=[held]), pytest.raises(spillfs.Retry):
        spillfs.acquire(write=[wanted])


def test_a_caller_that_holds_nothing_waits_until_its_timeout(mount, actor):
    a, b = make(mount, share(mount, 1), "a", "b")
    holder = actor()
    holder.hold(write=[a])
    with pytest.raises(TimeoutError, match="fill the tier"):
        spillfs.acquire(write=[b], timeout=0.3)
    waiter = in_background(spillfs.acquire, write=[b])
    await_waiters(mount, 1)
    holder.release()
    waiter.result().release()


def test_the_default_timeout_is_the_mounts_wait(make_mount, actor):
    (path,) = make(make_mount("--wait", "300ms"), 1, "f")
    actor().hold(write=[path])
    with pytest.raises(TimeoutError):
        spillfs.acquire(read=[path])


def test_what_cannot_fit_is_split_at_once_even_behind_a_lock(capped_mount, actor):
    mount = capped_mount
    a, b, c = make(mount, share(mount, 2), *"abc")
    (huge,) = make(mount, 1 << 40, "huge")
    actor().hold(write=[(a, 0, 1)])

    def ask_for_too_much():
        for ranges in [huge], [a, b, c], [(b, 0, 1)] * 1025:
            with pytest.raises(spillfs.SplitAndRetry, match="ask for less"):
                spillfs.acquire(read=ranges, timeout=3600)

    call_capped(ask_for_too_much)
    spillfs.acquire(read=[b] * 5 + [(b, 1, 1)], timeout=0).release()


def test_a_directory_quota_bounds_its_views(mount):
    (mount / "job").mkdir()
    set_attr(mount / "job", "host_quota", "8M")
    assert 0 < spillfs.budget(mount / "job") <= 8 * MIB
    with pytest.raises(spillfs.SplitAndRetry):
        spillfs.acquire(write=make(mount / "job", 4 * MIB, *"abc"), timeout=3600)


@pytest.mark.parametrize("in_steps", [False, True])
def test_with_retry_halves_until_the_work_fits(mount, in_steps):
    count = 3 * spillfs.budget(mount) // CHUNK
    source, target = make(mount, count * CHUNK, "source", "target")
    done = []

    def work(first, items):
        part = first * CHUNK, items * CHUNK
        with spillfs.acquire(read=[(source, *part)], write=[] if in_steps else [(target, *part)]):
            spillfs.acquire(write=[(target, *part)]).release()
        done.extend(range(first, first + items))

    spillfs.with_retry(count, work)
    assert done == list(range(count))


def test_with_retry_gives_up_when_nothing_can_help(mount):
    a, b = make(mount, share(mount, 1), "a", "b")
    with pytest.raises(spillfs.SplitAndRetry):
        spillfs.with_retry(8, lambda *_: spillfs.acquire(read=[a, b]))
    with spillfs.acquire(read=[a]), pytest.raises(spillfs.Retry):
        spillfs.with_retry(2, lambda *_: spillfs.acquire(read=[b]))
    with pytest.raises(ZeroDivisionError):
        spillfs.with_retry(2, lambda first, _: 1 / first)


def test_overlapping_readers_do_not_starve_a_writer(mount):
    (path,) = make(mount, 100, "f")
    stop = threading.Event()

    def reader():
        while not stop.is_set():
            with spillfs.acquire(read=[path]):
                stop.wait(0.01)

    def writer():
        try:
            eventually(lambda: get_count(path, "pins") >= 4, "the readers")
            spillfs.acquire(write=[path], timeout=20).release()
        finally:
            stop.set()

    in_parallel(writer, *[reader] * 8)


def test_an_open_file_excludes_a_view_if_either_can_write(mount):
    path = mount / "f"
    put(path, b"old", access="stream")
    with path.open("rb"):
        assert contents(path) == b"old"
        with pytest.raises(TimeoutError, match="open or mapped"):
            spillfs.acquire(write=[path], timeout=0)
    with path.open("ab", buffering=0) as file:
        reader = in_background(contents, path)
        await_waiters(mount, 1)
        file.write(b" and new")
    assert reader.result() == b"old and new"
    with spillfs.acquire(write=[path]) as (view,):
        reader = in_background(path.read_bytes)
        await_waiters(mount, 1)
        memoryview(view)[:3] = b"OLD"
    assert reader.result() == b"OLD and new"


def test_a_signal_ends_a_wait(mount, actor):
    (path,) = make(mount, 1, "f")
    actor().hold(write=[path])

    def interrupt():
        await_waiters(mount, 1)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        in_background(interrupt)
        spillfs.acquire(read=[path], timeout=float("inf"))
    signal.signal(signal.SIGINT, previous)
    assert mount.status()["waiters"] == 0


def test_one_process_can_hold_only_so_many_views(capped_mount):
    (path,) = make(capped_mount, 1, "file")

    def hold_too_many():
        with spillfs.Buffer(path) as buffer:
            held = [spillfs.acquire(read=[(buffer, 0, 0)] * 1024) for _ in range(16)]
            with raises_errno(errno.EMFILE) as caught:
                spillfs.acquire(read=[buffer])
            assert "16384 views" in str(caught.value)
            for views in held:
                views.release()
            assert contents(buffer) == b"\0"

    call_capped(hold_too_many)


def test_one_process_can_await_only_so_many_requests(capped_mount, actor):
    free, taken = make(capped_mount, 1, "free", "taken")
    holder = actor()
    holder.hold(write=[taken])

    def await_too_many():
        threading.stack_size(MIB)
        with spillfs.Buffer(taken) as buffer:
            waiters = [in_background(contents, buffer, timeout=60) for _ in range(256)]
            await_waiters(capped_mount, 256)
            with raises_errno(errno.EUSERS):
                spillfs.acquire(read=[buffer])
            assert contents(free) == b"\0"
            holder.release()
            assert {waiter.result() for waiter in waiters} == {b"\0"}

    call_capped(await_too_many, memory=384 * MIB)
