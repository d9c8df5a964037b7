"""The library's task scope, from Python and from C."""

import datetime
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pytest

import spillfs
from spillfs import agg, lore
from tests.lore.dumps import (
    all_dumps,
    assert_replays,
    await_no_tasks,
    await_state,
    batches,
    copied,
    files,
    manifest,
    place,
    replay,
    running,
    write_table,
)
from tests.support import BUILD, MIB, noise, run, spillfs_cli
from tests.support.files import assert_empty, in_parallel, put
from tests.support.paths import SANITIZED


def test_a_block_is_dumped_and_its_program_replays(mount, tmp_path):
    put(mount / "in", b"abc")
    put(mount / "outside-the-block", b"")
    program = """if True:
        import os, pathlib, spillfs
        with spillfs.lore.task(id=7, partition=3):
            pathlib.Path("out").write_bytes(pathlib.Path("in").read_bytes()[::-1])
        os.path.exists("outside-the-block") and open("outside-the-block")"""
    spillfs_cli("lore", "arm", mount, "--select", "7")
    run(sys.executable, "-c", program, cwd=mount)
    assert files(place(mount) / "input-0") == {"in": b"abc"}
    assert files(place(mount) / "output") == {"out": b"cba"}
    # The dump names the bare interpreter, which cannot load a sanitized library by itself.
    preload = f"env LSAN_OPTIONS=detect_leaks=0 LD_PRELOAD={os.environ.get('SPILLFS_SANITIZER')}"
    assert_replays(copied(place(mount), tmp_path), *(["--wrap", preload] if SANITIZED else []))


def test_an_exception_fires_failed_and_passes_through(mount):
    with lore.task(7, 2, failed=True, mount=mount) as quiet:
        assert quiet.recording
    with pytest.raises(KeyError), lore.task(7, 3, failed=True, mount=mount) as loud:
        raise KeyError("lost")
    assert (quiet.dump, loud.dump) == (None, place(mount))
    assert manifest(loud.dump)["failure"] == "KeyError: 'lost'"
    with lore.task(7, 3, select="8", mount=mount) as unselected:
        assert not unselected.recording


def test_bad_options_raise_or_warn(tmp_path):
    with pytest.raises(ValueError, match="<HERE>"):
        lore.task(7, 3, select="7[")
    with pytest.raises(ValueError, match="partition"):
        lore.task(7, -1)
    with pytest.warns(RuntimeWarning, match="<HERE>"):
        scope = lore.task(7, 3, select="7[", slower_than=0.0, out=tmp_path, strict=False)
    with scope:
        pass
    assert manifest(scope.dump)["triggers"] == ["slower-than"]


@pytest.mark.concurrent
def test_tasks_on_threads_never_mix(mount):
    barrier = threading.Barrier(5, timeout=60)
    for name in [f"{kind}-{number}" for kind in ("own", "child", "worker") for number in range(4)]:
        put(mount / name, b"")
    put(mount / "bystander", b"")

    def work(number):
        def help_out():
            with scope.entered():
                (mount / f"worker-{number}").read_bytes()

        with lore.task(7, number, select="7", mount=mount) as scope:
            barrier.wait()
            (mount / f"own-{number}").read_bytes()
            run("cat", mount / f"child-{number}")
            in_parallel(help_out)
            barrier.wait()

    def stand_by():
        barrier.wait()
        (mount / "bystander").read_bytes()
        run("cat", mount / "bystander")
        barrier.wait()

    in_parallel(stand_by, *(lambda number=number: work(number) for number in range(4)))
    for number in range(4):
        found = sorted(files(place(mount, 7, number) / "input-0"))
        assert found == [f"child-{number}", f"own-{number}", f"worker-{number}"]


def test_a_task_may_end_before_its_worker_has_left(mount):
    table = pa.table({"key": [1, 1]})
    with ThreadPoolExecutor(1) as worker:
        # More than a thread can be inside at once.
        for number in range(20):
            with lore.task(7, number, failed=True, mount=mount) as scope:
                inside = scope.entered()
                worker.submit(inside.__enter__).result()
            worker.submit(inside.__exit__, None, None, None).result()
            assert worker.submit(agg.aggregate, table, "key", "count(*)").result().num_rows == 1

        def read_in_a_task():
            with lore.task(8, 0, select="8", mount=mount):
                (mount / "in").read_bytes()

        put(mount / "in", b"data")
        worker.submit(read_in_a_task).result()
    assert files(place(mount, 8, 0) / "input-0") == {"in": b"data"}


def test_a_trace_past_the_file_size_limit_does_not_kill_the_task(mount):
    program = """if True:
        import resource, signal, spillfs
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        with spillfs.lore.task(7, 3, failed=True, profile=True) as task:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            for _ in range(100):
                with task.span("step"):
                    pass
        print("done")"""
    assert run(sys.executable, "-c", program, cwd=mount).stdout == "done\n"


def test_a_process_started_before_the_task_is_not_part_of_it(mount):
    put(mount / "in", b"")
    with (
        running("sh", "-c", "read go; cat in", cwd=mount) as earlier,
        lore.task(7, 3, select="7", mount=mount),
    ):
        earlier.communicate(b"go\n")
    assert files(place(mount) / "input-0") == {}


def test_nested_tasks_both_see_the_inner_files(mount):
    put(mount / "outer", b"")
    put(mount / "inner", b"")
    with lore.task(1, 0, select="1", mount=mount) as outer:
        (mount / "outer").read_bytes()
        with lore.task(0, 0, select="0", mount=mount) as inner:
            (mount / "inner").read_bytes()
    assert list(files(inner.dump / "input-0")) == ["inner"]
    assert sorted(files(outer.dump / "input-0")) == ["inner", "outer"]
    assert files(outer.dump / "output") == {}


def test_a_buffer_changed_through_a_view_is_dumped_as_it_was(mount):
    before = put(mount / "buffer", noise(3 * MIB))
    with (
        lore.task(7, 3, select="7", mount=mount),
        spillfs.acquire(write=[mount / "buffer"]) as views,
    ):
        memoryview(views[0])[:4] = b"abcd"
    assert files(place(mount) / "input-0") == {"buffer": before}
    assert files(place(mount) / "output") == {"buffer": b"abcd" + before[4:]}


def test_a_view_belongs_to_the_task_of_its_own_thread(mount):
    put(mount / "buffer", b"old")

    def work():
        with (
            lore.task(7, 1, select="7", mount=mount),
            spillfs.acquire(write=[mount / "buffer"]) as views,
        ):
            memoryview(views[0])[:] = b"new"

    with lore.task(7, 0, select="7", mount=mount):
        in_parallel(work)
    assert files(place(mount, 7, 1) / "input-0") == {"buffer": b"old"}
    assert files(place(mount, 7, 1) / "output") == {"buffer": b"new"}
    assert files(place(mount, 7, 0) / "input-0") == {}


def test_a_process_that_hangs_holding_the_interpreter_and_is_killed(mount):
    put(mount / "in", b"needed")
    program = """if True:
        import ctypes, spillfs
        with spillfs.lore.task(7, 3, slower_than=0.05):
            open("in").close()
            print(flush=True)
            ctypes.PyDLL(None).pause()"""
    with running(sys.executable, "-c", program, cwd=mount) as process:
        process.stdout.readline()
        await_state(place(mount), "unfinished")
    await_no_tasks(mount)
    assert all_dumps(mount) == ["loreId-7/partition-3"]
    assert manifest(place(mount))["state"] == "killed"
    assert files(place(mount) / "input-0") == {"in": b"needed"}


def every_other_row(source):
    for batch in source:
        yield batch[::2]


def fail_on_the_second_batch(source):
    yield next(source)
    raise ArithmeticError(next(source).num_rows)


def nested_table(last_float=0.25, last_text="a string too long to be inline"):
    return pa.table(
        {
            "list": [[1.5, None], None, [last_float]],
            "struct": [{"a": 1, "b": "x"}, None, {"a": None, "b": "\n"}],
            "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
            "dictionary": pa.array(["u", None, "u"]).dictionary_encode(),
            "view": pa.array(["short", None, last_text], pa.string_view()),
            "decimal": [Decimal("1.50"), None, Decimal("-2.25")],
            "date": [datetime.date(2020, 1, 2)] * 3,
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], [7, None]),
            "null": pa.nulls(3),
        }
    )


def test_a_function_over_batches_replays(mount, tmp_path):
    source = [pa.record_batch({"n": pa.array(range(size), "int64")}) for size in (5, 0, 1000)]
    results = list(lore.map_batches(every_other_row, source, 7, 3, select="7", mount=mount))
    dump = copied(place(mount), tmp_path)
    assert batches(dump / "input-0") == source
    assert batches(dump / "output") == results
    assert manifest(dump)["rows"] == {"input": 1005, "output": 503}
    assert_replays(dump)


def test_rows_of_any_type_are_compared(tmp_path):
    source = nested_table().to_batches()
    list(lore.map_batches(iter, source, 7, 3, select="7", out=tmp_path / "lore"))
    assert_replays(place(tmp_path))
    for table, status in [
        (pa.concat_tables([nested_table(0.25 + 1e-14)[2:], nested_table()[:2]]), 0),
        (nested_table(0.26), 1),
        (nested_table(last_text="a string too long to be inlinE"), 1),
        (nested_table().drop_columns("null"), 1),
    ]:
        other = write_table(tmp_path / "other", table)
        result = spillfs_cli("lore", "diff", place(tmp_path), other, check=False)
        assert (result.returncode, result.stderr) == (status, "")


def test_a_function_that_fails_or_is_cut_short_replays(tmp_path):
    source = [pa.record_batch({"n": [number]}) for number in range(4)]
    out = tmp_path / "lore"
    with pytest.raises(ArithmeticError):
        list(lore.map_batches(fail_on_the_second_batch, source, 7, 0, failed=True, out=out))
    assert "ArithmeticError" in replay(place(tmp_path, 7, 0)).stderr
    results = lore.map_batches(every_other_row, source, 7, 1, select="7", out=out)
    next(results)
    results.close()
    assert_replays(place(tmp_path, 7, 1))


def test_a_function_that_cannot_be_pickled_still_runs(tmp_path, capfd):
    lock = threading.Lock()
    source = [pa.record_batch({"n": [1]})]
    results = lore.map_batches(
        lambda batches: lock and batches, source, 7, 3, first=1, out=tmp_path
    )
    assert list(results) == source
    assert "cannot be pickled" in capfd.readouterr().err
    assert not list(tmp_path.glob("loreId-*"))


def test_batches_from_memory_spill_first_and_stay_inside_the_quota(make_mount):
    mount = make_mount(host_quota="16M")
    put(mount / "hot", noise(2 * MIB))
    batch = pa.record_batch({"bytes": [noise(MIB)]})
    with lore.task(7, 3, failed=True, mount=mount) as scope:
        for _ in range(64):
            scope.record_batch(batch)
        assert mount.tier("disk")["used"] > 40 * MIB
        assert os.getxattr(mount / "hot", "user.spillfs.tier") == b"host"
    (mount / "hot").unlink()
    assert_empty(mount)


def test_batches_give_way_when_space_runs_out(make_mount, capfd):
    mount = make_mount(host_quota="16M", disk_quota="32M")
    batch = pa.record_batch({"bytes": [noise(MIB)]})
    with lore.task(7, 3, select="7", mount=mount) as scope:
        for _ in range(64):
            scope.record_batch(batch)
        put(mount / "the task's own", noise(20 * MIB), tier="disk")
    assert scope.dump is None
    assert "its batches could not be kept" in capfd.readouterr().err


def test_a_forked_child_does_not_end_its_parents_task(mount):
    program = """if True:
        import os, spillfs
        with spillfs.lore.task(7, 3, select="7"):
            if os.fork():
                os.wait()"""
    run(sys.executable, "-W", "ignore", "-c", program, cwd=mount)
    assert all_dumps(mount) == ["loreId-7/partition-3"]


def test_a_c_program_is_dumped_and_replays(mount, tmp_path):
    put(mount / "in", b"some bytes")
    result = run(BUILD / "tests/lore/count_bytes", "in", "out", cwd=mount, stderr=subprocess.STDOUT)
    assert result.stdout == f"{place(mount)}\n"
    assert files(place(mount) / "output") == {"out": b"10\n"}
    assert_replays(copied(place(mount), tmp_path))
