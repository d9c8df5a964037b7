"""Tables beyond the memory limit, ledgers that refuse, and spills that fail."""

import errno
import functools
import json
import math
import random
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.agg import tables
from tests.agg.driver import Refused, run
from tests.agg.oracle import assert_groups, assert_right
from tests.agg.rig import Rig
from tests.support import BUILD, MIB, SOAK
from tests.support.paths import SANITIZED

QUERY = ("k", "sum(v), count(*), first(v), last(v)")


@functools.cache
def numbers(rows, groups):
    """A table, and its answer to QUERY in the order of the keys."""
    keys, values = np.random.default_rng(rows).integers(0, groups, rows), np.arange(rows)
    table = pa.table({"k": keys * 7919, "v": values})
    calls = [("v", name) for name in ("sum", "count", "first", "last")]
    return table, table.group_by("k", use_threads=False).aggregate(calls).sort_by("k")


def assert_equal(got, want):
    assert got.sort_by("k").columns == want.columns


@pytest.mark.concurrent
@pytest.mark.parametrize(
    ("memory", "threads", "depth"), [(1, 1, 2), (8 * MIB, 1, 1), (48 * MIB, 3, 1), (1 << 30, 3, 0)]
)
@pytest.mark.parametrize("groups", [500_000, 1 << 40], ids=["repeated", "distinct"])
def test_a_table_beyond_the_limit_is_repartitioned(memory, threads, depth, groups):
    table, want = numbers(800_000, groups)
    result = run(table.to_batches(50_000), *QUERY, memory=memory, threads=threads)
    assert_equal(result.table, want)
    assert result.report.spill_depth >= depth if depth else result.report.spilled_bytes == 0
    assert result.report.peak_memory <= max(memory, 5 * MIB)


def test_keys_that_come_in_long_cycles_are_learnt_rather_than_spilled():
    batch = pa.record_batch({"k": np.arange(150_000)})
    result = run([batch] * 60, "k", "count(*)", memory=128 * MIB, threads=1)
    assert (len(result.table), result.table[1].unique().to_pylist()) == (150_000, [60])
    assert result.report.spilled_bytes == 0


def test_a_tiny_budget_with_tiny_batches_and_repeated_and_nan_keys():
    rng = random.Random(4)
    keys = [
        rng.choice([math.nan, tables.OTHER_NAN, 1.0, None, rng.random()]) for _ in range(40_000)
    ]
    table, aggs = (
        pa.table({"k": keys, "v": range(len(keys))}),
        ["sum(v)", "count(distinct v)", "last(v)"],
    )
    result = run(table.to_batches(3), "k", ",".join(aggs), memory=1)
    assert result.report.spill_depth > 0
    assert_right(result.table, table, ["k"], aggs)


@pytest.mark.parametrize("seed", range(40 if SOAK else 3))
def test_every_kind_of_state_survives_spilling(seed):
    rng = random.Random(seed)
    table, keys, aggs = tables.random_query(rng, 6000)
    ids = [f"{rng.randrange(4000)} {'long ' * 60}" for _ in range(len(table))]
    table, keys = table.append_column("id", pa.array(ids)), [*keys, "id"]
    aggs += ["max(id)", "last(id)"]
    result = run(tables.split(rng, table, 5), ",".join(keys), ",".join(aggs), memory=1, ansi=False)
    assert result.report.spill_depth > 0
    assert_right(result.table, table, keys, aggs)


def test_strings_longer_than_the_limit_and_than_a_chunk():
    giants = [letter * (3 * MIB + number) for number, letter in enumerate("abc")]
    table = pa.table({"k": giants * 3, "v": [giant[n:] for n in (20, 10, 0) for giant in giants]})
    got = run(table, "k", "max(v), count(*)", memory=1).table
    assert_groups(got, [(giant, giant, 3) for giant in giants], 1)


def test_one_group_whose_string_keeps_growing():
    table = pa.table({"v": ["a" * length for length in range(0, 30_000, 16)]})
    result = run(table, "", "max(v), last(v), count(*)", memory=1)
    assert result.report.spill_depth > 0
    assert_right(result.table, table, [], ["max(v)", "last(v)", "count(*)"])


@pytest.mark.concurrent
@pytest.mark.parametrize(("quota", "threads"), [(5 * MIB, 1), (12 * MIB, 2), (28 * MIB, 4)])
def test_it_shrinks_to_what_other_tasks_leave(quota, threads):
    table, want = numbers(300_000, 1 << 40)
    rig = Rig(quota=quota)
    assert_equal(rig.run(table, *QUERY, memory=1 << 30, threads=threads), want)
    assert rig.retries > 0
    assert rig.spilled_bytes > 0


def test_too_small_a_quota_says_how_much_would_do():
    with pytest.raises(Refused, match=r"about 5 MiB.*raise the quota"):
        Rig(quota=MIB).run(numbers(100, 10)[0], *QUERY)


def sweep(fail_with, fail_every):
    """Fails each call to the environment in turn. Yields the refusal, or None if all was well."""
    table, want = numbers(9000, 1 << 40)
    for call in range(1, 1000):
        rig = Rig(fail_at=call, fail_every=fail_every, fail_with=fail_with)
        try:
            assert_equal(rig.run(table, *QUERY, memory=1), want)
        except Refused as refusal:
            yield refusal
        else:
            if not rig.faults:
                assert rig.spilled_bytes > 0
                return
            yield None
    pytest.fail("the faults never ran out")


def test_retry_at_any_call_changes_nothing():
    assert set(sweep(errno.EAGAIN, 0)) == {None}


@pytest.mark.parametrize("every", [0, 1], ids=["once", "lasting"])
@pytest.mark.parametrize(
    ("code", "words"),
    [(errno.E2BIG, "raise the quota"), (errno.ENOSPC, "no space"), (errno.EIO, "Input/output")],
)
def test_a_failure_at_any_call_is_survived_or_reported_and_leaks_nothing(code, words, every):
    refusals = [refusal for refusal in sweep(code, every) if refusal]
    assert refusals
    assert all(words in str(refusal) for refusal in refusals)


def peak_heap(process):
    peak = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            peak = max(peak, int(line.split()[1]) << 10 if line.startswith("RssAnon") else 0)
        time.sleep(0.002)
    return peak


@pytest.mark.deadline(600)
@pytest.mark.parametrize("memory", [16 * MIB, *[None] * SOAK])
def test_input_ten_times_the_quota_with_distinct_keys(make_mount, memory):
    quota, step = 32 * MIB, 1 << 17
    rows = 10 * quota // 64
    mount = make_mount(host_quota=str(quota))
    schema = pa.schema({"k": pa.int64(), "a": pa.int64(), "b": pa.binary(48)})
    with (mount / "in.arrow").open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        for start in range(0, rows, step):
            row = np.arange(start, start + step)
            wide = pa.Array.from_buffers(pa.binary(48), step, [None, pa.py_buffer(row.repeat(6))])
            writer.write_batch(pa.record_batch([row % (rows - 1000) * 7919, row, wide], schema))

    command = [
        BUILD / "bin/spillfs",
        "agg",
        mount / "in.arrow",
        "-o",
        mount / "out.arrow",
        "--json",
    ]
    command += ["--by", "k", "--agg", "sum(a), count(b)", "--device", "cpu"]
    command += ["--memory", str(memory)] if memory else []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        heap = peak_heap(process)
        assert process.returncode == 0
        report = json.load(process.stdout)

    assert report["spilled_bytes"] > 5 * quota
    assert report["peak_memory"] <= (memory or quota)
    assert SANITIZED or 0 < heap <= (memory or quota) + 32 * MIB
    assert mount.status()["tiers"]["host"]["peak"] <= quota
    assert sorted(path.name for path in Path(mount).iterdir()) == ["in.arrow", "out.arrow"]
    with (mount / "out.arrow").open("rb") as file:
        got = pa.ipc.open_file(file).read_all()
    key, count = pc.divide(got["k"], 7919).to_numpy(), got[2].to_numpy()
    assert (np.bincount(key) == np.ones(rows - 1000)).all()
    assert (count == 1 + (key < 1000)).all()
    assert (got[1].to_numpy() == key * count + (count - 1) * (rows - 1000)).all()
