"""Device views on a real GPU."""

import importlib.util

import pytest

from tests.device.stand_in import skip_without_gpu
from tests.library.device_cases import CASES, run_case


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_the_gpu(name, make_mount):
    skip_without_gpu()
    run_case(name, make_mount)


@pytest.mark.parametrize(
    ("module", "name"), [("torch", "_pytorch_and_cat"), ("cupy", "_cupy_and_cat")]
)
def test_an_array_library_changes_a_buffer_that_cat_reads(module, name, make_mount):
    skip_without_gpu()
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    run_case(name, make_mount)
