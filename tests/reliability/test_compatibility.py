"""What an earlier release stored or exported, this one still reads and exports."""

import json
import shutil

import pytest

from tests.support import LIBRARY, REPO, get_count, run
from tests.support.trees import describe

FIXTURES = REPO / "tests" / "fixtures"


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("state-v*")), ids=lambda path: path.name)
def test_an_earlier_state_directory_mounts(make_mount, cli, fixture):
    mount = make_mount(start=False)
    shutil.copytree(fixture / "state", mount.state)
    expected = json.loads((fixture / "tree.json").read_text())
    cli("check", mount.state)
    assert describe(mount.start().path) == expected
    assert get_count(mount / "folder", "disk_quota") == 1 << 30
    assert describe(mount.remount().path) == expected


def test_the_exported_symbols_never_shrink():
    listing = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY).stdout
    exported = {name for name in listing.split() if not name.startswith("_")}
    promised = set((FIXTURES / "exported-symbols.txt").read_text().split())
    assert not promised - exported, "programs linked against an earlier release need these"
    assert not exported - promised, "add these to tests/fixtures/exported-symbols.txt"
