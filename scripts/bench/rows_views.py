"""What a library view of a resident buffer costs, beside an open, mmap and close of it."""

import os
import sys
from functools import partial
from pathlib import Path

from harness import BUILD, ROOT, Bench, Peer, benchmark, call

COUNT = 3000
PEER = "open, mmap and close"

_PYTHON = """
import mmap, os, sys, time
os.environ["SPILLFS_LIBRARY"], sys.path[0], way, path, count = sys.argv[1:]
import spillfs

def view():
    with spillfs.acquire(read=[path]):
        pass

def mapping():
    with open(path, "rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        pass

once = view if way == "path" else mapping
once()
start = time.perf_counter()
for _ in range(int(count)):
    once()
print(time.perf_counter() - start)
"""


def _in_c(access: str, file: Path, way: str) -> float:
    return float(call(BUILD / "bench/views", way, access, file, COUNT)) / COUNT


def _in_python(file: Path, way: str) -> float:
    places = BUILD / "lib/libspillfs.so", ROOT / "fs/python"
    return float(call(sys.executable, "-c", _PYTHON, *places, way, file, COUNT)) / COUNT


@benchmark("views.read", "views.write", "views.buffer", "views.python")
def resident_views(bench: Bench) -> None:
    with bench.mount("--host-quota", "256M") as mount:
        file = mount / "resident"
        file.write_bytes(os.urandom(16 << 20))
        for name, title, run, way in [
            ("read", "Acquire and release a read view", partial(_in_c, "read", file), "path"),
            ("write", "Acquire and release a write view", partial(_in_c, "write", file), "path"),
            ("buffer", "A read view of an open buffer", partial(_in_c, "read", file), "buffer"),
            ("python", "A read view from Python", partial(_in_python, file), "path"),
        ]:
            peer = Peer(PEER, partial(run, "mmap"), at_most=2)
            bench.compare(
                f"views.{name}",
                title,
                partial(run, way),
                [peer],
                unit="us",
                note="16 MiB, resident",
            )
