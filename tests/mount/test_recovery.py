"""What the next mount finds after an unmount, a signal or a kill."""

import errno
import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support import (
    MIB,
    assert_refused,
    compressible,
    eventually,
    get_attr,
    noise,
    raises_errno,
    set_attr,
)
from tests.support.faults import Action, Site
from tests.support.files import (
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    created,
    press,
    put,
    space_taken,
    spill,
    sync,
    write_at,
)
from tests.support.mounts import mounts_under
from tests.support.trees import describe, populate


@pytest.mark.parametrize("ending", ["umount", "SIGTERM", "kill", "sync and power loss"])
def test_a_whole_tree_is_kept(mount, ending):
    populate(mount.path)
    put(mount / "large", noise(40 * MIB))
    before = describe(mount.path)
    if ending == "umount":
        mount.umount()
        assert not list(mount.host_dir.glob("data/*")), "the RAM was not given back"
    elif ending == "SIGTERM":
        os.kill(mount.pid, signal.SIGTERM)
        assert mount.reap() == 0
        mount.lose_ram()
    elif ending == "kill":
        mount.kill()
    else:
        for path in mount.path.rglob("*"):
            if stat.S_ISREG(path.lstat().st_mode):
                sync(path)
        mount.kill()
        mount.lose_ram()
    assert describe(mount.start().path) == before
    assert_ledger_covers_the_kernel(mount)


def test_the_daemon_detaches_serves_at_once_and_is_gone_after_umount(make_mount, cli):
    mount = make_mount(start=False)
    cli(*mount.arguments(), "--log", mount.scratch / "log")
    try:
        put(mount / "file", b"kept")
        pid = mount.status()["pid"]
    finally:
        cli("umount", mount)
    assert not Path(f"/proc/{pid}/fd/0").exists()
    assert_holds(mount.start() / "file", b"kept")


def test_discard_empties(mount):
    put(mount / "file", noise(40 * MIB))
    mount.umount("--discard")
    assert space_taken(mount.state) < MIB
    assert os.listdir(mount.start()) == []


def test_what_does_not_fit_on_disk_keeps_the_mount_up(make_mount, cli):
    mount = make_mount(host_quota="64M", disk_quota="16M")
    data = put(mount / "large", noise(24 * MIB))
    with raises_errno(errno.ENOSPC):
        sync(mount / "large")
    assert_refused(cli("umount", mount, check=False), "--discard")
    assert mounts_under(mount.path)
    assert_holds(mount / "large", data)
    os.truncate(mount / "large", 8 * MIB)
    assert_holds(mount.remount() / "large", data[: 8 * MIB])


def test_after_a_kill_in_mid_spill_the_next_eviction_works(make_faulty_mount):
    mount, faults = make_faulty_mount()
    data = put(mount / "file", compressible(10 * MIB))
    with faults.armed(Site.DISK_WRITE, Action.KILL, nth=3), pytest.raises(OSError):
        set_attr(mount / "file", "tier", "disk")
    mount.reap()
    press(mount.start())
    assert get_attr(mount / "file", "tier") == "disk"
    assert_holds(mount / "file", data)
    (mount / "file").unlink()
    assert_empty(mount)


@pytest.mark.parametrize("ram", ["kept", "lost"])
def test_a_restart_leaks_no_unlinked_file(mount, ram):
    with pytest.raises(OSError), created(mount / "scratch") as fd:
        os.write(fd, noise(40 * MIB))
        (mount / "scratch").unlink()
        os.fsync(fd)
        mount.kill()
        os.fsync(fd)
    if ram == "lost":
        mount.lose_ram()
    assert os.listdir(mount.start()) == []
    assert_empty(mount)


def test_a_kill_after_overwriting_a_spilled_file_keeps_the_new_bytes(mount):
    data = put(mount / "file", noise(5 * MIB), tier="disk")
    sync(mount / "file")
    set_attr(mount / "file", "tier", "host")
    write_at(mount / "file", 0, b"newer")
    mount.kill()
    spill(mount.start() / "file")
    assert_holds(mount / "file", b"newer" + data[5:])


@pytest.mark.parametrize("ending", ["umount", "kill"])
def test_a_smaller_quota_at_the_next_mount_loses_nothing(make_mount, ending):
    mount = make_mount(host_quota="64M")
    data = put(mount / "file", noise(40 * MIB))
    getattr(mount, ending)()
    mount.host_quota = "16M"
    assert_holds(mount.start() / "file", data)
    assert mount.tier("host")["used"] <= 16 * MIB


def test_names_become_durable_without_a_sync(make_faulty_mount):
    mount, faults = make_faulty_mount()
    (mount / "folder").mkdir()
    commits = faults.calls(Site.DURABLE_COMMIT)
    eventually(lambda: faults.calls(Site.DURABLE_COMMIT) > commits, "the timer's checkpoint")
    sync(mount)
    mount.kill()
    mount.lose_ram()
    assert os.listdir(mount.start()) == ["folder"]


@pytest.mark.root
def test_umount_ends_the_daemon_though_another_namespace_has_a_copy_of_the_mount(mount):
    data = put(mount / "file", noise(MIB))
    holder = ["unshare", "--mount", "sh", "-c", "echo; read -r _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        namespace.stdout.readline()
        mount.remount()
    assert_holds(mount / "file", data)
