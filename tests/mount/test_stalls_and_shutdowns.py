"""Requests behind a stalled disk end at the limit, and a shutdown keeps a mapping's last stores."""

import errno
import os
import signal

import pytest

from tests.library.actors import in_background
from tests.support import CHUNK, MIB, eventually, noise, set_attr
from tests.support.faults import Action, Site
from tests.support.files import Mapping, assert_holds, put, sync


@pytest.mark.passthrough
def test_a_mapping_that_ends_during_a_shutdown_keeps_its_last_stores(make_faulty_mount):
    mount, faults = make_faulty_mount()
    data = put(mount / "file", noise(CHUNK), access="view")
    with faults.armed(Site.SYNC, Action.HOLD), Mapping.of(mount / "file") as mapping:
        os.kill(mount.pid, signal.SIGTERM)
        eventually(lambda: faults.fired(Site.SYNC), "the last checkpoint")
        mapping.write(0, b"last")
    mount.reap()
    assert_holds(mount.start() / "file", b"last" + data[4:])


@pytest.mark.parametrize("quota", ["16M", "256M"])
def test_a_quota_change_behind_a_stalled_spill_ends_and_reads_go_on(make_faulty_mount, quota):
    mount, faults = make_faulty_mount("--wait", "1s", host_quota="64M")
    data = put(mount / "spilled", noise(MIB), tier="disk")
    put(mount / "file", noise(MIB, 1))
    with faults.armed(Site.DISK_WRITE, Action.HOLD):
        syncer = in_background(sync, mount / "file")
        eventually(lambda: faults.fired(Site.DISK_WRITE), "the spill")
        error = in_background(set_attr, mount, "host_quota", quota).exception(10)
        assert error is None or error.errno == errno.EBUSY
        assert_holds(mount / "spilled", data)
    syncer.result()


def test_a_folders_sync_behind_a_stalled_checkpoint_ends_at_the_limit(make_faulty_mount):
    mount, faults = make_faulty_mount("--wait", "1s")
    put(mount / "file", b"data")
    with faults.armed(Site.SYNC, Action.HOLD):
        first = in_background(sync, mount / "file")
        eventually(lambda: faults.fired(Site.SYNC), "the checkpoint")
        assert in_background(sync, mount).exception(10).errno == errno.ETIMEDOUT
    first.result()
