"""What the LORE tests share: running tasks, and reading and replaying their dumps."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa

from tests.support import SPILLFS, eventually, run, spillfs_cli


def task_words(script, *options, id=7, partition=3):
    command = ["sh", "-c", script] if isinstance(script, str) else script
    return ["lore", "run", "--id", id, "--partition", partition, *options, "--", *command]


def lore_run(where, script, *options, id=7, partition=3, **settings):
    """Runs a shell script, or a list of words, as a task with `where` as its directory."""
    words = task_words(script, *options, id=id, partition=partition)
    return spillfs_cli(*words, cwd=where, **settings)


def dump_of(mount, script, *options, **settings):
    """Runs a selected task and returns its dump."""
    result = lore_run(mount, script, "--select", "7[3]", *options, errors="replace", **settings)
    return Path(result.stderr.splitlines()[-1].partition("spillfs: dumped to ")[2] or result.stderr)


@contextlib.contextmanager
def running(*command, **settings):
    """A process that waits on its standard input. It and its children end with the block."""
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **settings
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def running_task(mount, script, *options, **identity):
    return running(SPILLFS, *task_words(script, *options, **identity), cwd=mount)


def place(mount, id=7, partition=3):
    return Path(mount) / "lore" / f"loreId-{id}" / f"partition-{partition}"


def all_dumps(mount):
    found = (Path(mount) / "lore").glob("*/*")
    return sorted(str(path.relative_to(path.parents[1])) for path in found)


def manifest(dump):
    return json.loads((dump / "task.json").read_bytes())


def await_state(dump, state):
    def reached():
        with contextlib.suppress(FileNotFoundError):
            return manifest(dump)["state"] == state

    eventually(reached, f"{dump} to be {state}")


def await_no_tasks(mount):
    eventually(lambda: mount.status()["lore"]["tasks"] == 0, "the daemon to drop its tasks")


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def batches(folder):
    """Every record batch of a dump's input or output, in order, as pyarrow reads them."""
    count = len(list(folder.iterdir()))
    readers = [pa.ipc.open_file(str(folder / f"batch-{number}.arrow")) for number in range(count)]
    return [reader.get_batch(i) for reader in readers for i in range(reader.num_record_batches)]


def write_table(path, table, batch_rows=None):
    with open(path, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table, batch_rows)
    return path


def copied(dump, folder):
    return Path(shutil.copytree(dump, Path(tempfile.mkdtemp(dir=folder), "a copy's $name")))


def replay(dump, *options, check=True, **settings):
    settings.setdefault("cwd", "/")
    return run("sh", dump / "replay.sh", *options, check=check, errors="replace", **settings)


def assert_replays(dump, *options, **settings):
    assert "The output matches." in replay(dump, *options, **settings).stdout
