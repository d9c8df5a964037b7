"""Writes the task.json of each stored dump into the folder argv[1]."""

import shutil
import sys
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"

for manifest in FIXTURES.glob("lore-v*/*/task.json"):
    shutil.copy(manifest, Path(sys.argv[1], "-".join(manifest.parts[-3:])))
