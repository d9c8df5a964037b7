"""Changes files while remembering every state that a crash or a fault may leave them in."""

import dataclasses
import errno
import os

import numpy as np

from tests.support import CHUNK, get_attr, set_attr
from tests.support.files import assert_same, created, difference, opened, punch, sync

# The kernel passes this much to the daemon in one request.
LARGEST_WRITE = 768 * 1024


@dataclasses.dataclass(eq=False)
class File:
    """Both lists run from the last sync to now. The name None means deleted."""

    inode: int
    names: list
    states: list
    # Set while an operation has not yet succeeded.
    name_in_doubt: bool = False
    state_before: bytes | None = None

    @property
    def data(self):
        return self.states[-1]


def spliced(data, offset, piece):
    return data[:offset].ljust(offset, b"\0") + piece + data[offset + len(piece) :]


def is_mixture(actual, old, new):
    """Whether each byte is the old or the new one, as after a change that was cut short."""
    if not min(len(old), len(new)) <= len(actual) <= max(len(old), len(new)):
        return False
    found, before, after = (
        np.frombuffer(data[: len(actual)].ljust(len(actual), b"\0"), np.uint8)
        for data in (actual, old, new)
    )
    return bool(((found == before) | (found == after)).all())


class Promises:
    """One folder's files. After an operation raises OSError, call verify before the next."""

    def __init__(self, folder):
        self.folder = folder
        self.files = []
        folder.mkdir()
        sync(folder)

    def live(self):
        return [file for file in self.files if file.names[-1]]

    def path(self, file):
        return self.folder / file.names[-1]

    def create(self, name, data=b""):
        with created(self.folder / name) as fd:
            file = File(os.fstat(fd).st_ino, [None, name], [b""])
            self.files.append(file)
        self.write(file, 0, data)
        return file

    def change(self, file, action, *states):
        """Runs an action that takes the file through these states."""
        file.state_before = file.data
        file.states += states
        action()
        file.state_before = None

    def write(self, file, offset, data):
        with opened(self.path(file), os.O_WRONLY) as fd:
            for start in range(0, len(data), LARGEST_WRITE):
                self._write_once(file, fd, offset + start, data[start : start + LARGEST_WRITE])

    def _write_once(self, file, fd, offset, piece):
        def write():
            if os.pwrite(fd, piece, offset) < len(piece):
                raise OSError(errno.EIO, "a short write")

        # A write may stop short where a chunk ends, and that is a state that the file was in.
        parts = [piece[: CHUNK - offset % CHUNK], piece]
        self.change(file, write, *(spliced(file.data, offset, p) for p in dict.fromkeys(parts)))

    def truncate(self, file, size):
        state = file.data[:size].ljust(size, b"\0")
        self.change(file, lambda: os.truncate(self.path(file), size), state)

    def punch(self, file, offset, size):
        """Within one chunk, so that it is one step."""
        state = spliced(file.data, offset, bytes(size))[: len(file.data)]
        with opened(self.path(file)) as fd:
            self.change(file, lambda: punch(fd, offset, size), state)

    def rename(self, file, name):
        source = self.path(file)
        changes = {other: None for other in self.live() if other.names[-1] == name} | {file: name}
        self._rename(changes, lambda: source.rename(self.folder / name))

    def unlink(self, file):
        self._rename({file: None}, self.path(file).unlink)

    def _rename(self, changes, action):
        for file, name in changes.items():
            file.names.append(name)
            file.name_in_doubt = True
        action()
        for file in changes:
            file.name_in_doubt = False

    def sync(self, file):
        sync(self.path(file))
        del file.names[:-1], file.states[:-1]

    def move(self, file, tier):
        set_attr(self.path(file), "tier", tier)

    def read(self, file):
        assert_same(self.path(file).read_bytes(), file.data, file.names[-1])

    def verify(self, power_lost=False):
        """Checks what is there now against what was promised, and carries on from it."""
        found = {(path.stat().st_ino, path.name) for path in self.folder.iterdir()}
        for file in self.files:
            # By both, since a new daemon may give a deleted file's number to another.
            name = next((name for name in file.names if (file.inode, name) in found), None)
            found.discard((file.inode, name))
            allowed = file.names if power_lost else file.names[-1 - file.name_in_doubt :]
            assert name in allowed, f"{self.folder.name}/{allowed} is now {name}"
            file.names.append(name)
            if name:
                self._verify_data(file, power_lost)
            if power_lost:
                del file.names[:-1], file.states[:-1]
            file.name_in_doubt, file.state_before = False, None
        self.files = [file for file in self.files if any(file.names)]
        for inode, name in found:
            assert (self.folder / name).stat().st_size == 0, f"{name} came from nowhere"
            self.files.append(File(inode, [None, name], [b""]))

    def forget_history(self):
        """After verify, if no power cut can undo what it found. Old states fill the memory."""
        self.files = self.live()
        for file in self.files:
            del file.names[:-1], file.states[:-1]

    def _verify_data(self, file, power_lost):
        path = self.path(file)
        try:
            actual = path.read_bytes()
        except OSError as error:
            assert power_lost and len(file.states) > 1, f"{path} must be whole: {error}"
            assert (error.errno, get_attr(path, "tier")) == (errno.EIO, "lost")
            self.unlink(file)
            sync(self.folder)
            return
        if power_lost:
            whole = actual in file.states
        elif file.state_before is not None:
            whole = is_mixture(actual, file.state_before, file.data)
        else:
            whole = actual == file.data
        assert whole, (
            f"{path} was never like this: {difference(actual, file.data)}; "
            f"its sizes were {[len(state) for state in file.states]}"
        )
        if actual != file.data:
            file.states.append(actual)

    def remove_all(self):
        for path in self.folder.iterdir():
            path.unlink()
        self.folder.rmdir()
