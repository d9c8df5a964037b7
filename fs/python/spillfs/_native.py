"""Loads libspillfs and turns its error codes into exceptions."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
from pathlib import Path
from typing import Any, Union

from .errors import Retry, SplitAndRetry

StrPath = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]

_SONAME = "libspillfs.so.0"
_ERRORS: dict[int, type[OSError]] = {errno.EAGAIN: Retry, errno.E2BIG: SplitAndRetry}


@functools.cache
def library() -> ctypes.CDLL:
    """$SPILLFS_LIBRARY, else the copy in this package, else the system's."""
    carried = Path(__file__).with_name(_SONAME)
    name = os.environ.get("SPILLFS_LIBRARY") or (str(carried) if carried.exists() else _SONAME)
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise ImportError(
            f"cannot load libspillfs ({error}); reinstall the package or set SPILLFS_LIBRARY"
        ) from None


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """The library's function `name` with these ctypes types. Calls release the GIL."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, library()))


def check(code: int) -> int:
    """Raises for a negative errno, with the library's message; returns anything else."""
    if code < 0:
        message = os.fsdecode(function("spillfs_error", ctypes.c_char_p)())
        raise _ERRORS.get(-code, OSError)(-code, message or os.strerror(-code))
    return code


def encode_path(path: StrPath) -> bytes:
    """A path for C, which would silently cut it at a NUL."""
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"embedded null byte in {path!r}")
    return encoded
