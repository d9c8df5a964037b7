"""Makes the fixture for a new format version. Earlier ones are never made again.

python -m tests.reliability.make_state_fixture tests/fixtures/state-v2
"""

import json
import shutil
import struct
import sys
from pathlib import Path

from tests.support import KIB, Mount, set_attr
from tests.support.files import put
from tests.support.trees import describe, populate

if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with Mount("--compress", "always") as mount:
        populate(mount.path)
        # With the tree's noise and text, these give a frame of every codec.
        put(mount / "integers", struct.pack("<20000q", *range(0, 60_000, 3)))
        put(mount / "zeros", bytes(200 * KIB) + b"end")
        set_attr(mount / "folder", "disk_quota", "1G")
        (target / "tree.json").write_text(json.dumps(describe(mount.path), indent=1) + "\n")
        mount.umount()
        shutil.copytree(mount.state, target / "state", ignore=shutil.ignore_patterns("host"))
