"""Writes selectors, good and bad, into the folder argv[1]."""

import sys
from pathlib import Path

SELECTORS = [
    "7[1 3-5], 9[*]",
    "7",
    " 7 [ 3 ] ",
    "4294967295[0-4294967295]",
    "7[3-3]",
    "7[1,2]",
    "é",
]

for number, selector in enumerate(SELECTORS):
    Path(sys.argv[1], f"selector-{number}").write_text(selector)
