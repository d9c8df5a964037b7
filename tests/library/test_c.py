"""The C interface: its symbols, its header, the manual's examples and the cases in c_cases.c."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.library.actors import assert_nothing_held
from tests.support import BUILD, LIBRARY, REPO, run
from tests.support.paths import SANITIZED

INCLUDE = REPO / "fs/client/include"
CASES = BUILD / "tests/library/c_cases"
LAST_SQUARE = f"{((8 << 20) - 1) ** 2}\n"


def examples(language):
    manual = (REPO / "docs/library.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)


def exported():
    listing = run("nm", "--dynamic", "--defined-only", LIBRARY).stdout
    return {line.split()[-1] for line in listing.splitlines()}


def test_only_spillfs_symbols_are_exported_and_none_ever_goes():
    assert [name for name in exported() if not name.startswith("spillfs_")] == []
    promised = set(Path(__file__).with_name("symbols.txt").read_text().split())
    assert promised - exported() == set(), "programs that are already built need these"
    assert "[libspillfs.so.0]" in run("readelf", "--dynamic", LIBRARY).stdout


def test_the_headers_declare_what_is_exported():
    text = run("cc", "-E", "-P", f"-I{INCLUDE}", INCLUDE / "spillfs.h").stdout
    declared = set(re.findall(r"\b(spillfs_\w+)\s*\((?!\*)", text))
    assert declared == {name for name in exported() if not name.startswith("spillfs_python_")}


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_is_strict_c_and_cpp(compiler, standard):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    flags = f"-std={standard} -Wall -Wextra -pedantic -Werror -fsyntax-only -x {standard[:-2]} -"
    run(compiler, f"-I{INCLUDE}", *flags.split(), input="#include <spillfs.h>\n")


def test_the_manuals_c_example(mount, tmp_path):
    (source,) = examples("c")
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}", "-o", tmp_path / "example"]
    linking = [f"-L{LIBRARY.parent}", f"-Wl,-rpath,{LIBRARY.parent}", "-lspillfs"]
    if SANITIZED:
        linking.append("-Wl,--allow-shlib-undefined")
    run("cc", *flags, "-x", "c", "-", *linking, input=source)
    env = {"LD_PRELOAD": os.environ["SPILLFS_SANITIZER"]} if SANITIZED else {}
    assert run(tmp_path / "example", mount, env=env).stdout == LAST_SQUARE
    refused = run(tmp_path / "example", tmp_path, env=env, check=False)
    assert "not on a spillfs mount" in refused.stderr


def test_the_manuals_python_examples(mount):
    outputs = [run(sys.executable, "-c", source, mount).stdout for source in examples("python")]
    assert outputs == [LAST_SQUARE, f"made for stream 1 {1 << 20}\n"]


def test_operators_get_plain_files_without_a_mount(tmp_path):
    run(CASES, "anywhere", tmp_path)


def test_operators_get_views_on_a_mount(mount):
    run(CASES, "anywhere", mount)
    run(CASES, "mounted", mount)
    assert_nothing_held(mount)
