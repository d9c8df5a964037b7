"""Reads return the last bytes written, however they were written and wherever they were."""

import errno
import os
import socket

import pytest

from tests.support import CHUNK, GIB, KIB, MIB, get_count, noise, raises_errno, run, set_attr
from tests.support.files import (
    KEEP_SIZE,
    Mapping,
    assert_holds,
    assert_same,
    created,
    fallocate,
    in_parallel,
    opened,
    punch,
    put,
    spill,
    write_at,
)

tiers = pytest.mark.parametrize("tier", ["host", "disk"])


@pytest.mark.parametrize("size", [0, 1, 4095, 128 * KIB + 1, CHUNK - 1, CHUNK, 2 * CHUNK + 1])
def test_every_size_goes_to_disk_and_back(folder, size):
    data = put(folder / "file", noise(size))
    spill(folder / "file")
    assert_holds(folder / "file", data)


@pytest.mark.parametrize("offset", [0, CHUNK - 1, CHUNK, 5 * MIB - 1])
def test_one_byte_written_into_a_spilled_file_changes_one_byte(folder, offset):
    data = bytearray(put(folder / "file", noise(5 * MIB), tier="disk"))
    data[offset] ^= 0xFF
    write_at(folder / "file", offset, data[offset : offset + 1])
    assert_holds(folder / "file", data)
    spill(folder / "file")
    assert_holds(folder / "file", data)


def test_appending_across_spills_is_exact(folder):
    expected = b""
    for seed, size in enumerate([17, CHUNK - 17, 1, 3 * MIB, 17_000]):
        expected += noise(size, seed)
        run("sh", "-c", 'cat >> "$0"', folder / "log", input=noise(size, seed), text=False)
        spill(folder / "log")
    assert_holds(folder / "log", expected)


@pytest.mark.concurrent
def test_concurrent_appends_never_overlap(folder):
    def append(letter):
        with opened(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT) as fd:
            for _ in range(200):
                os.write(fd, letter * 17_000)

    in_parallel(*(lambda letter=letter: append(letter) for letter in (b"a", b"b", b"c")))
    log = (folder / "log").read_bytes()
    records = sorted(log[start : start + 17_000] for start in range(0, len(log), 17_000))
    assert_same(b"".join(records), b"".join(c * 200 * 17_000 for c in (b"a", b"b", b"c")))


@tiers
@pytest.mark.parametrize("keep", [0, 100, CHUNK, CHUNK + 5000])
def test_truncated_bytes_never_come_back(folder, tier, keep):
    path = folder / "file"
    data = put(path, noise(5 * MIB), tier=tier)
    os.truncate(path, keep)
    set_attr(path, "tier", tier)
    os.truncate(path, 6 * MIB)
    expected = data[:keep].ljust(6 * MIB, b"\0")
    assert_holds(path, expected)
    spill(path)
    assert_holds(path, expected)


@tiers
def test_a_write_past_the_end_leaves_zeros_between(folder, tier):
    data = put(folder / "file", noise(5000), tier=tier)
    os.truncate(folder / "file", 100)
    write_at(folder / "file", 3 * MIB, b"end")
    assert_holds(folder / "file", data[:100].ljust(3 * MIB, b"\0") + b"end")


@tiers
@pytest.mark.parametrize(("offset", "size"), [(10, 20), (CHUNK, CHUNK), (MIB, 4 * MIB), (MIB, GIB)])
def test_a_punched_hole_reads_as_zeros(folder, tier, offset, size):
    data = bytearray(put(folder / "file", noise(7 * MIB), tier=tier))
    with opened(folder / "file") as fd:
        punch(fd, offset, size)
    end = min(offset + size, len(data))
    data[offset:end] = bytes(end - offset)
    assert_holds(folder / "file", data)
    spill(folder / "file")
    assert_holds(folder / "file", data)


@tiers
def test_seeking_finds_data_and_holes(folder, tier):
    with created(folder / "file") as fd:
        os.ftruncate(fd, 10 * CHUNK)
        os.pwrite(fd, noise(3 * CHUNK), 2 * CHUNK)
        punch(fd, 3 * CHUNK, CHUNK)
        set_attr(fd, "tier", tier)
        assert os.lseek(fd, 5, os.SEEK_HOLE) == 5
        assert os.lseek(fd, 0, os.SEEK_DATA) == 2 * CHUNK
        assert os.lseek(fd, 2 * CHUNK, os.SEEK_HOLE) == 3 * CHUNK
        assert os.lseek(fd, 3 * CHUNK, os.SEEK_DATA) == 4 * CHUNK
        with raises_errno(errno.ENXIO):
            os.lseek(fd, 5 * CHUNK, os.SEEK_DATA)
        with raises_errno(errno.ENXIO):
            os.lseek(fd, 10 * CHUNK, os.SEEK_HOLE)


def test_fallocate_sets_the_size_and_takes_no_memory(folder):
    with created(folder / "file") as fd:
        fallocate(fd, KEEP_SIZE, 0, 100 * MIB)
        assert os.fstat(fd).st_size == 0
        fallocate(fd, 0, 0, 200 * MIB)
        assert os.fstat(fd).st_size == 200 * MIB
        assert os.pread(fd, 100, 150 * MIB) == bytes(100)
        assert get_count(fd, "host_bytes") == 0


def test_a_terabyte_of_holes_with_islands_copies_exactly(folder):
    islands = {at: noise(70_000, at) for at in (0, 5 * GIB - 100, 700 * GIB, 1024 * GIB - 70_000)}
    with created(folder / "sparse") as fd:
        for offset, data in islands.items():
            os.pwrite(fd, data, offset)
    spill(folder / "sparse")
    run("cp", "--sparse=always", folder / "sparse", folder / "copy")
    with opened(folder / "copy") as fd:
        assert os.fstat(fd).st_size == 1024 * GIB
        assert os.fstat(fd).st_blocks * 512 <= 5 * CHUNK
        for offset, data in islands.items():
            assert_same(os.pread(fd, len(data), offset), data)
        assert os.pread(fd, 100, 700 * GIB - 100) == bytes(100)


def test_blocks_stay_logical_so_archivers_keep_compressed_files(folder):
    data = put(folder / "file", b"compressible " * 400_000, tier="disk")
    assert get_count(folder / "file", "disk_bytes") < len(data) // 10
    assert int(run("du", "-B1", folder / "file").stdout.split()[0]) >= len(data)
    run("sh", "-c", "mkdir out && tar -Sc file | tar -xC out", cwd=folder)
    assert_holds(folder / "out/file", data)


@tiers
@pytest.mark.parametrize("access", ["auto", "stream", "view"])
def test_a_shared_mapping_writes_in_every_tier(folder, tier, access):
    data = bytearray(put(folder / "file", noise(5 * MIB), tier=tier, access=access))
    with Mapping.of(folder / "file") as mapping:
        assert_same(mapping.read(), data)
        mapping.write(CHUNK - 3, b"mapped")
    data[CHUNK - 3 : CHUNK + 3] = b"mapped"
    spill(folder / "file")
    assert_holds(folder / "file", data)


def test_a_stream_mapping_may_be_larger_than_the_quota(folder):
    data = noise(40 * MIB)
    with created(folder / "file") as fd:
        os.ftruncate(fd, len(data))
        with Mapping(fd) as mapping:
            mapping.write(0, data)
    assert_holds(folder / "file", data)


@pytest.mark.parametrize("access", ["auto", "stream", "view"])
def test_a_mapping_and_a_second_handle_see_each_other(folder, access):
    put(folder / "file", bytes(MIB), access=access)
    with Mapping.of(folder / "file") as mapping, opened(folder / "file") as fd:
        mapping.write(0, b"stored")
        assert os.pread(fd, 6, 0) == b"stored"
        os.pwrite(fd, b"written", 8192)
        assert mapping.read(8192, 7) == b"written"
        os.ftruncate(fd, 3 * MIB)
        (folder / "file").unlink()
        mapping.write(6, b"!")
        assert os.pread(fd, 7, 0) == b"stored!"


def test_a_new_mapping_never_shows_cached_older_bytes(folder):
    path = folder / "file"
    put(path, b"a" * 8192, access="stream")
    for access, letter in ("view", b"b"), ("stream", b"c"), ("view", b"d"):
        set_attr(path, "access", "stream")
        with Mapping.of(path, writable=False) as mapping:
            mapping.read()
        set_attr(path, "access", access)
        write_at(path, 0, letter * 8192)
        spill(path)
        set_attr(path, "access", "stream")
        with Mapping.of(path, writable=False) as mapping:
            assert_same(mapping.read(), letter * 8192)


@tiers
def test_sendfile_and_copy_file_range(folder, tier):
    data = put(folder / "file", noise(3 * MIB), tier=tier)
    sender, receiver = socket.socketpair()
    with sender, receiver, opened(folder / "file", os.O_RDONLY) as fd:
        assert os.sendfile(sender.fileno(), fd, CHUNK - 100, 30_000) == 30_000
        assert_same(receiver.recv(30_000, socket.MSG_WAITALL), data[CHUNK - 100 :][:30_000])
        with created(folder / "copy") as copy:
            while os.copy_file_range(fd, copy, MIB + 1):
                pass
    assert_holds(folder / "copy", data)


def test_direct_io_works(folder):
    data = put(folder / "in", noise(3 * MIB), tier="disk")
    run("dd", "if=in", "of=out", "bs=1M", "iflag=direct", "oflag=direct", cwd=folder)
    assert_holds(folder / "out", data)
