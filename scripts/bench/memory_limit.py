"""Runs a command with its memory, page cache included, held down by a cgroup."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Skip

CGROUPS = Path("/sys/fs/cgroup")


def own_memory_cgroup() -> tuple[Path, str] | None:
    """Our cgroup and the name of its limit, if we may make one inside it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory":
            folder, limit = CGROUPS / "memory" / path[1:], "memory.limit_in_bytes"
        else:
            folder, limit = CGROUPS / path[1:], "memory.max"
            delegated = folder / "cgroup.subtree_control"
            if controllers or not delegated.exists() or "memory" not in delegated.read_text():
                continue
        if os.access(folder, os.W_OK):
            return folder, limit
    return None


@contextmanager
def memory_limit(size: int) -> Iterator[list[str]]:
    """Yields the words to put before the command."""
    if own := own_memory_cgroup():
        parent, limit = own
        group = parent / f"spillfs-bench-{os.getpid()}"  # inside ours, whose limits still apply
        group.mkdir()
        try:
            (group / limit).write_text(str(size))
            yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
        finally:
            group.rmdir()
    elif Path("/run/systemd/system").exists() and (CGROUPS / "cgroup.controllers").exists():
        manager = "--user" if os.geteuid() else "--system"
        limits = [f"--property=MemoryMax={size}", "--property=MemorySwapMax=0"]
        yield ["systemd-run", manager, "--scope", "--quiet", *limits]
    else:
        raise Skip("no memory cgroup can be made; run as root or under systemd")
