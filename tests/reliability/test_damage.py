"""Damage on disk is an error that names the file, and `check --repair` keeps the rest."""

import errno
import json
import os
import random
import shutil

import pytest

from tests.support import (
    KIB,
    MIB,
    SOAK,
    assert_refused,
    compressible,
    get_attr,
    noise,
    raises_errno,
    set_attr,
)
from tests.support.files import assert_empty, assert_holds, assert_same, opened, put, spill, sync
from tests.support.trees import describe, populate

VICTIM = noise(5 * MIB, 7)
FRAME = 128 * KIB


def flip(path, offset, bit=0):
    with opened(path) as fd:
        os.pwrite(fd, bytes([os.pread(fd, 1, offset)[0] ^ 1 << bit]), offset)


def locate(mount, stored):
    """The segment that holds these bytes verbatim, and where."""
    for segment in (mount.state / "disk").glob("*.seg"):
        if (offset := segment.read_bytes().find(stored)) >= 0:
            return segment, offset
    raise AssertionError("the bytes are in no segment")


def test_a_flipped_bit_is_eio_for_its_frame_and_is_logged(mount):
    put(mount / "victim", VICTIM, tier="disk")
    flip(*locate(mount, VICTIM[3 * MIB + 50 :][:64]))
    with opened(mount / "victim", os.O_RDONLY) as fd:
        with raises_errno(errno.EIO):
            os.pread(fd, 100, 3 * MIB)
        assert_same(os.pread(fd, 3 * MIB, 0), VICTIM[: 3 * MIB])
        assert_same(os.pread(fd, 2 * MIB, 3 * MIB + FRAME), VICTIM[3 * MIB + FRAME :])
    assert "victim" in mount.log()
    for use in (
        lambda: set_attr(mount / "victim", "tier", "host"),
        lambda: shutil.copyfile(mount / "victim", mount.scratch / "copy"),
    ):
        with raises_errno(errno.EIO):
            use()
    fresh = put(mount / "victim", noise(MIB), tier="disk")
    assert_holds(mount / "victim", fresh)


def test_writing_beside_damage_never_turns_it_into_data(mount):
    put(mount / "victim", VICTIM, tier="disk")
    flip(*locate(mount, VICTIM[MIB + 50 :][:64]))
    with opened(mount / "victim") as fd:
        for offset in 0, MIB + 5000:
            try:
                os.pwrite(fd, b"x", offset)
                set_attr(fd, "tier", "disk")
            except OSError as error:
                assert error.errno == errno.EIO
            with raises_errno(errno.EIO):
                os.pread(fd, 100, MIB)


def test_a_flipped_bit_in_compressed_data_is_eio(make_mount):
    mount = make_mount("--compress", "always")
    put(mount / "victim", compressible(MIB), tier="disk")
    (segment,) = (mount.state / "disk").glob("*.seg")
    flip(segment, segment.stat().st_size // 2)
    with raises_errno(errno.EIO):
        (mount / "victim").read_bytes()


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_check_names_damaged_files_and_repair_keeps_the_rest(make_mount, cli, damage):
    mount = make_mount("-o", "spill_workers=1")
    populate(mount.path)
    intact = describe(mount.path)
    mount.remount()
    put(mount / "victim", VICTIM)
    mount.umount()
    cli("check", mount.state)
    segment, offset = locate(mount, VICTIM[3 * MIB :][:64])
    if damage == "flipped":
        flip(segment, offset)
    elif damage == "truncated":
        os.truncate(segment, offset)
    else:
        segment.unlink()

    for _ in range(2):
        result = cli("check", mount.state, check=False)
        assert result.returncode == 1
        assert "/victim" in result.stdout
        assert "/folder" not in result.stdout
    assert "/victim" in cli("check", "--repair", mount.state, check=False).stdout
    cli("check", mount.state)

    mount.start()
    assert get_attr(mount / "victim", "tier") == "lost"
    with opened(mount / "victim", os.O_RDONLY) as fd:
        with raises_errno(errno.EIO):
            os.pread(fd, 100, 3 * MIB)
        if damage == "flipped":
            assert_same(os.pread(fd, 3 * MIB, 0), VICTIM[: 3 * MIB])
    (mount / "victim").unlink()
    assert describe(mount.path) == intact


def test_a_mount_with_a_missing_segment_serves_the_other_files(mount):
    put(mount / "victim", VICTIM)
    mount.umount()
    locate(mount, VICTIM[:64])[0].unlink()
    with raises_errno(errno.EIO):
        (mount.start() / "victim").read_bytes()
    data = put(mount / "new", noise(5 * MIB))
    spill(mount / "new")
    with raises_errno(errno.EIO):
        (mount / "victim").read_bytes()
    assert_holds(mount / "new", data)
    for name in "victim", "new":
        (mount / name).unlink()
    assert_empty(mount)


@pytest.mark.parametrize("damage", ["truncated", "emptied", "overwritten", "missing"])
def test_a_ruined_catalog_is_refused_and_no_segment_is_deleted(mount, cli, damage):
    put(mount / "file", VICTIM)
    mount.umount()
    catalog = mount.state / "catalog/data.mdb"
    saved = catalog.read_bytes()
    if damage == "missing":
        catalog.unlink()
    else:
        ruins = {"truncated": saved[:8192], "emptied": b"", "overwritten": noise(len(saved))}
        catalog.write_bytes(ruins[damage])
    result = cli("check", mount.state, check=False)
    assert result.returncode == 1
    assert "catalog" in result.stdout + result.stderr
    assert_refused(cli(*mount.arguments(), "-f", check=False, timeout=20), "catalog")
    catalog.write_bytes(saved)
    assert_holds(mount.start() / "file", VICTIM)


def test_a_flipped_catalog_bit_is_found_or_harmless_and_repair_keeps_other_files(mount, cli):
    files = {f"file-{n}": noise(3000, n) for n in range(60)}
    for name, data in files.items():
        put(mount / name, data)
    mount.umount()
    pristine = shutil.copytree(mount.state, mount.scratch / "pristine")
    stored = (pristine / "catalog/data.mdb").read_bytes()
    in_use = [offset for offset, byte in enumerate(stored) if byte]
    rng, found = random.Random(1), 0
    for offset in rng.sample(in_use, 600 if SOAK else 25):
        print(f"flipping at {offset}")
        shutil.rmtree(mount.state)
        shutil.copytree(pristine, mount.state)
        flip(mount.state / "catalog/data.mdb", offset, rng.randrange(8))
        status = cli("check", mount.state, check=False).returncode
        assert status in (0, 1)
        if status == 1:
            found += 1
            assert cli("check", "--repair", mount.state, check=False).returncode in (0, 1)
            cli("check", mount.state)
        mount.start()
        kept = 0
        for path in mount.path.rglob("*"):
            if path.is_file() and get_attr(path, "tier") != "lost":
                data = path.read_bytes()
                assert data == files[path.name] if path.name in files else data in files.values()
                kept += 1
        # A page's header stands for all the records on that page.
        assert kept >= (len(files) if status == 0 else len(files) // 2)
        mount.umount()
    assert found > 0


@pytest.mark.parametrize(
    ("offset", "bit"),
    [
        (0, 1),
        (10, 0),
        (10, 2),
        (10, 4),
        (12, 2),
        (14, 6),
        (16, 5),
        (41, 1),
        (136, 3),
        (141, 3),
        (4040, 7),
        (4088, 1),
    ],
)
def test_damage_outside_the_catalogs_records_is_repaired_before_it_spreads(mount, cli, offset, bit):
    """In each LMDB page: its header, the file's header or first slots, and keys or free pages."""
    for number in range(60):
        put(mount / str(number), noise(3000, number))
    mount.umount()
    pristine = shutil.copytree(mount.state, mount.scratch / "pristine")
    for page in range(0, (pristine / "catalog/data.mdb").stat().st_size, 4 * KIB):
        shutil.rmtree(mount.state)
        shutil.copytree(pristine, mount.state)
        flip(mount.state / "catalog/data.mdb", page + offset, bit)
        cli("check", "--repair", mount.state)
        report = json.loads(cli("check", "--json", mount.state).stdout)
        # Only a page's count of records, at offset 12, stands for more than one of them.
        assert report["files"] - len(report["lost"]) >= (30 if offset == 12 else 59), page


def test_no_healthy_catalog_is_taken_for_damaged(mount, cli):
    """Grows and shrinks LMDB's trees, with long keys, overflow pages and a long free list."""
    rng = random.Random(5)
    paths = []
    for round_number in range(60 if SOAK else 6):
        for number in range(rng.choice([10, 400, 1500])):
            path = mount / f"{round_number}-{number}".ljust(rng.choice([1, 40, 255]), "x")
            path.touch()
            paths.append(path)
        for path in rng.sample(paths, min(len(paths), 50)):
            os.setxattr(path, "user.note", bytes(rng.choice([1, 1900, 5000, 60_000])))
        if rng.random() < 0.5:
            rng.shuffle(paths)
        for _ in range(int(len(paths) * rng.choice([0.1, 0.6, 1]))):
            paths.pop().unlink()
            if rng.random() < 0.005:
                sync(mount)
        mount.umount()
        cli("check", mount.state)
        assert set(mount.start().path.glob("[0-9]*")) == set(paths)
