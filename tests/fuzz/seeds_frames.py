"""Writes inputs for fuzz_frames.c into the folder named."""

import random
import struct
import sys
from pathlib import Path

import pyarrow as pa

ZEROS, VERBATIM, ZSTD, ZSTD_PLANES = range(4)

samples = {
    "zeros": bytes(4096),
    "noise": random.Random(0).randbytes(1001),
    "text": b"spilled and unspilled " * 100,
    "integers": struct.pack("<2000q", *range(0, 6000, 3)) + b"odd",
}
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, sample in samples.items():
    packed = pa.compress(sample, "zstd", asbytes=True)
    for codec in ZEROS, VERBATIM, ZSTD, ZSTD_PLANES:
        header = struct.pack("<BI", codec, len(sample))
        (folder / f"{name}-{codec}-plain").write_bytes(header + sample)
        (folder / f"{name}-{codec}-packed").write_bytes(header + packed)
