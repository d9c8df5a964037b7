"""Requests that spillfs does not implement still get an answer, and the mount carries on."""

import fcntl
import select

import pytest

from tests.support import MIB, noise, run
from tests.support.files import assert_holds, libc, opened, put

IOCTLS = {"flags": 0x80086601, "xflags": 0x801C581F, "extents": 0xC020660B}


@pytest.fixture(params=["stream", "view"])
def path(mount, request):
    data = put(mount / "file", noise(MIB), access=request.param)
    yield mount / "file"
    assert_holds(mount / "file", data)


def test_asking_for_a_birth_time_gives_the_other_attributes(path):
    # Plain `stat` does, and so does every Rust program.
    assert f"Size: {MIB}" in run("stat", path, env={"LC_ALL": "C"}).stdout
    assert run("stat", "-c", "%W %s", path).stdout == f"0 {MIB}\n"
    assert path.name in run("ls", "-l", "--time=birth", path.parent).stdout


@pytest.mark.parametrize("name", IOCTLS)
def test_an_ioctl_of_a_local_disk_is_refused(path, name):
    with opened(path) as fd, pytest.raises(OSError):
        fcntl.ioctl(fd, IOCTLS[name], bytes(32))


def test_a_file_polls_as_ready(path):
    with opened(path) as fd:
        assert select.select([fd], [fd], [], 60)[:2] == ([fd], [fd])


def test_syncing_the_filesystem_returns(path):
    with opened(path) as fd:
        assert libc.syncfs(fd) == 0


def test_a_clone_falls_back_to_a_copy(path):
    run("cp", "--reflink=auto", path, path.with_name("copy"))
    assert_holds(path.with_name("copy"), path.read_bytes())
