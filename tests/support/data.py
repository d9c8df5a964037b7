"""Seeded test data."""

import random

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
CHUNK = 2 * MIB

_FOUR_LETTERS = bytes(b"acgt"[value % 4] for value in range(256))


def noise(size, seed=0):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def compressible(size, seed=0):
    """Bytes that compress about 3:1 and never repeat, so a misplaced block shows."""
    return noise(size, seed).translate(_FOUR_LETTERS)
