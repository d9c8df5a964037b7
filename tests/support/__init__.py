"""What every test area shares: paths, the command runner, mounts and test data."""

from tests.support.commands import assert_refused, run, spillfs_cli
from tests.support.data import CHUNK, GIB, KIB, MIB, compressible, noise
from tests.support.mounts import Mount, get_attr, get_count, set_attr
from tests.support.paths import BUILD, LIBRARY, REPO, SHARED_DATA, SOAK, SPILLFS
from tests.support.waiting import eventually, raises_errno

__all__ = [
    "BUILD",
    "CHUNK",
    "GIB",
    "KIB",
    "LIBRARY",
    "MIB",
    "REPO",
    "SHARED_DATA",
    "SOAK",
    "SPILLFS",
    "Mount",
    "assert_refused",
    "compressible",
    "eventually",
    "get_attr",
    "get_count",
    "noise",
    "raises_errno",
    "run",
    "set_attr",
    "spillfs_cli",
]
