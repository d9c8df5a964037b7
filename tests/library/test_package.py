"""However pip is given the package, what it installs carries the library."""

import os
import sys
import tarfile

import pytest

from tests.support import BUILD, REPO, run
from tests.support.files import put

PACKAGE = REPO / "fs/python"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
READ = "import sys, spillfs; print(spillfs.__file__, bytes(spillfs.acquire(read=sys.argv[1])[0]))"


def assert_installs(source, mount, folder, build):
    target = folder / "site"
    run(*PIP, "install", "--no-index", "--target", target, source, env=build, timeout=900)
    assert (target / "spillfs/py.typed").exists()
    put(mount / "f", b"hello")
    alone = {"PYTHONPATH": target, "SPILLFS_LIBRARY": "", "LD_LIBRARY_PATH": ""}
    output = run(sys.executable, "-c", READ, mount / "f", env=alone, cwd=folder).stdout
    assert output == f"{target}/spillfs/__init__.py b'hello'\n"


def test_from_a_wheel_of_the_checkout(mount, tmp_path):
    build = {"SPILLFS_BUILD": os.path.relpath(BUILD, REPO)}
    run(*PIP, "wheel", "--no-index", "--wheel-dir", tmp_path, PACKAGE, env=build)
    (wheel,) = tmp_path.glob("spillfs-*-linux_*.whl")
    assert_installs(wheel, mount, tmp_path, build)


# These two compile the library from nothing, so they leave out the kernels.
FRESH = {"SPILLFS_BUILD": "build", "CFLAGS": "-O0", "MAKEFLAGS": "NVCC="}


@pytest.mark.soak
def test_from_a_git_url(mount, tmp_path):
    if not (REPO / ".git").exists():
        pytest.skip("not a git checkout")
    assert_installs(f"git+file://{REPO}#subdirectory=fs/python", mount, tmp_path, FRESH)


@pytest.mark.soak
def test_from_a_source_archive(mount, tmp_path):
    script = "import sys, backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, tmp_path, cwd=PACKAGE / "packaging")
    (archive,) = tmp_path.glob("spillfs-*.tar.gz")
    with tarfile.open(archive) as contents:
        assert any(name.endswith("/PKG-INFO") for name in contents.getnames())
    assert_installs(archive, mount, tmp_path, FRESH)
