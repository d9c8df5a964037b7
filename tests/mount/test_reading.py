"""Reads of spilled data while the host tier has no room to spare."""

import contextlib
import os
import random

import pytest

from tests.support import CHUNK, KIB, MIB, compressible, eventually, get_count, noise, set_attr
from tests.support.faults import Site
from tests.support.files import assert_same, opened, put, spill

# On an older libfuse, the kernel's own read-ahead would choose the requests.
UNCACHED = os.O_RDWR | os.O_DIRECT


def fill_host_tier(mount):
    put(mount / "ballast", noise(mount.tier("host")["quota"], 9))


@pytest.mark.parametrize("content", [noise, compressible])
def test_large_reads_at_any_offset(mount, content):
    data = bytearray(content(3 * CHUNK))
    data[MIB : MIB + 300 * KIB] = bytes(300 * KIB)
    path = mount / "file"
    put(path, data, tier="disk")
    # The last extent is now longer than what counts of it.
    kept = 2 * CHUNK + 700_001
    os.truncate(path, kept)
    os.truncate(path, len(data))
    data[kept:] = bytes(len(data) - kept)
    spill(path)
    fill_host_tier(mount)
    rng = random.Random(1)
    with opened(path, UNCACHED) as fd:
        for _ in range(150):
            unit = rng.choice([1, 4 * KIB, 128 * KIB])
            offset = rng.randrange(len(data)) // unit * unit
            size = rng.randrange(128 * KIB, 500 * KIB) // unit * unit
            assert_same(os.pread(fd, size, offset), data[offset : offset + size], f"at {offset}")
            set_attr(fd, "tier", "disk")


def test_a_read_of_several_frames_is_one_transfer(make_faulty_mount):
    mount, faults = make_faulty_mount()
    data = put(mount / "file", noise(2 * CHUNK), tier="disk")
    fill_host_tier(mount)
    before = faults.calls(Site.DISK_READ)
    with opened(mount / "file", UNCACHED) as fd:
        assert_same(os.pread(fd, 300 * KIB, MIB + 5), data[MIB + 5 :][: 300 * KIB])
    assert faults.calls(Site.DISK_READ) == before + 1
    assert get_count(mount / "file", "host_bytes") == 0


def test_a_scan_in_small_reads_gets_its_next_chunk_just_in_time(mount):
    put(mount / "file", noise(4 * CHUNK), tier="disk")
    with opened(mount / "file", UNCACHED) as fd:
        for _ in range(CHUNK * 3 // 4 // (8 * KIB)):
            os.read(fd, 8 * KIB)
        assert get_count(fd, "host_bytes") == CHUNK
        for _ in range(CHUNK // 5 // (8 * KIB)):
            os.read(fd, 8 * KIB)
        eventually(lambda: get_count(fd, "host_bytes") == 2 * CHUNK, "the next chunk")


@pytest.mark.parametrize("inputs", [5, 6])
def test_a_merge_unspills_each_chunk_once(mount, inputs):
    data = noise(8 * CHUNK)
    paths = [mount / str(number) for number in range(inputs)]
    for path in paths:
        put(path, data, tier="disk")
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(opened(path, UNCACHED)) for path in paths]
        burst, block = CHUNK - 128 * KIB, 64 * KIB
        for start in range(0, len(data), burst):
            for fd in files:
                for at in range(start, min(start + burst, len(data)), block):
                    assert_same(os.read(fd, block), data[at : at + block])
    assert mount.status()["moved"]["disk_to_host"] == pytest.approx(inputs * len(data), rel=0.1)
