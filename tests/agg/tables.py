"""Seeded tables of every type, with the values that are easy to get wrong."""

import itertools
import math
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa

INTEGERS = [getattr(pa, f"{u}int{bits}")() for u in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
DECIMALS = [pa.decimal128(5, 0), pa.decimal128(12, 2), pa.decimal128(30, 10), pa.decimal64(15, 3)]
NUMBERS = INTEGERS + FLOATS + DECIMALS
TIMES = [pa.date32(), pa.date64(), pa.timestamp("us", "UTC"), pa.timestamp("s"), pa.duration("ms")]
STRINGS = [pa.string(), pa.large_string(), pa.string_view()]
BINARIES = [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3), pa.binary(20)]
DICTIONARIES = [
    pa.dictionary(pa.int32(), pa.string()),
    pa.dictionary(pa.uint16(), pa.large_binary()),
    pa.dictionary(pa.uint32(), pa.string_view()),
    pa.dictionary(pa.int16(), pa.float64()),
    pa.dictionary(pa.int64(), pa.decimal128(12, 2)),
]
TYPES = [pa.bool_(), pa.null(), *NUMBERS, *TIMES, *STRINGS, *BINARIES, *DICTIONARIES]
OTHER_NAN = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_0000_0123))[0]

ANY_TYPE = ("count({})", "count(distinct {})", "min({})", "max({})", "first({})", "last({})")
ANY_TYPE += ("first({}, true)", "last({}, true)")
NUMERIC = ("sum({})", "avg({})", "var_samp({})", "var_pop({})", "stddev_samp({})", "stddev_pop({})")


def value_type(kind):
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def functions_for(kind):
    return ANY_TYPE + NUMERIC if value_type(kind) in NUMBERS else ANY_TYPE


def text(rng):
    length = rng.choice([0, 1, 3, 4, 5, 8, 11, 12, 13, 16, 17, 40, rng.randrange(200)])
    shared = "common prefix of many"[: rng.choice([0, 0, 4, 12, 21])]
    return (shared + "".join(rng.choices("ab\0 é日", k=length)))[:length]


def value(rng, kind, tame):
    """`tame` leaves out values whose sums overflow or are not finite."""
    wild = not tame and rng.random() < 0.2
    if pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        if wild:
            return rng.choice([limits.min, limits.max, 0, limits.max - 1])
        return rng.randint(max(limits.min, -(10**9)), min(limits.max, 10**9))
    if pa.types.is_floating(kind):
        odd = [math.nan, OTHER_NAN, math.inf, -math.inf, 0.0, -0.0, 2.0**-24]
        return rng.choice(odd) if wild else rng.randint(-1000, 1000) / 8
    if pa.types.is_decimal(kind):
        most = 10**kind.precision - 1
        return Decimal(
            f"{rng.choice([most, -most]) if wild else rng.randint(-most, most)}E-{kind.scale}"
        )
    if kind in TIMES:
        return rng.randint(-20000, 20000) * (
            1 if kind == pa.date32() else 86_400_000 // 1000 ** (kind == pa.timestamp("s"))
        )
    if pa.types.is_fixed_size_binary(kind):
        return bytes(rng.choices(b"\0a\xff", k=kind.byte_width))
    if kind in STRINGS:
        return text(rng)
    if kind in BINARIES:
        return text(rng).encode()[: rng.randrange(1, 300)]
    return rng.random() < 0.5 if kind == pa.bool_() else None


def column(rng, kind, rows, distinct, nulls=0.15, tame=False):
    plain = value_type(kind)
    pool = [value(rng, plain, tame) for _ in range(distinct)]
    if pa.types.is_dictionary(kind):  # with nulls and repeats among its values too
        pool.append(None)
        picks = [None if rng.random() < nulls else rng.randrange(len(pool)) for _ in range(rows)]
        values = pa.array([None, *pool], plain).slice(1)
        return pa.DictionaryArray.from_arrays(pa.array(picks, kind.index_type), values)
    values = [None if rng.random() < nulls else rng.choice(pool) for _ in range(rows)]
    if kind == pa.float16():
        mask = np.array([item is None for item in values], bool)
        return pa.array(
            np.array([item or 0.0 if item is None else item for item in values], np.float16),
            mask=mask,
        )
    return pa.array(values, kind)


def split(rng, table, pieces):
    """Uneven batches with offsets of their own, some empty."""
    cuts = [0, *sorted(rng.randint(0, len(table)) for _ in range(pieces - 1)), len(table)]
    whole = pa.RecordBatch.from_arrays(
        [c.combine_chunks() for c in table.columns], schema=table.schema
    )
    return [whole.slice(start, end - start) for start, end in itertools.pairwise(cuts)]


def random_query(rng, rows, types=TYPES, tame=False):
    """A table, its keys and some aggregates."""
    columns, keys, aggs = {}, [], []
    for number in range(rng.choice([0, 1, 1, 2, 3, 5])):
        keys.append(f"k{number}")
        distinct = rng.choice([1, 3, 20, rows // 2 + 1])
        columns[keys[-1]] = column(rng, rng.choice(types), rows, distinct, rng.choice([0, 0.1]))
    for number in range(rng.randint(1, 4)):
        kind, nulls = rng.choice(types), rng.choice([0, 0.2, 0.95])
        columns[f"v{number}"] = column(rng, kind, rows, rng.choice([5, 300]), nulls, tame)
        aggs += [f.format(f"v{number}") for f in rng.sample(functions_for(kind), rng.randint(1, 4))]
    aggs += ["count(*)"] * rng.randint(0, 1)
    rng.shuffle(aggs)
    return pa.table(columns), keys, aggs
