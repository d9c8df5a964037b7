"""The short form of `make fuzz`: every parser survives its seeds and mutations of them."""

import sys
from pathlib import Path

import pytest

from tests.support import BUILD, run

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", sorted(c.stem.partition("_")[2] for c in HERE.glob("fuzz_*.c")))
def test_seeds_and_mutations(name, tmp_path):
    run(sys.executable, HERE / f"seeds_{name}.py", tmp_path)
    seeds = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert seeds
    run(BUILD / "tests/fuzz" / f"replay_{name}", *seeds, errors="replace")
