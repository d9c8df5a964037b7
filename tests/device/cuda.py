"""Device memory through ctypes and libcuda alone, apart from the code under test."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p


class Cuda:
    """Makes the first device's context current on this thread, and owns one stream."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, context, stream = c_int(), c_void_p(), c_void_p()
        name = ctypes.create_string_buffer(96)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device), 0)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuStreamCreate", byref(stream), 1)
        self.name = name.value.decode()
        self.stream = stream.value

    def call(self, function, *arguments):
        result = getattr(self._driver, function)(*arguments)
        if result:
            raise RuntimeError(f"{function} gave CUDA error {result}")

    def _queue(self, function, first, second, count):
        self.call(function, first, second, c_size_t(count), c_void_p(self.stream))

    def wait(self):
        self.call("cuStreamSynchronize", c_void_p(self.stream))

    def read(self, address, count):
        data = ctypes.create_string_buffer(count)
        self._queue("cuMemcpyDtoHAsync_v2", data, c_uint64(address), count)
        self.wait()
        return data.raw

    def write(self, address, data):
        self._queue("cuMemcpyHtoDAsync_v2", c_uint64(address), data, len(data))
        self.wait()

    def queue_fill(self, address, value, count):
        """Returns before the bytes change."""
        self._queue("cuMemsetD8Async", c_uint64(address), ctypes.c_ubyte(value), count)
