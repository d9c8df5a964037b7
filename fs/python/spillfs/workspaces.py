"""Workspaces: scratch memory and objects that each stream builds once, charged to a tier."""

from __future__ import annotations

import ctypes
import errno
import itertools
import os
import threading
import warnings
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, NoReturn

from . import _abi
from ._abi import Tier
from ._native import StrPath, check, encode_path, function

_Construct = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p))
_Destruct = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)


class _Definition(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("reserved", c_uint32),
        ("name", c_char_p),
        ("construct", _Construct),
        ("destruct", _Destruct),
        ("argument", c_void_p),
        ("object_bytes", c_uint64),
    )


class _Stats(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("reserved", c_uint32), ("counts", c_uint64 * 5))


_Out = POINTER(c_void_p)
_create = function("spillfs_pool_create", c_int, c_char_p, c_void_p, _Out)
_destroy = function("spillfs_pool_destroy", c_size_t, c_void_p)
_trim = function("spillfs_pool_trim", None, c_void_p)
_trim_stream = function("spillfs_pool_trim_stream", None, c_void_p, c_void_p)
_stats = function("spillfs_pool_stats", None, c_void_p, c_void_p)
_register = function("spillfs_kind_register", c_int, c_void_p, c_void_p, _Out)
_take = function("spillfs_workspace_take", c_int, c_void_p, c_void_p, c_size_t, _Out)
_grow = function("spillfs_workspace_grow", c_int, c_void_p, c_size_t)
_give = function("spillfs_workspace_give", None, c_void_p)
_data = function("spillfs_workspace_data", c_void_p, c_void_p)
_size = function("spillfs_workspace_size", c_size_t, c_void_p)
_object = function("spillfs_workspace_object", c_void_p, c_void_p)
_error = function("spillfs_error", c_char_p)


class PoolStats(NamedTuple):
    taken: int
    alive: int  # taken or idle
    built: int
    bytes: int
    peak_bytes: int


class WorkspacePool:
    """Workspaces in one tier, charged to the mount of `path` or $SPILLFS_MOUNT.

    The other arguments are as for acquire. Close it once no other thread is using it.
    """

    _pool: c_void_p | None = None

    def __init__(
        self,
        path: StrPath | None = None,
        *,
        tier: Tier = "host",
        timeout: float | None = None,
        priority: int = 0,
        task: int | None = None,
    ) -> None:
        options = _abi.options(tier, timeout, priority, task)
        pool = c_void_p()
        check(_create(None if path is None else encode_path(path), ctypes.byref(options), pool))
        self.tier = tier
        self._pool = pool
        self._process = os.getpid()
        self._kinds: dict[str, tuple[c_void_p, _Definition]] = {}
        self._objects: dict[int, object] = {}
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    def register(
        self,
        name: str,
        construct: Callable[[int], object] | None = None,
        destruct: Callable[[Any], object] | None = None,
        *,
        object_bytes: int = 0,
    ) -> None:
        """Adds a kind. construct(stream) makes its object, which is charged `object_bytes`."""
        objects, numbers, thread = self._objects, self._numbers, self._thread

        def build(_argument: object, stream: int | None, out: Any) -> int:
            try:
                out[0] = number = next(numbers)
                objects[number] = construct(stream or 0) if construct else None
            except BaseException as error:
                thread.error = error
                return -errno.ECANCELED
            return 0

        def tear_down(_argument: object, _stream: object, number: int) -> None:
            built = objects.pop(number)
            if destruct:
                destruct(built)

        definition = _Definition(
            struct_size=ctypes.sizeof(_Definition),
            name=encode_path(name),
            construct=_Construct(build),
            destruct=_Destruct(tear_down),
            object_bytes=_abi.bounded("object_bytes", object_bytes),
        )
        kind = c_void_p()
        check(_register(self._open(), ctypes.byref(definition), kind))
        self._kinds[name] = kind, definition

    def take(self, kind: str, size: int = 0, *, stream: object = None) -> Workspace:
        """An idle workspace of that stream, or a new one, with at least `size` bytes of scratch."""
        self._open()
        if kind not in self._kinds:
            raise KeyError(f"no kind of workspace is named {kind!r}; register it first")
        handle = c_void_p()
        size = _abi.bounded("size", size)
        code = _take(self._kinds[kind][0], _abi.stream_handle(stream), size, handle)
        if code == -errno.ECANCELED and "error" in vars(self._thread):
            raise vars(self._thread).pop("error")
        check(code)
        return Workspace(self, handle)

    def trim(self, stream: object = None) -> None:
        """Frees the workspaces that are not taken: all of them, or one stream's."""
        if stream is None:
            _trim(self._open())
        else:
            _trim_stream(self._open(), _abi.stream_handle(stream))

    @property
    def stats(self) -> PoolStats:
        stats = _Stats(ctypes.sizeof(_Stats))
        _stats(self._open(), ctypes.byref(stats))
        return PoolStats(*stats.counts)

    def close(self) -> None:
        """Frees everything, with a RuntimeWarning that names any workspaces still taken."""
        pool, self._pool = self._pool, None
        if pool and _destroy(pool):
            warnings.warn(os.fsdecode(_error()), RuntimeWarning, stacklevel=2)

    def _open(self) -> c_void_p:
        if self._pool is None or self._process != os.getpid():
            raise ValueError("the pool has been closed, or belongs to the parent process")
        return self._pool

    def __enter__(self) -> WorkspacePool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WorkspacePool cannot be copied or pickled")


class Workspace:
    """From WorkspacePool.take. Leaving its `with` block gives it back."""

    def __init__(self, pool: WorkspacePool, handle: c_void_p) -> None:
        self._pool = pool
        self._handle: c_void_p | None = handle

    @property
    def address(self) -> int:
        """Of the scratch memory, for a kernel. Valid until the workspace grows or is given back."""
        return int(_data(self._taken()) or 0)

    @property
    def nbytes(self) -> int:
        return int(_size(self._taken()))

    @property
    def object(self) -> Any:
        """What the kind's constructor returned."""
        return self._pool._objects[_object(self._taken())]

    def grow(self, size: int) -> None:
        """Keeps the contents, though they may move."""
        check(_grow(self._taken(), _abi.bounded("size", size)))

    def give(self) -> None:
        """It stays with its stream for the next taker. A second call does nothing."""
        handle, self._handle = self._handle, None
        if self._pool._pool is not None:
            _give(handle)

    def _taken(self) -> c_void_p:
        self._pool._open()
        if self._handle is None:
            raise ValueError("the workspace has been given back")
        return self._handle

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.give()
