"""A small tree with one of everything, and a description of a tree that can be compared."""

import hashlib
import os
import stat

from tests.support.data import GIB, MIB, noise
from tests.support.files import put, write_at
from tests.support.mounts import set_attr


def populate(root):
    (root / "folder/inner").mkdir(parents=True)
    put(root / "empty", b"")
    put(root / "folder/noise", noise(5000))
    put(root / "folder/text", b"".join(b"line %d\n" % (n // 5000) for n in range(400_000)))
    put(root / "sparse", b"start")
    write_at(root / "sparse", 9 * MIB, b"island")
    os.truncate(root / "sparse", GIB // 64)
    os.link(root / "folder/noise", root / "folder/inner/hard link")
    (root / "symlink").symlink_to("folder/text")
    os.mkfifo(root / "fifo")
    os.setxattr(root / "folder/noise", "user.note", b"kept\0binary")
    set_attr(root / "folder", "priority", -3)
    set_attr(root / "folder/text", "access", "stream")
    (root / "empty").chmod(0o640)
    os.utime(root / "folder/text", ns=(10**18, 10**18 + 1))


def describe(root):
    """Everything about each file that must survive a remount."""
    return {str(path.relative_to(root)): _describe_one(path) for path in sorted(root.rglob("*"))}


def _describe_one(path):
    found = path.lstat()
    facts = {"mode": stat.filemode(found.st_mode), "links": found.st_nlink}
    facts["modified"] = found.st_mtime_ns
    if path.is_symlink():
        return facts | {"target": os.readlink(path)}
    if path.is_file():
        facts["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    for name in os.listxattr(path):
        if not name.startswith("user.spillfs.") or name.endswith((".priority", ".access")):
            facts[name] = os.getxattr(path, name).hex()
    return facts
