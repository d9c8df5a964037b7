"""Writes small .npy files of every kind, and manifests of factors, into a folder."""

import json
import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1])
arrays = [
    np.eye(3),
    np.asfortranarray(np.ones((2, 3), ">f4")),
    np.arange(4, dtype="u2"),
    np.zeros((0, 5), bool),
    np.zeros((2, 2, 2)),
    np.zeros(2, complex),
    np.zeros(2, [("x", "f8")]),
]
for index, array in enumerate(arrays):
    with (folder / f"array-{index}").open("wb") as file:
        np.lib.format.write_array(file, array, version=(1 + index % 3, 0))

for kind, block_rows in (("qr", 4), ("lq", 9)):
    sizes = {"rows": 11, "columns": 9, "tile": 4, "inner_block": 2, "block_rows": block_rows}
    manifest = {"format": "spillfs-factors", "version": 1, "kind": kind} | sizes
    (folder / f"manifest-{kind}").write_text(json.dumps(manifest))
