import tempfile
from pathlib import Path

import pytest

from tests.support import Mount


@pytest.fixture(scope="module")
def shared_mount():
    with Mount() as mount:
        yield mount


@pytest.fixture
def folder(shared_mount):
    """A new folder on a mount that the module's tests share."""
    return Path(tempfile.mkdtemp(dir=shared_mount))
