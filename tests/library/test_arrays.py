"""NumPy and pyarrow use views in place, and nothing can reach a view after its release."""

import copy
import gc
import pickle

import numpy as np
import pyarrow as pa
import pytest

import spillfs
from tests.library.actors import assert_nothing_held, contents, python
from tests.support import MIB, get_count, noise
from tests.support.files import assert_holds, assert_same, press, put, spill

CONSUMERS = {
    "memoryview": memoryview,
    "frombuffer": lambda view: np.frombuffer(view, np.uint8),
    "dlpack": np.from_dlpack,
    "pyarrow": pa.py_buffer,
}


def test_numpy_shares_the_memory_with_other_processes(mount, actor):
    spillfs.create(mount / "f", MIB)
    with spillfs.acquire(write=[(mount / "f", 8, 80)]) as (view,):
        array = np.frombuffer(view, np.float64)
        assert array.ctypes.data == np.from_dlpack(view).ctypes.data == view.address
        array[:] = np.arange(10)
        np.from_dlpack(view)[:8] = np.frombuffer(np.float64(-1).tobytes(), np.uint8)
    assert np.fromfile(mount / "f", count=11).tolist() == [0, -1, *range(1, 10)]
    with spillfs.acquire(read=[mount / "f"]) as (view,):
        assert not np.frombuffer(view).flags.writeable and not np.from_dlpack(view).flags.writeable
        assert not hasattr(view, "__cuda_array_interface__")
        used = mount.tier("host")["used"]
        actor().hold(read=[mount / "f"])
        assert mount.tier("host")["used"] == used


def test_pyarrow_reads_a_table_in_place(mount):
    table = pa.table({"k": np.arange(100_000)})
    with pa.OSFile(str(mount / "t"), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    with spillfs.acquire(read=[mount / "t"]) as (view,):
        found = pa.ipc.open_file(pa.py_buffer(view)).read_all()
        assert 0 < found["k"].chunk(0).buffers()[1].address - view.address < len(view)
    spill(mount / "t")
    assert found.equals(table)


def test_a_released_view_raises(mount):
    put(mount / "f", b"1234")
    with spillfs.acquire(write=[mount / "f"]) as views:
        view = views[0]
        for duplicate in copy.copy, pickle.dumps:
            with pytest.raises(TypeError):
                duplicate(view)
    assert view.released and "released" in repr(view)
    for use in *CONSUMERS.values(), bytes, len, lambda view: view.address:
        with pytest.raises(ValueError, match="released"):
            use(view)
    view.release()
    views.release()


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_an_array_that_outlives_its_view_is_cut_off(mount, consumer):
    data = put(mount / "f", noise(3 * MIB))
    with spillfs.acquire(write=[(mount / "f", 5, None)]) as views:
        array = CONSUMERS[consumer](views[0])
    assert get_count(mount / "f", "pins") == 0
    del views
    spill(mount / "f")
    assert_same(bytes(array), data[5:])
    memoryview(array).cast("B")[:4] = b"late"
    assert_holds(mount / "f", data)
    put(mount / "f", b"other bytes")
    assert_same(bytes(array), b"late" + data[9:])


def test_an_array_that_hides_from_the_view_cannot_crash_or_leak(mount):
    put(mount / "f", b"\1" * MIB)
    with spillfs.acquire(write=[mount / "f"]) as views:
        array = np.ndarray(MIB, np.uint8, buffer=views[0])
    del views
    press(mount)
    assert set(array.tolist()) <= {0, 1}
    array[:] = 9
    assert_holds(mount / "f", b"\1" * MIB)


def test_a_forgotten_view_lasts_as_long_as_its_arrays(mount):
    put(mount / "f", b"1234")
    array = np.frombuffer(spillfs.acquire(write=[mount / "f"])[0], np.uint8)
    gc.collect()
    array[0] = ord("x")
    del array
    assert contents(mount / "f", task=2, timeout=0) == b"x234"
    with spillfs.acquire(read=[mount / "f"]) as (view,):
        view.__dlpack__(max_version=(1, 0))  # never consumed
    assert_nothing_held(mount)


def test_exit_with_everything_still_open_is_quiet(mount):
    put(mount / "f", b"1234")
    script = """
        buffer = spillfs.Buffer(sys.argv[1], write=True)
        views = spillfs.acquire(write=[buffer])
        kept = memoryview(views[0]), views[0].__dlpack__()
        pool = spillfs.WorkspacePool(sys.argv[1])
        pool.register("k", lambda stream: [], list.clear)
        pool.take("k", 100).give()
    """
    assert python(script, mount / "f").stderr == ""
    assert_nothing_held(mount)
