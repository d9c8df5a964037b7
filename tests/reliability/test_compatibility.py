"""What an earlier release stored, this one still reads."""

import json
import shutil

import pytest

from tests.support import REPO, get_count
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
