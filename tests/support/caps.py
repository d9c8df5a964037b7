"""Caps on memory and processor time, under which a refusal must come."""

import multiprocessing
import os
import resource

from tests.support.data import MIB
from tests.support.files import process_memory
from tests.support.paths import SANITIZED

# A sanitizer runs slowly, and reserves terabytes.
_SLOWDOWN = 10 if SANITIZED else 1


def capped(memory=128 * MIB, seconds=2, kind="as"):
    """The words before a command. `kind="data"` leaves shared mappings and code uncounted."""
    words = ["prlimit", "--core=0", f"--cpu={seconds * _SLOWDOWN}"]
    return words if SANITIZED else [*words, f"--{kind}={memory}"]


def call_capped(function, memory=128 * MIB, seconds=2):
    """Calls it in a child of fork, which may take `memory` more than it inherits."""

    def child():
        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds * _SLOWDOWN}
        if not SANITIZED:
            limits[resource.RLIMIT_DATA] = process_memory(os.getpid(), "VmData") + memory
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0, "it failed or passed a cap: see its stderr"
