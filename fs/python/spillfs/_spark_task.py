"""The part of spillfs.spark that runs on executors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

from . import agg, lore

Batches = Iterator[pa.RecordBatch]

LORE_PREFIX = "spark.spillfs.lore."
# Spark's spelling of each setting, and lore.task's.
LORE_SETTINGS = {
    "select": "select",
    "first": "first",
    "slowerThan": "slower_than",
    "failed": "failed",
    "profile": "profile",
    "out": "out",
    "maxSize": "max_size",
    "env": "env",
}


@dataclass(frozen=True)
class UserFunction:
    function: Callable[[Batches], Iterable[pa.RecordBatch]]

    def __call__(self, batches: Batches, task: dict[str, Any]) -> Batches:
        yield from lore.map_batches(self.function, batches, **task)


@dataclass(frozen=True)
class Aggregate:
    query: agg.Query
    input_schema: pa.Schema
    output_schema: pa.Schema
    has_filler: bool = False  # a last column, false in the row that only makes this task run

    def __call__(self, batches: Batches, task: dict[str, Any]) -> Batches:
        failures: list[BaseException] = []

        def rows() -> Batches:
            try:
                for batch in batches:
                    if self.has_filler:
                        batch = batch.filter(batch.columns[-1])
                    yield _conform(batch, self.input_schema)
            except BaseException as failure:
                failures.append(failure)
                raise

        context = TaskContext.get()
        query = replace(self.query, threads=context.cpus() if context else None)
        source = pa.RecordBatchReader.from_batches(self.input_schema, rows())
        with lore.task(**task):
            try:
                with query.run(source) as result:
                    for batch in result:
                        yield _conform(batch, self.output_schema)
            except Exception:
                if failures:  # Spark's own error, which the C interface flattened into text
                    raise failures[0] from None
                raise


def _conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Spark's settings choose the time zone and the width of offsets. Other columns are shared."""
    return pa.RecordBatch.from_arrays(batch.columns[: len(schema)], schema=schema)


def _lore_settings(context: TaskContext, when_built: dict[str, str]) -> dict[str, str]:
    # A SQL action sends the session's settings with each task; an RDD action does not.
    if context.getLocalProperty("spark.app.name") is None:
        return when_built
    values = {ours: context.getLocalProperty(LORE_PREFIX + k) for k, ours in LORE_SETTINGS.items()}
    return {name: value for name, value in values.items() if value}


@dataclass(frozen=True)
class Operator:
    """One mapInArrow. Its batches bring a last column that holds the number of partitions."""

    label: str
    body: Callable[[Batches, dict[str, Any]], Batches]
    column_names: list[str]
    fingerprint: str
    lore_settings: dict[str, str]
    planned_partitions: int | None

    def udf(self, lore_id: int) -> Callable[[Batches], Batches]:
        """Spark shows the function's name in its plans."""

        def run(batches: Batches) -> Batches:
            return self._run(lore_id, batches)

        run.__name__ = f"spillfs_{self.label}_loreId_{lore_id}"
        return run

    def _run(self, lore_id: int, batches: Batches) -> Batches:
        context = TaskContext.get()
        assert context is not None
        head = list(itertools.islice(batches, 1))
        partitions = head[0].columns[-1][0].as_py() if head and head[0].num_rows else None
        task = {
            **_lore_settings(context, self.lore_settings),
            "id": lore_id,
            "partition": context.partitionId(),
            "partitions": partitions or self.planned_partitions,
            "fingerprint": self.fingerprint,
            "strict": False,
        }
        columns = range(len(self.column_names))
        restored = (
            batch.select(columns).rename_columns(self.column_names)
            for batch in itertools.chain(head, batches)
        )
        yield from self.body(restored, task)
