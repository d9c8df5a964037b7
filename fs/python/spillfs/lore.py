"""LORE: dump one task as a directory, and replay it from a shell script.

with spillfs.lore.task(id=7, partition=3, slower_than="30s"):
    ...
"""

from __future__ import annotations

import ctypes
import datetime
import importlib
import itertools
import json
import operator
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import TracebackType
from typing import Any

from ._native import StrPath, encode_path, function

__all__ = ["OUTPUT", "Task", "map_batches", "task"]

OUTPUT = -1
"""Names a task's output where an input's number is expected."""

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "options_new": (c_void_p,),
    "options_free": (None, c_void_p),
    "options_set": (c_int, c_void_p, c_char_p, c_char_p),
    "options_error": (c_char_p, c_void_p),
    "begin": (c_void_p, c_uint32, c_uint32, c_void_p),
    "end": (c_int, c_void_p, c_char_p, POINTER(c_void_p)),
    "enter": (None, c_void_p),
    "leave": (None, c_void_p),
    "record_ipc": (None, c_void_p, c_int, c_void_p, c_size_t, c_uint64),
    "record_bytes": (None, c_void_p, c_int, c_char_p, c_char_p, c_size_t),
    "set_replay": (None, c_void_p, c_char_p, POINTER(c_char_p)),
    "span": (None, c_void_p, c_char_p, c_char_p, c_uint64, c_uint64),
    "abandon": (None, c_void_p, c_char_p),
}

# A dump carries this program, so that its replay needs pyarrow but not this package.
_RUNNER = Path(__file__).with_name("_lore_runner.py")
_LAUNCH = "import runpy, sys; runpy.run_path(sys.argv[1] + '/input-1/run.py', run_name='__main__')"


def _call(name: str, *arguments: Any) -> Any:
    return function(f"spillfs_lore_{name}", *_SIGNATURES[name])(*arguments)


def _label(text: str) -> bytes:
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\0")


def _option_text(value: object) -> bytes:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        value = f"{value:.9f}"
    if isinstance(value, (list, tuple)):
        value = ",".join(map(str, value))
    return encode_path(value if isinstance(value, (str, bytes, os.PathLike)) else str(value))


def _number(name: str, value: int) -> int:
    if not 0 <= operator.index(value) < 2**32:
        raise ValueError(f"{name} cannot be {value}; give a whole number from 0 to {2**32 - 1}")
    return operator.index(value)


class Task:
    """One task, between `with` and its end. See `task`.

    `dump` is the dump's directory once the task has ended, or None if it was not dumped.
    """

    def __init__(
        self,
        id: int,
        partition: int,
        options: Mapping[str, object],
        replay: Sequence[StrPath] | None = None,
        strict: bool = True,
    ) -> None:
        self.id = _number("id", id)
        self.partition = _number("partition", partition)
        self.dump: Path | None = None
        self._handle: int | None = None
        self._lock = threading.RLock()  # another thread must not use the handle as it is freed
        self._threads: set[int] = set()
        self._replay = None if replay is None else [encode_path(word) for word in replay]
        if isinstance(replay, (str, bytes)):
            raise TypeError("replay is a list of a program and its arguments")
        self._options = {
            name.replace("_", "-").encode(): _option_text(value)
            for name, value in options.items()
            if value is not None
        }
        with self._native_options() as (_, problems):
            for problem in problems:
                if strict:
                    raise ValueError(problem)
                warnings.warn(f"LORE: {problem}", RuntimeWarning, stacklevel=3)

    @contextmanager
    def _native_options(self) -> Iterator[tuple[int, list[str]]]:
        options = _call("options_new")
        if not options:
            raise MemoryError
        try:
            problems = [
                os.fsdecode(_call("options_error", options))
                for name, value in self._options.items()
                if _call("options_set", options, name, value)
            ]
            yield options, problems
        finally:
            _call("options_free", options)

    @property
    def recording(self) -> bool:
        """Whether the task is running and a trigger may still fire."""
        return self._handle is not None

    def __enter__(self) -> Task:
        if self.recording:
            raise RuntimeError("this task is running already; use entered() on another thread")
        with self._native_options() as (options, _):
            self._handle = _call("begin", self.id, self.partition, options)
        self._threads = {threading.get_ident()}
        if self._replay:
            self._set_replay(None, self._replay)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        ended_well = (
            error is None
            or isinstance(error, GeneratorExit)
            or (isinstance(error, SystemExit) and not error.code)
        )
        failure = None if ended_well else _label(f"{type(error).__name__}: {error}"[:2000])
        with self._lock:
            handle, self._handle = self._handle, None
        path = c_void_p()
        _call("end", handle, failure, ctypes.byref(path))
        self.dump = Path(os.fsdecode(ctypes.string_at(path))) if path else None
        ctypes.CDLL(None).free(path)

    def _tell(self, name: str, *arguments: Any) -> None:
        with self._lock:
            _call(name, self._handle, *arguments)

    def _move_thread(self, inside: bool) -> bool:
        """Puts this thread in or out of the task, and returns whether it was in."""
        thread = threading.get_ident()
        was_inside = thread in self._threads
        (self._threads.add if inside else self._threads.discard)(thread)
        self._tell("enter" if inside else "leave")
        return was_inside

    def _set_replay(self, name: bytes | None, words: Sequence[bytes]) -> None:
        self._tell("set_replay", name, (c_char_p * (len(words) + 1))(*words, None))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes another thread part of the task. It must leave before the task ends."""
        was_inside = self._move_thread(True)
        try:
            yield
        finally:
            self._move_thread(was_inside)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Takes this thread out of the task, as around a generator's `yield`."""
        was_inside = self._move_thread(False)
        try:
            yield
        finally:
            self._move_thread(was_inside)

    @contextmanager
    def span(self, name: str, category: str = "batch") -> Iterator[None]:
        """Times a block in the task's profile."""
        start = time.monotonic_ns()
        try:
            yield
        finally:
            self._tell("span", _label(category), _label(name), start, time.monotonic_ns())

    @contextmanager
    def _never_failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tell("abandon", _label(f"{what}: {error}"[:1000]))

    def record_batch(self, batch: Any, input: int = 0) -> None:
        """Keeps a copy of a pyarrow record batch of that input, or of OUTPUT."""
        if not self.recording:
            return
        with self._never_failing("a batch is not Arrow"):
            pyarrow = importlib.import_module("pyarrow")
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_file(sink, batch.schema) as writer:
                writer.write(batch)
            data = sink.getvalue()
            self._tell("record_ipc", input, data.address, data.size, batch.num_rows)

    def record_bytes(self, name: StrPath, data: bytes, input: int = 0) -> None:
        """Keeps `data` as the file `name` of that input, or of OUTPUT."""
        self._tell("record_bytes", input, encode_path(name), data, len(data))


def task(
    id: int,
    partition: int,
    *,
    select: str | None = None,
    first: int | str | None = None,
    slower_than: float | str | datetime.timedelta | None = None,
    failed: bool | str | None = None,
    profile: bool | str | None = None,
    out: StrPath | None = None,
    max_size: int | str | None = None,
    env: Sequence[str] | str | None = None,
    mount: StrPath | None = None,
    partitions: int | str | None = None,
    fingerprint: str | None = None,
    replay: Sequence[StrPath] | None = None,
    strict: bool = True,
) -> Task:
    """A context manager that does what `spillfs lore run` does, for a block of code.

    The task has the operators called in the block, and the files on the mount that this thread and
    the processes that it starts use. It is dumped if one of `select`, `first`, `slower_than`
    (seconds, or "500ms") and `failed` fires, or a trigger of `spillfs lore arm`.

    `replay` is the command that repeats the block; by default, this program's own. A bad option
    raises ValueError, or with `strict=False` is left out with a warning.
    """
    options = {
        "select": select,
        "first": first,
        "slower_than": slower_than,
        "failed": failed,
        "profile": profile,
        "out": out,
        "max_size": max_size,
        "env": env or None,
        "mount": mount,
        "partitions": partitions,
        "fingerprint": fingerprint,
    }
    return Task(id, partition, options, replay, strict)


def _pickled(code: object) -> bytes:
    """By value where cloudpickle is at hand, which lambdas and `__main__` need."""
    for name in ("cloudpickle", "pyspark.cloudpickle"):
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        return bytes(module.dumps(code))
    if getattr(code, "__module__", None) == "__main__":
        raise pickle.PicklingError("it is defined in __main__; install cloudpickle")
    return pickle.dumps(code)


def _record_function(scope: Task, code: object, name: str | None) -> None:
    label = name or getattr(code, "__qualname__", type(code).__name__)
    launch = [os.fsencode(word) for word in (sys.executable or "python3", "-c", _LAUNCH)]
    scope._set_replay(_label(label), launch)
    with scope._never_failing("the function cannot be pickled"):
        search_path = [os.path.abspath(entry) for entry in sys.path]
        scope.record_bytes("function.pickle", _pickled(code), 1)
        scope.record_bytes("path.json", json.dumps(search_path).encode(), 1)
        scope.record_bytes("run.py", _RUNNER.read_bytes(), 1)


def _recorded(scope: Task, batches: Iterable[Any]) -> Iterator[Any]:
    source, end = iter(batches), object()
    while True:
        # What produces the input may be another task, or no task.
        with scope.paused(), scope.span("wait for input", "wait"):
            batch = next(source, end)
        if batch is end:
            return
        scope.record_batch(batch)
        yield batch


def map_batches(
    function: Callable[[Iterator[Any]], Iterable[Any]],
    batches: Iterable[Any],
    id: int,
    partition: int,
    *,
    name: str | None = None,
    **options: Any,
) -> Iterator[Any]:
    """Yields `function(batches)` as a task, where both are iterators of pyarrow record batches.

    This is the form of Spark's `mapInArrow`. The dump holds the batches and the pickled function,
    and its replay calls the function on them again. `options` are those of `task`.
    """
    return _run_function(task(id, partition, **options), function, batches, name)


def _run_function(
    scope: Task,
    code: Callable[[Iterator[Any]], Iterable[Any]],
    batches: Iterable[Any],
    name: str | None,
) -> Iterator[Any]:
    with scope:
        if not scope.recording:
            yield from code(iter(batches))
            return
        _record_function(scope, code, name)
        results, end = iter(code(_recorded(scope, batches))), object()
        for count in itertools.count(1):
            with scope.span("next output batch"):
                batch = next(results, end)
            if batch is end:
                return
            scope.record_batch(batch, OUTPUT)
            try:
                with scope.paused():
                    yield batch
            except GeneratorExit:
                # The consumer had enough, as under a LIMIT. The replay must stop here too.
                scope.record_bytes("limit", str(count).encode(), 1)
                raise
