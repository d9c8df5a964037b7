"""A fixed piece of work that crosses every tier transition, for sweeping faults through."""

import itertools
import os

from tests.support import CHUNK, KIB, SOAK, compressible, noise
from tests.support.files import opened

_OLD = compressible(CHUNK + 200 * KIB, 1)
_NEW = noise(CHUNK + 300 * KIB, 2)


def prepare(promises):
    """The old data, which is synced: one file on disk and one resident."""
    spilled = promises.create("spilled", _OLD)
    resident = promises.create("resident", _NEW[: 300 * KIB])
    promises.sync(resident)
    promises.move(spilled, "disk")
    promises.sync(spilled)
    return spilled, resident


def perform(promises, spilled, resident):
    promises.write(spilled, CHUNK - 100, _NEW[:5000])
    promises.write(resident, len(resident.data), _OLD[:5000])
    promises.sync(resident)
    promises.move(spilled, "disk")
    promises.read(spilled)
    fresh = promises.create("fresh", _NEW)
    os.setxattr(promises.path(fresh), "user.note", b"note")
    promises.move(fresh, "disk")
    promises.truncate(fresh, CHUNK + 1000)
    promises.sync(fresh)
    promises.truncate(fresh, 2 * CHUNK + 1000)
    promises.write(fresh, 0, _OLD[: 256 * KIB])
    promises.punch(spilled, 0, CHUNK)
    promises.sync(spilled)
    promises.move(fresh, "host")
    promises.truncate(fresh, 100)
    promises.rename(fresh, "resident")
    promises.move(spilled, "disk")
    with opened(promises.path(spilled), os.O_RDONLY) as fd:
        os.pread(fd, 100, CHUNK)
    promises.unlink(spilled)
    promises.sync(fresh)


def steps(stride):
    """Which calls to fail: every one in a soak, else the first and then every `stride`th."""
    return itertools.count(1, 1 if SOAK else stride)
