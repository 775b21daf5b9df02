"""Hosts on a network of their own: each a network namespace, joined by a bridge in one more."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from sublet.host import processes
from tests.support.cluster import until

CLONE_NEWNET = 0x40000000


class Network:
    def __init__(self, hosts):
        self._holders = {}
        self.address = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}
        for host in ("switch", *hosts):
            holder = subprocess.Popen(
                ["unshare", "--net", "sleep", "inf"], preexec_fn=processes.stop_with_parent
            )
            self._holders[host] = holder
            until(lambda holder=holder: processes.program(holder.pid) == "sleep")
        self._ip("switch", "link add bridge0 type bridge", "link set bridge0 up")
        for host, address in self.address.items():
            peer = f"peer name eth0 netns {self._holders[host].pid}"
            self._ip("switch", f"link add v-{host} type veth {peer}", f"link set v-{host} master bridge0 up")
            self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def prefix(self, host):
        return ["nsenter", "--target", str(self._holders[host].pid), "--net"]

    def cut(self, host):
        """Drop a host's packets, with no error to either side."""
        self._ip("switch", f"link set v-{host} nomaster")

    def mend(self, host):
        self._ip("switch", f"link set v-{host} master bridge0")

    def on(self, host, make):
        """Call `make` in a thread on that host, and return its result. Threads that it starts stay on the host."""

        def enter_and_make():
            with open(f"/proc/{self._holders[host].pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return make()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_make).result()

    def close(self):
        for holder in self._holders.values():
            holder.kill()
            holder.wait()

    def _ip(self, host, *commands):
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        subprocess.run(
            [*self.prefix(host), "ip", "-batch", "-"],
            input="\n".join(commands),
            text=True,
            env=path,
            check=True,
        )
