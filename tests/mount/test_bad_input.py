"""Bad input gets one clear line and loses nothing."""

import os
import re
import tempfile

import pytest

from tests.support import MIB, SPILLFS, assert_refused, eventually, noise, run
from tests.support.files import assert_holds, opened, put
from tests.support.mounts import mounts_under


@pytest.fixture
def idle(make_mount):
    return make_mount(start=False)


def try_mount(state, mountpoint, *options):
    """In the foreground, so that a mount that wrongly succeeds ends with the test."""
    command = [SPILLFS, "mount", "-f", state, mountpoint, *options]
    return run("timeout", "20", *command, check=False)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--host-quota 12X", "12X"),
        ("--host-quota -5M", "-5M"),
        ("--host-quota 1M", "16"),
        ("--host-quota 99999999999999999999G", "9999"),
        ("--disk-quota 150%", "'150%' is over 100%"),
        ("--host-quota 200%", "over 100%"),
        ("--metrics foo", "ADDR:PORT"),
        ("--metrics 127.0.0.1:70000", "ADDR:PORT"),
        ("-o metrics=::1:80", "ADDR:PORT"),
        ("--host-qouta 1G", "--host-qouta"),
        ("--host-quota", "--host-quota"),
        ("--compress sometimes", "sometimes"),
        ("--wait soon", "soon"),
        ("-o host_quota=lots", "lots"),
        ("-o no_such_option", "no_such_option"),
        ("third", "third"),
    ],
)
def test_a_mistyped_option_is_named_and_makes_nothing(idle, options, named):
    assert_refused(try_mount(idle.state, idle.path, *options.split()), named, status=2)
    assert not idle.state.exists()


@pytest.mark.parametrize("size", ["512M", "512m", "512MiB", "0.5G", "0.5gb", "536870912"])
def test_sizes_are_binary_however_they_are_spelt(make_mount, size):
    assert make_mount(host_quota=size).tier("host")["quota"] == 512 * MIB


def test_with_no_quotas_it_picks_safe_ones_and_says_which(make_mount):
    mount = make_mount(host_quota=None, disk_quota=None)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    disk = os.statvfs(mount.state)
    assert 16 * MIB <= mount.tier("host")["quota"] <= memory / 2
    assert 0 < mount.tier("disk")["quota"] <= disk.f_blocks * disk.f_frsize
    eventually(lambda: re.search(r"host.*\d.*disk.*\d", mount.log()), "the quotas in the log")


def test_a_state_directory_in_use_is_refused(mount, idle, cli):
    data = put(mount / "file", noise(MIB))
    assert_refused(try_mount(mount.state, idle.path), mount.state, "in use")
    assert_refused(cli("check", mount.state, check=False), mount.state, "in use")
    assert_holds(mount / "file", data)


def test_a_mountpoint_in_use_is_refused(mount, idle):
    put(mount / "file", b"still here")
    assert_refused(try_mount(idle.state, mount.path), mount.path)
    assert_holds(mount / "file", b"still here")


def test_a_folder_that_is_not_ours_is_left_alone(idle, cli):
    idle.state.mkdir()
    put(idle.state / "thesis.tex", b"years of work")
    assert_refused(try_mount(idle.state, idle.path), idle.state)
    assert_refused(cli("check", "--repair", idle.state, check=False), idle.state)
    assert os.listdir(idle.state) == ["thesis.tex"]


def test_a_newer_format_is_refused_and_left_alone(mount):
    put(mount / "file", b"kept")
    mount.umount()
    ours = (mount.state / "format").read_text()
    (mount.state / "format").write_text(re.sub(r"\d+", "99", ours, count=1))
    assert_refused(try_mount(mount.state, mount.path), "newer")
    (mount.state / "format").write_text(ours)
    assert_holds(mount.start() / "file", b"kept")


def test_neither_folder_may_be_inside_the_other(mount):
    mount.umount()
    (mount.state / "inner").mkdir()
    (mount.scratch / "alias").symlink_to(mount.path)
    for state, mountpoint, *options in (
        (mount.state, mount.state / "inner"),
        (mount.path / "state", mount.path),
        (mount.scratch / "alias/state", mount.path),
        (mount.path, mount.path),
        (mount.state, mount.path, "--disk", mount.path / "disk"),
    ):
        result = try_mount(state, mountpoint, *options)
        assert_refused(result, "inside", status=result.returncode)
        assert result.returncode in (1, 2)
    assert os.listdir(mount.path) == []


def test_a_missing_mountpoint_is_named(idle):
    assert_refused(try_mount(idle.state, idle.scratch / "absent"), "absent")


@pytest.mark.root
def test_no_dev_fuse(idle):
    script = 'mount -t tmpfs tmpfs /dev && mknod /dev/null c 1 3 && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", script, "sh", SPILLFS, *idle.arguments(), "-f"]
    assert_refused(run(*command, check=False), "/dev/fuse")


def test_umount_refuses_what_is_not_a_spillfs_mount(idle, cli):
    assert_refused(cli("umount", idle.path, check=False), idle.path)


@pytest.mark.parametrize("options", [[], ["--discard"]])
def test_umount_of_a_busy_mount_fails_and_loses_nothing(mount, cli, options):
    data = put(mount / "file", noise(MIB))
    with opened(mount / "file"):
        assert_refused(cli("umount", *options, mount, check=False), mount)
    assert mounts_under(mount.path)
    assert_holds(mount / "file", data)


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"])
def test_a_host_folder_gets_a_warning_unless_it_is_in_ram(make_mount, parent):
    in_ram = run("stat", "-fc", "%T", parent).stdout.strip() in ("tmpfs", "ramfs")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        mount = make_mount("--host-dir", folder)
        mount.umount()
    assert ("is not in RAM" in mount.log()) != in_ram


def test_a_device_quota_with_no_gpu_gets_a_plain_line(make_mount):
    mount = make_mount("--device-quota", "1G", env={"CUDA_VISIBLE_DEVICES": ""})
    assert mount.log().startswith("spillfs: warning: --device-quota is ignored: ")
