"""The benchmark harness's arithmetic, and its way from a run to the published page."""

import json
import shutil
import sys

import pytest

from tests.support import BUILD, REPO, assert_refused, run
from tests.support.mounts import skip_without_fuse

BENCH = REPO / "scripts/bench"

ROWS = """
from harness import Peer, Skip, benchmark

@benchmark("known.rate", "known.time")
def known(bench):
    turns, ours = [], iter([1.0, 2.0, 3.0])
    peer = Peer("other", lambda: turns.append("peer") or 3.0, at_least=2)
    bench.compare("known.rate", "A | B", lambda: turns.append("ours") or next(ours), [peer],
                  amount=10, unit="GB/s", runs=3, warm_up=False)
    assert turns == ["ours", "peer", "peer", "ours", "ours", "peer"]
    bench.compare("known.time", "C", lambda: 0.011, [Peer("idle", lambda: 0.01, at_most=1.15)],
                  unit="ms")

@benchmark("absent")
def absent(bench):
    raise Skip("no such peer here")

@benchmark("broken")
def broken(bench):
    with bench.mount("--host-quota", "16M"):
        raise RuntimeError("wrong answer")
"""


@pytest.fixture
def bench(tmp_path):
    """Runs a copy of the harness that has only the rows above."""
    folder = tmp_path / "scripts/bench"
    shutil.copytree(BENCH, folder, ignore=shutil.ignore_patterns("rows_*"))
    (folder / "rows_known.py").write_text(ROWS)
    command = [sys.executable, folder / "run.py", "--json", tmp_path / "run.json"]
    return lambda *rows: run(
        *command, "--scratch", tmp_path, *rows, env={"SPILLFS_BUILD": BUILD}, check=False
    )


def test_ratios_targets_and_the_published_table(bench, tmp_path):
    assert bench("known", "absent").returncode == 0
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(round(row["speed"], 2), row["met"]) for row in results] == [(1.5, False), (0.91, True)]

    page = tmp_path / "page.md"
    shutil.copy(REPO / "docs/performance.md", page)
    run(sys.executable, BENCH / "publish.py", *[tmp_path / "run.json"] * 2, "--page", page)
    text = page.read_text()
    assert (
        text.count("| A \\| B | 5.00 GB/s ±50% | other | 3.33 GB/s ±0% | 1.50× | ≥ 2 | NO |") == 1
    )
    assert "| 11.0 ms ±0% | idle | 10.0 ms ±0% | 1.10× time | ≤ 1.15 | yes |" in text
    assert "no such peer here" in text and "## Running it" in text
    assert "known.rate / other" in (tmp_path / "page.svg").read_text()
    assert bench("--strict", "known").returncode == 1


def test_a_broken_row_fails_the_run_and_leaves_nothing(bench, tmp_path):
    skip_without_fuse()
    result = bench()
    assert result.returncode == 1
    assert "FAILED broken: wrong answer" in result.stdout and "known.time" in result.stdout
    assert list(tmp_path.glob("bench-*")) == []


def test_an_unknown_row_is_refused(bench):
    assert_refused(bench("nothing"), "--list", status=2)
