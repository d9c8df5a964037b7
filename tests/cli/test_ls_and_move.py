import json
import os

import pytest

import spillfs
from tests.support import MIB, assert_refused, compressible, get_attr, get_count, noise, set_attr


@pytest.fixture
def tree(mount):
    (mount / "tree/inner").mkdir(parents=True)
    (mount / "tree/b").write_bytes(noise(3 * MIB))
    (mount / "tree/inner/c").write_bytes(compressible(4 * MIB))
    (mount / "tree/a").touch()
    (mount / "outside").write_bytes(b"stays")
    (mount / "tree/link").symlink_to("../outside")
    os.mkfifo(mount / "tree/fifo")
    return mount / "tree"


def test_ls_agrees_with_the_attributes_and_moves_nothing(cli, mount, tree):
    set_attr(tree / "inner/c", "tier", "disk")
    rows = json.loads(cli("ls", "--json", tree).stdout)
    assert [row["path"] for row in rows] == [str(tree / name) for name in ("a", "b", "inner/c")]
    assert [row["tier"] for row in rows] == ["empty", "host", "disk"]
    assert [row["size"] for row in rows] == [0, 3 * MIB, 4 * MIB]
    for row in rows:
        for name in "device_bytes", "host_bytes", "disk_bytes", "pins":
            assert row[name] == get_count(row["path"], name)
    assert rows[0]["ratio"] is None
    assert rows[2]["ratio"] == pytest.approx(4 * MIB / rows[2]["disk_bytes"], rel=1e-3)

    lines = cli("ls", cwd=tree).stdout.splitlines()
    assert len(lines) == 4
    assert lines[2].split()[:3] == ["host", "3.0", "MiB"] and lines[2].endswith("./b")
    assert mount.status()["moved"]["disk_to_host"] == 0


def test_ls_follows_the_links_that_it_is_given(cli, mount, tree):
    set_attr(tree / "b", "tier", "disk")
    rows = json.loads(cli("ls", "--json", *(mount / ".spillfs/tiers/disk").iterdir()).stdout)
    assert [(row["tier"], row["size"]) for row in rows] == [("disk", 3 * MIB)]


def test_ls_of_nothing_is_valid_json(cli, mount):
    assert json.loads(cli("ls", "--json", mount).stdout) == []


def test_ls_goes_on_after_a_bad_path(cli, tree):
    result = cli("ls", tree / "missing", tree / "b", check=False)
    assert_refused(result, "missing")
    assert str(tree / "b") in result.stdout
    assert_refused(cli("ls", tree / "fifo", check=False), "not a buffer")


def test_odd_names_stay_text(cli, mount):
    (mount / os.fsdecode(b'\x1b[2J"\n\xff\xed\xa0\x80\xc3\xa9')).write_bytes(b"x")
    [row] = json.loads(cli("ls", "--json", ".", cwd=mount).stdout)
    assert row["path"] == './\x1b[2J"\n' + "\ufffd" * 4 + "é"
    for command in "ls", "status":
        text = cli(command, mount, text=False).stdout
        assert b"\x1b" not in text and b'\\x1b[2J"\\x0a' in text


def test_move_takes_a_tree_there_and_back(cli, mount, tree):
    for tier in "disk", "host":
        result = cli("move", "--to", tier, tree)
        assert (result.stdout, result.stderr) == ("", "")
        assert get_attr(tree / "b", "tier") == get_attr(tree / "inner/c", "tier") == tier
        assert get_attr(mount / "outside", "tier") == "host"
    assert (tree / "b").read_bytes() == noise(3 * MIB)


def test_move_says_when_a_tree_does_not_fit_together(cli, mount):
    for index in range(8):
        (mount / f"part-{index}").write_bytes(noise(8 * MIB, index))
    assert_refused(cli("move", "--to", "host", mount, check=False), "do not fit", "together")


def test_move_says_when_a_buffer_does_not_fit(cli, mount):
    (mount / "large").write_bytes(noise(40 * MIB))
    assert_refused(cli("move", "--to", "host", mount / "large", check=False), "large", "not fit")


def test_move_passes_over_a_pinned_buffer(cli, tree):
    with spillfs.acquire(read=[tree / "b"]):
        assert_refused(cli("move", "--to", "disk", tree, check=False), tree / "b", "pins")
    assert get_attr(tree / "inner/c", "tier") == "disk"


def test_move_to_a_missing_device_is_one_line(cli, mount, tree):
    if mount.tier("device")["quota"]:
        pytest.skip("this machine has a GPU")
    assert_refused(cli("move", "--to", "device", tree, check=False), "no GPU")
