"""Seeded tables of every Arrow type, and ways to write them and pass them through our reader."""

import decimal
import random

import pyarrow as pa

from tests.support import BUILD, run

TRANSCODE = BUILD / "tests" / "arrow" / "transcode"
WHOLE = -1


def every_type(rows, seed=0):
    rng = random.Random(seed)

    def column(make, kind):
        return pa.array([None if rng.random() < 0.2 else make() for _ in range(rows)], kind)

    def text():
        return "".join(rng.choices('abé", \n', k=rng.choice([0, 1, 5, 12, 13, 40])))

    def number():
        return rng.randrange(100)

    def several(make, count=None):
        return lambda: [make() for _ in range(rng.randrange(4) if count is None else count)]

    flat = [
        *(getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")),
        pa.timestamp("us", "Europe/Paris"),
        pa.date32(),
        pa.time32("s"),
        pa.time64("ns"),
        pa.duration("ms"),
    ]
    columns = [column(number, kind) for kind in flat]
    for kind in pa.float32(), pa.float64():
        columns.append(column(rng.random, kind))
    for make in pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256:
        columns.append(column(lambda: decimal.Decimal(number() - 50) / 4, make(9, 2)))
    for name in "string", "binary":
        for spelling in name, f"large_{name}", f"{name}_view":
            columns.append(column(text, getattr(pa, spelling)()))
    for make in pa.list_, pa.large_list, pa.list_view, pa.large_list_view:
        columns.append(column(several(text), make(pa.string())))

    ids = pa.array([rng.choice([3, 7]) for _ in range(rows)], pa.int8())
    codes = ids.to_pylist()
    offsets = pa.array([codes[:i].count(code) for i, code in enumerate(codes)], pa.int32())
    members = [column(number, pa.int32()), column(text, pa.string())]
    ends = sorted({rng.randrange(1, rows + 1) for _ in range(rows // 3)} | {rows} - {0})
    runs = pa.array([text() for _ in ends], pa.string())
    record = pa.struct({"a": pa.bool_(), "b": pa.list_(pa.string_view())})
    columns += [
        pa.nulls(rows),
        column(lambda: rng.random() < 0.5, pa.bool_()),
        column(lambda: rng.randbytes(3), pa.binary(3)),
        column(lambda: (1, number(), 3), pa.month_day_nano_interval()),
        column(several(lambda: rng.random() < 0.5, 3), pa.list_(pa.bool_(), 3)),
        column(several(lambda: (text(), number())), pa.map_(pa.string(), pa.int16())),
        column(lambda: {"a": rng.random() < 0.5, "b": several(text)()}, record),
        column(text, pa.dictionary(pa.int16(), pa.string())),
        column(several(text), pa.list_(pa.dictionary(pa.int32(), pa.string()))),
        column(lambda: rng.randbytes(16), pa.binary(16)).cast(pa.uuid()),
        pa.UnionArray.from_sparse(ids, members, type_codes=[3, 7]),
        pa.UnionArray.from_dense(ids, offsets, members, type_codes=[3, 7]),
        pa.RunEndEncodedArray.from_arrays(pa.array(ends, pa.int32()), runs),
    ]
    fields = [pa.field(f"c{i}", c.type, metadata={"n": str(i)}) for i, c in enumerate(columns)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, metadata={"seed": str(seed)}))


def encode(data, form="file", batch_rows=None, **options):
    """The IPC bytes of a table, or of a list of batches."""
    batches = data if isinstance(data, list) else data.to_batches(batch_rows)
    schema = data[0].schema if isinstance(data, list) else data.schema
    sink = pa.BufferOutputStream()
    new = pa.ipc.new_file if form == "file" else pa.ipc.new_stream
    with new(sink, schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def decode(data):
    reader = pa.ipc.open_file(data) if data.startswith(b"ARROW1") else pa.ipc.open_stream(data)
    table = reader.read_all()
    table.validate(full=True)
    return table


def save(path, data, form="file", batch_rows=None, **options):
    path.write_bytes(encode(data, form, batch_rows, **options))
    return path


def transcode(source, form="stream", memory=0, columns=(), launcher=(), **options):
    """`source` is a path, or bytes for a pipe. The result's stderr is text."""
    if isinstance(source, bytes):
        source, options["input"] = "-", source
    result = run(*launcher, TRANSCODE, source, form, memory, *columns, text=False, **options)
    result.stderr = result.stderr.decode(errors="replace")
    return result


def read(source, **options):
    return decode(transcode(source, **options).stdout)


def assert_same_table(actual, expected):
    assert actual.schema.equals(expected.schema, check_metadata=True)
    for field, got, wanted in zip(expected.schema, actual.columns, expected.columns, strict=True):
        assert got.equals(wanted) or got.to_pylist() == wanted.to_pylist(), field
