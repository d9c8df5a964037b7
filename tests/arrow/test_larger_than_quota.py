"""One record batch many times the host quota streams inside it. The mount checks its own peak."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.arrow.tables import decode, encode, save
from tests.support import MIB, SOAK, noise

QUOTA = 16 * MIB
ROWS = 20_000_000 if SOAK else 2_500_000
QUERY = ["--by", "k", "--agg", "sum(v), count(v), max(s), min(view), count(*)"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    words = pa.array([f"a string of some length {i:05}" for i in range(50_000)])
    strings = words.take(rng.integers(0, len(words), ROWS))
    values = pa.array(rng.integers(0, 1000, ROWS), mask=rng.random(ROWS) < 0.1)
    keys = pa.DictionaryArray.from_arrays(rng.integers(0, 1000, ROWS, np.int32), words[:1000])
    return pa.table({"k": keys, "v": values, "s": strings, "view": strings.cast(pa.string_view())})


@pytest.fixture(scope="module")
def expected(table):
    calls = [("v", "sum"), ("v", "count"), ("s", "max"), ("s", "min"), ([], "count_all")]
    groups = table.group_by("k").aggregate(calls)
    return sorted(zip(*groups.to_pydict().values(), strict=True))


@pytest.mark.parametrize(
    ("form", "codec", "piped"),
    [("file", None, False), ("file", "lz4", False), ("stream", "zstd", True)],
)
def test_one_huge_batch(cli, make_mount, table, expected, form, codec, piped):
    quota = 4 * QUOTA if SOAK else QUOTA
    mount = make_mount(host_quota=quota)
    assert table.nbytes > 10 * quota
    path = save(mount / "in", table, form, compression=codec)
    source, options = ("-", {"input": path.read_bytes()}) if piped else (path, {})
    cli("agg", source, *QUERY, "-o", mount / "out", text=False, **options)
    result = decode((mount / "out").read_bytes())
    assert sorted(zip(*result.to_pydict().values(), strict=True)) == expected


def test_more_columns_than_chunks_can_be_pinned(cli, make_mount):
    mount = make_mount(host_quota=QUOTA)
    columns = {f"c{i}": np.arange(300_000) + i for i in range(20)}
    path = save(mount / "in", pa.table(columns))
    sums = cli("agg", path, "--agg", ",".join(f"sum({name})" for name in columns)).stdout
    assert sums.split()[1] == ",".join(str(column.sum()) for column in columns.values())


def test_views_count_against_the_memory_limit(cli, make_mount, table):
    mount = make_mount(host_quota="512M")
    path = save(mount / "in", table.drop_columns("view"), batch_rows=20_000)
    result = cli("agg", path, "--agg", "sum(v)", "--memory", "24M", "--json")
    assert int(result.stdout.split()[1]) == pc.sum(table["v"]).as_py()
    assert json.loads(result.stderr)["peak_memory"] <= 24 * MIB


def test_a_pipe_does_not_keep_its_unused_columns(cli, make_mount):
    mount = make_mount(host_quota="512M")
    wide = pa.table({f"c{i}": np.arange(4000) for i in range(50)})
    data = encode(wide.to_batches() * 80, "stream")
    arguments = ["--agg", "sum(c7)", "--memory", "24M", "--json", "--mount", mount]
    result = cli("agg", "-", *arguments, input=data, text=False)
    assert int(result.stdout.split()[1]) == 80 * sum(range(4000))
    assert json.loads(result.stderr)["peak_memory"] <= 24 * MIB


def test_more_inputs_than_can_be_pinned(cli, make_mount):
    mount = make_mount(host_quota=QUOTA)
    rows = pa.table({"v": np.ones(10, np.int64), "unused": [noise(200_000)] + [b""] * 9})
    paths = [save(mount / f"{i}", rows) for i in range(150)]
    assert cli("agg", *paths, "--agg", "sum(v)").stdout.split()[1] == "1500"
