"""LORE captures each command of the family, and its dump replays elsewhere."""

import json
import shutil

import numpy as np
import pytest

from tests.qr.cases import random_matrix
from tests.support import run

TASK = ("--id", 7, "--partition", 3, "--lore-out", "dumps")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    np.save("a.npy", random_matrix(3000, 12))
    np.save("b.npy", random_matrix(3000, 2))


def carry_away(tmp_path):
    dump = shutil.copytree("dumps/loreId-7/partition-3", tmp_path / "copy")
    shutil.rmtree(tmp_path / "work")
    return dump


@pytest.mark.parametrize(
    "command",
    [
        "qr a.npy --q q.npy --r r.npy --factors f --memory 256K",
        "lq a.npy --l l.npy --check",
        "lstsq a.npy b.npy -o x.npy",
        "ormqr saved b.npy --transpose -o y.npy",
        "ormqr saved --q q.npy",
    ],
)
def test_a_dump_replays(cli, tmp_path, command):
    cli("qr", "a.npy", "--factors", "saved", "--block-rows", 600)
    cli(*command.split(), *TASK, "--first", 1, "--profile")
    dump = carry_away(tmp_path)
    assert list((dump / "output").glob("*.npy"))
    trace = json.loads((dump / "trace.json").read_text())["traceEvents"]
    assert {"kernel", "transfer"} <= {event.get("cat") for event in trace}
    run("sh", dump / "replay.sh", cwd=tmp_path)


def test_a_failed_task_keeps_its_input(cli, tmp_path):
    np.save("a.npy", np.ones((3000, 2)))
    assert cli("lstsq", "a.npy", "b.npy", "-o", "x.npy", *TASK, "--failed", check=False).returncode
    dump = carry_away(tmp_path)
    assert np.array_equal(np.load(dump / "input-0" / "a.npy"), np.ones((3000, 2)))
    result = run("sh", dump / "replay.sh", cwd=tmp_path, check=False)
    assert "singular" in result.stdout + result.stderr
