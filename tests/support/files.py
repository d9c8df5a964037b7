"""File operations that Python lacks, and the moves that filesystem tests repeat."""

import concurrent.futures
import contextlib
import ctypes
import mmap
import os
import re
from pathlib import Path

from tests.support.data import MIB, noise
from tests.support.mounts import get_attr, get_count, set_attr
from tests.support.waiting import eventually

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x02, 0x10
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
_AT_FDCWD, _MS_SYNC = -100, 4

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def _checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def fallocate(fd, mode, offset, size):
    _checked(libc.fallocate(fd, mode, offset, size))


def punch(fd, offset, size):
    fallocate(fd, PUNCH_HOLE | KEEP_SIZE, offset, size)


def rename2(old, new, flags):
    _checked(libc.renameat2(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), flags))


@contextlib.contextmanager
def opened(path, flags=os.O_RDWR):
    fd = os.open(path, flags, 0o644)
    try:
        yield fd
    finally:
        os.close(fd)


def created(path):
    return opened(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)


def sync(path):
    with opened(path, os.O_RDONLY) as fd:
        os.fsync(fd)


def write_at(path, offset, data):
    with opened(path, os.O_WRONLY) as fd:
        while data:
            written = os.pwrite(fd, data, offset)
            data, offset = data[written:], offset + written


class Mapping:
    """A shared mapping that, unlike Python's mmap, keeps no descriptor open."""

    def __init__(self, fd, size=None, writable=True):
        self.size = size or os.fstat(fd).st_size
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address = _checked(libc.mmap(None, self.size, protection, mmap.MAP_SHARED, fd, 0))

    @classmethod
    def of(cls, path, writable=True):
        """Maps a whole file and closes it."""
        with opened(path, os.O_RDWR if writable else os.O_RDONLY) as fd:
            return cls(fd, writable=writable)

    def read(self, offset=0, size=None):
        return ctypes.string_at(self.address + offset, size or self.size - offset)

    def write(self, offset, data):
        assert offset + len(data) <= self.size
        ctypes.memmove(self.address + offset, data, len(data))

    def flush(self):
        _checked(libc.msync(self.address, self.size, _MS_SYNC))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _checked(libc.munmap(self.address, self.size))


def difference(actual, expected):
    """None if equal. Otherwise one line, where pytest would compare megabytes for minutes."""
    if actual == expected:
        return None
    pairs = enumerate(zip(actual, expected, strict=False))
    at = next((index for index, (a, b) in pairs if a != b), min(len(actual), len(expected)))
    return (
        f"{len(actual)} bytes for {len(expected)}; at {at}, "
        f"{actual[at : at + 8].hex()} for {expected[at : at + 8].hex()}"
    )


def assert_same(actual, expected, what="the data"):
    __tracebackhide__ = True
    if problem := difference(actual, expected):
        raise AssertionError(f"{what}: {problem}")


def assert_holds(path, expected):
    __tracebackhide__ = True
    assert_same(Path(path).read_bytes(), expected, str(path))


def put(path, data, *, tier=None, access=None):
    """Writes a file, optionally moves it and sets how it opens, and returns the data."""
    Path(path).write_bytes(data)
    if access:
        set_attr(path, "access", access)
    if tier:
        set_attr(path, "tier", tier)
    return data


def spill(path):
    """Moves a file to disk, once the views that just ended have let go of it."""
    await_unpinned(path)
    set_attr(path, "tier", "disk")
    assert get_attr(path, "tier") in ("disk", "empty")
    assert get_count(path, "host_bytes") == 0


def await_unpinned(path):
    eventually(lambda: get_count(path, "pins") == 0, f"{path} to be unpinned")


_BALLAST = noise(MIB, seed=-1)


def press(mount, folder=None, size=None):
    """Pushes one and a half quotas of short-lived data through the host tier."""
    ballast = Path(folder or mount) / "ballast"
    with created(ballast) as fd:
        # It outranks other files, so they leave the host tier before it does.
        set_attr(fd, "priority", 1000)
        for _ in range((size or mount.tier("host")["quota"] * 3 // 2) // MIB):
            os.write(fd, _BALLAST)
    ballast.unlink()


def in_parallel(*tasks):
    """Runs each task on a thread of its own, and returns their results."""
    with concurrent.futures.ThreadPoolExecutor(len(tasks)) as pool:
        return [future.result() for future in [pool.submit(task) for task in tasks]]


def space_taken(folder):
    """What the kernel has allocated to the files in a folder."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total


def buffer_bytes(mount):
    """The host tier's charge for file contents alone."""
    host = mount.tier("host")
    return host["used"] - host["staging"] - host["workspaces"]


def assert_ledger_covers_the_kernel(mount):
    """Polls, because a spill may end between the two readings."""
    eventually(
        lambda: space_taken(mount.host_dir / "data") <= buffer_bytes(mount),
        "the ledger to cover what the kernel counts for the host tier",
        timeout=5,
    )


def assert_empty(mount):
    """With every file deleted, both tiers give all their space back."""

    def leaked():
        sync(mount)
        return {
            "host ledger": buffer_bytes(mount),
            "host files": space_taken(mount.host_dir / "data"),
            "disk ledger": mount.tier("disk")["used"],
            # A segment's own extent tree may keep a few blocks.
            "segments": max(0, space_taken(mount.state / "disk") - MIB // 4),
        }

    with contextlib.suppress(AssertionError):
        eventually(lambda: not any(leaked().values()))
    assert not any(leaked().values()), f"space was not given back: {leaked()}"


def process_memory(pid, field):
    """A size from /proc/PID/status, such as RssAnon."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@contextlib.contextmanager
def acting_as(user):
    """Takes on a pwd entry's identity, and none of root's rights."""
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(user.pw_gid)
    os.seteuid(user.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)
