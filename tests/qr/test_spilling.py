"""Matrices larger than the mount's quota, and than the memory that they are given."""

import json
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import spillfs
from tests.device.stand_in import StandIn
from tests.qr.cases import Solver, assert_close, assert_is_qr, random_matrix, reported_case
from tests.support import MIB, SPILLFS, assert_refused
from tests.support.files import in_parallel
from tests.support.paths import SANITIZED

QUOTA = 16 * MIB


@pytest.fixture
def mount(make_mount):
    return make_mount(host_quota=QUOTA)


def run_watching_heap(*arguments):
    """The command's report, and the most RssAnon that was seen."""
    command, peak = [str(word) for word in (SPILLFS, *arguments, "--device", "cpu", "--json")], 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(kib) << 10 for kib in re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.005)
        assert process.returncode == 0
        return json.load(process.stdout), peak


def run_inside(memory, *arguments):
    report, heap = run_watching_heap(*arguments, "--memory", memory)
    assert 0 < report["peak_memory"] <= memory
    assert SANITIZED or 0 < heap < memory + 32 * MIB
    return report


def assert_stayed_inside(mount, report):
    assert report["bytes_moved"]["disk"] > 2 * QUOTA
    assert mount.tier("host")["peak"] <= QUOTA
    assert mount.tier("host")["pinned"] == 0


def test_the_reported_case(make_mount, tmp_path):
    mount = make_mount("--device-quota", "20%", env=StandIn(tmp_path).env)
    reported_case(Solver(mount.path))
    assert mount.tier("host")["pinned"] == 0


def test_a_matrix_four_times_the_quota(mount):
    a = random_matrix(5800, 1450)
    assert a.nbytes >= 4 * QUOTA
    np.save(mount / "a.npy", a)
    report = run_inside(10 * MIB, "qr", mount / "a.npy", "--r", mount / "r.npy")
    assert_stayed_inside(mount, report)
    r, probe = np.load(mount / "r.npy"), random_matrix(1450, 3)
    assert not np.tril(r, -1).any()
    assert_close(r.T @ (r @ probe), a.T @ (a @ probe))


@pytest.mark.parametrize("order", "CF")
def test_a_tall_matrix_whose_one_panel_does_not_fit(mount, order):
    a, b = np.asarray(random_matrix(1_100_000, 8), order=order), random_matrix(1_100_000, 1)[:, 0]
    assert a.nbytes >= 4 * QUOTA
    np.save(mount / "a.npy", a)
    np.save(mount / "b.npy", b)
    report = run_inside(8 * MIB, "lstsq", mount / "a.npy", mount / "b.npy", "-o", mount / "x.npy")
    assert report["block_rows"] < len(a) / 10
    assert_stayed_inside(mount, report)
    assert_close(np.load(mount / "x.npy"), np.linalg.solve(a.T @ a, a.T @ b), slack=1e4)


def test_q_and_the_check_spill_too(mount):
    a, solver = random_matrix(30_000, 100), Solver(mount.path)
    assert_is_qr(a, *solver.qr(a, "--check"))
    assert_stayed_inside(mount, solver.report)


def test_files_outside_a_mount_stay_inside_the_memory(solver):
    a, q = random_matrix(80_000, 100), solver.folder / "q.npy"
    report = run_inside(4 * MIB, "qr", solver.save("a.npy", a), "--q", q, "--streams", 4)
    assert report["streams"] == 4
    assert_close(np.load(q) @ (np.load(q).T @ a[:, :5]), a[:, :5], slack=1e4)


@pytest.mark.concurrent
def test_tasks_that_each_want_the_whole_budget_all_finish(mount):
    a = random_matrix(9000, 120)

    def factorise(index):
        (mount / str(index)).mkdir()
        assert_is_qr(a, *Solver(mount / str(index)).qr(a, "--memory", "5M" if index else "1G"))

    in_parallel(*(lambda index=index: factorise(index) for index in range(3)))


def test_it_starts_again_with_less_when_others_hold_the_memory(make_mount):
    mount = make_mount("--wait", "1s", host_quota=QUOTA)
    a, solver = random_matrix(9000, 120), Solver(mount.path)
    spillfs.create(mount / "held", 6 * MIB)
    with spillfs.acquire(read=[mount / "held"]):
        assert_is_qr(a, *solver.qr(a))
    assert solver.report["peak_memory"] <= 6 * MIB < solver.report["memory"]


def test_a_quota_that_can_never_do_is_named(mount):
    solver = Solver(mount.path)
    a = solver.save("a.npy", random_matrix(1000, 1000))
    assert_refused(solver.start("qr", a, "--tile", 1000), "would do", "--host-quota")


def test_a_full_disk_is_one_line_and_leaves_no_output(make_mount):
    mount = make_mount("--compress", "never", host_quota=QUOTA, disk_quota="24M")
    solver = Solver(mount.path)
    a = solver.save("a.npy", random_matrix(100_000, 25))
    assert_refused(solver.start("qr", a, "--q", mount / "q.npy", "--factors", mount / "f"), "space")
    assert [path.name for path in mount.path.iterdir()] == ["a.npy"]


@pytest.mark.soak
def test_more_than_2_to_the_31_entries(solver):
    path, r, rows = solver.folder / "a.npy", solver.folder / "r.npy", 2**31 + 5
    column = np.lib.format.open_memmap(path, "w+", np.int8, (rows, 1))
    column[7], column[rows - 2] = 3, 4
    del column
    solver.call("qr", path, "--r", r, "--memory", "256M")
    assert_close(np.abs(np.load(r)), np.array([[5.0]]))
