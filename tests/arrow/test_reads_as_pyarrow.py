"""Whatever pyarrow, pandas and Polars write comes back the same, whole or in slices."""

import random

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.arrow.tables import (
    WHOLE,
    assert_same_table,
    decode,
    encode,
    every_type,
    read,
    save,
    transcode,
)
from tests.support import KIB, assert_refused

FORMS = ["file", "stream"]
CODECS = [None, "lz4", "zstd"]


def test_arrow_integration_files(shared_data):
    paths = [p for p in (shared_data / "arrow-gold").iterdir() if p.name != "LICENSE.txt"]
    assert paths
    for path in paths:
        if "bigendian" in path.name:
            assert_refused(transcode(path, check=False), path, "big-endian")
            continue
        expected = decode(path.read_bytes())
        assert_same_table(read(path, form="file"), expected)
        assert_same_table(read(path, memory=2 * KIB), expected)
        assert_same_table(read(path.read_bytes()), expected)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("form", FORMS)
def test_every_type(tmp_path, form, codec):
    table = every_type(300)
    path = save(tmp_path / "t", table, form, batch_rows=131, compression=codec)
    whole = read(path, form=form, memory=WHOLE)
    assert [len(batch) for batch in whole.to_batches()] == [131, 131, 38]
    assert_same_table(whole, table)
    for source in path, path.read_bytes():
        sliced = read(source, memory=60 * KIB)
        assert len(sliced.to_batches()) > 10
        assert_same_table(sliced, table)


@pytest.mark.parametrize("form", FORMS)
def test_no_batches_and_no_rows(form):
    table = every_type(5)
    assert_same_table(read(encode(pa.Table.from_batches([], table.schema), form)), table[:0])
    assert_same_table(read(encode([table.to_batches()[0].slice(0, 0)], form)), table.slice(0, 0))


@pytest.mark.parametrize("seed", range(4))
def test_any_choice_of_columns(tmp_path, seed):
    rng = random.Random(seed)
    table = every_type(100, seed)
    path = save(tmp_path / "t", table, compression=rng.choice(CODECS))
    columns = rng.choices(range(table.num_columns), k=12)
    assert_same_table(read(path, columns=columns, memory=8 * KIB), table.select(columns))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("form", FORMS)
def test_asking_again_after_retry_loses_and_repeats_nothing(tmp_path, form, codec):
    table = every_type(200).select([3, 23, 25, 40, 41])
    path = save(tmp_path / "t", table, form, batch_rows=30, compression=codec)
    sources = enumerate([path, path.read_bytes()] * 2)
    results = [transcode(s, memory=2 * KIB, env={"TRANSCODE_SEED": seed}) for seed, s in sources]
    assert any("retry" in result.stderr for result in results)
    for result in results:
        assert_same_table(decode(result.stdout), table)


def test_layouts_before_arrow_1():
    table = every_type(20)
    table = table.select([i for i, f in enumerate(table.schema) if "run_end" not in str(f.type)])
    old = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    for form in FORMS:
        assert_same_table(read(encode(table, form, **old)), table)


@pytest.mark.parametrize("offsets", [b"", bytes(4)])
def test_both_encodings_of_an_empty_string_column(offsets):
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"")]
    batch = pa.record_batch({"s": pa.Array.from_buffers(pa.string(), 0, buffers)})
    data = encode([batch], "stream")
    assert list(pa.ipc.MessageReader.open_stream(data))[1].body.size == 2 * len(offsets)
    assert read(data).to_pydict() == {"s": []}


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a", None, "long enough to leave the view", "d", "another that is long"], kind)
        for kind in (pa.string(), pa.large_binary(), pa.string_view())
    ]
    + [pa.array([1, None, 3, 4, 5]), pa.array([True, False, None, True, False])],
    ids=lambda values: str(values.type),
)
@pytest.mark.parametrize("form", FORMS)
def test_dictionary_deltas(form, values):
    batches = [
        pa.record_batch({"d": pa.DictionaryArray.from_arrays([size - 1, None, 0], values[:size])})
        for size in (1, 3, 4, 5)
    ]
    data = encode(batches, form, emit_dictionary_deltas=True)
    assert_same_table(read(data), pa.Table.from_batches(batches))


def test_a_stream_replaces_its_dictionary_and_a_file_cannot():
    batches = [pa.record_batch({"d": pa.array([x, "z"]).dictionary_encode()}) for x in "aab"]
    data = encode(batches, "stream")
    assert read(data)["d"].to_pylist() == list("azazbz")
    assert_refused(transcode(data, "file", check=False), "'d'", "write a stream")


def test_shuffled_string_views(tmp_path):
    frame = pl.DataFrame({"s": [f"a value that is long {i}" for i in range(20000)]})
    frame = frame.sample(fraction=1, shuffle=True, seed=1)
    path = save(tmp_path / "t", frame.to_arrow(compat_level=pl.CompatLevel.newest()))
    assert read(path, memory=64 * KIB)["s"].to_pylist() == frame["s"].to_list()


@pytest.mark.parametrize("codec", ["uncompressed", "lz4", "zstd"])
def test_pandas_and_polars(tmp_path, codec):
    frame = pd.DataFrame(
        {
            "s": ["a", None, "long enough to leave the view"] * 50,
            "c": pd.Categorical(["x", "y", None] * 50),
            "t": pd.date_range("2024-01-01", periods=150, tz="UTC"),
            "n": pd.array([1, None, 3] * 50, dtype="Int64"),
            "l": [[1], [], None] * 50,
        }
    )
    frame.to_feather(tmp_path / "pandas", compression=codec)
    pl.from_pandas(frame).write_ipc(tmp_path / "polars-file", compression=codec)
    pl.from_pandas(frame).write_ipc_stream(tmp_path / "polars-stream", compression=codec)
    pl.from_pandas(frame).lazy().sink_ipc(tmp_path / "polars-sink", compression=codec)
    for path in tmp_path.iterdir():
        expected = decode(path.read_bytes())
        for source in path, path.read_bytes():
            ours = transcode(source, "file", memory=KIB)
            assert ours.stderr == ""
            assert_same_table(decode(ours.stdout), expected)
    ours = transcode(tmp_path / "polars-file", "file").stdout
    assert pl.read_ipc(ours).equals(pl.from_pandas(frame))
