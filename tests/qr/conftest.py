import pytest

pytest.register_assert_rewrite("tests.qr.cases")

from tests.qr.cases import Solver  # noqa: E402


@pytest.fixture
def solver(tmp_path):
    return Solver(tmp_path)
