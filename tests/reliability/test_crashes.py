"""The daemon is killed, or the power is cut, and the next mount keeps the promises."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import random
import threading
import time

import pytest

import spillfs
from tests.reliability import script
from tests.reliability.promises import Promises, spliced
from tests.support import CHUNK, MIB, SOAK, compressible, noise, set_attr
from tests.support.faults import Action, Site
from tests.support.files import (
    Mapping,
    assert_empty,
    assert_holds,
    assert_ledger_covers_the_kernel,
    await_unpinned,
    put,
)

DAEMON_GONE = (errno.ENOTCONN, errno.ECONNABORTED)
SEED = int(os.environ.get("SPILLFS_SEED", 1))
POOL = noise(2 * MIB) + compressible(2 * MIB) + bytes(MIB // 2)


def crash(mount, faults, power_lost):
    mount.kill()
    if power_lost:
        faults.cut_power()
        faults.watch_writes()


def assert_no_leak_or_damage(mount, cli, *folders):
    mount.verify()
    mount.umount()
    cli("check", mount.state)
    mount.start()
    for promises in folders:
        promises.verify()
        promises.remove_all()
    assert_empty(mount)


@pytest.mark.parametrize(
    ("power_lost", "site", "stride"),
    [
        (True, Site.SYNC, 1),
        (True, Site.DURABLE_COMMIT, 1),
        (True, Site.DISK_FALLOCATE, 1),
        (False, Site.SYNC, 2),
        (False, Site.COMMIT, 2),
        (False, Site.DISK_WRITE, 2),
        (False, Site.HOST_WRITE, 1),
        (False, Site.HOST_FALLOCATE, 2),
        (False, Site.HOST_PUNCH, 1),
    ],
    ids=lambda value: getattr(value, "name", {True: "power", False: "kill"}.get(value, "")),
)
def test_a_crash_at_each_step(make_faulty_mount, cli, power_lost, site, stride):
    mount, faults = make_faulty_mount(host_quota="16M", start=False)
    faults.watch_writes()
    mount.start()
    for nth in script.steps(stride):
        print(f"crashing at call {nth}")
        promises = Promises(mount / "work")
        files = script.prepare(promises)
        with faults.armed(site, Action.KILL, nth=nth):
            try:
                script.perform(promises, *files)
            except OSError as error:
                assert error.errno in DAEMON_GONE
            crash(mount, faults, power_lost)
        mount.start()
        promises.verify(power_lost)
        mount.verify()
        if not faults.fired(site):
            break
        promises.remove_all()
        assert_empty(mount)
    assert nth > 1, "the work never made this call"
    assert_no_leak_or_damage(mount, cli, promises)


def test_a_sync_covers_what_a_killed_daemon_spilled(make_faulty_mount):
    mount, faults = make_faulty_mount(start=False)
    faults.watch_writes()
    promises = Promises(mount.start() / "work")
    file = promises.create("file", POOL)
    promises.move(file, "disk")
    mount.kill()
    mount.start()
    promises.sync(file)
    crash(mount, faults, power_lost=True)
    mount.start()
    promises.verify(power_lost=True)


def test_a_truncation_that_was_only_recorded_is_finished(make_faulty_mount):
    mount, faults = make_faulty_mount()
    data = put(mount / "file", POOL)
    mount.kill()  # so that no late release can make the commit that is counted on
    mount.start()
    with faults.armed(Site.COMMIT, Action.KILL, nth=2), pytest.raises(OSError):
        os.truncate(mount / "file", 100)
    mount.reap()
    # No call lies between the record and the host file's truncation, so undo the latter.
    (host_file,) = (mount.host_dir / "data").iterdir()
    assert host_file.stat().st_size == 100
    host_file.write_bytes(data)
    assert_holds(mount.start() / "file", data[:100])


def work_at_random(promises, rng, names, killed):
    """Until the daemon dies."""
    try:
        while True:
            files = promises.live()
            start = rng.randrange(len(POOL))
            data = POOL[start : start + rng.choice([100, 100_000, MIB, 3 * MIB])]
            if len(files) < 4:
                promises.create(next(names), data)
                continue
            file = rng.choice(files)
            offset = rng.choice([0, CHUNK, len(file.data) % (2 * CHUNK), rng.randrange(3 * MIB)])
            operation, *arguments = rng.choice(
                [
                    *[(promises.write, offset, data)] * 4,
                    (promises.truncate, offset),
                    (promises.punch, offset, CHUNK - offset % CHUNK),
                    (promises.move, "disk"),
                    (promises.read,),
                    (promises.sync,),
                    (promises.rename, next(names)),
                    (promises.unlink,),
                ]
            )
            operation(file, *arguments)
            if len(file.states) > 40 and file.names[-1]:
                promises.sync(file)
    except OSError as error:
        # The kernel gives EIO for a request that the daemon was reading when it died.
        assert killed.is_set() and error.errno in (*DAEMON_GONE, errno.EIO), error


@contextlib.contextmanager
def library_view(path):
    def write(offset, piece):
        memoryview(views[0])[offset : offset + len(piece)] = piece

    with spillfs.acquire(write=[path], timeout=60) as views:
        yield write


@contextlib.contextmanager
def passthrough_view(path):
    set_attr(path, "access", "view")
    with Mapping.of(path) as mapping:
        set_attr(path, "access", "auto")
        yield mapping.write


@contextlib.contextmanager
def live_view(promises, file, rng, open_view):
    """Stores through a view before and after whatever the block does."""

    def store():
        offset, piece = rng.randrange(len(file.data) - 100), rng.randbytes(100)
        write(offset, piece)
        file.states.append(spliced(file.data, offset, piece))

    await_unpinned(promises.path(file))
    with open_view(promises.path(file)) as write:
        store()
        yield
        store()


def kill_during_recovery(mount, faults, rng):
    site = rng.choice([Site.COMMIT, Site.HOST_PUNCH, Site.DISK_FALLOCATE, Site.SYNC, None])
    if site is None:
        mount.spawn()
        time.sleep(rng.random() * 0.02)
        mount.kill()
        return
    with faults.armed(site, Action.KILL, nth=rng.randint(1, 3)):
        if mount.try_start():
            mount.kill()


@pytest.mark.concurrent
@pytest.mark.deadline(600)
@pytest.mark.parametrize(
    ("power_lost", "crashes"), [(False, 200), (True, 25)], ids=["kill", "power"]
)
def test_crashes_under_load(make_faulty_mount, cli, power_lost, crashes):
    print(f"SPILLFS_SEED={SEED}")
    rng = random.Random(SEED)
    mount, faults = make_faulty_mount(host_quota="16M", start=False)
    faults.watch_writes()
    mount.start()
    folders = [Promises(mount / name) for name in ("a", "b")]
    viewed = Promises(mount / "viewed")
    viewed_file = viewed.create("file", POOL[: CHUNK + 5000])
    kinds = [library_view] + [passthrough_view] * mount.status()["passthrough"]
    names = map(str, itertools.count())
    remaining = crashes * (10 if SOAK else 1)
    while remaining > 0:
        with contextlib.ExitStack() as stack:
            if not power_lost and remaining % 3 == 0:
                stack.enter_context(live_view(viewed, viewed_file, rng, rng.choice(kinds)))
            killed = threading.Event()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                workers = [
                    pool.submit(work_at_random, folder, random.Random(rng.random()), names, killed)
                    for folder in folders
                ]
                time.sleep(rng.random() * 0.08)
                killed.set()
                crash(mount, faults, power_lost)
                remaining -= 1
            for worker in workers:
                worker.result()
            while rng.random() < 0.3:
                kill_during_recovery(mount, faults, rng)
                remaining -= 1
            mount.start()
        for promises in *folders, viewed:
            promises.verify(power_lost)
            promises.forget_history()
        mount.verify()
        assert_ledger_covers_the_kernel(mount)
    assert_no_leak_or_damage(mount, cli, *folders, viewed)


@pytest.mark.parametrize("power_lost", [False, True], ids=["kill", "power"])
def test_a_crash_at_each_step_of_unmounting(make_faulty_mount, cli, power_lost):
    mount, faults = make_faulty_mount(host_quota="16M", start=False)
    faults.watch_writes()
    promises = Promises(mount.start() / "work")
    for nth in itertools.count(1):
        promises.create(str(nth), POOL[nth:300_000])
        with faults.armed(Site.SYNC, Action.KILL, nth=nth):
            result = cli("umount", mount, check=False)
            crash(mount, faults, power_lost)
        mount.start()
        assert result.returncode == 0 or faults.fired(Site.SYNC)
        # An unmount that reports success has kept everything.
        promises.verify(power_lost and result.returncode != 0)
        if not faults.fired(Site.SYNC):
            break
