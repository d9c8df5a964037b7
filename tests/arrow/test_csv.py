"""The text that each type has in CSV."""

import csv
import io
import os
import pty
import random
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.arrow.tables import encode, transcode


def as_csv(columns):
    return transcode(encode(pa.table(columns)), "csv").stdout.decode()


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (pa.bool_(), [(True, "true"), (False, "false")]),
        (pa.int64(), [(-(2**63), "-9223372036854775808"), (0, "0")]),
        (pa.uint64(), [(2**64 - 1, "18446744073709551615")]),
        (
            pa.float64(),
            [(0.1, "0.1"), (-0.0, "-0.0"), (3.0, "3.0"), (1e300, "1e+300")],
        ),
        (pa.float32(), [(0.1, "0.1"), (-np.inf, "-Infinity"), (np.nan, "NaN")]),
        (pa.float16(), [(np.float16(-1.5), "-1.5"), (np.float16("inf"), "Infinity")]),
        (pa.decimal128(38, 2), [(Decimal(t), t) for t in ("-0.05", "0.00", "9" * 36 + ".99")]),
        (pa.decimal256(76, 0), [(Decimal(t), t) for t in ("-" + "9" * 76, "-4294967296")]),
        (pa.decimal32(5, -2), [(Decimal(1200), "1200"), (Decimal(0), "0")]),
        (pa.date32(), [(-1, "1969-12-31"), (19782, "2024-02-29"), (2**31 - 1, "5881580-07-11")]),
        (pa.date64(), [(-86400000, "1969-12-31")]),
        (pa.time32("s"), [(3661, "01:01:01")]),
        (pa.timestamp("us"), [(-1, "1969-12-31 23:59:59.999999")]),
        (pa.timestamp("s", "Asia/Tokyo"), [(0, "1970-01-01 00:00:00Z")]),
        (pa.string(), [("", '""'), ("\\N", '"\\N"'), ('é,"', '"é,"""')]),
        (pa.large_binary(), [(b'a\0\xff\\"', '"a\\x00\\xFF\\x5C"""')]),
        (pa.binary(2), [(b"ab", '"ab"')]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_values(kind, cases):
    values, texts = zip(*cases, (None, "\\N"), strict=True)
    assert as_csv({"v": pa.array(values, kind)}).splitlines() == ["v", *texts]


def test_floats_read_back_exactly():
    values = [v for (v,) in struct.iter_unpack("d", random.Random(0).randbytes(16000)) if v == v]
    assert [float(line) for line in as_csv({"v": values}).split()[1:]] == values


def test_names_and_text_stay_text():
    awkward = ["a,b", 'q"q', "line\nbreak", "cr\rlf", "", " \x1b[2J"]
    text = as_csv({name: [name] for name in awkward})
    assert list(csv.reader(io.StringIO(text, newline=""))) == [awkward, awkward]


def test_a_terminal_gets_no_control_characters():
    ours, theirs = pty.openpty()
    transcode(encode(pa.table({"\x07": ["\x1b[2J\x9b"]})), "csv", stdout=theirs)
    os.close(theirs)
    shown = b""
    while shown.count(b"\n") < 2:
        shown += os.read(ours, 100)
    os.close(ours)
    assert shown.split() == [b'"\\x07"', b'"\\x1B[2J\\u009B"']
