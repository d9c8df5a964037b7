"""Disk folders that move or are left out, and spills that meet a full or stalled disk."""

import errno
import os

from tests.library.actors import await_waiters, in_background
from tests.support import CHUNK, KIB, MIB, eventually, noise, set_attr
from tests.support.faults import Action, Site
from tests.support.files import assert_holds, put, spill, sync


def test_a_disk_may_move_and_leave_a_link_behind(make_mount):
    mount = make_mount(start=False)
    old, new = mount.scratch / "old", mount.scratch / "new"
    mount.options = ["--disk", old]
    old.mkdir()
    data = put(mount.start() / "file", noise(MIB))
    mount.umount()
    old.rename(new)
    old.symlink_to(new)
    mount.options = ["--disk", new]
    assert_holds(mount.start() / "file", data)
    mount.options = []
    assert_holds(mount.remount() / "file", data)


def test_a_disk_is_remembered_though_its_path_ends_anothers(make_mount):
    mount = make_mount(start=False)
    short = mount.scratch / "disk"
    long = mount.scratch / short.relative_to("/")
    for disk in long, short:
        disk.mkdir(parents=True)
        mount.options = ["--disk", disk]
        data = put(mount.remount() / "file", noise(MIB))
    mount.options = []
    assert_holds(mount.remount() / "file", data)


def test_a_spill_that_passes_the_quota_does_not_fail_one_that_fits(make_faulty_mount):
    mount, faults = make_faulty_mount("--compress", "never", disk_quota="1M")
    for name in "kept", "first", "second":
        put(mount / name, noise(100 * KIB), tier="disk")
    put(mount.remount() / "large", noise(CHUNK))
    data = put(mount / "small", noise(100 * KIB, 1))
    # With the reaper and a checkpoint both held up, the refused spill's new segment stays.
    with faults.armed(Site.DISK_FALLOCATE, Action.HOLD):
        (mount / "first").unlink()
        eventually(lambda: faults.fired(Site.DISK_FALLOCATE), "the reaper")
        with faults.armed(Site.SYNC, Action.HOLD):
            (mount / "second").unlink()
            eventually(lambda: faults.fired(Site.SYNC), "the checkpoint")
            refused = in_background(spill, mount / "large")
            await_waiters(mount, 1)
            spill(mount / "small")
    assert refused.exception().errno == errno.ENOSPC
    assert_holds(mount / "small", data)


def test_a_rename_that_must_spill_waits_once_for_a_stalled_disk(make_faulty_mount):
    mount, faults = make_faulty_mount("--wait", "1s", "-o", "spill_workers=1")
    for name in "tree", "tenant":
        (mount / name).mkdir()
    set_attr(mount / "tenant", "host_quota", "4M")
    for number in range(12):
        put(mount / f"tree/{number}", noise(MIB, number))
    put(mount / "other", noise(MIB))
    with faults.armed(Site.DISK_WRITE, Action.HOLD):
        other = in_background(sync, mount / "other")
        eventually(lambda: faults.fired(Site.DISK_WRITE), "the only lane to be taken")
        rename = in_background(os.rename, mount / "tree", mount / "tenant/tree")
        assert rename.exception(8).errno == errno.ETIMEDOUT
    other.result()
    os.rename(mount / "tree", mount / "tenant/tree")
