"""The GPU path's growth, draining, lanes and failures, with its kernels run by CPU threads."""

import errno
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.agg import tables
from tests.agg.driver import DEVICE_INPUT, Refused, aggregate
from tests.agg.oracle import assert_groups, assert_right
from tests.agg.rig import Rig, stand_in
from tests.support import MIB, SOAK

AGGS = "sum(v), avg(v), min(v), first(v), last(v), count(*)"


def numbers(rows, groups):
    return pa.table({"k": np.random.default_rng(1).integers(0, groups, rows), "v": np.arange(rows)})


def check(rig, table, batch_rows=5000, aggs=AGGS, **settings):
    got = rig.run(table.to_batches(batch_rows), "k", aggs, **settings)
    assert got.sort_by("k") == aggregate(table, "k", aggs).sort_by("k")
    return rig


@pytest.fixture
def control():
    controls = stand_in()
    yield controls
    controls.delay_us = controls.fail_at = controls.lasting = controls.no_register = 0
    assert (controls.allocated, controls.registered) == (0, 0)


@pytest.mark.concurrent
def test_few_groups_are_combined_in_shared_memory():
    rig = check(Rig(emulate=1, device_memory=64 * MIB), numbers(40_000, 100), threads=4)
    assert rig.shared_launches > 0
    assert rig.global_launches == rig.device_growths == rig.device_drains == 0


@pytest.mark.concurrent
def test_many_groups_go_to_the_global_table_which_grows():
    table, aggs = numbers(80_000, 60_000), "sum(v), avg(v), min(v), count(*)"
    rig = check(Rig(emulate=1, device_memory=48 * MIB), table, aggs=aggs, threads=3)
    assert rig.global_launches > rig.shared_launches
    assert rig.device_growths > 0
    assert rig.device_drains == 0


@pytest.mark.concurrent
def test_states_that_need_a_lock_keep_shared_memory_for_a_common_key():
    rows = np.arange(40_000)
    table = pa.table({"k": pa.array(rows, mask=rows % 2 == 0), "v": rows})
    rig = check(Rig(emulate=1, device_memory=48 * MIB), table, threads=3)
    assert rig.shared_launches > rig.global_launches == 0


@pytest.mark.concurrent
@pytest.mark.parametrize(("device", "host", "threads"), [(MIB, 1, 1), (32 * MIB, 32 * MIB, 2)])
def test_a_full_table_drains_to_the_host_which_spills(device, host, threads):
    table = numbers(150_000, 1 << 20)
    rig = check(Rig(emulate=1, device_memory=device), table, memory=host, threads=threads)
    assert rig.device_drains > 0
    assert rig.spilled_bytes > 0


@pytest.mark.concurrent
def test_lanes_copy_at_once_from_pinned_memory_and_wait_for_their_copies(control):
    control.delay_us, control.peak_copying = 2000, 0
    before = control.registered_copy_bytes
    check(Rig(emulate=1, device_memory=64 * MIB), numbers(100_000, 500), threads=4)
    assert control.peak_copying > 1
    assert control.registered_copy_bytes - before > 16 * 100_000


def test_memory_that_cannot_be_pinned_still_works(control):
    control.no_register = 1
    check(Rig(emulate=1, device_memory=MIB), numbers(5000, 500))


@pytest.mark.parametrize("flags", [0, DEVICE_INPUT], ids=["host", "device"])
@pytest.mark.parametrize("seed", range(60 if SOAK else 5))
def test_random_queries_with_almost_no_device_memory(seed, flags):
    rng = random.Random(seed)
    table, keys, aggs = tables.random_query(rng, 5000 if seed == 0 else 600)
    query = (tables.split(rng, table, 3), ",".join(keys), ",".join(aggs))
    got = Rig(emulate=1, device_memory=128 << 10).run(*query, ansi=False, flags=flags)
    assert_right(got, table, keys, aggs)


@pytest.mark.parametrize("part", ["values", "offsets", "indices"])
def test_misaligned_device_input_is_refused(part):
    odd = pa.py_buffer(np.zeros(8, np.int64)).slice(1)
    integers = pa.Array.from_buffers(pa.int32(), 4, [None, odd])
    column = {
        "values": integers,
        "offsets": pa.Array.from_buffers(pa.string(), 4, [None, odd, odd]),
        "indices": pa.DictionaryArray.from_arrays(integers, ["a"]),
    }[part]
    rig = Rig(emulate=1, device_memory=MIB)
    with pytest.raises(Refused, match="misaligned"):
        rig.run(pa.table({"k": column}), "k", "count(*)", flags=DEVICE_INPUT)


def test_strings_longer_than_the_heap_and_the_lanes_block():
    giants = [letter * 300_000 for letter in "abc"]
    table = pa.table({"k": [*giants, "short"] * 2, "v": [*giants, "short"] * 2})
    got = Rig(emulate=1, device_memory=256 << 10).run(table, "k", "max(v), count(*)")
    assert_groups(got, [(key, key, 2) for key in [*giants, "short"]], 1)


def small_strings():
    return pa.table({"k": [f"a rather long key, number {n % 150}" for n in range(300)]})


def outcome(rig):
    try:
        got = rig.run(small_strings(), "k", "count(*)", threads=1)
    except Refused as refusal:
        return refusal
    assert (len(got), got[1].unique().to_pylist()) == (150, [2])
    return None


@pytest.mark.parametrize("lasting", [0, 1], ids=["once", "lasting"])
def test_a_cuda_failure_at_any_call_is_an_error_or_survived(control, lasting):
    refusals = []
    for call in range(1, 1000):
        control.fail_at, control.lasting, control.faults = call, lasting, 0
        rig = Rig(emulate=1, device_memory=16 << 10)
        refusals.append(outcome(rig))
        if not control.faults:
            break
    assert refusals.pop() is None
    assert rig.device_drains > 0
    assert any(refusal and "the GPU failed" in str(refusal) for refusal in refusals)


def test_retry_from_the_ledger_at_any_call_changes_nothing():
    calls = Rig(emulate=1, device_memory=16 << 10)
    assert outcome(calls) is None
    for call in range(1, calls.calls + 1):
        rig = Rig(emulate=1, device_memory=16 << 10, fail_at=call, fail_with=errno.EAGAIN)
        assert outcome(rig) is None
