"""spillfs.agg, the aggregate from Python."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from spillfs import agg
from tests.arrow.tables import save

ROWS = pa.table({"the `k`, 1": ["a", "b", "a"], "v": [1, 2, 4]})
KEY = ROWS.column_names[0]
ANSWER = {KEY: ["a", "b"], "sum(v)": [5, 2]}


def sums(data, **options):
    return agg.aggregate(data, by=KEY, aggs="sum(v)", **options).sort_by(KEY).to_pydict()


def test_every_kind_of_input(tmp_path):
    paths = [save(tmp_path / "1", ROWS[:1]), str(save(tmp_path / "2", ROWS[1:], "stream"))]
    for data in (
        ROWS,
        ROWS.to_batches()[0],
        ROWS.to_reader(1),
        pl.from_arrow(ROWS),
        pd.DataFrame(ROWS.to_pydict()),
        duckdb.from_arrow(ROWS),
        save(tmp_path / "all", ROWS),
        paths,
    ):
        assert sums(data) == ANSWER


def test_partial_then_final():
    query = agg.Query(by=[KEY], aggs=["sum(v)"], mode="partial", partitions=3, device="cpu")
    with query.run(ROWS) as run:
        states = pa.table(run)
    assert states.schema == query.schema(ROWS.schema)
    assert states.column_names[-1] == agg.PARTITION_COLUMN
    assert (run.report.device, run.report.rows_in, run.report.rows_out) == ("cpu", 3, 2)
    assert sums(states, mode="final") == ANSWER
    assert "sum(v)" in query.explain(ROWS.schema)


def test_errors(tmp_path):
    def broken():
        yield from ROWS.to_batches()
        raise RuntimeError("the source broke")

    (tmp_path / "rows.csv").write_text("k,v\n1,2\n")
    for data, options, kind, words in [
        (ROWS.drop_columns("v"), {}, ValueError, "unknown column 'v'"),
        (ROWS, {"mode": "half"}, ValueError, "partial"),
        (ROWS, {"memory": -1}, ValueError, "memory"),
        (ROWS.set_column(1, "v", [[2**63 - 1] * 3]), {}, OverflowError, "overflow"),
        (tmp_path / "absent", {}, FileNotFoundError, "absent"),
        (tmp_path / "rows.csv", {}, ValueError, "CSV"),
        ([], {}, ValueError, "no input"),
        ({"v": [1]}, {}, TypeError, "dict"),
        (pa.RecordBatchReader.from_batches(ROWS.schema, broken()), {}, Exception, "source broke"),
    ]:
        with pytest.raises(kind, match=words):
            sums(data, **options)


def test_a_closed_run_is_not_mistaken_for_an_empty_one():
    before = pa.total_allocated_bytes()
    run = agg.Query(aggs="count(*)").run(pa.table({"v": range(1000)}))
    run.close()
    assert pa.total_allocated_bytes() == before
    with pytest.raises(ValueError, match="closed"):
        run.read_all()


def test_arguments_as_people_write_them(tmp_path):
    save(tmp_path / "rows.arrow", ROWS)
    assert sums(tmp_path.glob("*.arrow"), memory=np.int64(2**30)) == ANSWER
    assert agg.aggregate(ROWS, by=None, aggs="sum(v)").to_pydict() == {"sum(v)": [7]}
    for arguments in ({"by": [2024]}, {"by": 2024}, {"aggs": {"v": "sum"}}):
        with pytest.raises(TypeError, match="take strings"):
            agg.aggregate(ROWS, **arguments)


def test_a_wrong_mount_is_refused(tmp_path):
    for data in ROWS, save(tmp_path / "rows.arrow", ROWS):
        for wrong in tmp_path, tmp_path / "absent":
            with pytest.raises((ValueError, OSError), match="name a mount"):
                sums(data, mount=wrong)
