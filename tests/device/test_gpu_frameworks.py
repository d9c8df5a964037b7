"""PyTorch and CuPy use device views in place, and kernels finish before a release."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support import MIB, get_attr, noise, run
from tests.support.files import assert_holds, assert_same, put

PLUS_ONE = bytes((value + 1) % 256 for value in range(256))
ADD_ONE = """
import sys, spillfs, {framework}
with spillfs.acquire(write=[sys.argv[1]], tier="device") as (view,):
    array = {framework}.from_dlpack(view)
    array += 1
    del array
"""


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_framework_changes_a_buffer_that_cat_reads(gpu, framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    path = gpu.mount() / "tensor"
    data = put(path, noise(7 * MIB + 5), tier="disk")
    run(sys.executable, "-c", ADD_ONE.format(framework=framework), path)
    assert get_attr(path, "tier") == "device"
    assert_same(subprocess.check_output(["cat", path]), data.translate(PLUS_ONE))


def test_a_release_follows_a_slow_kernel(gpu):
    path = gpu.mount() / "buffer"
    data = put(path, noise(6 * MIB))
    writer, reader = gpu.client(), gpu.client()
    (view,) = writer.acquire(write=[path])
    writer.queue_slow_add(view, 1)
    writer.release(view, after_stream=True)
    assert_same(reader.fetch(path), data.translate(PLUS_ONE))
    assert_holds(path, data.translate(PLUS_ONE))
