"""Fails the first call of a kind, then the second, until the work meets no fault."""

import contextlib
import errno
import os

import pytest

import spillfs
from tests.library.actors import assert_nothing_held
from tests.reliability import script
from tests.reliability.promises import Promises
from tests.support import CHUNK, MIB, eventually, noise, raises_errno, run, set_attr
from tests.support.faults import Action, Site
from tests.support.files import (
    Mapping,
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    assert_same,
    created,
    opened,
    put,
    space_taken,
    spill,
    sync,
)

# tmpfs cannot fail to punch a hole, and the catalog's writes have a test of their own.
FAILING_SITES = [site for site in Site if site not in (Site.HOST_PUNCH, Site.CATALOG_WRITE)]
STRIDES = {
    Site.ALLOCATE: 7,
    Site.COMMIT: 4,
    Site.DISK_READ: 2,
    Site.DISK_WRITE: 2,
    Site.HOST_WRITE: 2,
    Site.SYNC: 2,
}


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("site", FAILING_SITES, ids=lambda site: site.name.lower())
def test_a_fault_is_an_error_and_old_data_stays_whole(make_faulty_mount, site, lasting):
    mount, faults = make_faulty_mount("--wait", "2s", host_quota="16M", start=False)
    faults.watch_writes()
    mount.start()
    for nth in script.steps(STRIDES.get(site, 1)):
        print(f"failing call {nth}")
        promises = Promises(mount / "work")
        files = script.prepare(promises)
        with faults.armed(site, Action.FAIL, nth=nth, lasting=lasting):
            try:
                script.perform(promises, *files)
            except OSError as error:
                assert faults.fired(site), error
                # EEXIST is a create that failed, and then failed to take its name back.
                assert error.errno in (errno.EIO, errno.ENOMEM, errno.EEXIST), error
        promises.verify()
        mount.verify()
        assert_ledger_covers_the_kernel(mount)
        # A sync that succeeds after a failed one must be as good as any other.
        for file in promises.live()[nth % 2 :: 2]:
            with contextlib.suppress(OSError):
                promises.sync(file)
        # What was recorded must be as right as what is in memory.
        mount.kill()
        if power_lost := site in (Site.SYNC, Site.DURABLE_COMMIT, Site.DISK_WRITE):
            faults.cut_power()
            faults.watch_writes()
        mount.start()
        promises.verify(power_lost)
        promises.remove_all()
        assert_empty(mount)
        if not faults.fired(site):
            break
    assert nth > 1, "the work never made this call"


@pytest.mark.parametrize("site", [Site.ALLOCATE, Site.COMMIT], ids=["allocate", "commit"])
@pytest.mark.parametrize("ending", ["umount", "kill"])
def test_a_fault_while_mounting_loses_nothing(make_faulty_mount, site, ending):
    mount, faults = make_faulty_mount(host_quota="16M")
    promises = Promises(mount / "work")
    script.perform(promises, *script.prepare(promises))
    for nth in script.steps(9 if site == Site.ALLOCATE else 1):
        print(f"failing call {nth}")
        promises.write(promises.live()[0], nth, b"unsynced")
        getattr(mount, ending)()
        with faults.armed(site, Action.FAIL, nth=nth, lasting=False):
            if not mount.try_start():
                assert mount.exit_status == 1, mount.log()
        if mount.daemon is None:
            mount.start()
        promises.verify()
        if not faults.fired(site):
            break


def share_and_charge(mount, data):
    """Views, workspaces, quotas and shared extents. No file's bytes change."""
    with spillfs.acquire(write=[mount / "tree/file"], read=[mount / "other"]) as views:
        assert_same(bytes(views[0]), data)
        with spillfs.WorkspacePool(mount / "tree", tier="host") as pool:
            pool.register("scratch")
            with pool.take("scratch", MIB):
                set_attr(mount / "tree", "host_quota", "12M")
    set_attr(mount / "other", "access", "view")
    with Mapping.of(mount / "other") as mapping:
        sync(mount / "other")
        assert_same(mapping.read(), data)
    set_attr(mount / "tenant", "host_quota", "2M")
    (mount / "tree").rename(mount / "tenant/tree")
    with opened(mount / "tenant/tree/file", os.O_RDONLY) as source, created(mount / "copy") as sink:
        os.copy_file_range(source, sink, len(data))
    os.removexattr(mount / "tenant", "user.spillfs.host_quota")


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize(
    ("site", "stride"),
    [(Site.ALLOCATE, 5), (Site.COMMIT, 3), (Site.HOST_FALLOCATE, 2), (Site.DISK_READ, 3)],
    ids=lambda value: getattr(value, "name", "").lower(),
)
def test_a_fault_in_a_view_or_a_quota_leaves_nothing_held(make_faulty_mount, site, stride, lasting):
    mount, faults = make_faulty_mount("--wait", "2s")
    data = noise(CHUNK + 5000)
    for nth in script.steps(stride):
        print(f"failing call {nth}")
        for name in "tree", "tenant":
            (mount / name).mkdir()
        for name in "tree/file", "other":
            put(mount / name, data, tier="disk")
        with faults.armed(site, Action.FAIL, nth=nth, lasting=lasting):
            try:
                share_and_charge(mount, data)
            except (OSError, MemoryError) as error:
                assert faults.fired(site), error
        assert_nothing_held(mount)
        mount.verify()
        for path in mount / "other", *mount.path.glob("**/file"):
            assert_holds(path, data)
        run("find", mount, "-mindepth", "1", "-delete")
        assert_empty(mount)
        if not faults.fired(site):
            break
    assert nth > 1, "the work never made this call"


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
def test_syncs_work_again_after_a_failed_catalog_write(make_faulty_mount, lasting):
    mount, faults = make_faulty_mount()
    promises = Promises(mount / "work")
    for nth in script.steps(1):
        file = promises.create(str(nth), noise(5000, nth))
        with (
            faults.armed(Site.CATALOG_WRITE, Action.FAIL, nth=nth, lasting=lasting),
            contextlib.suppress(OSError),
        ):
            promises.sync(file)
        promises.sync(file)
        if not faults.fired(Site.CATALOG_WRITE):
            break
    assert nth > 1
    mount.kill()
    mount.lose_ram()
    mount.start()
    promises.verify(power_lost=True)


@pytest.mark.root
@pytest.mark.parametrize("full", ["the state directory", "a disk folder"])
def test_a_filesystem_that_really_fills(make_mount, full):
    mount = make_mount("--wait", "1h", host_quota="16M", start=False)
    small = mount.scratch / "small"
    small.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", small)
    if full == "the state directory":
        mount.state = small / "state"
    else:
        mount.options += ["--disk", small]
    promises = Promises(mount.start() / "work")
    promises.sync(promises.create("old", noise(6 * MIB)))
    filler = mount / "filler"
    with raises_errno(errno.ENOSPC):
        put(filler, noise(MIB, 1) * 64)
    with raises_errno(errno.ENOSPC):
        sync(filler)
    promises.verify()
    assert_holds(filler, (noise(MIB, 1) * 64)[: filler.stat().st_size])
    filler.unlink()
    promises.sync(promises.create("new", noise(6 * MIB, 2)))
    mount.remount()
    promises.verify()


def test_a_second_disk_fails_while_mounted(make_faulty_mount):
    mount, faults = make_faulty_mount(host_quota="16M", start=False)
    good, bad = mount.scratch / "good", mount.scratch / "bad"
    for disk in good, bad:
        disk.mkdir()
        mount.options += ["--disk", disk]
    old = put(mount.start() / "old", noise(24 * MIB), tier="disk")
    sync(mount / "old")
    assert space_taken(bad) > MIB
    faults.only_under(bad)
    with contextlib.ExitStack() as broken:
        for site in Site.DISK_WRITE, Site.DISK_READ, Site.DISK_FALLOCATE, Site.SYNC:
            broken.enter_context(faults.armed(site, Action.FAIL))
        new = put(mount / "new", noise(40 * MIB, 1), tier="disk")
        sync(mount / "new")
        assert_holds(mount / "new", new)
        with raises_errno(errno.EIO):
            (mount / "old").read_bytes()
        assert str(bad) in mount.log()
    assert_holds(mount / "old", old)
    assert_holds(mount.remount() / "new", new)


def test_writes_fail_promptly_on_a_dead_disk_and_resume_after(make_faulty_mount):
    mount, faults = make_faulty_mount("--wait", "1h", host_quota="16M")
    data = noise(32 * MIB)
    with faults.armed(Site.DISK_WRITE, Action.FAIL), raises_errno(errno.EIO, errno.ENOSPC):
        put(mount / "file", data)
    assert_holds(mount / "file", data[: (mount / "file").stat().st_size])

    def written():
        with contextlib.suppress(OSError):
            return put(mount / "file", data)

    eventually(written, "writes to resume")
    spill(mount / "file")
    assert_holds(mount / "file", data)
