"""`status` and `top`."""

import json
import os
import re
import unicodedata

import pytest

import spillfs
from tests.support import MIB, compressible, eventually, noise, set_attr

LONG_NAME = "a-long-name-" * 8 + "表の名前" * 4 + "-end"


@pytest.fixture
def busy(mount):
    """A mount with a tenant, a spilled buffer and a pinned one."""
    (mount / "etl").mkdir()
    set_attr(mount / "etl", "host_quota", "16M")
    (mount / "etl" / LONG_NAME).write_bytes(compressible(6 * MIB))
    set_attr(mount / "etl" / LONG_NAME, "tier", "disk")
    (mount / "pinned").write_bytes(noise(4 * MIB))
    with spillfs.acquire(read=[mount / "pinned"]):
        yield mount


def test_status_tells_tiers_rates_tenants_and_pins(cli, busy):
    text = cli("status", busy).stdout
    for pattern in (
        r"^host .* / 32\.0 MiB",
        r"^spill .*B/s +6\.0 MiB in all",
        r"^compression \d\.\d\d:1",
        r"waiters 0",
        r"/ 16\.0 MiB .* /etl$",
        rf"^ +4\.0 MiB +{os.getpid()} .* host +read +/pinned$",
        rf"^ +6\.0 MiB disk .* /etl/{LONG_NAME}$",
    ):
        assert re.search(pattern, text, re.MULTILINE), f"{pattern}\n{text}"


def test_status_finds_the_mount_from_inside_or_from_the_environment(cli, busy):
    for result in (
        cli("status", "--json", busy / "etl"),
        cli("status", "--json", env={"SPILLFS_MOUNT": busy}),
    ):
        status = json.loads(result.stdout)
        assert (status["pid"], status["tiers"]["host"]["pinned"]) == (busy.pid, 4 * MIB)


def test_top_in_a_pipe_is_plain_and_ends(cli, mount):
    text = cli("top", "-d", "20ms", mount).stdout
    assert text.count("spillfs on") == 1 and "\x1b" not in text
    frames = cli("top", "--json", "-n", 3, "-d", "20ms", mount).stdout.splitlines()
    assert [json.loads(frame)["pid"] for frame in frames] == [mount.pid] * 3


def cells(line):
    return sum(2 if unicodedata.east_asian_width(letter) == "W" else 1 for letter in line)


def test_top_fits_the_terminal_as_it_shrinks(terminal, busy):
    window = terminal(100, 30)
    window.type("spillfs", "top", "--interval", "1h", busy)
    assert "█" in window.wait_for("-end")
    for columns, rows in (61, 24), (40, 24), (30, 8):
        window.tmux("resize-window", "-x", columns, "-y", rows)

        def fits(columns=columns, rows=rows):
            lines = window.screen().splitlines()
            return (
                lines[0].startswith("spillfs on")
                and max(cells(line.rstrip()) for line in lines) <= columns
                and any(line.startswith("host") and "32.0 MiB" in line for line in lines)
                and (rows < 24 or any(line.rstrip().endswith("-end") for line in lines))
            )

        eventually(fits, f"a frame of {columns} by {rows}")


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_top_is_live_and_gives_the_terminal_back(terminal, mount, key):
    window = terminal(80, 24)
    window.type("spillfs", "top", "--interval", "50ms", mount)
    window.wait_for("buffers 0")
    (mount / "newcomer").write_bytes(noise(MIB))
    window.wait_for("/newcomer")
    window.press("C-z")
    window.wait_for("Stopped")
    assert window.is_restored()
    window.type("fg")
    window.wait_for("/newcomer")
    window.press(key)
    eventually(window.is_restored, "the normal screen")
    window.type("stty", "-a")
    assert " icanon " in window.wait_for("icanon").replace("\n", " ")


def test_top_reports_a_daemon_that_dies(terminal, mount):
    window = terminal(200, 24)
    window.type("spillfs", "top", "--interval", "50ms", mount)
    window.wait_for("buffers 0")
    mount.kill()
    window.wait_for("daemon is gone")
    assert window.is_restored()
