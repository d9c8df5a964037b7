"""Spark SQL's aggregates in exact arithmetic. Overflow is as without ANSI mode."""

import math
import re
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa

from tests.agg.tables import value_type


def values_of(column):
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    values = column.to_pylist()
    if column.type == pa.float16():
        return [None if item is None else float(item) for item in values]
    return values


def rows_of(table):
    return list(zip(*map(values_of, table.columns), strict=True))


def rank(item):
    """Equal for values that are one key; NaN is the greatest."""
    if isinstance(item, float):
        return (1, 0.0) if math.isnan(item) else (0, item)
    return (0, item.encode() if isinstance(item, str) else item)


def decimal(exact, precision, scale):
    digits = math.floor(abs(exact) * Fraction(10) ** scale + Fraction(1, 2))
    return Decimal(f"{'-' * (exact < 0)}{digits}E{-scale}") if digits < 10**precision else None


def spread(function, values):
    count = len(values) - function.endswith("samp")
    if count < 1:
        return None
    if not all(map(math.isfinite, values)):
        return math.nan
    exact = [Fraction(float(item)) for item in values]
    variance = (sum(item * item for item in exact) - sum(exact) ** 2 / len(exact)) / count
    return math.sqrt(variance) if function.startswith("std") else float(variance)


def arithmetic(function, kind, values):
    if function not in ("sum", "avg"):
        return spread(function, values)
    if pa.types.is_decimal(kind):
        total = sum(map(Fraction, values))
        bounded = decimal(total, min(38, kind.precision + 10), kind.scale)
        if function == "sum" or bounded is None:
            return bounded
        return decimal(total / len(values), min(38, kind.precision + 4), min(38, kind.scale + 4))
    if function == "avg":
        average = sum(map(float, values)) / len(values)
        return Near(average, max(abs(item) for item in values) * 1e-12)
    return (sum(values) + 2**63) % 2**64 - 2**63 if pa.types.is_integer(kind) else sum(values)


class Near(float):
    """A value whose terms may have cancelled, so that its error is not relative to itself."""

    def __new__(cls, value, error):
        made = super().__new__(cls, value)
        made.error = error if math.isfinite(error) else 0
        return made


def evaluate(function, modifier, kind, everything):
    values = [item for item in everything if item is not None]
    if function == "count":
        return len(set(map(rank, values))) if modifier else len(values)
    if function in ("first", "last"):
        chosen = values if modifier else everything
        return chosen[-(function == "last")] if chosen else None
    if not values:
        return None
    if function in ("min", "max"):
        return (min if function == "min" else max)(values, key=rank)
    return arithmetic(function, kind, values)


def expected(table, keys, aggs):
    columns = {name: values_of(table[name]) for name in table.column_names} | {
        "*": [1] * len(table)
    }
    groups = {} if keys else {(): []}
    for row in range(len(table)):
        groups.setdefault(tuple(rank(columns[key][row]) for key in keys), []).append(row)
    calls = [re.fullmatch(r"(\w+)\((distinct )?([\w*]+)(, true)?\)", agg).groups() for agg in aggs]
    kinds = {field.name: value_type(field.type) for field in table.schema}
    return [
        tuple(columns[key][rows[0]] for key in keys)
        + tuple(
            evaluate(function, distinct or skip, kinds.get(name), [columns[name][r] for r in rows])
            for function, distinct, name, skip in calls
        )
        for rows in groups.values()
    ]


def same(got, want):
    if not isinstance(got, float) or not isinstance(want, float):
        return got == want
    tolerance = max(getattr(want, "error", 0), 1e-9)
    return rank(got) == rank(want) or math.isclose(got, want, rel_tol=1e-9, abs_tol=tolerance)


def assert_groups(got, want, key_count):
    """Tables or lists of rows hold the same groups, each once, in any order."""
    got, want = (rows_of(side) if isinstance(side, pa.Table) else side for side in (got, want))
    assert len(got) == len(want)
    wanted = {tuple(map(rank, row[:key_count])): row for row in want}
    for row in got:
        other = wanted.pop(tuple(map(rank, row[:key_count])))
        assert all(same(a, b) for a, b in zip(row, other, strict=True)), (row, other)


def assert_right(got, table, keys, aggs):
    assert_groups(got, expected(table, keys, aggs), len(keys))
