"""gpu-check, from a copy of the bundle, on a machine without a GPU."""

import sys
import sysconfig
from pathlib import Path

import pytest

from tests.device.stand_in import StandIn, gpu_name
from tests.support import BUILD, MIB, REPO, assert_refused, run
from tests.support.paths import SANITIZED

NO_GPU_TEST_RAN = 77


@pytest.mark.deadline(600)
def test_the_bundle_runs_elsewhere_and_never_counts_the_stand_in(tmp_path):
    if gpu_name() or not (BUILD / "tests/device/kernels.fatbin").exists() or SANITIZED:
        pytest.skip("needs a plain build with nvcc, and no GPU")
    bundle = tmp_path / "a bundle"
    programs = BUILD.glob("tests/**/test_gpu*")
    run(
        REPO / "scripts/gpu/bundle.sh",
        BUILD,
        bundle,
        *programs,
        cwd=REPO,
        env={"PYTHON": sys.executable},
        timeout=500,
    )
    assert sum(file.stat().st_size for file in bundle.iterdir()) < 40 * MIB

    # An interpreter with only the packages that docs/gpu.md asks for, and so without pytest.
    python = tmp_path / "bare" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", python.parents[1])
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    for name in "numpy*", "scipy*", "pyarrow*":
        for folder in Path(sysconfig.get_path("platlib")).glob(name):
            (packages / folder.name).symlink_to(folder)
    env = StandIn(tmp_path).env | {"PYTHON": python, "PYTHONPATH": "", "TMPDIR": tmp_path}
    selection = "-k", "host_view or workspaces", "--row", "gpu.upload"
    result = run(bundle / "gpu-check", *selection, env=env, check=False, cwd="/", timeout=500)
    assert result.returncode == NO_GPU_TEST_RAN, result.stdout + result.stderr
    assert "GPU: none" in result.stdout
    assert "SKIPPED 0 passed, 0 failed" in result.stdout
    assert "needs a GPU, not the stand-in" in result.stdout
    assert_refused(run(bundle / "gpu-check", "test", check=False), "--help", status=2)
