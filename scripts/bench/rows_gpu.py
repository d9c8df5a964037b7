"""Moves between the host and device tiers, beside plain copies to and from pinned memory."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Bench, Peer, Skip, benchmark, call

BYTES = 2 << 30
QUOTA = str(3 * BYTES)


class PinnedCopies:
    """What cudaMemcpy does with memory from cudaHostAlloc and cudaMalloc."""

    def __init__(self) -> None:
        try:
            self.driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Skip("needs a GPU") from None
        name = ctypes.create_string_buffer(96)
        if self.driver.cuInit(0) or self.driver.cuDeviceGetName(name, len(name), 0):
            raise Skip("needs a GPU")
        if b"stand-in" in name.value:
            raise Skip("needs a GPU, not the stand-in")
        self.name = name.value.decode()
        self.size = ctypes.c_size_t(BYTES)
        self.host, self.device, context = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuMemHostAlloc", ctypes.byref(self.host), self.size, 0)
        self.call("cuMemAlloc_v2", ctypes.byref(self.device), self.size)
        ctypes.memset(self.host, 0x5A, BYTES)

    def call(self, function: str, *arguments: object) -> None:
        if result := self.driver[function](*arguments):
            raise RuntimeError(f"{function} gave CUDA error {result}")

    def upload(self) -> None:
        self.call("cuMemcpyHtoDAsync_v2", self.device, self.host, self.size, None)
        self.call("cuStreamSynchronize", None)

    def download(self) -> None:
        self.call("cuMemcpyDtoHAsync_v2", self.host, self.device, self.size, None)
        self.call("cuStreamSynchronize", None)


@contextmanager
def pinned_copies() -> Iterator[PinnedCopies]:
    copies = PinnedCopies()
    try:
        yield copies
    finally:
        copies.call("cuMemFree_v2", copies.device)
        copies.call("cuMemFreeHost", copies.host)
        copies.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def move(path: Path, tier: bytes) -> float:
    start = time.perf_counter()
    os.setxattr(path, "user.spillfs.tier", tier)
    seconds = time.perf_counter() - start
    assert os.getxattr(path, "user.spillfs.tier") == tier
    return seconds


@benchmark("gpu.upload.first", "gpu.upload.again", "gpu.download")
def moves(bench: Bench) -> None:
    with (
        pinned_copies() as pinned,
        bench.mount("--host-quota", QUOTA, "--device-quota", QUOTA) as mount,
    ):
        source, path = bench.scratch / "source", mount / "buffer"
        block = os.urandom(1 << 24)
        with source.open("wb") as file:
            file.writelines([block] * (BYTES // len(block)))

        def copy_in() -> None:
            path.unlink(missing_ok=True)
            call("cp", source, path)

        def first_upload() -> float:
            copy_in()
            return move(path, b"device")

        def later_upload() -> float:
            move(path, b"host")
            return move(path, b"device")

        def download() -> float:
            import spillfs

            with spillfs.acquire(write=[path], tier="device"):
                pass
            return move(path, b"host")

        copy_in()
        for name, title, ours, theirs, target in (
            ("upload.first", "First move to the device after cp", first_upload, pinned.upload, 0.4),
            ("upload.again", "Later move to the device", later_upload, pinned.upload, 0.8),
            ("download", "Write back from the device", download, pinned.download, None),
        ):
            peer = Peer("cudaMemcpy, pinned", theirs, at_least=target)
            bench.compare(
                f"gpu.{name}",
                title,
                ours,
                [peer],
                amount=BYTES / 1e9,
                unit="GB/s",
                note=pinned.name,
            )
        call("cmp", source, path)
