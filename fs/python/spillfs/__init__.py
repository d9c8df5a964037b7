"""Locked, zero-copy views of the buffers on a spillfs mount, and the operators built on them."""

from __future__ import annotations

import importlib
from types import ModuleType

from .errors import Retry, SplitAndRetry

__version__ = "0.1.0"
__all__ = ["Retry", "SplitAndRetry"]

# Imported on first use, since some need NumPy, pyarrow or PySpark.
_SUBMODULES = ("agg", "linalg", "lore", "spark")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
