"""Past a stated limit, a quick refusal. Below it, a small descriptor table is enough."""

import contextlib
import errno
import os

import pytest

from tests.support import MIB, SOAK, get_attr, noise, raises_errno, run
from tests.support.files import (
    Mapping,
    assert_empty,
    assert_holds,
    created,
    fallocate,
    opened,
    press,
    process_memory,
    punch,
    put,
    spill,
)
from tests.support.paths import SANITIZED

LARGEST_FILE = 1 << 50
FEW_DESCRIPTORS = ["prlimit", "--nofile=1024:1024"]


@pytest.fixture
def capped(make_mount):
    """A daemon with 20 s of processor time, whose own memory must stay small."""
    mount = make_mount(launcher=["prlimit", "--cpu=20"], host_quota="16M")
    yield mount
    assert SANITIZED or process_memory(mount.pid, "VmHWM") < 64 * MIB


def test_the_largest_file(capped):
    with created(capped / "file") as fd:
        os.pwrite(fd, b"last", LARGEST_FILE - 4)
        for beyond in (
            lambda: os.pwrite(fd, b"x", LARGEST_FILE),
            lambda: os.pwrite(fd, b"x", 2**63 - 2),
            lambda: os.ftruncate(fd, LARGEST_FILE + 1),
            lambda: fallocate(fd, 0, LARGEST_FILE, 1),
        ):
            with raises_errno(errno.EFBIG):
                beyond()
        punch(fd, 0, LARGEST_FILE - 4 * MIB)
        assert os.lseek(fd, 0, os.SEEK_DATA) == LARGEST_FILE - 2 * MIB
    spill(capped / "file")
    with opened(capped.remount() / "file") as fd:
        assert os.pread(fd, 10, LARGEST_FILE - 4) == b"last"


def test_the_longest_name(capped):
    for use in os.mkdir, os.stat, lambda path: put(path, b""):
        with raises_errno(errno.ENAMETOOLONG):
            use(capped / ("n" * 256))
    assert os.statvfs(capped).f_namemax == 255


@pytest.mark.parametrize(("digits", "most"), [(1, 1024), (200, 298)])
def test_a_file_takes_no_more_attributes_than_can_be_listed(capped, digits, most):
    path = capped / "file"
    path.touch()
    with raises_errno(errno.ENOSPC, errno.E2BIG):
        for count in range(2000):
            os.setxattr(path, f"user.{count:0{digits}}", b"v")
    assert sum("spillfs" not in name for name in os.listxattr(path)) == count == most


@pytest.mark.soak
def test_the_most_links(capped):
    (capped / "1").touch()
    with raises_errno(errno.EMLINK):
        for number in range(2, 66_000):
            os.link(capped / "1", capped / str(number))
    assert (capped / "1").stat().st_nlink == 65_000


def test_nesting_deeper_than_any_path(capped):
    fd = os.open(capped, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("deep", dir_fd=fd)
        fd, parent = os.open("deep", os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    file = os.open("file", os.O_RDWR | os.O_CREAT, dir_fd=fd)
    os.write(file, b"data")
    capped.status()
    os.listdir(capped / ".spillfs/tiers/host")
    os.close(file)
    os.close(fd)
    capped.remount()
    assert (
        run(
            "find",
            capped,
            "-type",
            "f",
            "-execdir",
            "cat",
            "{}",
            "+",
            env={"PATH": "/usr/bin:/bin"},
        ).stdout
        == "data"
    )
    run("rm", "-r", capped / "deep")
    assert_empty(capped)


@pytest.mark.parametrize("access", ["stream", "view"])
def test_hundreds_of_open_and_mapped_files_with_few_descriptors(make_mount, access):
    mount = make_mount(launcher=FEW_DESCRIPTORS)
    paths = [mount / str(number) for number in range(1600)]
    for number, path in enumerate(paths):
        put(path, noise(5000, number), access=access)
    with contextlib.ExitStack() as held:
        handles = [held.enter_context(opened(path)) for path in paths[:800]]
        mappings = [held.enter_context(Mapping.of(path)) for path in paths[800:]]
        press(mount)
        for fd, mapping in zip(handles, mappings, strict=True):
            os.pwrite(fd, b"new", 0)
            mapping.write(0, b"new")
    press(mount)
    for number, path in enumerate(paths):
        assert_holds(path, b"new" + noise(5000, number)[3:])


def test_many_resident_files_with_few_descriptors(make_mount):
    count = 100_000 if SOAK else 5000
    mount = make_mount(launcher=FEW_DESCRIPTORS, host_quota="1G")
    for number in range(count):
        put(mount / str(number), b"%d" % number)
    mount.kill()
    mount.start()
    for number in range(0, count, 3):
        assert get_attr(mount / str(number), "tier") == "host"
        assert_holds(mount / str(number), b"%d" % number)
