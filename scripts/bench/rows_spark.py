"""One Spark shuffle with spark.local.dir on the mount, beside the same on the plain disk."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import Bench, Peer, benchmark, require

ROWS = 2_500_000
BYTES_PER_ROW = 100  # of shuffle files, at the least; each run checks it
SHUFFLE_BYTES = ROWS * BYTES_PER_ROW
JIT_ROUNDS = 2


@contextmanager
def application(local: Path) -> Iterator[Callable[[], float]]:
    """A local directory is fixed at start, so each side is an application that waits its turn."""
    local.mkdir()
    command = [sys.executable, str(Path(__file__).with_name("spark_job.py")), str(local), str(ROWS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:

        def run() -> float:
            assert job.stdin and job.stdout
            print(file=job.stdin, flush=True)
            seconds, size = job.stdout.readline().split()
            assert SHUFFLE_BYTES <= int(size) < 1.2 * SHUFFLE_BYTES, f"shuffled {size} bytes"
            return float(seconds)

        try:
            yield run
        finally:
            job.communicate()  # the JVM shares its output, so this waits for that to end too


@benchmark("spark.resident", "spark.quarter")
def shuffle(bench: Bench) -> None:
    require("java")
    rows = [
        ("spark.resident", "all resident", 4 * SHUFFLE_BYTES, 1.15),
        ("spark.quarter", "quota a quarter of it", SHUFFLE_BYTES // 4, 1.4),
    ]
    rows = [row for row in rows if bench.wants(row[0])]
    with ExitStack() as stack:
        folders = [bench.scratch]
        folders += [stack.enter_context(bench.mount("--host-quota", str(row[2]))) for row in rows]
        sides = [stack.enter_context(application(folder / "local")) for folder in folders]
        for side in sides * JIT_ROUNDS:
            side()
        disk, *mounts = bench.alternate(sides, runs=9, warm_up=False)
    for (name, setting, _, limit), seconds in zip(rows, mounts, strict=True):
        title = f"Spark shuffle of {SHUFFLE_BYTES // 10**6} MB, {setting}"
        bench.record(name, title, seconds, Peer("disk", at_most=limit), disk, note="local[2]")
