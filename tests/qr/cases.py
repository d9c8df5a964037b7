"""Runs the QR family on arrays, and the cases that every device must pass."""

import json

import numpy as np
import scipy.linalg

from tests.support import SPILLFS, run

LIMIT = 60
REPORTED_TILING = ("--tile", 56, "--inner-block", 32)
ORMQR_FORMS = [(side, transpose) for side in ("left", "right") for transpose in (False, True)]


def random_matrix(rows, columns, dtype=np.float64, seed=0):
    return (
        np.random.default_rng([rows, columns, seed])
        .uniform(-0.5, 0.5, (rows, columns))
        .astype(dtype)
    )


def with_condition(rows, columns, condition):
    order = min(rows, columns)
    left, right = (np.linalg.qr(random_matrix(n, order, seed=n))[0] for n in (rows, columns))
    return left * np.geomspace(1, 1 / condition, order) @ right.T


def norm(matrix):
    return np.abs(matrix).sum(axis=1).max(initial=0)


def epsilon(array):
    return np.finfo(array.dtype).eps / 2


def assert_close(found, expected, slack=200):
    assert found.shape == expected.shape
    error = np.abs(found - expected).max(initial=0)
    assert error <= slack * epsilon(found) * np.abs(expected).max(initial=0)


def assert_is_qr(a, q, r):
    order = min(a.shape)
    assert (q.shape, r.shape) == ((len(a), order), (order, a.shape[1]))
    assert not np.tril(r, -1).any()
    allowed, q = 20 * max(order, 1) * epsilon(q), q.astype(np.float64)
    assert norm(a - q @ r) <= allowed * norm(a)
    assert norm(np.eye(order) - q.T @ q) <= allowed


class Solver:
    """Saves arrays in `folder`, runs a command on them, and loads what it wrote."""

    def __init__(self, folder, device="cpu", program=SPILLFS, env=None):
        self.folder, self.device, self.program, self.env = folder, device, program, env
        self.report = None

    def save(self, name, array):
        np.save(self.folder / name, array)
        return self.folder / name

    def start(self, *arguments, check=False):
        words = (self.program, *arguments, "--device", self.device, "--json")
        return run(*words, env=self.env, check=check, timeout=600)

    def call(self, *arguments):
        self.report = json.loads(self.start(*arguments, check=True).stdout)
        assert self.report["device"] == self.device
        assert self.report["workspaces_left"] == 0
        assert self.report["peak_memory"] <= self.report["memory"]
        assert all(ratio <= LIMIT for ratio in self.report["checks"].values())
        return self.report

    def qr(self, a, *options):
        q, r = self.folder / "q.npy", self.folder / "r.npy"
        self.call("qr", self.save("a.npy", a), "--q", q, "--r", r, *options)
        return np.load(q), np.load(r)

    def lq(self, a, *options):
        lower, q = self.folder / "l.npy", self.folder / "q.npy"
        self.call("lq", self.save("a.npy", a), "--l", lower, "--q", q, *options)
        return np.load(lower), np.load(q)

    def ormqr(self, factors, c, side, transpose, *options):
        out, form = self.folder / "out.npy", ("--side", side, *["--transpose"] * transpose)
        self.call("ormqr", factors, self.save("c.npy", c), "-o", out, *form, *options)
        return np.load(out)

    def lstsq(self, a, b, *options):
        x = self.folder / "x.npy"
        self.call("lstsq", self.save("a.npy", a), self.save("b.npy", b), "-o", x, *options)
        return np.load(x)


def product(q, c, side, transpose):
    q = q.T if transpose else q
    return q @ c if side == "left" else c @ q


def reported_case(solver):
    """The shapes on which DPLASMA's GEQRF and its derivatives abort at a third workspace."""

    def assert_checked(*names):
        assert set(solver.report["checks"]) == set(names)
        assert (solver.report["tile"], solver.report["inner_block"]) == (56, 32)
        assert solver.report["dtype"] == "float32"
        assert solver.report["peak_workspaces"] > 2

    options, factors = (*REPORTED_TILING, "--check"), solver.folder / "factors"
    tall, wide = random_matrix(487, 283, np.float32), random_matrix(287, 383, np.float32)
    for tiles in ((), ("--block-rows", 56)):
        assert_is_qr(tall, *solver.qr(tall, *options, *tiles))
        assert_checked("residual", "orthogonality")
        lower, q = solver.lq(wide, *options, *tiles)
        assert_is_qr(wide.T, q.T, lower.T)
        assert_checked("residual", "orthogonality")
        for a in (tall, wide):
            b = random_matrix(len(a), 97, np.float32)
            assert_close(solver.lstsq(a, b, *options, *tiles), np.linalg.pinv(a.astype(float)) @ b)
            assert_checked("solution")

    for command, a in (("qr", tall), ("lq", wide)):
        solver.call(command, solver.save("a.npy", a), "--factors", factors, *options)
        q = scipy.linalg.qr(a.astype(float) if command == "qr" else a.T.astype(float))[0]
        q = q if command == "qr" else q.T
        for side, transpose in ORMQR_FORMS:
            c = random_matrix(*((len(q), 97) if side == "left" else (97, len(q))), np.float32)
            found = solver.ormqr(factors, c, side, transpose, "--check")
            assert_close(found, product(q, c, side, transpose))
            assert_checked("residual")


def whole_family(solver, a, *options, sides=5, tiling=()):
    """Every operation on one matrix of full rank, against NumPy and SciPy."""
    rows, columns = a.shape
    factors, exact = solver.folder / "factors", a.astype(np.float64)
    for command in ("qr", "lq"):
        found = getattr(solver, command)(a, "--factors", factors, "--check", *options, *tiling)
        q, r = found if command == "qr" else (found[1].T, found[0].T)
        subject = exact if command == "qr" else exact.T
        assert q.dtype == r.dtype == a.dtype
        assert_is_qr(subject, q, r)
        assert_close(np.abs(r), np.abs(np.linalg.qr(subject, mode="r")), slack=1e4)

        # Q' takes the matrix to R over zeros, whatever signs the tiling gave.
        padded = np.vstack([r, np.zeros((len(subject) - len(r), r.shape[1]))]).astype(a.dtype)
        for side, transpose in ORMQR_FORMS:
            towards_r = transpose ^ (side == "right") ^ (command == "lq")
            given, expected = (subject, padded) if towards_r else (padded, subject)
            if side == "right":
                given, expected = given.T, expected.T
            assert_close(
                solver.ormqr(factors, given.astype(a.dtype), side, transpose, *options), expected
            )

    b = random_matrix(rows, sides, a.dtype, seed=1)
    expected = scipy.linalg.lstsq(exact, b)[0] if a.size else np.zeros((columns, sides))
    assert_close(solver.lstsq(a, b, *options, *tiling), expected, slack=1e4)


def awkward_columns():
    """Reflectors that are the identity (tau = 0), and columns that repeat."""
    a = random_matrix(90, 40)
    a[:, 0], a[:, 17], a[:, 30], a[1:, 1] = 0, 0, a[:, 4], 0
    return a
