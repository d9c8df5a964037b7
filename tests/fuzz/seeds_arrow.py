"""Small IPC inputs of every type and encoding. The first byte tells fuzz_arrow.c how to read."""

import sys
from pathlib import Path

import pyarrow as pa

from tests.arrow.tables import encode, every_type


def seeds():
    table = every_type(11)
    for first in range(0, table.num_columns, 2):
        part = table.select(range(first, min(first + 2, table.num_columns)))
        yield encode(part, "stream", batch_rows=8)
        yield encode(part, "file", compression=[None, "lz4", "zstd"][first % 3])
    for kind in pa.string(), pa.string_view():
        values = pa.array(["a", None, "long enough to leave the view"], kind)
        columns = [pa.DictionaryArray.from_arrays([0, size - 1], values[:size]) for size in (1, 3)]
        batches = [pa.record_batch({"d": column}) for column in columns]
        yield encode(batches, "stream", emit_dictionary_deltas=True)


for number, seed in enumerate(seeds()):
    Path(sys.argv[1], f"seed-{number}").write_bytes(bytes([number * 5 % 16]) + seed)
