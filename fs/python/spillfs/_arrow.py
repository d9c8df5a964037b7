"""Arrow's C stream interface through ctypes."""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from typing import Any

from .errors import Retry, SplitAndRetry

_ERRORS: dict[int, type[OSError]] = {errno.EAGAIN: Retry, errno.E2BIG: SplitAndRetry}
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object, name: bytes) -> int:
    """Valid for as long as the capsule lives."""
    return int(_capsule_pointer(capsule, name))


def error_for(code: int, message: bytes | None) -> Exception:
    """The exception for an errno of either sign."""
    code = abs(code)
    text = message.decode(errors="replace") if message else os.strerror(code)
    if code in (errno.EINVAL, errno.EBADMSG, errno.ENOTSUP):
        return ValueError(text)
    if code == errno.ERANGE:
        return OverflowError(text)
    return _ERRORS.get(code, OSError)(code, text)


def schema_space() -> Any:
    """Room for a struct ArrowSchema."""
    return (ctypes.c_int64 * 9)()


class Stream(ctypes.Structure):
    """A struct ArrowArrayStream, read here so that its errno survives."""

    _fields_ = (
        ("get_schema", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("private_data", c_void_p),
    )

    def _check(self, code: int) -> None:
        if code:
            raise error_for(code, self.get_last_error(ctypes.addressof(self)))

    def read_schema(self) -> Any:
        import pyarrow as pa

        schema = schema_space()
        self._check(self.get_schema(ctypes.addressof(self), schema))
        return pa.Schema._import_from_c(ctypes.addressof(schema))

    def read_batch(self, schema: Any) -> Any:
        """None at the end."""
        import pyarrow as pa

        array = (c_void_p * 10)()
        self._check(self.get_next(ctypes.addressof(self), array))
        is_live = array[8]  # its release callback
        return pa.RecordBatch._import_from_c(ctypes.addressof(array), schema) if is_live else None

    def close(self) -> None:
        if self.release:
            self.release(ctypes.addressof(self))
