"""Replays a function over record batches: run.py DIRECTORY OUTPUT_DIRECTORY.

A dump of `spillfs.lore.map_batches` carries a copy of this file. It needs only pyarrow.
"""

from __future__ import annotations

import importlib
import itertools
import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EXIT_CANNOT_RUN = 126


def read_batches(ipc: Any, folder: Path) -> Iterator[Any]:
    for number in itertools.count():
        path = folder / f"batch-{number}.arrow"
        if not path.exists():
            return
        reader = ipc.open_file(str(path))
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)


def main(inputs: Path, output: Path) -> int:
    code = inputs / "input-1"
    # Last, so that this machine's own packages win.
    sys.path += json.loads((code / "path.json").read_text())
    try:
        ipc = importlib.import_module("pyarrow.ipc")
        function = pickle.loads((code / "function.pickle").read_bytes())
    except Exception as error:
        print(
            f"replay: cannot load the function ({error!r}); set SPILLFS_PYTHON to a Python of "
            "the task's version that has its packages",
            file=sys.stderr,
        )
        return EXIT_CANNOT_RUN
    limit = int((code / "limit").read_text()) if (code / "limit").exists() else None
    results = function(read_batches(ipc, inputs / "input-0"))
    for number, batch in enumerate(itertools.islice(results, limit)):
        with ipc.new_file(str(output / f"batch-{number}.arrow"), batch.schema) as writer:
            writer.write(batch)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
