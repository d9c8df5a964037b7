"""Runs make, and installed programs, as a user's shell would."""

import os

from tests.support import BUILD, REPO, run

# Without the build under test on PATH, or the settings of the make that started these tests.
PLAIN_ENVIRONMENT = [
    "env",
    "-i",
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
]

SPILL = """
head -c 40M /dev/urandom >source
cp source mnt/file
test "$(getfattr --only-values -n user.spillfs.disk_bytes mnt/file)" -gt 0
cmp source mnt/file
"""


def make(*arguments, **options):
    """Keeps MAKEFLAGS, so that nothing is built again with other settings."""
    build = os.path.relpath(BUILD, REPO)
    return run("make", "-s", "-C", REPO, f"BUILD={build}", *arguments, timeout=600, **options)


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
