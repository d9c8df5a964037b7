"""Device views through the library, as `python -m tests.library.device_cases CASE MOUNT`.

Each runs in a process of its own, on the stand-in or on a GPU, with a device quota of 32 MiB.
"""

import ctypes
import sys
from pathlib import Path

import pytest

import spillfs
from tests.device.cuda import Cuda
from tests.support import MIB, eventually, get_attr, get_count, noise, run
from tests.support.files import assert_holds, assert_same, put, spill


def nested_write_locks_then_a_read(cuda, folder):
    paths, fresh = [folder / "data", folder / "offsets"], [noise(3 * MIB, 1), noise(MIB + 5, 2)]
    for path, data in zip(paths, fresh, strict=True):
        put(path, bytes(len(data)), tier="disk")
    with spillfs.acquire(write=[paths[0]], tier="device") as (outer,):
        with spillfs.acquire(write=[paths[1]], tier="device") as (inner,):
            cuda.write(inner.address, fresh[1])
        cuda.write(outer.address, fresh[0])
    for _ in range(2):
        with spillfs.acquire(read=paths, tier="device") as views:
            for path, view, data in zip(paths, views, fresh, strict=True):
                assert_same(cuda.read(view.address, len(view)), data)
                assert get_attr(path, "tier") == "device"
                assert get_count(path, "device_bytes") >= len(data)
        for path in paths:
            spill(path)


def a_release_follows_the_streams_work(cuda, folder):
    data = put(folder / "f", noise(5 * MIB))
    for value, stream in (1, cuda.stream), (2, None):
        part = spillfs.Range(folder / "f", MIB + 3, 2 * MIB)
        with spillfs.acquire(write=part, tier="device", stream=stream) as (view,):
            cuda.queue_fill(view.address, value, len(view))
        assert_holds(folder / "f", data[: MIB + 3] + bytes([value]) * 2 * MIB + data[3 * MIB + 3 :])


def two_processes_share_one_copy(cuda, folder):
    spillfs.create(folder / "f", 4 * MIB)
    with spillfs.acquire(write=[folder / "f"], tier="device") as (view,):
        cuda.write(view.address, b"shared")
    with spillfs.acquire(read=[folder / "f"], tier="device"):
        run(sys.executable, "-m", __spec__.name, "_read_shared", folder)


def _read_shared(cuda, folder):
    with spillfs.acquire(read=[folder / "f"], tier="device") as (view,):
        assert cuda.read(view.address, 6) == b"shared"
        assert get_count(folder / "f", "pins") == 2
        assert get_count(folder / "f", "device_bytes") == 4 * MIB
        assert get_count(folder / "f", "host_bytes") == 0


def four_times_the_quota(cuda, folder):
    paths = [folder / str(index) for index in range(16)]
    for index, path in enumerate(paths):
        spillfs.create(path, 8 * MIB)
        with spillfs.acquire(write=[path], tier="device", stream=cuda.stream) as (view,):
            cuda.queue_fill(view.address, index + 1, len(view))
    with pytest.raises(spillfs.SplitAndRetry):
        spillfs.acquire(read=paths, tier="device")
    for index, path in enumerate(paths):
        with spillfs.acquire(read=[path], tier="device") as (view,):
            assert_same(cuda.read(view.address, len(view)), bytes([index + 1]) * 8 * MIB)


def the_tiers_exclude_each_other_and_prefetch_moves(_cuda, folder):
    put(folder / "f", noise(MIB))
    with spillfs.acquire(write=[folder / "f"]), pytest.raises(spillfs.Retry, match="other tier"):
        spillfs.acquire(read=[folder / "f"], tier="device")
    spillfs.prefetch(folder / "f", tier="device")
    eventually(lambda: get_attr(folder / "f", "tier") == "device", "the prefetch")


def _dlpack_fields(capsule):
    """The data, device type and length of a legacy DLPack capsule."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
    )
    words = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return words[0], words[1] & 0xFFFFFFFF, ctypes.c_int64.from_address(words[3]).value


def an_export_outlives_its_view(cuda, folder):
    put(folder / "f", b"0123456789")
    with spillfs.acquire(write=[(folder / "f", 2, 5)], tier="device") as (view,):
        capsule = view.__dlpack__()
        address, device_type, length = _dlpack_fields(capsule)
        assert (device_type, length, view.__dlpack_device__()) == (2, 5, (2, 0))
        with pytest.raises(BufferError):
            memoryview(view)
    with pytest.raises(ValueError, match="released"):
        view.__dlpack__()
    spill(folder / "f")
    assert cuda.read(address, 5) == b"23456"
    with spillfs.acquire(read=[folder / "f"], tier="device") as (view,):
        described = view.__cuda_array_interface__
        assert (described["shape"], described["data"]) == ((10,), (view.address, True))


def workspaces_on_eight_streams(_cuda, folder):
    put(folder / "f", noise(30 * MIB), tier="device")
    streams = [Cuda() for _ in range(8)]
    with spillfs.WorkspacePool(folder, tier="device") as pool:
        pool.register("scratch")
        taken = [
            (owner, index, pool.take("scratch", 16384, stream=owner.stream))
            for owner in streams
            for index in range(64)
        ]
        for owner, index, workspace in taken:
            owner.queue_fill(workspace.address, index, 16384)
        assert pool.stats.taken == 512 and get_count(folder / "f", "device_bytes") < 30 * MIB
        for owner, index, workspace in taken:
            assert owner.read(workspace.address + 16383, 1) == bytes([index])
            workspace.give()


def _pytorch_and_cat(_cuda, folder):
    import torch

    put(folder / "f", torch.arange(1 << 20, dtype=torch.int32).numpy().tobytes())
    stream = torch.cuda.Stream()
    with spillfs.acquire(write=[folder / "f"], tier="device", stream=stream) as (view,):
        tensor = torch.from_dlpack(view).view(torch.int32)
        assert tensor.is_cuda and tensor.data_ptr() == view.address
        with torch.cuda.stream(stream):
            for _ in range(100):
                tensor += 1
    expected = (torch.arange(1 << 20, dtype=torch.int32) + 100).numpy().tobytes()
    assert_same(run("cat", folder / "f", text=False).stdout, expected)


def _cupy_and_cat(_cuda, folder):
    import cupy

    put(folder / "f", b"\1" * MIB)
    with spillfs.acquire(write=[folder / "f"], tier="device") as (view,):
        cupy.from_dlpack(view)[:] += 1
        cupy.asarray(view)[:] *= 3
    assert_same(run("cat", folder / "f", text=False).stdout, b"\6" * MIB)


CASES = [
    nested_write_locks_then_a_read,
    a_release_follows_the_streams_work,
    two_processes_share_one_copy,
    four_times_the_quota,
    the_tiers_exclude_each_other_and_prefetch_moves,
    an_export_outlives_its_view,
    workspaces_on_eight_streams,
]


def run_case(name, make_mount, env=None):
    mount = make_mount("--device-quota", "32M", env=env)
    run(sys.executable, "-m", __name__, name, mount, env=env)
    eventually(lambda: mount.tier("device")["pinned"] == 0, "the device's pins to go")


if __name__ == "__main__":
    globals()[sys.argv[1]](Cuda(), Path(sys.argv[2]))
