"""stress-ng's filesystem stressors, under constant spilling. fio is in tests/mount."""

import threading

import pytest

from tests.support import SOAK, run
from tests.support.files import assert_empty, in_parallel, press

GROUPS = {
    "data": "--hdd 1 --hdd-bytes 24M --iomix 1 --iomix-bytes 8M --seek 1 --seek-size 16M "
    "--copy-file 1 --copy-file-bytes 128M --readahead 1 --readahead-bytes 8M",
    "space": "--fallocate 1 --fallocate-bytes 16M --fpunch 1 --sync-file 1 --sync-file-bytes 8M "
    "--sendfile 1 --mmap 1 --mmap-file --mmap-bytes 4M --msync 1 --msync-bytes 4M",
    "names": "--dentry 1 --dentries 200 --dir 1 --dir-dirs 200 --rename 1 --link 1 --symlink 1 "
    "--filename 1 --mknod 1 --touch 1",
    "attributes": "--chmod 1 --utime 1 --xattr 1 --access 1 --flock 1 --lockf 1 --lockofd 1 "
    "--fcntl 1",
}


@pytest.mark.concurrent
@pytest.mark.parametrize("group", GROUPS)
def test_stressors_verify(make_mount, group):
    mount = make_mount(host_quota="16M")
    (mount / "work").mkdir()
    done = threading.Event()

    def stress():
        common = ["--verify", "--temp-path", mount / "work", "--timeout", 60 if SOAK else 2]
        try:
            return run("stress-ng", *common, *GROUPS[group].split(), cwd=mount, timeout=600)
        finally:
            done.set()

    def keep_spilling():
        press(mount)
        while not done.is_set():
            press(mount)

    result, _ = in_parallel(stress, keep_spilling)
    assert "fail:" not in result.stdout + result.stderr
    assert mount.tier("disk")["peak"] > 0
    mount.verify()
    run("rm", "-r", mount / "work")
    assert_empty(mount)
