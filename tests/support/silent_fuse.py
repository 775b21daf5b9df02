"""A FUSE filesystem that takes requests and never answers, as when its server hangs.

A process that has asked it something cannot be killed until the filesystem is closed.
"""

import ctypes
import os
import select
import struct
import subprocess
import threading

from tests.support.needs import need, need_root

FUSE_INIT = 26


class SilentFuse:
    def __init__(self, folder):
        need_root()
        need(os.path.exists("/dev/fuse"), "needs /dev/fuse")
        folder.mkdir()
        self.path, self.requests = folder, 0
        self._device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        options = f"fd={self._device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
        assert ctypes.CDLL(None).mount(b"silent", bytes(folder), b"fuse", 0, options) == 0
        self._closing = threading.Event()
        self._server = threading.Thread(target=self._take_requests)
        self._server.start()

    def _take_requests(self):
        while not self._closing.is_set():
            if select.select([self._device], [], [], 0.05)[0]:
                try:
                    _, operation, number = struct.unpack_from("IIQ", os.read(self._device, 2**21))
                except BlockingIOError:
                    continue
                if operation == FUSE_INIT:
                    body = struct.pack("IIIIHHI40x", 7, 31, 0, 0, 0, 0, 4096)
                    os.write(self._device, struct.pack("IiQ", 16 + len(body), 0, number) + body)
                else:
                    self.requests += 1

    def close(self):
        if not self._closing.is_set():
            self._closing.set()
            self._server.join()
            os.close(self._device)
            subprocess.run(["umount", "--lazy", "--no-canonicalize", self.path], check=True)
