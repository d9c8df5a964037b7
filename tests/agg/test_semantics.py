"""Names, types, overflow, and the states that pass between modes."""

import errno
import math
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.agg.driver import Refused, aggregate, explain, run, schema_of
from tests.agg.oracle import assert_groups, rows_of
from tests.agg.rig import emulated
from tests.agg.tables import OTHER_NAN
from tests.support import REPO

MOST = 2**63 - 1
DEVICES = pytest.mark.parametrize("operator", [aggregate, emulated], ids=["cpu", "emulated-gpu"])


def one(values, kind, aggs, operator=aggregate, **settings):
    (row,) = rows_of(operator(pa.table({"v": pa.array(values, kind)}), "", aggs, **settings))
    return row


def test_names_take_any_case_spacing_and_quoting():
    table = pa.table({"My Key": [1], "a,b`": [2], "V": [3], "distinct": [4], "*": [None]})
    aggs = """ SUM ( v )AS`x``y` , Max("a,b`") as "as", COUNT( DISTINCT v), count(distinct),
        count(`*`), count( * ), Count(1) as n rows, count(distinct(V)), mean(my key)"""
    got = aggregate(table, " my key , `a,b```", aggs)
    assert got.column_names == [
        *("My Key", "a,b`", "x`y", "as", "count(DISTINCT v)", "count(distinct)", "count(*)"),
        *("count(1)", "n rows", "count(DISTINCT V)", "mean(my key)"),
    ]
    assert rows_of(got) == [(1, 2, 3, 2, 1, 1, 0, 1, 1, 1, 1.0)]


def test_an_exact_name_wins_over_another_case():
    assert rows_of(aggregate(pa.table({"v": [1], "V": [2]}), "", "sum(V), sum(v)")) == [(2, 1)]


def test_keys_alone_give_the_distinct_rows():
    assert_groups(aggregate(pa.table({"k": [1, None, 1, None]}), "k"), [(1,), (None,)], 1)


def test_first_and_last_keep_nulls_unless_told():
    aggs = """first(v), last(v, false), first(v) respect nulls,
        first(v, TRUE), last_value(v ignore nulls), last(v) IGNORE NULLS"""
    assert one([None, 1, 2, None], pa.int8(), aggs) == (None, None, None, 1, 2, 2)


@DEVICES
def test_all_nans_are_one_key_and_the_greatest_value(operator):
    values = [math.nan, OTHER_NAN, 0.0, -0.0, math.inf, None]
    got = operator(pa.table({"v": values}), "v", "count(*)")
    assert_groups(got, [(math.nan, 2), (0.0, 2), (math.inf, 1), (None, 1)], 1)
    assert math.copysign(1, min(got["v"].drop_null().to_pylist(), key=lambda v: v != 0)) == 1
    assert_groups(
        [one(values, None, "min(v), max(v), count(distinct v)", operator)], [(0.0, math.nan, 3)], 0
    )


@DEVICES
@pytest.mark.parametrize(
    ("values", "kind", "wrapped"),
    [
        ([MOST, 1], pa.int64(), -MOST - 1),
        ([-MOST, -2], pa.int64(), MOST),
        ([2**64 - 1], pa.uint64(), -1),
    ],
)
def test_integer_overflow_fails_or_wraps(operator, values, kind, wrapped):
    for mode in "complete", "partial":
        with pytest.raises(Refused, match=r"overflow in sum\(v\).*--no-ansi") as refusal:
            one(values, kind, "sum(v)", operator, mode=mode)
        assert refusal.value.errno == errno.ERANGE
    assert one(values, kind, "sum(v)", operator, ansi=False) == (wrapped,)


@DEVICES
def test_only_the_total_must_fit_so_the_order_of_rows_does_not_matter(operator):
    assert one([MOST] * 50 + [-MOST] * 50 + [7], pa.int64(), "sum(v)", operator) == (7,)
    most = 10**38 - 1
    assert one([most] * 50 + [-most] * 50 + [7], pa.decimal128(38, 0), "sum(v)", operator) == (7,)


@DEVICES
def test_decimal_overflow_fails_or_stays_null_through_later_modes(operator):
    def states(values):
        table = pa.table({"v": pa.array(values, pa.decimal128(38, 0))})
        return operator(table, "", "sum(v), avg(v)", mode="partial", ansi=False)

    with pytest.raises(Refused, match="38 digits"):
        one([10**38 - 1, 1], pa.decimal128(38, 0), "sum(v)", operator)
    with pytest.raises(Refused, match=r"overflow in avg\(v\)"):
        one([10**34], pa.decimal128(38, 0), "avg(v)", operator)
    both = pa.concat_tables([states([10**38 - 1] * 4), states([1]), states([None])])
    merged = operator(both, "", "sum(v), avg(v)", mode="merge", ansi=False)
    final = operator(merged, "", "sum(v), avg(v)", mode="final", ansi=False)
    assert rows_of(final) == [(None, None)]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_decimal_average_rounds_half_up(sign):
    assert one([sign] + [0] * 31, pa.decimal128(3, 0), "avg(v)") == (sign * Decimal("0.0313"),)


@pytest.mark.parametrize(
    ("given", "total", "average"),
    [((5, 2), (15, 2), (9, 6)), ((30, 10), (38, 10), (34, 14)), ((38, 36), (38, 36), (38, 38))],
)
def test_decimal_result_types(given, total, average):
    schema, aggs = pa.schema({"v": pa.decimal128(*given)}), "sum(v), avg(v)"
    staged = schema_of(schema_of(schema, "", aggs, mode="partial"), "", aggs, mode="final")
    assert staged == schema_of(schema, "", aggs)
    assert staged.types == [pa.decimal128(*total), pa.decimal128(*average)]


def test_variance_is_stable_far_from_zero():
    values = [1e12 + step for step in (1, 2, 3, 4)] * 1000
    assert one(values, None, "var_pop(v)") == (pytest.approx(1.25, rel=1e-4),)
    assert one([5], None, "variance(v), stddev(v), var_pop(v)") == (None, None, 0.0)


def test_count_takes_any_column_and_unused_ones_may_be_anything():
    table = pa.table(
        {
            "wide": pa.array([1, None, 1], pa.decimal256(60, 2)),
            "span": pa.array([(1, 2, 3), None, (1, 2, 4)], pa.month_day_nano_interval()),
            "list": [[1], None, []],
            "runs": pa.RunEndEncodedArray.from_arrays([3], [1]),
        }
    )
    aggs = "count(wide), count(span), count(list), count(distinct wide), count(distinct span)"
    assert rows_of(aggregate(table, "", aggs)) == [(2, 2, 2, 1, 2)]


def test_batches_may_have_different_dictionaries():
    batches = [
        pa.record_batch({"k": pa.array(keys).dictionary_encode()}) for keys in (["a", "b"], ["b"])
    ]
    assert_groups(aggregate(batches, "k", "count(*)"), [("a", 1), ("b", 2)], 1)


def test_count_of_a_table_with_no_columns():
    assert rows_of(aggregate(pa.table({"v": [1, 2, 3]}).select([]), "", "count(*)")) == [(3,)]


STATE_QUERY = (
    "k",
    """count(*), sum(i), sum(d), avg(i), avg(d), min(s), first(i), last(s, true), stddev(i),
    count(distinct s)""",
)
STATE_ROWS = pa.table(
    {
        "k": ["a", "a key of more than twelve bytes", None, "a"],
        "i": [1, None, 5, 4],
        "d": pa.array(
            [Decimal("1.50"), None, Decimal("-2.25"), Decimal("1.00")], pa.decimal128(5, 2)
        ),
        "s": ["x", None, "z", "a value of more than twelve bytes"],
    }
)


def test_states_have_sparks_shape():
    schema = schema_of(STATE_ROWS.schema, *STATE_QUERY, mode="partial")
    assert [f"{field.name} {field.type}" for field in schema] == [
        "k string",
        "v1:distinct(s):value string",
        "v1:count(*):count int64",
        "v1:sum(i):sum int64",
        *("v1:sum(d):sum decimal128(15, 2)", "v1:sum(d):isEmpty bool"),
        *("v1:avg(i):sum double", "v1:avg(i):count int64"),
        *("v1:avg(d):sum:5 decimal128(15, 2)", "v1:avg(d):count int64"),
        "v1:min(s):min string",
        *("v1:first(i):first int64", "v1:first(i):valueSet bool"),
        *("v1:last(s,true):last string", "v1:last(s,true):valueSet bool"),
        *(f"v1:stddev_samp(i):{part} double" for part in ("n", "avg", "m2")),
    ]


def test_merging_keeps_the_states_names_however_the_query_is_typed():
    aggs = "sum(I), avg(D), count(distinct S), count(distinct s)"
    states = schema_of(STATE_ROWS.schema, "K", aggs, mode="partial")
    assert schema_of(states, "K", aggs, mode="merge") == states


def test_stored_states_of_version_1_still_finish_and_partition_alike():
    stored = pa.ipc.open_file(REPO / "tests/fixtures/agg-states-v1/states.arrow").read_all()
    want = aggregate(STATE_ROWS, *STATE_QUERY)
    assert_groups(aggregate(stored, *STATE_QUERY, mode="final"), want, 1)
    assert_groups(aggregate(STATE_ROWS, *STATE_QUERY, mode="partial", partitions=1000), stored, 2)


def test_states_survive_a_shuffle_that_widens_strings_and_reorders_columns():
    states = aggregate(STATE_ROWS, *STATE_QUERY, mode="partial")
    widened = [
        (field.name, pa.large_string() if field.type == pa.string() else field.type)
        for field in states.schema
    ]
    shuffled = states.cast(pa.schema(widened)).select(states.column_names[::-1])
    got = aggregate(shuffled, *STATE_QUERY, mode="final")
    assert_groups(got, aggregate(STATE_ROWS, *STATE_QUERY), 1)


@pytest.mark.parametrize("partitions", [8, 1 << 20])
def test_partitions_are_even_and_ignore_how_a_key_is_encoded(partitions):
    keys = pa.array([f"key {number:>{number % 20}}" for number in range(2000)])
    placed = []
    for column in keys, keys.cast(pa.large_string()), keys.dictionary_encode():
        result = run(pa.table({"k": column}), "k", mode="partial", partitions=partitions)
        assert all(len(batch[1].unique()) == 1 for batch in result.batches)
        placed.append(dict(rows_of(result.table)))
    assert placed[0] == placed[1] == placed[2]
    eighths = [number * 8 // partitions for number in placed[0].values()]
    assert all(200 < eighths.count(eighth) < 300 for eighth in range(8))


def test_the_plan_numbers_children_before_parents():
    assert explain(STATE_ROWS.schema, "k", "avg(i) as `a\nb`, count(distinct i)") == (
        "HashAggregate [loreId=1] mode=complete keys=[k: string] "
        "results=[a?b: float64, count(DISTINCT i): int64] ansi=true\n"
        "+- Scan [loreId=0] columns=[k: string, i: int64]\n"
    )


def test_the_report_says_what_ran():
    report = run(STATE_ROWS.to_batches(3), "k", "count(*)", threads=1, memory=64 << 20).report
    assert (report.device, report.threads, report.memory) == (2, 1, 64 << 20)
    assert (report.rows_in, report.batches_in, report.rows_out, report.batches_out) == (4, 2, 3, 1)
    assert 0 < report.peak_memory <= report.memory
    assert report.spilled_bytes == report.spill_depth == 0
