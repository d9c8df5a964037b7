import pytest

from tests.library.actors import Actor
from tests.support import MIB
from tests.support.caps import capped
from tests.support.files import process_memory
from tests.support.paths import SANITIZED


@pytest.fixture
def capped_mount(make_mount):
    """The cap counts a 1 MiB stack for each client, so the memory touched is checked as well."""
    mount = make_mount(launcher=capped(1280 * MIB, seconds=5, kind="data"))
    yield mount
    assert SANITIZED or process_memory(mount.pid, "VmHWM") < 64 * MIB


@pytest.fixture
def actor():
    """Makes actors. List it after the mount, so that they go first."""
    made = []

    def make():
        made.append(Actor())
        return made[-1]

    yield make
    for each in made:
        each.kill()
