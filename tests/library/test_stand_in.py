"""Device views on the stand-in for libcuda, with slow and failing copies. No GPU is involved."""

import pytest

from tests.device.stand_in import StandIn
from tests.library.actors import assert_nothing_held, python
from tests.library.device_cases import CASES, run_case
from tests.support import MIB, eventually, noise
from tests.support.files import assert_holds, put


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_the_stand_in(name, make_mount, tmp_path):
    device = StandIn(tmp_path)
    device.control.delay_us = 20_000 if "release" in name else 100
    run_case(name, make_mount, device.env)


def test_a_cuda_failure_fails_that_request_only(make_mount, tmp_path):
    device = StandIn(tmp_path)
    mount = make_mount("--device-quota", "32M", env=device.env)
    data = put(mount / "f", noise(3 * MIB))
    script = """
        import mmap
        from tests.device.stand_in import Control
        from tests.support.files import spill
        with open(os.environ["STAND_IN_CONTROL"], "r+b") as file:
            control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
        errors = 0
        for nth in range(1, 1000):
            control.fail_at = nth
            try:
                spillfs.acquire(read=[sys.argv[1]], tier="device").release()
            except OSError:
                errors += 1
            unspent, control.fail_at = control.fail_at, 0
            spill(sys.argv[1])
            if unspent > 0:
                break
        print(errors)
    """
    assert int(python(script, mount / "f", env=device.env).stdout) >= 3
    assert_holds(mount / "f", data)
    assert_nothing_held(mount)
    eventually(lambda: mount.tier("device")["used"] == 0, "the device to be empty")
