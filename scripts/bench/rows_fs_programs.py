"""Unchanged programs that spill four times the host quota."""

import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from harness import Bench, Peer, benchmark, require
from memory_limit import memory_limit
from workloads import MIB, in_memory

QUOTA = 64 * MIB
SIZE = 4 * QUOTA

# Each row is 32 bytes, and the sort needs them all at once.
DUCKDB_SORT = f"""
import duckdb, sys
settings = dict(temp_directory=sys.argv[1], memory_limit="96MB", threads=2)
connection = duckdb.connect(config=settings)
connection.execute("set enable_progress_bar = false")
print(connection.sql('''
    select sum(hash(k, a, b, c)) from (
        select hash(i) k, i a, hash(i + 1) % 1000 b, hash(i + 2) c
        from range({SIZE // 32}) rows(i) order by k offset 1)
''').fetchall())
"""


def run_program(command: list[str], data: BinaryIO) -> tuple[float, int]:
    """Its time, and the checksum of its output."""
    data.seek(0)
    start, checksum = time.perf_counter(), 0
    with subprocess.Popen(command, stdin=data, stdout=subprocess.PIPE) as program:
        while program.stdout and (block := program.stdout.read(MIB)):
            checksum = zlib.crc32(block, checksum)
    if program.returncode:
        raise subprocess.CalledProcessError(program.returncode, command)
    return time.perf_counter() - start, checksum


def compare(
    bench: Bench, name: str, title: str, command: Callable[[Path], list[str]], data: BinaryIO
) -> None:
    """The peer's cgroup has the program's own peak memory, plus the quota for page cache."""
    require("time")
    with bench.mount("--host-quota", str(QUOTA)) as mount:
        peak = bench.scratch / "peak"
        _, expected = run_program(["time", "-f%M", f"-o{peak}", *command(mount)], data)
        with memory_limit(int(peak.read_text()) * 1024 + QUOTA) as limited:

            def run(folder: Path) -> float:
                seconds, checksum = run_program(limited + command(folder), data)
                if checksum != expected:
                    raise RuntimeError(f"the output differs with scratch space in {folder}")
                return seconds

            peers = [Peer("disk, same memory", lambda: run(bench.scratch), at_least=0.9)]
            bench.compare(name, title, lambda: run(mount), peers, warm_up=False)


def text_rows() -> bytes:
    """Lines of 128 bytes: a random key, and words from a small vocabulary."""
    random = np.random.default_rng(3)
    words = random.integers(ord("a"), ord("z") + 1, (4096, 8), dtype=np.uint8).view(np.uint64)
    rows = words.ravel()[random.integers(0, len(words), SIZE // 8, dtype=np.uint16)]
    lines = rows.view(np.uint8).reshape(-1, 128)
    lines[:, :16] = random.integers(ord("0"), ord("9") + 1, (len(lines), 16), dtype=np.uint8)
    lines[:, -1] = ord("\n")
    return bytes(lines.tobytes())


@benchmark("program.sort")
def gnu_sort(bench: Bench) -> None:
    def command(folder: Path) -> list[str]:
        return ["env", "LC_ALL=C", "sort", "--buffer-size=32M", f"--temporary-directory={folder}"]

    with in_memory(text_rows()) as data:
        compare(bench, "program.sort", f"GNU sort of {SIZE // MIB} MiB", command, data)


@benchmark("program.duckdb")
def duckdb_sort(bench: Bench) -> None:
    def command(folder: Path) -> list[str]:
        return [sys.executable, "-c", DUCKDB_SORT, str(folder / "duckdb")]

    with in_memory(b"") as data:
        compare(bench, "program.duckdb", f"DuckDB ORDER BY of {SIZE // MIB} MiB", command, data)
