"""Many processes take overlapping pairs of buffers, with room for two pairs."""

import mmap
import os
import random

import pytest

import spillfs
from tests.library.actors import FORK, assert_nothing_held
from tests.support import CHUNK, SOAK, eventually, get_count

PROCESSES, BUFFERS = 16, 12
ROUNDS = 1000 if SOAK else 12

pytestmark = pytest.mark.concurrent


def counters(memory):
    return memoryview(memory).cast("q")


def increment(views, pair, seed, started, finished):
    """Reads, lets others run, then writes: without the locks this loses updates."""
    for index in pair:
        started[seed * BUFFERS + index] += 1
    ends = [counters(view) for view in views]
    seen = [(end[0], end[-1]) for end in ends]
    os.sched_yield()
    for end, (first, last) in zip(ends, seen, strict=True):
        end[0], end[-1] = first + 1, last + 1
    for index in pair:
        finished[seed * BUFFERS + index] += 1


def worker(paths, seed, nested, rounds, started, finished):
    dice = random.Random(seed)
    for _ in range(rounds):
        pair = dice.sample(range(BUFFERS), 2)

        def update(*_, pair=pair):
            first, second = (paths[index] for index in pair)
            options = {"priority": seed % 3, "timeout": 120}
            with (
                spillfs.acquire(write=[first] if nested else [first, second], **options) as outer,
                spillfs.acquire(write=[second] if nested else [], **options) as inner,
            ):
                increment(outer + inner, pair, seed, started, finished)

        spillfs.with_retry(1, update)


@pytest.mark.parametrize(("nested", "victims"), [(False, 0), (True, 0), (False, 8), (True, 8)])
def test_no_update_is_lost(make_mount, nested, victims):
    mount = make_mount(host_quota="24M")
    size = 2 * CHUNK
    assert spillfs.budget(mount) // size == 4
    paths = [mount / f"b{index}" for index in range(BUFFERS)]
    for path in paths:
        spillfs.create(path, size)
    started, finished = (counters(mmap.mmap(-1, 8 * PROCESSES * BUFFERS)) for _ in range(2))
    workers = [
        FORK.Process(
            target=worker,
            args=(paths, seed, nested, 10**9 if seed < victims else ROUNDS, started, finished),
            daemon=True,
        )
        for seed in range(PROCESSES)
    ]
    for process in workers:
        process.start()
    for killed, process in enumerate(workers[:victims], 1):
        eventually(lambda due=killed * 2 * ROUNDS: sum(finished) >= due, "progress", 120)
        process.kill()
    for process in workers:
        process.join()
    assert [process.exitcode for process in workers] == [-9] * victims + [0] * (PROCESSES - victims)

    assert_nothing_held(mount)
    assert sum(get_count(path, "disk_bytes") for path in paths) > 0
    for index, path in enumerate(paths):
        values = counters(path.read_bytes())
        # They differ only by the updates in which a process was killed.
        least, most = sum(finished[index::BUFFERS]), sum(started[index::BUFFERS])
        assert least <= values[-1] <= values[0] <= most
    assert sum(started) - sum(finished) <= 2 * victims
