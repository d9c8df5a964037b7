"""Real programs, with data several times the quota."""

import concurrent.futures
import multiprocessing
import sqlite3

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from tests.support import MIB, noise, run
from tests.support.files import assert_holds, spill


@pytest.fixture
def mount(make_mount):
    mount = make_mount(host_quota="16M")
    yield mount
    assert mount.tier("disk")["peak"] > 16 * MIB, "the program never spilled"


def test_gnu_sort(mount):
    lines = noise(24 * MIB).hex("\n", 32).encode().splitlines(keepends=True)
    lines[-1] += b"\n"
    (mount / "in").write_bytes(b"".join(lines))
    run("sort", "-S", "4M", "-T", mount, "-o", mount / "out", mount / "in", env={"LC_ALL": "C"})
    assert_holds(mount / "out", b"".join(sorted(lines)))


def test_duckdb_sorts_beyond_its_memory(mount):
    rows = 3_000_000
    settings = {"temp_directory": str(mount / "duck"), "memory_limit": "64MB", "threads": 2}
    with duckdb.connect(config=settings) as database:
        result = database.sql(
            f"select hash(i) h, hash(i, 1) a, hash(i, 2) b, i from range({rows}) t(i) order by h"
        ).fetchnumpy()
    with duckdb.connect() as database:
        plain = database.sql(f"select hash(i) h, hash(i, 2) b from range({rows}) t(i)").fetchnumpy()
    order = np.argsort(plain["h"])
    assert np.array_equal(result["i"], order)
    assert np.array_equal(result["b"], plain["b"][order])


def _insert_rows(path, first):
    database = sqlite3.connect(path, timeout=120)
    for batch in range(first, first + 500, 50):
        with database:
            rows = ((key, noise(50_000, key)) for key in range(batch, batch + 50))
            database.executemany("insert into blobs values (?, ?)", rows)
    database.close()


def test_sqlite_in_wal_mode_from_two_processes(mount):
    path = mount / "database"
    run("sqlite3", path, "pragma journal_mode=wal; create table blobs(key integer primary key, v)")
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        list(pool.map(_insert_rows, [path, path], [0, 500]))
    database = sqlite3.connect(path)
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    rows = database.execute("select key, v from blobs")
    assert [key for key, value in rows if value == noise(50_000, key)] == list(range(1000))
    database.close()


def test_numpy_memmap(mount):
    expected = np.random.default_rng(1).random((2048, 4096))
    mapped = np.lib.format.open_memmap(mount / "a.npy", "w+", expected.dtype, expected.shape)
    mapped[:] = expected
    mapped.flush()
    mapped[::7] *= 2
    expected[::7] *= 2
    del mapped
    spill(mount / "a.npy")
    assert np.array_equal(np.load(mount / "a.npy", mmap_mode="r"), expected)


def test_pyarrow_resizes_a_mapped_file(mount):
    data = noise(48 * MIB)
    with pa.create_memory_map(str(mount / "file"), MIB) as mapped:
        mapped.write(data[:MIB])
        mapped.resize(len(data))
        mapped.write(data[MIB:])
    assert_holds(mount / "file", data)


@pytest.mark.concurrent
@pytest.mark.parametrize(
    "job",
    [
        "--rw=write --bs=1M --ioengine=psync",
        "--rw=randwrite --bsrange=64k-1M --ioengine=psync --fsync=32",
        "--rw=randwrite --bs=512k --ioengine=libaio --iodepth=8 --direct=1",
        "--rw=randwrite --bs=512k --ioengine=mmap",
    ],
    ids=["sequential", "random", "asynchronous", "mapped"],
)
def test_fio_verifies(mount, job):
    common = "--name=job --size=32M --numjobs=2 --verify=crc32c --verify_fatal=1"
    run("fio", f"--directory={mount}", *common.split(), *job.split(), cwd=mount.scratch)
