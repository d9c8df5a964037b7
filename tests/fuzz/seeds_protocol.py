"""Writes conversations with the broker, as fuzz_protocol.c reads them."""

import struct
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "library"))

from wire import (
    ACQUIRE,
    BUDGET,
    CANCEL,
    CHARGE,
    DROP,
    KEEP,
    PREFETCH,
    RELEASE,
    TO_END,
    UNCHARGE,
    request,
)

CHUNK = 2 << 20
WRITABLE, OPEN_ELSEWHERE, READ_ONLY, FORBIDDEN, DIRECTORY = range(1, 6)


def chunk(inode, index, write=1, **options):
    return request(ACQUIRE, (inode, index * CHUNK, CHUNK, write), **options)


CONVERSATIONS = {
    "view": [chunk(WRITABLE, 0), request(RELEASE, (1, 0, 0, 0))],
    "several": [
        request(
            ACQUIRE, (READ_ONLY, 5, 9, 0), (WRITABLE, 0, 0, 1), (WRITABLE, 1, CHUNK, 1), tier=1
        ),
        request(ACQUIRE, (WRITABLE, 0, 9, 1), (OPEN_ELSEWHERE, 0, 9, 1), tag=2),
    ],
    "refused": [
        chunk(FORBIDDEN, 0, 0),
        chunk(READ_ONLY, 0),
        chunk(DIRECTORY, 0, 0),
        chunk(WRITABLE, 9),
        request(ACQUIRE, (WRITABLE, 0, TO_END, 0)),
        request(ACQUIRE, (WRITABLE, 0, 3 * CHUNK, 0)),
    ],
    "deadlock": [
        chunk(WRITABLE, 0, task=1),
        chunk(WRITABLE, 1, task=2),
        chunk(WRITABLE, 1, task=1, tag=2, timeout_ms=0),
        chunk(WRITABLE, 0, task=2, tag=3, timeout_ms=9, priority=-1),
        request(RELEASE, (2, 0, 0, 0)),
        request(CANCEL, tag=2),
    ],
    "workspaces": [
        request(BUDGET, (DIRECTORY, 0, 0, 0)),
        request(CHARGE, (DIRECTORY, 0, CHUNK, 0)),
        request(CHARGE, (DIRECTORY, 0, 2 * CHUNK, 0)),
        request(CHARGE, (READ_ONLY, 0, 2 * CHUNK, 0), task=2, timeout_ms=0),
        request(UNCHARGE, (DIRECTORY, 0, 2 * CHUNK, 0)),
    ],
    "open": [request(op, (READ_ONLY, 0, 0, 0)) for op in (KEEP, KEEP, DROP)],
    "hints": [request(PREFETCH, (READ_ONLY, CHUNK, TO_END, 0), tier=tier) for tier in (0, 1)],
}

for name, messages in CONVERSATIONS.items():
    framed = (struct.pack("=H", len(message)) + message for message in messages)
    Path(sys.argv[1], name).write_bytes(b"".join(framed))
