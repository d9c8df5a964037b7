import pytest

from tests.install.making import make


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where `make install` has put the build under test."""
    folder = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={folder}")
    return folder
