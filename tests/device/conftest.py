"""`device` runs a test on the stand-in and again on a GPU; `stand_in` and `gpu`, on that alone."""

import contextlib
import os

import pytest

from tests.device.client import Client
from tests.device.stand_in import StandIn, skip_without_gpu
from tests.support.commands import environment


class Device:
    """Starts mounts and clients on one device. `control` is None for a GPU."""

    def __init__(self, make_mount, stand_in=None):
        self._make_mount = make_mount
        self._clients = []
        self.env = stand_in.env if stand_in else {}
        self.control = stand_in.control if stand_in else None

    def mount(self, quota="16M", *options, **settings):
        return self._make_mount("--device-quota", quota, *options, env=self.env, **settings)

    def client(self, stand_in=None):
        """With a stand-in of its own, it is spared the daemon's delays and faults."""
        client = Client(environment(stand_in.env if stand_in else self.env))
        self._clients.append(client)
        return client

    def close(self):
        with contextlib.ExitStack() as cleanup:
            for client in self._clients:
                cleanup.callback(client.close)
                client.dismiss()


@pytest.fixture
def stand_in(make_mount, tmp_path):
    with contextlib.closing(Device(make_mount, StandIn(tmp_path))) as device:
        device.control.delay_us = 200
        yield device
    assert device.control.stale_registrations == 0


@pytest.fixture
def gpu(make_mount):
    skip_without_gpu()
    with contextlib.closing(Device(make_mount)) as device:
        yield device


@pytest.fixture(params=["gpu"] if os.environ.get("SPILLFS_GPU_CHECK") else ["stand_in", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)
