"""A kernel reads and changes a spilled buffer in place, in the host tier."""

import pytest

from tests.support import MIB, noise
from tests.support.files import assert_holds, put, spill

PLUS_THREE = bytes((value + 3) % 256 for value in range(256))


@pytest.mark.parametrize("through", ["library", "passthrough"])
def test_a_kernel_changes_a_registered_view(gpu, through):
    mount = gpu.mount()
    if through == "passthrough" and not mount.status()["passthrough"]:
        pytest.skip("needs FUSE passthrough")
    path = mount / "buffer"
    data = put(path, noise(9 * MIB), tier="disk", access="view" if through != "library" else None)
    gpu.client().add_in_place(path, 3, through)
    spill(path)
    assert_holds(path, data.translate(PLUS_THREE))
