"""Workspaces through the library: any number for each stream, all in the mount's ledger."""

import ctypes
import errno

import pytest

import spillfs
from tests.library.actors import assert_nothing_held, await_waiters, in_background, python
from tests.support import CHUNK, MIB, get_count, noise, raises_errno
from tests.support.files import assert_holds, in_parallel, put


@pytest.fixture
def pool(mount):
    with spillfs.WorkspacePool(mount) as made:
        made.register("scratch")
        yield made


@pytest.mark.concurrent
def test_64_workspaces_on_each_of_8_streams_and_none_left(mount, pool):
    destroyed = []
    pool.register("handle", lambda stream: [stream], destroyed.append, object_bytes=4096)

    def take_all(stream):
        taken = [pool.take("handle", 8192, stream=stream) for _ in range(64)]
        for index, workspace in enumerate(taken):
            ctypes.memset(workspace.address, index, 8192)
        return taken

    for _ in range(2):
        streams = in_parallel(*[lambda stream=stream: take_all(stream) for stream in range(1, 9)])
        assert pool.stats.taken == pool.stats.built == 512
        assert mount.tier("host")["pinned"] == pool.stats.bytes >= 512 * (8192 + 4096)
        for stream, taken in enumerate(streams, 1):
            for index, workspace in enumerate(taken):
                assert workspace.object == [stream]
                assert ctypes.string_at(workspace.address, 8192) == bytes([index]) * 8192
                workspace.give()
    pool.trim(stream=1)
    assert destroyed == [[1]] * 64
    pool.close()
    assert len(destroyed) == 512
    assert mount.tier("host")["pinned"] == 0 and mount.status()["pins"] == []


def test_a_workspace_grows_and_pushes_buffers_out(mount, pool):
    data = put(mount / "f", noise(20 * MIB))
    with pool.take("scratch", 100) as workspace:
        ctypes.memmove(workspace.address, b"kept", 4)
        workspace.grow(16 * MIB)
        assert get_count(mount / "f", "host_bytes") <= 16 * MIB
        with pytest.raises(spillfs.SplitAndRetry, match="ask for less"):
            workspace.grow(1 << 40)
        assert workspace.nbytes >= 16 * MIB and ctypes.string_at(workspace.address, 4) == b"kept"
    with pytest.raises(ValueError, match="given back"):
        workspace.grow(1)
    assert_holds(mount / "f", data)


def test_workspaces_and_views_compete_for_one_budget(mount, pool, actor):
    most = spillfs.budget(mount) // CHUNK * CHUNK
    spillfs.create(mount / "f", most)
    with spillfs.acquire(write=[mount / "f"]), pytest.raises(spillfs.Retry):
        pool.take("scratch", most)
    holder = actor()
    holder.hold(write=[mount / "f"])
    waiter = in_background(pool.take, "scratch", most)
    await_waiters(mount, 1)
    holder.release()
    with waiter.result(), pytest.raises(spillfs.Retry):
        spillfs.acquire(read=[mount / "f"])
    pool.trim()
    spillfs.acquire(read=[mount / "f"]).release()


def test_leaks_are_named_and_freed(mount, pool):
    pool.register("forgotten tau")
    leaked = pool.take("forgotten tau", 4096)
    pool.take("scratch", 4096).give()
    with pytest.warns(RuntimeWarning, match="1 workspace was never given back: forgotten tau"):
        pool.close()
    with pytest.raises(ValueError, match="closed"):
        leaked.grow(1)
    assert_nothing_held(mount)


def test_a_failing_constructor_charges_nothing(mount, pool):
    pool.register("broken", lambda stream: 1 / stream, object_bytes=MIB)
    with pytest.raises(ZeroDivisionError):
        pool.take("broken", MIB)
    with raises_errno(errno.EEXIST):
        pool.register("broken")
    assert mount.tier("host")["pinned"] == 0


def test_a_killed_clients_workspaces_are_uncharged(mount):
    script = """
        pool = spillfs.WorkspacePool()
        pool.register("scratch")
        pool.take("scratch", 8 << 20)
        os.kill(os.getpid(), 9)
    """
    assert python(script, env={"SPILLFS_MOUNT": mount}, check=False).returncode == -9
    assert mount.tier("host")["peak"] >= 8 * MIB
    assert_nothing_held(mount)
