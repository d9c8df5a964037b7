"""Buffers: the files on a mount, and ranges of them."""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple, NoReturn, TypeAlias

from . import _abi
from ._abi import Tier
from ._native import StrPath, check, encode_path

_BRIEF = 2


class Handle:
    """Owns a spillfs_buffer, so that it outlives any call that is using it."""

    __slots__ = ("pointer",)

    def __init__(self) -> None:
        self.pointer = ctypes.c_void_p()

    def __del__(self, close: object = _abi.close_buffer) -> None:
        close(self.pointer)  # type: ignore[operator]


def _open(path: StrPath, access: int) -> Handle:
    handle = Handle()
    check(_abi.open_buffer(encode_path(path), access, handle.pointer))
    return handle


class Buffer:
    """An open file on a mount. It follows renames, and saves a look-up for each view."""

    def __init__(self, path: StrPath, write: bool = False) -> None:
        self._handle: Handle | None = _open(path, bool(write))

    @classmethod
    def temporary(cls, size: int, directory: StrPath | None = None) -> Buffer:
        """Zeros with no name, in `directory` or $SPILLFS_MOUNT. They go with their last user."""
        buffer = cls.__new__(cls)
        buffer._handle = Handle()
        where = None if directory is None else encode_path(directory)
        check(_abi.create_temporary(where, _abi.bounded("size", size), buffer._handle.pointer))
        return buffer

    @property
    def size(self) -> int:
        handle, size = handle_of(self, False), ctypes.c_uint64()
        check(_abi.buffer_size(handle.pointer, size))
        return size.value

    def close(self) -> None:
        """Views of the buffer stay valid."""
        self._handle = None

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled; pass its path")


class Range(NamedTuple):
    """Part of a buffer, at any alignment. A plain tuple does as well."""

    buffer: StrPath | Buffer
    offset: int = 0
    length: int | None = None  # to the end


Target: TypeAlias = "StrPath | Buffer | Range | tuple[StrPath | Buffer, int, int | None]"


def handle_of(buffer: StrPath | Buffer, write: bool) -> Handle:
    if not isinstance(buffer, Buffer):
        return _open(buffer, write | _BRIEF)
    handle = buffer._handle
    if handle is None:
        raise ValueError("the buffer has been closed")
    return handle


def resolve(target: Target, write: bool) -> tuple[Handle, _abi.Range]:
    """The range for C, and the handle that must be kept while it is in use."""
    offset, length = 0, _abi.TO_END
    if isinstance(target, tuple):
        target, start, count = Range(*target)
        offset = _abi.bounded("offset", start)
        length = length if count is None else _abi.bounded("length", count)
    handle = handle_of(target, write)
    return handle, _abi.Range(handle.pointer, offset, length, write)


def create(path: StrPath, size: int) -> None:
    """Makes a buffer of zeros, which takes no memory yet. It never replaces a file."""
    check(_abi.create(encode_path(path), _abi.bounded("size", size)))


def prefetch(*targets: Target, tier: Tier = "host") -> None:
    """Starts to bring buffers or ranges into a tier, if there is room, and returns at once."""
    tier_code = _abi.tier_code(tier)
    for target in targets:
        handle, native = resolve(target, False)
        code = _abi.prefetch(ctypes.byref(native), tier_code)
        del handle  # a traceback that kept it would keep the mount busy
        check(code)


def set_priority(buffer: StrPath | Buffer, priority: int) -> None:
    """The buffer of lowest priority spills first."""
    number = _abi.signed("priority", priority)
    handle = handle_of(buffer, False) if isinstance(buffer, Buffer) else _open(buffer, False)
    code = _abi.set_priority(handle.pointer, number)
    del handle
    check(code)


def budget(path: StrPath | None = None, tier: Tier = "host") -> int:
    """The bytes that views and workspaces can hold together under `path`, or $SPILLFS_MOUNT."""
    size = ctypes.c_uint64()
    check(_abi.budget(None if path is None else encode_path(path), _abi.tier_code(tier), size))
    return size.value


SINGLE_TARGETS = (str, bytes, os.PathLike, Buffer, Range)
