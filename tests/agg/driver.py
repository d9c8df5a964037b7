"""Calls spillfs/agg.h through ctypes, with nothing in between."""

import ctypes
import functools
from dataclasses import dataclass

import pyarrow as pa

from tests.support import BUILD

MODES = ("complete", "partial", "merge", "final")
DEVICES = ("auto", "gpu", "cpu")
NO_ANSI, DEVICE_INPUT = 1, 2


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *fields(ctypes.c_char_p, "by aggs"),
        *fields(ctypes.c_uint32, "mode device flags threads"),
        ("memory", ctypes.c_uint64),
        *fields(ctypes.c_uint32, "partitions reserved"),
        ("mount", ctypes.c_char_p),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *fields(ctypes.c_uint32, "device threads"),
        *fields(ctypes.c_uint64, "rows_in batches_in rows_out batches_out memory peak_memory"),
        *fields(ctypes.c_uint64, "spilled_bytes spill_depth retries"),
    )


class Stream(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "get_schema get_next get_last_error"),
        ("release", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("private_data", ctypes.c_void_p),
    )


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.errno = code


@dataclass
class Result:
    table: pa.Table
    batches: list
    report: object


@functools.cache
def library():
    return ctypes.CDLL(str(BUILD / "lib" / "libspillfs.so"))


def options(by="", aggs="", *, mode="complete", device="cpu", ansi=True, mount=None, **rest):
    made = Options(ctypes.sizeof(Options), by.encode(), aggs.encode(), **rest)
    made.mode, made.device = MODES.index(mode), DEVICES.index(device)
    made.flags |= 0 if ansi else NO_ANSI
    made.mount = None if mount is None else bytes(mount)
    return made


def export(source):
    """A table, a list of batches or a reader, as a C stream."""
    if isinstance(source, pa.Table):
        source = source.to_reader()
    elif isinstance(source, list):
        source = pa.RecordBatchReader.from_batches(source[0].schema, source)
    stream = Stream()
    source._export_to_c(ctypes.addressof(stream))
    return stream


def call(function, *arguments):
    error = ctypes.create_string_buffer(2048)
    if code := function(*arguments, error):
        raise Refused(-code, error.value.decode())


def drain(stream, after=lambda: None):
    """Reads the stream to its end. `after` is called before it is released, even on failure."""
    address = ctypes.c_void_p(ctypes.addressof(stream))
    getter = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    why = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(stream.get_last_error)
    room = (ctypes.c_void_p * 10)()
    try:
        assert getter(stream.get_schema)(address, room) == 0
        schema = pa.Schema._import_from_c(ctypes.addressof(room))
        batches = []
        while True:
            if code := getter(stream.get_next)(address, room):
                raise Refused(code, why(address).decode())
            if not room[8]:
                break
            batches.append(pa.RecordBatch._import_from_c(ctypes.addressof(room), schema))
            batches[-1].validate(full=True)
        return pa.Table.from_batches(batches, schema), batches
    finally:
        after()
        stream.release(address)


def run(source, *arguments, **settings):
    stream, output, report = export(source), Stream(), Report(ctypes.sizeof(Report))
    chosen = options(*arguments, **settings)
    call(library().spillfs_agg, *map(ctypes.byref, (chosen, stream, output)))
    get_report = functools.partial(
        library().spillfs_agg_get_report, ctypes.byref(output), ctypes.byref(report)
    )
    return Result(*drain(output, get_report), report)


def aggregate(source, *arguments, **settings):
    return run(source, *arguments, **settings).table


def with_schema(function, schema, chosen, output):
    exported = (ctypes.c_void_p * 9)()
    schema._export_to_c(ctypes.addressof(exported))
    try:
        call(function, ctypes.byref(chosen), exported, ctypes.byref(output))
    finally:
        pa.Schema._import_from_c(ctypes.addressof(exported))


def schema_of(schema, *arguments, **settings):
    output = (ctypes.c_void_p * 9)()
    with_schema(library().spillfs_agg_schema, schema, options(*arguments, **settings), output)
    return pa.Schema._import_from_c(ctypes.addressof(output))


def explain(schema, *arguments, **settings):
    text = ctypes.c_char_p()
    with_schema(library().spillfs_agg_explain, schema, options(*arguments, **settings), text)
    plan = text.value.decode()
    ctypes.CDLL(None).free(text)
    return plan
