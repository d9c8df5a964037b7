"""Which tasks are dumped, and when."""

import json
import os
import signal

import pytest

from tests.lore.dumps import (
    all_dumps,
    assert_replays,
    await_no_tasks,
    await_state,
    files,
    lore_run,
    manifest,
    place,
    replay,
    running_task,
)
from tests.support import assert_refused, spillfs_cli


def test_a_selector_picks_exactly_its_tasks(tmp_path):
    for id in (7, 8, 9):
        for partition in range(6):
            options = "--select", "7[1 3-5], 9[*]", "--out", tmp_path / "lore"
            lore_run(tmp_path, ["true"], *options, id=id, partition=partition)
    assert all_dumps(tmp_path) == [
        *(f"loreId-7/partition-{partition}" for partition in (1, 3, 4)),
        *(f"loreId-9/partition-{partition}" for partition in range(6)),
    ]


@pytest.mark.parametrize(
    ("selector", "shown"),
    [
        ("", "column 1, '<HERE>'"),
        ("7[1 x]", "column 5, '7[1 <HERE>x]'"),
        ("7[1", "column 4, '7[1<HERE>'"),
        ("7[]", "'7[<HERE>]'"),
        ("7[1,2]", "'7[1<HERE>,2]'"),
        ("7[1] 9[2]", "'7[1] <HERE>9[2]'"),
        ("7[1],", "'7[1],<HERE>'"),
        ("-1[0]", "'<HERE>-1[0]'"),
        ("7[3-]", "'7[3-<HERE>]'"),
        ("7[1 3-3]", "'7[1 <HERE>3-3]': the range 3-3 is empty"),
        ("7[5-3]", "is empty"),
        ("7[4294967296]", "too large"),
        ("7[\x1b[2J]", "\\x1b"),
    ],
)
def test_a_bad_selector_is_refused_before_the_task_runs(selector, shown, tmp_path):
    result = lore_run(tmp_path, "touch ran", "--select", selector, check=False)
    assert_refused(result, shown, status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "words",
    [
        "run --partition 1 -- true",
        "run --id 1 --partition 1",
        "run --id -1 --partition 1 -- true",
        "run --id 1 --partition 1 --first 0 -- true",
        "run --id 1 --partition 1 --slower-than soon -- true",
        "run --id 1 --partition 1 --max-size big -- true",
        "run --id 1 --partition 1 --env A=b -- true",
        "arm",
        "arm a b --failed",
        "disarm --failed",
        "replay",
        "replay --repeat 0 x",
        "replay --device tpu x",
        "diff --tolerance -1 x",
        "show",
        "ls --long",
        "dance",
    ],
)
def test_wrong_usage_gets_one_line(words):
    assert_refused(spillfs_cli("lore", *words.split(), check=False), status=2)


@pytest.mark.parametrize("triggers", [[], ["--failed"]])
@pytest.mark.parametrize(("wrong", "cause"), [("nope", "No such file"), (".", "not on a spillfs")])
def test_a_wrong_mount_gets_one_line_and_the_task_still_runs(wrong, cause, triggers, tmp_path):
    result = lore_run(tmp_path, "exit 5", "--mount", wrong, *triggers, check=False)
    assert_refused(result, "cannot be dumped", tmp_path, cause, status=5)


def test_a_missing_dump_is_a_failure_except_to_a_bisection(tmp_path):
    for words, status in (["replay"], 1), (["diff"], 1), (["replay", "--bisect"], 125):
        result = spillfs_cli("lore", *words, tmp_path / "nope", check=False)
        assert_refused(result, "nope", "lore ls", status=status)


def test_every_command_has_an_example():
    for command in ("", "run", "arm", "disarm", "ls", "show", "replay", "diff"):
        assert "Example:" in spillfs_cli("lore", *command.split(), "--help").stdout


def test_first_counts_each_id_apart(mount, tmp_path):
    for where, options in (mount, ()), (tmp_path, ("--out", tmp_path / "lore")):
        for id, partition in (1, 5), (2, 0), (1, 4), (1, 3), (2, 1), (2, 2):
            lore_run(where, ["true"], "--first", 2, *options, id=id, partition=partition)
        assert [dump for dump in all_dumps(where) if dump.startswith("loreId")] == [
            "loreId-1/partition-4",
            "loreId-1/partition-5",
            "loreId-2/partition-0",
            "loreId-2/partition-1",
        ]


def test_failed_passes_on_the_exit_status(mount):
    scripts = ["true", "exit 3", "kill -SEGV $$", ["no-such-program"]]
    statuses = [
        lore_run(mount, script, "--failed", partition=partition, check=False).returncode
        for partition, script in enumerate(scripts)
    ]
    assert statuses == [0, 3, 128 + signal.SIGSEGV, 127]
    assert not place(mount, 7, 0).exists()
    failed, killed = manifest(place(mount, 7, 1)), manifest(place(mount, 7, 2))
    assert (failed["trigger"], failed["state"], failed["exit_status"]) == ("failed", "failed", 3)
    assert (killed["state"], killed["signal"]) == ("killed", signal.SIGSEGV)
    assert_replays(place(mount, 7, 1))
    assert replay(place(mount, 7, 1), "--expect-success", check=False).returncode == 1


def test_a_hang_is_dumped_while_it_hangs_and_completed_at_its_end(mount, tmp_path):
    (mount / "early").write_text("early\n")
    (mount / "late").write_text("late\n")
    script = "read go; cat early late > out"
    with running_task(mount, script, "--slower-than", "50ms") as task:
        await_state(place(mount), "unfinished")
        assert replay(place(mount), check=False).returncode == 125
        task.communicate(b"go\n")
    assert task.returncode == 0
    assert all_dumps(mount) == ["loreId-7/partition-3"]
    assert os.listdir(mount / "lore") == ["loreId-7"]
    assert manifest(place(mount))["state"] == "finished"
    assert manifest(place(mount))["trigger"] == "slower-than"
    assert files(place(mount) / "input-0") == {"early": b"early\n", "late": b"late\n"}
    assert_replays(place(mount))


def test_a_fast_task_leaves_nothing(mount):
    (mount / "in").write_text("x")
    result = lore_run(mount, "cat in", "--slower-than", "1h", "--failed", "--select", "8")
    assert (result.stdout, result.stderr) == ("x", "")
    assert os.listdir(mount) == ["in"]
    assert mount.status()["lore"]["tasks"] == 0


@pytest.mark.parametrize("how", ["terminate", "kill the group"])
def test_a_killed_task_is_dumped(mount, how):
    (mount / "in").write_text("needed")
    with running_task(mount, "cat in >/dev/null; rm in; echo; read never", "--failed") as task:
        task.stdout.readline()
        if how == "terminate":
            task.terminate()
            assert task.wait() == 128 + signal.SIGTERM
    await_state(place(mount), "killed")
    assert files(place(mount) / "input-0") == {"in": b"needed"}
    await_no_tasks(mount)


def test_killing_a_hung_task_completes_its_dump(mount):
    with running_task(mount, "read never", "--slower-than", "10ms"):
        await_state(place(mount), "unfinished")
    await_no_tasks(mount)
    assert all_dumps(mount) == ["loreId-7/partition-3"]
    assert manifest(place(mount))["state"] == "killed"


def test_arm_sets_triggers_for_every_process(mount, tmp_path):
    spillfs_cli("lore", "arm", mount, "--select", "7[1]", "--first", 1, "--env", "KEPT")
    armed = json.loads(spillfs_cli("lore", "arm", "--json", cwd=mount).stdout)
    assert armed == {"select": "7[1]", "first": "1", "env": "KEPT"}
    for partition in range(3):
        env = {"SPILLFS_MOUNT": mount, "KEPT": "yes"}
        lore_run(tmp_path, ["true"], partition=partition, env=env)
    spillfs_cli("lore", "disarm", "--mount", mount)
    lore_run(mount, ["true"], partition=1)
    assert all_dumps(mount) == ["loreId-7/partition-0", "loreId-7/partition-1"]
    assert manifest(place(mount, 7, 1))["environment"] == {"KEPT": "yes"}
    assert mount.status()["lore"]["dumps"] == 2
    assert_refused(
        spillfs_cli("lore", "arm", tmp_path, "--failed", check=False), "not on a spillfs"
    )
