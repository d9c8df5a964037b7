"""What a command's dump holds, and what dumping may cost or break."""

import json
import os
import pwd
import shutil
import stat
import sys

import pytest

from tests.lore.dumps import (
    all_dumps,
    assert_replays,
    await_no_tasks,
    copied,
    dump_of,
    files,
    lore_run,
    manifest,
    place,
    running,
    running_task,
    task_words,
)
from tests.support import MIB, SPILLFS, assert_refused, eventually, noise, run, spillfs_cli
from tests.support.files import assert_empty, assert_holds, buffer_bytes, put, sync


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_inputs_are_dumped_as_they_were_read(mount, tier):
    names = ["overwritten", "cut", "emptied", "deleted", "moved", "appended", "replaced"]
    inputs = {
        name: put(mount / name, noise(2 * MIB + 1000, seed=seed), tier=tier)
        for seed, name in enumerate(names)
    }
    put(mount / "unread", b"never opened")
    put(mount / "only-written", b"old contents")
    put(mount / "only-deleted", b"old contents")
    dump = dump_of(
        mount,
        """set -e
        cksum overwritten cut emptied deleted replaced > sums
        printf new | dd of=overwritten bs=1 seek=5 conv=notrunc status=none
        truncate -s 10 cut; : > emptied; rm deleted only-deleted; mv moved elsewhere
        echo more >> appended; echo new > only-written
        echo temporary > scratch; cat scratch > staged; rm scratch; mv staged replaced""",
    )
    assert sorted(os.listdir(dump / "input-0")) == sorted(names)
    for name, data in inputs.items():
        assert_holds(dump / "input-0" / name, data)
    outputs = "appended cut elsewhere emptied only-written overwritten replaced sums"
    assert sorted(os.listdir(dump / "output")) == outputs.split()
    for name in outputs.split():
        assert_holds(dump / "output" / name, (mount / name).read_bytes())
    assert_replays(dump)


def test_stores_through_a_mapping_do_not_reach_the_input(mount):
    before = put(mount / "mapped", noise(MIB))
    script = "import mmap; f = open('mapped', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'new'"
    dump = dump_of(mount, [sys.executable, "-S", "-c", script])
    assert_holds(dump / "input-0/mapped", before)
    assert_holds(dump / "output/mapped", b"new" + before[3:])


def test_children_and_orphans_belong_to_the_task(mount):
    for name in ("child", "orphan"):
        put(mount / name, name.encode())
    # The pipe ends only when the orphan does, which waits until its parent is gone.
    script = """sh -c 'cat child'
        sh -c '(while kill -0 $$ 2>/dev/null; do sleep 0.01; done; setsid cat orphan) &' | cat"""
    assert sorted(files(dump_of(mount, script) / "input-0")) == ["child", "orphan"]


@pytest.mark.concurrent
def test_concurrent_tasks_never_mix(mount):
    for name in ("in-0", "in-1", "shared", "bystander"):
        put(mount / name, name.encode())
    script = "echo; read go; cat in-{0} shared > out-{0}; echo; read go"
    with (
        running_task(mount, script.format(0), "--select", "7", partition=0) as first,
        running_task(mount, script.format(1), "--select", "7", partition=1) as second,
    ):
        for _ in range(2):
            for task in first, second:
                task.stdout.readline()
            (mount / "bystander").read_bytes()
            for task in first, second:
                os.write(task.stdin.fileno(), b"go\n")
        assert (first.wait(), second.wait()) == (0, 0)
    for partition in range(2):
        dump = place(mount, 7, partition)
        assert sorted(files(dump / "input-0")) == [f"in-{partition}", "shared"]
        assert list(files(dump / "output")) == [f"out-{partition}"]


def test_directories_and_programs_on_the_mount_replay(mount, tmp_path):
    for folder in ("job/tmp", "job/results", "job/old"):
        (mount / folder).mkdir(parents=True)
    put(mount / "job/old/in", b"b\na\n")
    put(mount / "job/task.sh", b"#!/bin/sh -e\nmkdir made; mv old new\n")
    with open(mount / "job/task.sh", "a") as script:
        script.write("sort new/in > tmp/x; cp tmp/x made/y; mv tmp/x results/z\n")
    (mount / "job/task.sh").chmod(0o755)
    dump = dump_of(mount / "job", ["./task.sh"])
    assert sorted(files(dump / "input-0")) == ["job/old/in", "job/task.sh"]
    assert files(dump / "output") == {
        "job/made/y": b"a\nb\n",
        "job/results/z": b"a\nb\n",
        "job/new/in": b"b\na\n",
    }
    assert_replays(copied(dump, tmp_path))


def test_redirected_streams_are_inputs_and_outputs(mount):
    put(mount / "in", b"2\n1\n")
    with open(mount / "in") as source, open(mount / "out", "w") as sink:
        dump = dump_of(mount, ["sort"], stdin=source, stdout=sink)
    assert files(dump / "input-0") == {"in": b"2\n1\n"}
    assert files(dump / "output") == {"out": b"1\n2\n"}
    assert_replays(dump)


def test_many_files_are_all_listed(mount):
    names = {f"{number:03}-{'x' * 200}": b"%d" % number for number in range(320)}
    for name, data in names.items():
        put(mount / name, data)
    assert files(dump_of(mount, "cat ./*-x* > /dev/null") / "input-0") == names


def test_snapshots_are_dropped_if_no_trigger_fires(mount):
    put(mount / "in", noise(6 * MIB), tier="disk")
    lore_run(mount, "cat in > /dev/null; rm in", "--failed")
    assert_empty(mount)


def test_a_deleted_temporary_file_is_freed_while_the_task_runs(mount):
    script = "head -c 8M /dev/urandom > temp; cat temp > /dev/null; rm temp; echo; read go"
    with running_task(mount, script, "--failed") as task:
        task.stdout.readline()
        eventually(lambda: buffer_bytes(mount) < 4 * MIB, "the file to be freed")
        task.communicate(b"go\n")


def test_a_dump_ten_times_the_quota_shares_extents_and_stays_inside_it(make_mount):
    """spark-rapids 11152: dumping ran out of memory."""
    mount = make_mount(host_quota="16M", disk_quota="240M")
    block = noise(16 * MIB)
    with open(mount / "in", "wb") as file:
        for number in range(10):
            file.write(bytes([number]) + block[1:])
    sync(mount / "in")
    before = mount.tier("disk")["used"]
    dump = dump_of(mount, "cksum in > sum")
    assert mount.tier("disk")["used"] - before < MIB
    assert mount.tier("host")["peak"] <= 16 * MIB
    (mount / "in").unlink()
    assert_replays(dump)


def test_a_dump_survives_a_loss_of_power(mount):
    data = put(mount / "in", noise(3 * MIB))
    dump = dump_of(mount, "cp in out")
    mount.kill()
    mount.lose_ram()
    mount.start()
    assert_holds(dump / "input-0/in", data)
    assert_replays(dump)


def test_a_second_attempt_does_not_overwrite_the_first(mount):
    for attempt in (b"1", b"2", b"3"):
        put(mount / "in", attempt)
        dump_of(mount, "cat in")
    found = [(mount / "lore" / dump / "input-0/in").read_bytes() for dump in all_dumps(mount)]
    assert found == [b"1", b"2", b"3"]
    assert all_dumps(mount)[1] == "loreId-7/partition-3-attempt-2"


def test_only_the_variables_asked_for_are_recorded(mount):
    env = {"WANTED": f"{mount}/in", "OTHER": "not-for-the-dump"}
    put(mount / "in", b"data")
    dump = dump_of(mount, 'cat "$WANTED" > out', "--env", "WANTED", env=env)
    assert manifest(dump)["environment"] == {"WANTED": f"{mount}/in"}
    assert not any(b"not-for-the-dump" in data for data in files(dump).values())
    assert_replays(dump)


def test_the_cap_counts_all_dumps(mount):
    put(mount / "in", noise(MIB))
    options = "--select", "7", "--max-size", "2.5M"
    results = [lore_run(mount, "wc -c in", *options, partition=number) for number in range(3)]
    assert all_dumps(mount) == ["loreId-7/partition-0", "loreId-7/partition-1"]
    assert_refused(results[2], "partition-2 was not dumped", "--max-size", status=0)
    assert mount.status()["lore"]["failed_dumps"] == 1


def test_a_failed_dump_is_reported_and_the_task_goes_on(make_mount, tmp_path):
    """spark-rapids 13829: one bad LORE ID ended a long job."""
    mount = make_mount(host_quota="64M", disk_quota="16M")
    put(mount / "in", noise(20 * MIB))
    (tmp_path / "file").touch()
    cases = [
        (mount, ["--out", tmp_path / "file/dumps"], "Not a directory"),
        (mount, [], "was not dumped"),
        (tmp_path, [], "there is no mount"),
    ]
    for where, options, cause in cases:
        script = f"wc -c < {mount}/in; exit 5"
        result = lore_run(where, script, "--select", "7, 999[0]", *options, check=False)
        assert_refused(result, cause, status=5)
        assert result.stdout.strip() == str(20 * MIB)
    assert os.listdir(mount / "lore") == []


def test_a_file_size_limit_fails_only_the_dump(mount, tmp_path):
    put(mount / "in", noise(MIB))
    words = task_words("wc -c < in", "--select", "7", "--out", tmp_path)
    result = run("sh", "-c", 'ulimit -f 64; exec "$@"', "sh", SPILLFS, *words, cwd=mount)
    assert_refused(result, "File too large", status=0)
    assert os.listdir(tmp_path) == []


def test_a_refused_unfinished_dump_keeps_no_deleted_file(mount, tmp_path):
    script = "head -c 8M /dev/urandom > temp; echo; read go; rm temp; echo; read go"
    with open(tmp_path / "errors", "wb") as errors:
        words = task_words(script, "--slower-than", "2s", "--max-size", "1")
        with running(SPILLFS, *words, cwd=mount, stderr=errors) as task:
            task.stdout.readline()
            eventually(lambda: "not dumped" in (tmp_path / "errors").read_text(), "the refusal")
            os.write(task.stdin.fileno(), b"go\n")
            task.stdout.readline()
            eventually(lambda: buffer_bytes(mount) < 4 * MIB, "the file to be freed")
            task.communicate(b"go\n")


def test_a_warning_that_nobody_reads_does_not_kill_the_task(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = task_words("exit 5", "--failed", "--mount", tmp_path / "absent", "--out", tmp_path)
    with open(writer, "wb") as errors, running(SPILLFS, *words, stderr=errors) as task:
        assert task.wait() == 5


def test_a_dead_writers_draft_is_cleared_away(mount):
    (mount / "lore/.draft-1-1/input-0").mkdir(parents=True)
    put(mount / "lore/.draft-1-1/input-0/half", b"half")
    dump_of(mount, ["true"])
    assert os.listdir(mount / "lore") == ["loreId-7"]


def test_out_may_be_outside_the_mount(mount, tmp_path):
    data = put(mount / "in", noise(3 * MIB) + bytes(MIB), tier="disk")
    dump = dump_of(mount, "cksum in > sum; rm in", "--out", tmp_path / "new/dumps")
    assert dump == tmp_path / "new/dumps/loreId-7/partition-3"
    assert_holds(dump / "input-0/in", data)
    assert os.listdir(mount) == ["sum"]
    assert_replays(dump)


@pytest.mark.root
def test_each_user_reads_only_their_own_dumps(make_mount):
    mount = make_mount("-o", "allow_other")
    program = shutil.copy(SPILLFS, mount.scratch)
    if run(program, "--version", user="nobody", check=False).returncode:
        pytest.skip("other users cannot run this build")
    spillfs_cli("lore", "arm", mount, "--failed")
    put(mount / "in", b"shared")
    users = [pwd.getpwnam(name) for name in ("nobody", "daemon")]

    def run_as(user, *words):
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        return run(program, *words, cwd=mount, check=False, **identity)

    run_as(users[0], *task_words("cat in; exit 1", partition=0))
    run_as(users[1], *task_words("cat in; kill -KILL $PPID", partition=1))
    await_no_tasks(mount)
    for partition, user in enumerate(users):
        dump = place(mount, 7, partition)
        assert (dump.stat().st_uid, stat.S_IMODE(dump.stat().st_mode)) == (user.pw_uid, 0o700)
        assert files(dump / "input-0") == {"in": b"shared"}
        listed = json.loads(run_as(user, "lore", "ls", "--json").stdout)
        assert [entry["partition"] for entry in listed] == [partition]
    assert_refused(run_as(users[0], "lore", "show", place(mount, 7, 1)), "only the task's user")
    assert_refused(run_as(users[0], "lore", "disarm"), "only root")
