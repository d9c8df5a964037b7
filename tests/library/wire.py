"""The broker's protocol by hand, for requests that libspillfs would never make."""

import os
import socket
import struct

ACQUIRE, RELEASE, PREFETCH, CHARGE, UNCHARGE, BUDGET, CANCEL, KEEP, DROP = range(1, 10)
TO_END = 2**64 - 1


def request(op, *ranges, tier=0, tag=1, task=1, priority=0, timeout_ms=-1):
    """Each range is (inode or view, offset, length, access)."""
    header = struct.pack("=HHIQQqq", op, tier, len(ranges), tag, task, priority, timeout_ms)
    return header + b"".join(struct.pack("=QQQII", *each, 0) for each in ranges)


class Connection:
    """To the daemon of a test's own mount."""

    def __init__(self, mount):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(20)
        self.socket.connect(b"\0" + os.getxattr(mount, "user.spillfs.broker.address"))
        _, self.status, self.token = struct.unpack_from("=IiQ", self.socket.recv(256))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def prove_read(self, path):
        os.getxattr(path, f"user.spillfs.broker.read.{self.token:016x}")

    def prove_write(self, path):
        os.setxattr(path, f"user.spillfs.broker.write.{self.token:016x}", b"")

    def ask(self, message):
        """The reply's errno and its descriptors, or None if the daemon hung up."""
        self.socket.send(message)
        reply, descriptors, _, _ = socket.recv_fds(self.socket, 4096, 4)
        return (-struct.unpack_from("=Qi", reply)[1], descriptors) if reply else None
