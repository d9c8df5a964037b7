"""Several processes work at random on a tiny mount, which must match a plain folder."""

import concurrent.futures
import multiprocessing
import os

import pytest

from tests.reliability.model import STRIPE, Actor
from tests.support import SOAK, run
from tests.support.files import (
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    put,
)

ACTORS, OPERATIONS = 3, 100
ROUNDS = 30 if SOAK else 4
SEEDS = (
    [int(os.environ["SPILLFS_SEED"])] if "SPILLFS_SEED" in os.environ else range(6 if SOAK else 2)
)


def act(*arguments):
    return Actor(*arguments).act(OPERATIONS)


def assert_trees_match(mount, plain):
    names = sorted(path.relative_to(plain) for path in plain.rglob("*"))
    assert sorted(path.relative_to(mount) for path in mount.rglob("*")) == names
    for name in names:
        assert (mount / name).stat().st_nlink == (plain / name).stat().st_nlink or (
            plain / name
        ).is_dir()
        if (plain / name).is_file():
            assert_holds(mount / name, (plain / name).read_bytes())


@pytest.mark.concurrent
@pytest.mark.parametrize("seed", SEEDS)
def test_random_work_matches_a_plain_folder(make_mount, tmp_path, seed):
    print(f"to repeat: SPILLFS_SEED={seed}")
    mount = make_mount("--compress", ["auto", "always"][seed % 2], host_quota="24M")
    for root in mount.path, tmp_path:
        put(root / "shared", bytes(ACTORS * STRIPE))
        for number in range(ACTORS):
            (root / str(number)).mkdir()
    refused = 0
    with concurrent.futures.ProcessPoolExecutor(
        ACTORS, multiprocessing.get_context("fork")
    ) as pool:
        for turn in range(ROUNDS):
            jobs = [
                pool.submit(act, mount.path, tmp_path, number, f"{seed} {turn} {number}")
                for number in range(ACTORS)
            ]
            refused += sum(job.result() for job in jobs)
            mount.verify()
            assert_ledger_covers_the_kernel(mount)
            if turn % 4 == 1:
                mount.kill()
                mount.start()
            elif turn % 4 == 3:
                mount.remount()
            assert_trees_match(mount.path, tmp_path)
    assert refused < ROUNDS * ACTORS * OPERATIONS / 10
    run("find", mount, "-mindepth", "1", "-delete")
    assert_empty(mount)
