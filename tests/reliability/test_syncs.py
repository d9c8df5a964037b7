"""A sync that reports success has made the file durable, and one that must wait can give up."""

import errno
import os
import signal

import pytest

from tests.library.actors import await_waiters, in_background
from tests.support import CHUNK, eventually, get_attr, noise, raises_errno, set_attr
from tests.support.faults import Action, Site
from tests.support.files import (
    Mapping,
    assert_holds,
    await_unpinned,
    opened,
    punch,
    put,
    sync,
    write_at,
)


@pytest.fixture
def watched(make_faulty_mount):
    """A mount whose power can be cut, and its faults."""
    mount, faults = make_faulty_mount(start=False)
    faults.watch_writes()
    return mount.start(), faults


def restart_without_power(mount, faults):
    if mount.daemon:
        mount.kill()
    faults.cut_power()
    faults.watch_writes()
    mount.start()


def test_a_segment_that_cannot_be_synced_for_lack_of_space_fails_the_fsync(watched):
    """Thin volumes and network filesystems report a full disk only at the sync."""
    mount, faults = watched
    data = put(mount / "file", noise(CHUNK))
    with (
        faults.armed(Site.SYNC, Action.FAIL, lasting=False, argument=errno.ENOSPC),
        raises_errno(errno.EIO),
    ):
        sync(mount / "file")
    sync(mount / "file")
    restart_without_power(mount, faults)
    assert_holds(mount / "file", data)


def test_a_shutdown_that_cannot_sync_a_segment_keeps_the_memory(watched):
    mount, faults = watched
    data = put(mount / "file", noise(CHUNK))
    with faults.armed(Site.SYNC, Action.FAIL, lasting=False, argument=errno.ENOSPC):
        os.kill(mount.pid, signal.SIGTERM)
        mount.reap()
    assert_holds(mount.start() / "file", data)


def test_a_sync_rewrites_doubtful_data_that_a_reader_failed_to_unspill(watched):
    mount, faults = watched
    data = put(mount / "file", noise(CHUNK), tier="disk", access="stream")
    with faults.armed(Site.SYNC, Action.FAIL), raises_errno(errno.EIO):
        sync(mount / "file")
    with opened(mount / "file", os.O_RDONLY) as fd:
        with faults.armed(Site.HOST_FALLOCATE, Action.HOLD, lasting=False):
            reader = in_background(os.pread, fd, 100, 0)
            eventually(lambda: faults.fired(Site.HOST_FALLOCATE), "the unspill")
            syncer = in_background(os.fsync, fd)
            await_waiters(mount, 1)
            faults.arm(Site.DISK_READ, Action.FAIL, lasting=False)
        assert reader.result() == data[:100]
        syncer.result()
    restart_without_power(mount, faults)
    assert_holds(mount / "file", data)


def test_a_sync_behind_a_stalled_checkpoint_ends_at_the_limit(make_faulty_mount):
    mount, faults = make_faulty_mount("--wait", "1s")
    put(mount / "file", b"data")
    with faults.armed(Site.SYNC, Action.HOLD):
        first = in_background(sync, mount)
        eventually(lambda: faults.fired(Site.SYNC), "the checkpoint")
        assert in_background(sync, mount / "file").exception(10).errno == errno.ETIMEDOUT
    first.result()


def test_msync_makes_a_streams_mapping_durable(watched):
    mount, faults = watched
    data = put(mount / "file", noise(CHUNK), access="stream")
    with Mapping.of(mount / "file") as mapping:
        mapping.write(0, b"last")
        mapping.flush()
    restart_without_power(mount, faults)
    assert_holds(mount / "file", b"last" + data[4:])


@pytest.mark.passthrough
@pytest.mark.parametrize("saved_by", ["a cancelled unmount", "a sync that was killed"])
def test_chunks_saved_under_a_mapping_never_join_a_later_state(watched, saved_by):
    mount, faults = watched
    path = mount / "file"
    old, new = put(path, noise(2 * CHUNK), access="view"), noise(2 * CHUNK, 1)
    with Mapping.of(path) as mapping:
        if saved_by == "a cancelled unmount":
            set_attr(mount, "unmount", "save")
            set_attr(mount, "unmount", "cancel")
        else:
            with faults.armed(Site.SYNC, Action.KILL), pytest.raises(OSError):
                sync(path)
            mount.reap()
        mapping.write(0, new)
    if not mount.daemon:
        mount.start()
    await_unpinned(path)
    set_attr(path, "access", "stream")
    with opened(path) as fd:
        punch(fd, 0, CHUNK)
    sync(mount)
    restart_without_power(mount, faults)
    whole = get_attr(path, "tier") == "lost" or path.read_bytes() in (
        old,
        new,
        bytes(CHUNK) + new[CHUNK:],
    )
    assert whole, "the file was never like this"


def test_a_sync_fails_with_the_checkpoint_that_covered_its_data(watched):
    mount, faults = watched
    put(mount / "other", noise(CHUNK, 1), tier="disk")
    put(mount / "file", noise(CHUNK))
    with faults.armed(Site.SYNC, Action.HOLD):
        first = in_background(sync, mount)
        eventually(lambda: faults.fired(Site.SYNC), "the segment's sync")
        second = in_background(sync, mount / "file")
        await_waiters(mount, 1)
        faults.arm(Site.SYNC, Action.FAIL, lasting=False)
        assert first.exception().errno == second.exception().errno == errno.EIO


def test_an_extent_outlives_the_checkpoint_that_is_about_to_name_it(watched):
    mount, faults = watched
    old = put(mount / "file", noise(CHUNK), tier="disk")
    with faults.armed(Site.SYNC, Action.HOLD):
        checkpoint = in_background(sync, mount)
        eventually(lambda: faults.fired(Site.SYNC), "the segment's sync")
        write_at(mount / "file", 0, b"newer")
    checkpoint.result()
    restart_without_power(mount, faults)
    assert_holds(mount / "file", old)
