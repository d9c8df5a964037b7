"""Bad queries, types, states and batches each get one line that names the cause."""

import errno

import polars as pl
import pyarrow as pa
import pytest

from tests.agg.driver import Refused, aggregate, run
from tests.device.stand_in import gpu_name
from tests.support import SPILLFS, assert_refused, commands
from tests.support.caps import call_capped, capped

TABLE = pa.table(
    {
        "k": [1],
        "v": [1.5],
        "s": ["x"],
        "nested": [[1]],
        "wide": pa.array([1], pa.decimal256(50, 0)),
        "runs": pa.RunEndEncodedArray.from_arrays([1], [1]),
        "twin": [1],
        "TWIN": [1],
        "line\nbreak": [1],
    }
)


def assert_refuses(words, *arguments, code=errno.EINVAL, **settings):
    with pytest.raises(Refused) as refusal:
        aggregate(*arguments, **settings)
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert refusal.value.errno == code


@pytest.mark.parametrize(
    ("by", "aggs", "words"),
    [
        ("", " ", "nothing to compute"),
        ("k,", "", "expected a name at the end of the keys"),
        ("k,K", "", "given twice"),
        ("`k", "", "closing quote"),
        ("f(k)", "", "at character 2"),
        ("", "sum", "expected '('"),
        ("", "sum()", "expected a name at character 5"),
        ("", "sum(v", "expected ')'"),
        ("", "sum(v) total", "'as NAME'"),
        ("", "sum(v),,", "expected a function"),
        ("", "sum(*)", "only count takes *"),
        ("", "sum(distinct v)", "only count takes distinct"),
        ("", "count(distinct k, v)", "one column"),
        ("", "first(v, maybe)", "true or false"),
        ("", "median(v)", "unknown function 'median'; use count, sum"),
        ("", "sum(missing)", "unknown column 'missing'; the input's columns are: k, v, s, nested"),
        ("Twin", "", "more than one column"),
        ("nested", "", "'nested' has the unsupported type list"),
        ("", "sum(s)", "'s' has the unsupported type string: sum needs integers"),
        ("", "max(wide)", "decimal256(50, 0)"),
        ("", "count(runs)", "run-end"),
        ("", "count(distinct nested)", "flat column"),
    ],
)
def test_a_bad_query(by, aggs, words):
    assert_refuses(words, TABLE, by, aggs)


@pytest.mark.parametrize(
    ("words", "query"),
    [
        ("more than 10000", {"aggs": "count(*)," * 10000 + "count(*)"}),
        ("more than 10000", {"by": ",".join(f"k{number}" for number in range(10001))}),
        ("too many partitions", {"by": "k", "mode": "partial", "partitions": 1 << 30}),
    ],
    ids=["aggregates", "keys", "partitions"],
)
def test_a_query_past_a_limit_is_refused_quickly(words, query):
    call_capped(lambda: assert_refuses(words, TABLE, **query))


def test_an_input_past_a_limit_is_refused_quickly(tmp_path):
    deep = pa.int8()
    for _ in range(64):
        deep = pa.list_(deep)
    for fields, words in ([deep], "nested over 64"), ([pa.null()] * 100_001, "over 100000 fields"):
        path = tmp_path / "input.arrows"
        path.write_bytes(pa.schema([("", kind) for kind in fields]).serialize())
        result = commands.run(*capped(), SPILLFS, "agg", path, "--agg", "count(*)", check=False)
        assert_refused(result, words)


def test_a_long_list_of_columns_is_cut():
    assert_refuses(" more", pa.table({f"column {n}": [1] for n in range(500)}), "k")


def test_bad_options():
    assert_refuses("only states can be partitioned", TABLE, "k", partitions=2)
    assert_refuses("upgrade", TABLE, "k", flags=1 << 20)
    assert_refuses("the CPU cannot read", TABLE, "k", flags=2)


def test_states_that_do_not_match():
    states = aggregate(TABLE, "k", "min(v), sum(v)", mode="partial")
    newer = states.rename_columns([name.replace("v1:", "v2:") for name in states.column_names])
    retyped = states.set_column(2, states.column_names[2], pa.array([1], pa.int32()))
    for mode in "merge", "final":
        assert_refuses("holds no states", TABLE, "k", "min(v)", mode=mode)
        assert_refuses("no state for max(v)", states, "k", "max(v), sum(v)", mode=mode)
        assert_refuses("'v1:sum(v):sum' that this query lacks", states, "k", "min(v)", mode=mode)
        assert_refuses("'k' that this query lacks", states, "", "min(v), sum(v)", mode=mode)
        assert_refuses("not of version v1", newer, "k", "min(v), sum(v)", mode=mode)
        assert_refuses("cannot be of type int32", retyped, "k", "min(v), sum(v)", mode=mode)


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_outside_its_dictionary(index):
    keys = pa.DictionaryArray.from_arrays(pa.array([0, index], pa.int8()), ["a", "b"], safe=False)
    assert_refuses(f"index {index} is outside a dictionary of 2", pa.table({"k": keys}), "k")


def test_a_batch_that_does_not_match_its_schema():
    batches = [pa.record_batch({"k": ["a"]}), pa.record_batch({"k": [1]})]
    assert_refuses("does not match the input's schema", batches, "k")


def test_the_inputs_own_failure_is_passed_on():
    def batches():
        yield from TABLE.to_batches() * 200
        raise ValueError("the source broke")

    reader = pa.RecordBatchReader.from_batches(TABLE.schema, batches())
    assert_refuses("the source broke", reader, "k", "count(distinct v)", threads=3)


def test_the_gpu_is_never_quietly_replaced():
    if gpu_name():
        pytest.skip("this machine has a GPU")
    assert_refuses("cannot use the GPU", TABLE, "k", device="gpu", code=errno.ENODEV)
    assert run(TABLE, "k", device="auto").report.device == 2


@pytest.mark.parametrize("query", [["--by", "k"], ["--agg", "sum(k)"]])
def test_a_type_that_is_not_standard_arrow(cli, tmp_path, query):
    pl.DataFrame({"k": [1]}, schema={"k": pl.Int128}).write_ipc(tmp_path / "wide.arrow")
    assert_refused(cli("agg", tmp_path / "wide.arrow", *query, check=False), "'k'", "cast it")
