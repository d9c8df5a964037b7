"""Input that is damaged, foreign or past a limit gets one line that says so."""

import gzip
import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.arrow.tables import decode, encode, read, transcode
from tests.support import MIB, assert_refused, noise
from tests.support.caps import capped

NUMBERS = pa.table({"n": range(1000, 1100)})


def refused(source, *words, **options):
    assert_refused(transcode(source, check=False, launcher=capped(), **options), *words)


def patched(data, old, new):
    assert data.count(old) == 1
    return data.replace(old, new)


def written(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("data", "word"),
    [
        (b"", "empty"),
        (b"k,v\n1,2\n", "CSV"),
        (b"k\n1\n", "CSV"),
        (b"AREA;v\r\n1;2\r\n", "CSV"),
        ("k,v\n1,2\n".encode("utf-8-sig"), "CSV"),
        ("k,v\n1,2\n".encode("utf-16"), "CSV"),
        (written(lambda sink: pa.parquet.write_table(NUMBERS, sink)), "Parquet"),
        (written(lambda sink: np.save(sink, np.eye(2))), "NumPy"),
        (gzip.compress(encode(NUMBERS)), "unpack"),
        (b"FEA1" + bytes(100), "Feather version 1"),
        (bytes(100), "not an Arrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats(tmp_path, data, word):
    path = tmp_path / "input.arrow"
    path.write_bytes(data)
    refused(path, path, word)
    refused(data, "standard input", word)


def test_paths_that_are_not_files(tmp_path):
    refused(tmp_path, "directory")
    refused(tmp_path / "absent", "absent", "No such file")


@pytest.mark.parametrize("form", ["file", "stream"])
def test_truncation_anywhere(tmp_path, form):
    data = encode(NUMBERS, form, compression="lz4")
    for size in [*range(1, 12), *range(13, len(data), 36), len(data) - 1, len(data) - 4]:
        (tmp_path / "cut").write_bytes(data[:size])
        refused(tmp_path / "cut", "truncated")
        refused(data[:size], "truncated")


def test_a_stream_without_its_end_marker_is_read_with_a_warning():
    result = transcode(encode(NUMBERS, "stream")[:-8])
    assert decode(result.stdout) == NUMBERS
    assert "no end marker" in result.stderr


def test_concatenated_streams_are_not_read_in_part():
    refused(encode(NUMBERS, "stream") * 2, "follows its end marker")


def test_big_endian():
    # pyarrow writes only this machine's order, so this is the smallest schema that is not.
    message = struct.pack("<I5H2xiBxhI", 16, 10, 12, 6, 4, 8, 12, 1, 4, 12)
    schema = struct.pack("<4Hih2x2I", 8, 12, 4, 8, 8, 1, 4, 0)
    metadata = message + schema + bytes(4)
    data = struct.pack("<Ii", 0xFFFFFFFF, len(metadata)) + metadata
    assert pa.ipc.open_stream(data).schema.names == []
    refused(data, "big-endian")


@pytest.mark.parametrize("stated", [0, 792, 799, 801, 8000, 1 << 40, -2])
@pytest.mark.parametrize(("codec", "magic"), [("lz4", b"\x04\x22"), ("zstd", b"\x28\xb5")])
def test_a_compressed_buffer_that_misstates_its_length(codec, magic, stated):
    data = encode(NUMBERS, compression=codec)
    data = patched(data, struct.pack("<q", 800) + magic, struct.pack("<q", stated) + magic)
    refused(data, "damaged", f"states a length of {stated}")


@pytest.mark.parametrize(("codec", "magic"), [("lz4", b"\x04\x22"), ("zstd", b"\x28\xb5")])
def test_a_false_length_that_the_codec_could_reach_takes_no_such_memory(codec, magic):
    data = encode(pa.table({"n": np.frombuffer(noise(MIB), np.uint8)}), compression=codec)
    data = patched(data, struct.pack("<q", MIB) + magic, struct.pack("<q", 200 * MIB) + magic)
    # Within --memory the stated length is believed, and beyond it goes to a mapped file.
    launcher = capped(kind="data")
    result = transcode(data, memory=16 * MIB, launcher=launcher, check=False)
    assert_refused(result, "damaged", "holds fewer")


def int32s(*values):
    return struct.pack(f"<{len(values)}i", *values)


@pytest.mark.parametrize(
    ("column", "old", "new", "words"),
    [
        (pa.array(["abc", "de", "f"]), int32s(3, 5, 6), int32s(5, 3, 6), "backwards"),
        (pa.array(["abc", "de", "f"]), int32s(3, 5, 6), int32s(3, 5, 600), "too short"),
        (pa.array([[1] * 3, [2] * 2, [3]]), int32s(3, 5, 6), int32s(3, 5, 7), "fewer rows"),
        (
            pa.DictionaryArray.from_arrays(pa.array([2, 1, 2], pa.int32()), ["a", "b", "c"]),
            int32s(2, 1, 2),
            int32s(2, 3, 2),
            "outside its dictionary",
        ),
        (
            pa.DictionaryArray.from_arrays(
                pa.array([77, 99, 88], pa.int8()), list(range(999, 1299))
            ),
            bytes([77, 99, 88]),
            bytes([77, 255, 88]),
            "outside its dictionary",
        ),
        (
            pa.array(["x" * 20, "", ""], pa.string_view()),
            int32s(20) + b"xxxx",
            int32s(21) + b"xxxx",
            "outside its data",
        ),
        (
            pa.array([1, None, None]),
            struct.pack("<2q", 3, 2),
            struct.pack("<2q", 3, 1),
            "null count",
        ),
    ],
)
def test_damage_inside_a_column_matters_only_if_it_is_used(column, old, new, words):
    data = patched(encode(pa.table({"bad": column, "good": [7, 8, 9]})), old, new)
    refused(data, "damaged", words)
    assert read(data, columns=[1])["good"].to_pylist() == [7, 8, 9]


def nested(depth):
    kind = pa.int8()
    for _ in range(depth - 1):
        kind = pa.list_(kind)
    return encode(pa.schema({"deep": kind}).empty_table().slice(0, 0), "stream")


def test_limits():
    assert transcode(nested(64), launcher=capped()).stdout
    refused(nested(65), "nested over 64")
    wide = pa.schema([("", pa.null())] * 100_001)
    refused(wide.serialize().to_pybytes(), "over 100000 fields")
    endless = pa.record_batch({"n": pa.Array.from_buffers(pa.null(), 1 << 40, [None])})
    refused(encode([endless], allow_64bit=True), "over 4294967296 rows")
    refused(struct.pack("<Ii", 0xFFFFFFFF, 1 << 30), "64 MiB of metadata")
