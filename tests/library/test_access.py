"""Who gets a view, and what the daemon does with requests that make no sense."""

import contextlib
import errno
import mmap
import os
import pwd
import resource
import sys

import pytest

import spillfs
from tests.library import wire
from tests.library.actors import assert_nothing_held, contents
from tests.support import REPO, eventually, noise, raises_errno, run
from tests.support.files import acting_as, put


@pytest.fixture
def nobody():
    return pwd.getpwnam("nobody")


@pytest.fixture
def shared_mount(make_mount):
    return make_mount("-o", "allow_other")


def succeeds(attempt):
    try:
        with attempt():
            return True
    except PermissionError:
        return False


@pytest.mark.root
def test_a_view_is_allowed_exactly_where_open_is(shared_mount, nobody):
    path = shared_mount / "f"
    put(path, b"secret")
    outcomes = set()
    for owner in (0, 0), (0, nobody.pw_gid), (nobody.pw_uid, 0):
        for mode in 0o666, 0o644, 0o622, 0o660, 0o640, 0o606, 0o600, 0o400, 0o000:
            os.chown(path, *owner)
            path.chmod(mode)
            with acting_as(nobody):
                opens = succeeds(lambda: path.open("rb")), succeeds(lambda: path.open("r+b"))
                reads = succeeds(lambda: spillfs.acquire(read=[path]))
                writes = succeeds(lambda: spillfs.acquire(write=[path]))
            assert (reads, writes) == opens, (owner, oct(mode))
            outcomes.add(opens)
    assert len(outcomes) == 3
    (shared_mount / "closed").mkdir(0o700)
    put(shared_mount / "closed/f", b"secret")
    with acting_as(nobody), pytest.raises(PermissionError):
        contents(shared_mount / "closed/f")


@pytest.mark.root
def test_the_daemon_checks_permission_itself(shared_mount, nobody):
    path = shared_mount / "f"
    put(path, b"secret")
    path.chmod(0o644)
    read, write = (wire.request(wire.ACQUIRE, (path.stat().st_ino, 0, 6, w)) for w in (0, 1))
    with acting_as(nobody):
        connection = wire.Connection(shared_mount)
    with connection:
        assert connection.ask(read) == (errno.EACCES, [])
        with raises_errno(errno.EPERM):  # as if root had copied a file with that attribute
            connection.prove_write(path)
        with acting_as(nobody):
            connection.prove_read(path)
            with pytest.raises(PermissionError):
                connection.prove_write(path)
            assert connection.ask(write) == (errno.EACCES, [])
            _, (descriptor,) = connection.ask(read)
            with pytest.raises(PermissionError):
                mmap.mmap(descriptor, 6)
            with pytest.raises(PermissionError):
                os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
            os.close(descriptor)
        path.chmod(0o600)
        assert connection.ask(read) == (errno.EACCES, [])


def test_a_malformed_request_closes_that_connection_only(mount):
    put(mount / "f", b"mine")
    put(mount / "g", b"theirs")
    inode = (mount / "g").stat().st_ino
    good = wire.request(wire.ACQUIRE, (inode, 0, 1, 0))
    with spillfs.acquire(write=[mount / "f"]) as (view,):
        for message in [
            b"?",
            good[:-1],
            good + b"\0",
            noise(100_000),
            wire.request(99, (inode, 0, 1, 0)),
            wire.request(wire.ACQUIRE),
            wire.request(wire.ACQUIRE, (inode, 0, 1, 2)),
            wire.request(wire.ACQUIRE, (inode, 0, 1, 0), tier=2),
            wire.request(wire.ACQUIRE, *[(inode, 0, 1, 0)] * 1025),
            wire.request(wire.RELEASE, (1, 0, 0, 0)),  # the view of another client
            wire.request(wire.DROP, (inode, 0, 0, 0)),
            wire.request(wire.UNCHARGE, (inode, 0, 4096, 0)),
        ]:
            with wire.Connection(mount) as connection:
                connection.prove_read(mount / "g")
                os.close(connection.ask(good)[1][0])
                assert connection.ask(message) is None
            spillfs.acquire(write=[mount / "g"], timeout=20).release()
        assert bytes(view) == b"mine"
        with pytest.raises(TimeoutError):
            contents(mount / "f", task=2, timeout=0)
    assert "malformed" in mount.log()
    assert_nothing_held(mount)


def test_clients_past_the_limit_are_refused_until_some_leave(capped_mount):
    mount = capped_mount
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2048:
        pytest.skip("needs 2,048 descriptors")
    put(mount / "f", b"x")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        assert {stack.enter_context(wire.Connection(mount)).status for _ in range(1024)} == {0}
        with pytest.raises(OSError, match="too many clients"):
            contents(mount / "f")
    threads = f"/proc/{mount.pid}/task"
    eventually(lambda: len(os.listdir(threads)) < 100, "the clients' threads to end")
    assert contents(mount / "f") == b"x"


@pytest.mark.soak
def test_more_files_than_the_daemon_remembers_proofs_for(mount):
    put(mount / "first", b"1")
    with spillfs.Buffer(mount / "first") as first:
        assert contents(first) == b"1"
        for index in range(4100):
            spillfs.create(mount / str(index), 0)
            spillfs.acquire(read=[mount / str(index)]).release()
        assert contents(first) == b"1"


@pytest.mark.root
def test_a_client_in_another_network_namespace(mount):
    if run("unshare", "--net", "true", check=False).returncode:
        pytest.skip("cannot make a network namespace")
    put(mount / "f", b"hello")
    script = "import sys, spillfs; print(bytes(spillfs.acquire(read=sys.argv[1])[0]).decode())"
    result = run("unshare", "--net", sys.executable, "-c", script, mount / "f", cwd=REPO)
    assert result.stdout == "hello\n"
