"""Random operations, each done to a folder on the mount and to a plain one."""

import collections
import contextlib
import errno
import json
import os
import random
import time

import spillfs
from tests.reliability.promises import is_mixture
from tests.support import CHUNK, MIB, compressible, get_attr, noise, run, set_attr, spillfs_cli
from tests.support.files import (
    RENAME_EXCHANGE,
    Mapping,
    assert_same,
    fallocate,
    opened,
    punch,
    rename2,
    sync,
    write_at,
)

NAMES = "abcde"
LARGEST = 5 * MIB
POOL = noise(3 * MIB) + compressible(3 * MIB) + bytes(3 * MIB)
# Unaligned, so that neighbours change the same chunks at the same time.
STRIPE = MIB + 4321
# Seconds. What cannot fit must be refused, and not left to wait for a timeout.
PATIENCE = 25

WEIGHTS = {
    "write": 8,
    "append": 3,
    "read": 6,
    "truncate": 3,
    "punch": 2,
    "allocate": 1,
    "map": 3,
    "view": 3,
    "rename": 1,
    "exchange": 1,
    "link": 1,
    "unlink": 1,
    "copy": 1,
    "snapshot": 0.4,
    "sync": 1,
    "move": 4,
    "tune": 2,
    "stripe": 3,
    "disturb": 2,
    "quota": 0.5,
}
# With the disk full, a mapping's store has no way to be refused, and a dump is given up.
TIGHT_WEIGHTS = WEIGHTS | {"map": 0, "snapshot": 0, "disk_quota": 3}


def disk_usage(mount, folder):
    """The disk tier's quota, used and peak for the mount, or for a folder that has a quota."""
    status = json.loads((mount / ".spillfs/status").read_bytes())
    if folder == mount:
        return status["tiers"]["disk"]
    (tenant,) = [each for each in status["tenants"] if each["path"].strip("/") == folder.name]
    return tenant["tiers"]["disk"]


def make_readable(path):
    """An open that must be a view needs room. Any other read works on a full disk."""
    if get_attr(path, "access") == "view":
        set_attr(path, "access", "auto")


class Actor:
    """Owns the folder named by its number, and one stripe of the file that all actors share."""

    def __init__(self, mount, plain, number, seed):
        self.mount, self.plain, self.number = mount, plain, number
        self.folders = (mount / str(number), plain / str(number))
        self.rng = random.Random(seed)
        self.history = []

    def act(self, count, tight):
        """Counts the refusals by errno. With `tight`, disk quotas change and fill."""
        refused = collections.Counter()
        weights = TIGHT_WEIGHTS if tight else WEIGHTS
        allowed = [errno.ENOSPC, errno.EBUSY] + [errno.EDQUOT] * tight
        for name in self.rng.choices(list(weights), list(weights.values()), k=count):
            real, model = self.pick()
            self.history.append(f"{name} {real.name}")
            started = time.monotonic()
            try:
                getattr(self, name)(real, model)
            except Exception as error:
                # Views compete for the pin budget. A refusal must change nothing.
                if getattr(error, "errno", None) not in allowed or (
                    name == "read" and get_attr(real, "access") != "view"
                ):
                    raise AssertionError(f"actor {self.number}: {self.history[-12:]}") from error
                refused[error.errno] += 1
            assert time.monotonic() - started < PATIENCE, f"{self.history[-1]} waited in vain"
        return refused

    def pick(self):
        name = self.rng.choice(NAMES)
        paths = [folder / name for folder in self.folders]
        for path in paths:
            if not path.exists():
                path.touch()
        return paths

    def place(self, limit=LARGEST):
        near_boundary = self.rng.randrange(3) * CHUNK + self.rng.choice([0, 0, -1, 1, -4096, 4096])
        return self.rng.choice([near_boundary, self.rng.randrange(LARGEST)]) % (limit + 1)

    def bytes(self, limit):
        size = min(limit, self.rng.choice([1, 100, 4096, 17_000, 128 * 1024, MIB, CHUNK, 3 * MIB]))
        start = self.rng.randrange(len(POOL) - size)
        return POOL[start : start + size]

    def write(self, real, model):
        offset = self.place()
        data = self.bytes(LARGEST - offset)
        with opened(real, os.O_WRONLY) as fd:
            write_at(model, offset, data[: os.pwrite(fd, data, offset)])

    def append(self, real, model):
        size = model.stat().st_size
        data = self.bytes(LARGEST - size)
        with opened(real, os.O_WRONLY | os.O_APPEND) as fd:
            write_at(model, size, data[: os.write(fd, data)])

    def read(self, real, model):
        offset, size = self.place(), len(self.bytes(LARGEST))
        with opened(real, os.O_RDONLY) as fd, opened(model) as expected:
            assert os.fstat(fd).st_size == os.fstat(expected).st_size
            assert_same(os.pread(fd, size, offset), os.pread(expected, size, offset))

    def truncate(self, real, model):
        size = self.place()
        for path in real, model:
            os.truncate(path, size)

    def punch(self, real, model):
        offset, size = self.place(), self.place() or CHUNK
        before = model.read_bytes()
        with opened(model) as fd:
            punch(fd, offset, size)
        try:
            with opened(real) as fd:
                punch(fd, offset, size)
        except OSError:
            # Zeroing the ends of the range takes room, so a refusal may come partway.
            make_readable(real)
            found = real.read_bytes()
            assert is_mixture(found, before, model.read_bytes())
            write_at(model, 0, found)
            raise

    def allocate(self, real, model):
        size = self.place() or 1
        for path in real, model:
            with opened(path) as fd:
                fallocate(fd, 0, 0, size)

    def map(self, real, model):
        size = model.stat().st_size
        if size == 0:
            return
        with Mapping.of(real) as mapping:
            for _ in range(2):
                offset = self.place(size - 1)
                data = self.bytes(size - offset)
                mapping.write(offset, data)
                write_at(model, offset, data)
                self.rng.choice([self.read, self.sync, self.disturb])(real, model)
            assert_same(mapping.read(), model.read_bytes())

    def view(self, real, model):
        size = model.stat().st_size
        if size == 0:
            return
        writable = self.rng.random() < 0.7
        with spillfs.acquire(**{"write" if writable else "read": [real]}, timeout=60) as views:
            assert_same(bytes(memoryview(views[0])), model.read_bytes())
            if writable:
                offset = self.place(size - 1)
                data = self.bytes(size - offset)
                memoryview(views[0])[offset : offset + len(data)] = data
                write_at(model, offset, data)

    def rename(self, real, model):
        for source, target in zip((real, model), self.pick(), strict=True):
            source.rename(target)

    def exchange(self, real, model):
        for source, target in zip((real, model), self.pick(), strict=True):
            rename2(source, target, RENAME_EXCHANGE)

    def link(self, real, model):
        for source, target in zip((real, model), self.pick(), strict=True):
            if source != target:
                target.unlink()
                os.link(source, target)

    def unlink(self, real, model):
        real.unlink()
        model.unlink()

    def copy(self, real, model):
        """copy_file_range, which shares the extents of spilled chunks."""
        target, expected = self.pick()
        offset = self.rng.choice([0, 0, CHUNK, self.place()])
        if not expected.samefile(model):
            set_attr(target, "access", "stream")
            with opened(real, os.O_RDONLY) as source, opened(target) as sink:
                count = os.copy_file_range(source, sink, LARGEST - offset, 0, offset)
            write_at(expected, offset, model.read_bytes()[:count])

    def snapshot(self, real, model):
        """A task reads the file and then changes it. Its dump has the file as it was."""
        before = model.read_bytes()
        if len(before) < 7:
            return
        set_attr(real, "access", "stream")
        out = self.mount / f"dump-{self.number}"
        task = 'cat "$0" >/dev/null && printf changed 1<>"$0"'
        options = f"--id 1 --partition {self.number} --select 1[*] --out".split()
        spillfs_cli("lore", "run", *options, out, "--", "sh", "-c", task, real, cwd=self.mount)
        write_at(model, 0, b"changed")
        (dumped,) = [path for path in out.glob("*/*/input-0/**/*") if path.is_file()]
        try:
            assert_same(dumped.read_bytes(), before, "the snapshot")
        finally:
            run("rm", "-r", out)

    def sync(self, real, model):
        sync(real)

    def move(self, real, model):
        set_attr(real, "tier", self.rng.choice(["disk", "disk", "host"]))

    def tune(self, real, model):
        set_attr(real, "priority", self.rng.randint(-1, 1))
        set_attr(real, "access", self.rng.choice(["auto", "auto", "stream", "view"]))

    def stripe(self, real, model):
        start, offset = self.number * STRIPE, self.rng.randrange(STRIPE)
        data = self.bytes(STRIPE - offset)
        with opened(self.mount / "shared") as fd, opened(self.plain / "shared") as expected:
            os.pwrite(expected, data[: os.pwrite(fd, data, start + offset)], start + offset)
            assert_same(os.pread(fd, STRIPE, start), os.pread(expected, STRIPE, start))

    def disturb(self, real, model):
        """Moves a file that another actor may be using."""
        name = self.rng.choice(["shared", f"{self.rng.randrange(3)}/{self.rng.choice(NAMES)}"])
        with contextlib.suppress(FileNotFoundError):
            self.move(self.mount / name, None)

    def quota(self, real, model):
        set_attr(self.mount, "host_quota", self.rng.choice(["16M", "20M", "24M"]))
        set_attr(self.folders[0], "host_quota", self.rng.choice(["12M", "16M"]))

    def disk_quota(self, real, model):
        """Sets one close to what is used. One that is below it is refused with EBUSY."""
        folder = self.rng.choice([self.mount, self.folders[0], self.folders[0]])
        slack = self.rng.choice([-MIB, 0, 100_000, MIB, 4 * MIB, 64 * MIB])
        set_attr(folder, "disk_quota", max(MIB, disk_usage(self.mount, folder)["used"] + slack))
