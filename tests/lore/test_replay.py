"""replay.sh, and the commands that read dumps."""

import json
import os
import shutil

import pytest

from tests.lore.dumps import assert_replays, copied, dump_of, files, manifest, replay
from tests.support import REPO, SPILLFS, Mount, assert_refused, run, spillfs_cli
from tests.support.files import put

FIXTURES = REPO / "tests/fixtures/lore-v1"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The dump of a command whose mount, with its mountpoint, is gone."""
    with Mount() as mount:
        (mount / "job").mkdir()
        put(mount / "job/in", b"pear\napple\n")
        script = f"""sort {mount}/job/in > sorted; cp "$SPILLFS_MOUNT/job/in" "$1"
            echo "$PWD" > where; echo "${{FLAVOUR:-plain}}" > flavour; nproc; eval "${{THEN:-}}" """
        command = ["sh", "-c", script, "sh", mount / "copy"]
        dump = dump_of(mount / "job", command, env={"SPILLFS_MOUNT": mount})
        kept = copied(dump, tmp_path_factory.mktemp("stored"))
    return kept


@pytest.fixture
def dump(stored, tmp_path):
    return copied(stored, tmp_path)


def test_a_copied_dump_replays_with_no_mount(dump, tmp_path):
    """spark-rapids 12596: saved runtime state broke replay."""
    before = files(dump)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {"TMPDIR": scratch, "SPILLFS_MOUNT": manifest(dump)["mount"]}
    lines = replay(dump, "--repeat", 2, env=env).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["1", "1", "recorded", *["replayed"] * 2, "The"]
    assert "The output matches." in run("sh", "replay.sh", cwd=dump).stdout
    assert files(dump) == before
    assert os.listdir(scratch) == []


def test_the_exit_status_suits_git_bisect(dump):
    different = replay(dump, env={"FLAVOUR": "other"}, check=False)
    assert different.returncode == 1
    assert "job/flavour differs from byte 1" in different.stdout
    for then, status in [
        ("touch extra", 1),
        ("rm sorted", 1),
        ("exit 9", 1),
        ("kill -SEGV $$", 1),
        ("no-such-program", 125),
    ]:
        assert replay(dump, env={"THEN": then}, check=False).returncode == status, then
    assert replay(dump, "--timeout", "0.1s", env={"THEN": "sleep 99"}, check=False).returncode == 1
    assert_refused(replay(dump, env={"SPILLFS": "/missing"}, check=False), "SPILLFS", status=125)


def test_the_spillfs_that_made_the_dump_is_the_last_resort(dump, tmp_path):
    for tool in ("sh", "sort", "cp", "nproc"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    assert_replays(dump, env={"PATH": tmp_path})


def test_wrap_runs_the_task_under_a_tool(dump, tmp_path):
    tool = tmp_path / "a tool"
    tool.write_text('#!/bin/sh\necho "$1 $2" > tool.data; shift; exec "$@"\n')
    tool.chmod(0o755)
    result = replay(dump, "--json", "--wrap", f"'{tool}' --flag", env={"TMPDIR": tmp_path})
    report = json.loads(result.stdout)
    assert report["result"] == "same"
    with open(f"{report['scratch']}/mount/job/tool.data") as data:
        assert data.read() == "--flag sh\n"


def edit_manifest(dump, **changes):
    (dump / "task.json").write_text(json.dumps(manifest(dump) | changes))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda d: (d / "input-0/job/in").write_text("peer\napple\n"), ["altered", "job/in"]),
        (lambda d: (d / "input-0/job/in").write_text("pear\n"), ["incomplete", "job/in"]),
        (lambda d: (d / "input-0/job/in").write_text("pear\napple\n\0"), ["altered"]),
        (lambda d: (d / "input-0/job/in").unlink(), ["incomplete", "missing"]),
        (lambda d: (d / "output/job/sorted").write_text("apple\npeer\n"), ["altered", "sorted"]),
        (lambda d: (d / "task.json").unlink(), ["incomplete", "task.json"]),
        (lambda d: os.truncate(d / "task.json", 100), ["incomplete", "task.json"]),
        (lambda d: edit_manifest(d, format=2), ["newer", "upgrade"]),
        (lambda d: edit_manifest(d, command=["true"]), ["altered", "checksum"]),
        (lambda d: edit_manifest(d, removed=["../up"]), ["altered", '"removed"']),
        (lambda d: edit_manifest(d, files=7), ["altered", '"files"']),
    ],
)
def test_a_damaged_dump_gets_one_line_and_is_not_run(dump, damage, words):
    damage(dump)
    result = replay(dump, check=False)
    assert_refused(result, *words, status=125)
    assert result.stdout == ""
    assert_refused(spillfs_cli("lore", "replay", dump, check=False), *words)


def test_reformatting_the_manifest_is_no_alteration(dump):
    (dump / "task.json").write_text(json.dumps(manifest(dump), sort_keys=True))
    assert_replays(dump)


def test_awkward_names_stay_text(mount, tmp_path):
    names = ["a b", "it's", '"quoted"', "line\nbreak", "$(touch ran)", "`touch ran`", "-n"]
    names += ["\x1b[31m", os.fsdecode(b"latin-\xe9"), "*"]
    for name in names:
        put(mount / name, os.fsencode(name) + b"\n")
    dump = dump_of(mount, ["sort", "-o", mount / "out; touch ran", "--", *names])
    assert sorted(os.listdir(dump / "input-0")) == sorted(names)
    copy = copied(dump, tmp_path)
    assert_replays(copy, cwd=tmp_path)
    assert not list(tmp_path.rglob("ran"))
    shown = spillfs_cli("lore", "show", copy, errors="replace").stdout
    assert "'$(touch ran)'" in shown
    assert "'it'\\''s'" in shown
    assert "\x1b" not in shown


def test_paths_from_outside_the_mount_are_remapped(mount, tmp_path):
    put(mount / "in", b"2\n1\n")
    (tmp_path / "link").symlink_to(mount.path)
    command = ["sort", "link/in", f"--output={tmp_path}/link/out"]
    dump = copied(dump_of(tmp_path, command, "--mount", mount), tmp_path)
    (tmp_path / "link").unlink()
    assert_replays(dump)


@pytest.mark.root
def test_a_replay_leaves_the_live_mount_alone(mount):
    put(mount / "in", b"then")
    put(mount / "task.sh", f"cat {mount}/in > {mount}/out".encode())
    dump = dump_of(mount, ["sh", "task.sh"])
    put(mount / "in", b"now")
    put(mount / "out", b"newer results")
    assert_replays(dump)
    assert (mount / "out").read_bytes() == b"newer results"


def test_ls_and_show(mount):
    put(mount / "in", bytes(2048))
    dump = dump_of(mount, "cat in > out", "--partitions", 8, "--fingerprint", "abc")
    for where in ([], [mount], [mount / "lore"], [dump.parent], [dump]):
        header, line = spillfs_cli("lore", "ls", *where, cwd=mount).stdout.splitlines()
        assert header.split()[:3] == ["ID", "PARTITION", "TRIGGER"]
        assert line.split()[:4] == ["7", "3", "select", "finished"]
        assert "KiB" in line and line.endswith(str(dump))
    shown = json.loads(spillfs_cli("lore", "show", "--json", dump).stdout)
    assert (shown["partitions"], shown["fingerprint"]) == (8, "abc")
    assert shown["bytes"] == {"input": 2048, "output": 2048}
    assert "sh -c 'cat in > out'" in spillfs_cli("lore", "show", dump).stdout
    assert_refused(spillfs_cli("lore", "show", mount, check=False), "not a dump")


@pytest.mark.parametrize("name", ["command", "aggregate"])
def test_stored_dumps_of_format_1_replay(name):
    assert_replays(FIXTURES / name, env={"SPILLFS": SPILLFS})


def test_the_demo_ends_with_a_replay(mount):
    assert run(REPO / "scripts/demo-lore.sh", mount).stdout.endswith("The output matches.\n")
