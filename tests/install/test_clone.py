"""From `git clone` to a mount, with the clone gone."""

import shutil

import pytest

from tests.install.making import PLAIN_ENVIRONMENT, SPILL
from tests.support import REPO, run


@pytest.mark.deadline(600)
def test_installed_from_a_clone_that_is_then_removed(make_mount):
    if not (REPO / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = make_mount(start=False).scratch
    run("git", "clone", "-q", "--depth", 1, f"file://{REPO}", folder / "clone")
    # Unoptimised and with no kernels, to be quick; with the libraries that are here already.
    quick = ["-j2", "CFLAGS=-O0", "NVCC=", "SETUP=no", f"DEPS={REPO}/.deps"]
    install = ["make", "-C", folder / "clone", *quick, "install", f"PREFIX={folder}/prefix"]
    run(*PLAIN_ENVIRONMENT, *install, timeout=600)
    shutil.rmtree(folder / "clone")
    script = f"""
        prefix/bin/spillfs mount state mnt --host-quota 16M --log log
        trap 'prefix/bin/spillfs umount --discard mnt' EXIT
        {SPILL}
    """
    run("sh", "-ec", script, cwd=folder)
