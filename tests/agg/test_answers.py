"""Results agree with Spark's recorded answers, with DuckDB, and with exact arithmetic."""

import csv
import itertools
import random
import re
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from tests.agg import tables
from tests.agg.driver import aggregate, run
from tests.agg.oracle import assert_groups, assert_right
from tests.agg.rig import emulated
from tests.support import SOAK

SEEDS = range(400 if SOAK else 25)
DEVICES = pytest.mark.parametrize("operator", [aggregate, emulated], ids=["cpu", "emulated-gpu"])


def in_stages(rng, operator, table, by, aggs, **settings):
    """Partial runs over stretches of rows, a shuffle, then a merge and a final per partition."""
    partitions = rng.choice([1, 3, 7])
    shuffled = {}
    for piece in tables.split(rng, table, rng.randint(1, 4)):
        states = operator([piece], by, aggs, mode="partial", partitions=partitions, **settings)
        for batch in states.to_batches():
            (partition,) = set(batch["spillfs_partition"].to_pylist())
            assert 0 <= partition < partitions
            shuffled.setdefault(partition, []).append(batch)
    results = []
    for part in shuffled.values() or [states]:
        merged = operator(part, by, aggs, mode="merge", **settings) if rng.random() < 0.5 else part
        results.append(operator(merged, by, aggs, mode="final", **settings))
    return pa.concat_tables(results)


def parse(text, kind):
    if text == "\\N":
        return None
    if pa.types.is_string(kind):
        return text
    return (Decimal if pa.types.is_decimal(kind) else int if pa.types.is_integer(kind) else float)(
        text
    )


@DEVICES
@pytest.mark.parametrize("key", ["k_i32", "k_f64", "k_str", "nokey"])
def test_sparks_answers(shared_data, operator, key):
    folder = shared_data / "spark-groupby"
    table = pa.ipc.open_file(folder / "edge-input.arrow").read_all()
    sql = (folder / "edge-queries.sql").read_text()
    aggs = re.search(rf"-{key}\.csv\nSELECT (?:{key}, )?(.*) FROM", sql)[1]
    by = "" if key == "nokey" else key
    with (folder / f"edge-spark-{key}.csv").open(newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)

    for got in operator(table, by, aggs), in_stages(random.Random(1), operator, table, by, aggs):
        assert got.column_names == header
        want = [tuple(map(parse, line, got.schema.types)) for line in lines]
        assert_groups(got, want, len(by) > 0)
        assert got.schema.field("sum_v_dec").type == pa.decimal128(22, 2)
        assert got.schema.field("avg_v_dec").type == pa.decimal128(16, 6)


@DEVICES
@pytest.mark.parametrize("kind", tables.TYPES, ids=str)
def test_every_type_as_key_and_as_value(operator, kind):
    rng = random.Random(str(kind))
    table = pa.table(
        {"k": tables.column(rng, kind, 300, 25), "v": tables.column(rng, kind, 300, 60)}
    )
    aggs = [function.format("v") for function in tables.functions_for(kind)]
    query = ("k", ",".join(aggs))
    whole = operator(tables.split(rng, table, 3), *query, ansi=False)
    staged = in_stages(rng, operator, table, *query, ansi=False)
    assert whole.schema == staged.schema
    assert_right(whole, table, ["k"], aggs)
    assert_right(staged, table, ["k"], aggs)


@DEVICES
@pytest.mark.concurrent
@pytest.mark.parametrize("seed", SEEDS)
def test_random_queries_agree_with_exact_arithmetic(operator, seed):
    rng = random.Random(seed)
    table, keys, aggs = tables.random_query(rng, rng.choice([0, 1, 70, 1500]))
    query = (",".join(keys), ",".join(aggs))
    settings = {"ansi": False, "threads": rng.randint(1, 4), "memory": rng.choice([1, 256 << 20])}
    assert_right(operator(tables.split(rng, table, 9), *query, **settings), table, keys, aggs)
    assert_right(in_stages(rng, operator, table, *query, **settings), table, keys, aggs)


def in_duckdb(agg, table):
    """DuckDB averages decimals as doubles, and needs to be told the order for first and last."""
    function, column, skip = re.fullmatch(r"(\w+)\((.*?)(, true)?\)", agg).groups()
    if function in ("first", "last"):
        return f"{function}({column} order by n)" + f" filter ({column} is not null)" * bool(skip)
    if function == "avg" and pa.types.is_decimal(table[column].type):
        return None
    return agg


@pytest.mark.parametrize("seed", SEEDS)
def test_random_queries_agree_with_duckdb_under_any_split(seed):
    rng = random.Random(seed)
    types = [pa.bool_(), *tables.INTEGERS, *tables.FLOATS[1:], *tables.DECIMALS[:3], pa.date32()]
    types += [*tables.STRINGS, pa.binary(), tables.DICTIONARIES[0]]
    table, keys, aggs = tables.random_query(rng, rng.choice([5, 400, 6000]), types, tame=True)
    aggs = ["count(*)", *(agg for agg in aggs if in_duckdb(agg, table))]
    select = ", ".join(keys + [in_duckdb(agg, table) for agg in aggs])
    with duckdb.connect() as database:
        plain = [column.cast(tables.value_type(column.type)) for column in table.columns]
        database.register("t", pa.table([*plain, range(len(table))], [*table.column_names, "n"]))
        want = pa.table(database.sql(f"select {select} from t group by all"))

    query = (",".join(keys), ",".join(aggs))
    assert_groups(aggregate(tables.split(rng, table, rng.randint(1, 40)), *query), want, len(keys))
    assert_groups(in_stages(rng, aggregate, table, *query), want, len(keys))


@DEVICES
def test_states_of_4_8_and_16_bytes_work_in_every_order(operator):
    rng = random.Random(2)
    kinds = {"k": pa.int8(), "a": pa.int32(), "b": pa.float64(), "c": pa.decimal128(30, 10)}
    table = pa.table({name: tables.column(rng, kind, 200, 9) for name, kind in kinds.items()})
    for aggs in itertools.permutations(["min(a)", "sum(b)", "sum(c)", "max(c)"]):
        assert_right(operator(table, "k", ",".join(aggs)), table, ["k"], aggs)


@DEVICES
def test_any_number_of_keys_and_aggregates(operator):
    rng = random.Random(3)
    kinds = itertools.islice(itertools.cycle(tables.TYPES), 150)
    half = pa.table({f"c{i}": tables.column(rng, kind, 20, 3) for i, kind in enumerate(kinds)})
    table, keys = pa.concat_tables([half, half]), half.column_names
    aggs = [f"{function}({name})" for name in keys for function in ("max", "count", "last")]
    assert_right(operator(table, ",".join(keys), ",".join(aggs)), table, keys, aggs)


def test_states_are_the_same_from_either_device():
    for seed in range(10):
        table, keys, aggs = tables.random_query(random.Random(seed), 300, tame=True)
        query = (table, ",".join(keys), ",".join(aggs))
        cpu, gpu = (f(*query, mode="partial", partitions=5) for f in (aggregate, emulated))
        assert cpu.schema == gpu.schema
        assert_groups(gpu, cpu, len(keys) + sum("distinct" in name for name in cpu.column_names))


@pytest.mark.parametrize(("keys", "rows"), [("k", 0), ("", 1)])
@pytest.mark.parametrize("batches", [0, 2])
def test_empty_input(keys, rows, batches):
    schema = pa.schema({"k": pa.string(), "v": pa.int32()})
    empty = [pa.RecordBatch.from_pylist([], schema)] * batches
    aggs = "count(*), count(distinct v), sum(v), avg(v), min(k), first(v), var_pop(v)"
    want = [(0, 0, None, None, None, None, None)] * rows

    def source():
        return pa.RecordBatchReader.from_batches(schema, empty)

    states = run(source(), keys, aggs, mode="partial").table
    assert len(states) == rows
    assert_groups(aggregate(source(), keys, aggs), want, 0)
    assert_groups(aggregate(states, keys, aggs, mode="final"), want, 0)
    assert_groups(aggregate(states.slice(0, 0), keys, aggs, mode="final"), want, 0)
