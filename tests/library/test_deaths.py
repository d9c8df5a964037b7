"""Clients and daemons die, and processes fork."""

import errno
import os
import signal

import pytest

import spillfs
from tests.library.actors import assert_nothing_held, await_waiters, contents, in_background, python
from tests.support import MIB, noise, raises_errno
from tests.support.files import assert_holds, assert_same, press, put, spill


def test_a_killed_clients_views_and_waits_end(mount, actor):
    put(mount / "f", bytes(MIB))
    holder, waiter = actor(), actor()
    holder.hold(write=[mount / "f"], store=b"last words")
    waiter.ask(write=[mount / "f"])
    await_waiters(mount, 1)
    waiter.kill()
    await_waiters(mount, 0)
    holder.kill()
    assert contents((mount / "f", 0, 10)) == b"last words"
    assert_nothing_held(mount)
    spill(mount / "f")
    assert_holds(mount / "f", b"last words".ljust(MIB, b"\0"))


def test_a_stopped_client_delays_nobody_else(mount, actor):
    put(mount / "f", b"x")
    sleeper = actor()
    with spillfs.acquire(write=[mount / "f"]):
        sleeper.ask(read=[mount / "f"] * 600)
        await_waiters(mount, 1)
        os.kill(sleeper.process.pid, signal.SIGSTOP)
    assert contents(mount / "f") == b"x"
    os.kill(sleeper.process.pid, signal.SIGCONT)
    assert sleeper.answer() is None


def test_a_dead_daemons_client_gets_errors_and_keeps_its_mapping(mount):
    data = put(mount / "f", noise(3 * MIB))
    buffer = spillfs.Buffer(mount / "f", write=True)
    views = spillfs.acquire(write=[buffer])
    waiter = in_background(contents, buffer)
    await_waiters(mount, 1)
    mount.kill()
    assert waiter.exception().errno == errno.ENOTCONN
    for target in buffer, mount / "f":
        with raises_errno(errno.ENOTCONN):
            spillfs.acquire(read=[target])
    buffer.close()
    assert_same(bytes(views[0]), data)
    memoryview(views[0])[:3] = b"one"

    mount.start()
    press(mount)
    memoryview(views[0])[3:6] = b"two"
    assert_same(bytes(views[0]), b"onetwo" + data[6:])
    views.release()
    spill(mount / "f")
    assert_same(contents(mount / "f"), b"onetwo" + data[6:])


def test_a_child_of_fork_has_its_own_views_and_none_of_its_parents(mount):
    put(mount / "a", b"a")
    put(mount / "b", b"b")
    python(
        """
        a, b = (spillfs.Buffer(path, write=True) for path in sys.argv[1:])
        (held,) = spillfs.acquire(write=[a])
        if not (child := os.fork()):
            assert held.released
            held.release()
            with spillfs.acquire(write=[b]) as (view,):
                memoryview(view)[:] = b"B"
            try:
                spillfs.acquire(read=[a], timeout=0)
            except TimeoutError:
                sys.exit(0)
            sys.exit("the parent's lock is gone")
        assert os.waitpid(child, 0)[1] == 0
        assert bytes(held) == b"a" and bytes(spillfs.acquire(read=[b])[0]) == b"B"
        """,
        mount / "a",
        mount / "b",
    )


def test_a_surviving_child_keeps_neither_lock_nor_pin(mount):
    put(mount / "f", b"x")
    keep, done = os.pipe()
    python(
        """
        views = spillfs.acquire(write=[sys.argv[1]])
        if not os.fork():
            os.close(1), os.close(2), os.read(0, 1)
        os._exit(0)
        """,
        mount / "f",
        stdin=keep,
    )
    spillfs.acquire(write=[mount / "f"], timeout=20).release()
    assert_nothing_held(mount)
    os.close(keep), os.close(done)


def test_an_array_that_a_child_inherits_keeps_its_bytes(mount):
    put(mount / "f", b"\7" * MIB)
    python(
        """
        from tests.support.files import press
        wait, go = os.pipe()
        with spillfs.acquire(read=[sys.argv[1] + "/f"]) as (view,):
            array = memoryview(view)
            if not (child := os.fork()):
                os.read(wait, 1)
                os._exit(array != b"\\7" * len(array))
        press(None, sys.argv[1], 48 << 20)
        os.write(go, b".")
        assert os.waitpid(child, 0)[1] == 0
        """,
        mount,
    )
    assert_nothing_held(mount)


@pytest.mark.concurrent
def test_fork_while_other_threads_are_busy(mount):
    put(mount / "f", b"x")
    python(
        """
        import threading
        from tests.library.actors import contents
        stop = threading.Event()
        def churn():
            while not stop.is_set():
                spillfs.acquire(read=[sys.argv[1]]).release()
        for _ in range(3):
            threading.Thread(target=churn).start()
        statuses = []
        for _ in range(30):
            if not (child := os.fork()):
                os._exit(contents(sys.argv[1]) != b"x")
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        assert not any(statuses)
        """,
        mount / "f",
    )
    assert_nothing_held(mount)
