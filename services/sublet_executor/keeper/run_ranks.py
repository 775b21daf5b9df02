"""A guest's first process, when the lease has ranks: it starts them, and ends with the first that fails.

It is a fork of the keeper and never executes, so it needs no program that the guest's account can read.
Nothing may be imported late here.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import socket
import time

from sublet.host import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from sublet_executor.keeper.protocol import MpiPlan, Rank

    # Executes a command, with further variables, on these CPUs. It returns only by raising.
    Exec = Callable[[list[str], dict[str, str], list[int]], None]

_POLL_SECONDS = 0.02
_GREETING_SECONDS = 2
_CONNECT_SECONDS = 60
# The first node may still be running a set-up, or building an image, that this one had cached.
_PREPARING_SECONDS = 3600
# If mpirun has noticed a failure, its report of it is the more useful.
_MPIRUN_FIRST_SECONDS = 2
_SECRET_BYTES = 32


def _fork(execute: Exec, command: list[str], env: dict[str, str], cores: list[int]) -> int:
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        processes.stop_with_parent(signal.SIGKILL)
        execute(command, env, cores)
    return pid


def close_gate(keep: int = 2) -> None:
    """Close the gate, which says that the command runs. Every rank gets SIGTERM for itself, so it is not passed on."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(3, max(keep, 3))
    os.closerange(keep + 1, 2**16)


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return 128 - code if code < 0 else code


def end_like(status: int) -> NoReturn:
    """End as a child did. If a signal killed it, the executor then names the signal, and any cap behind it."""
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    os._exit(exit_code(status))


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"[sublet] {text}\n"))


def run_ranks(ranks: list[Rank], command: list[str], execute: Exec) -> None:
    if len(ranks) == 1:
        execute(command, ranks[0]["env"], ranks[0]["cores"])
    names = {_fork(execute, command, rank["env"], rank["cores"]): rank["env"]["RANK"] for rank in ranks}
    close_gate()
    # A blocked SIGTERM stays pending. The ranks die with this process, and some may be using the grace to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    code = 0
    for _ in ranks:
        pid, status = os.wait()
        code = code or exit_code(status)
        if status and signal.SIGTERM not in signal.sigpending():
            say(f"rank {names[pid]} ended with code {code}")
            end_like(status)
    os._exit(code)


def run_mpi(mpi: MpiPlan, command: list[str], execute: Exec, had_to_prepare: bool) -> None:
    """Run this node's part of an MPI job: mpirun on the first, and on the others the daemon that it asks for.

    Each end of a connection proves itself with its own half of the job's secret.
    """
    secret = mpi["secret"].encode()
    theirs, ours = secret[:_SECRET_BYTES], secret[_SECRET_BYTES:]
    # As bytes, an address needs no codec.
    address = mpi["address"].encode(), mpi["port"]
    family = socket.AF_INET6 if b":" in address[0] else socket.AF_INET
    for name, text in mpi["files"].items():
        descriptor = os.open(f"{mpi['folder']}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700)
        with open(descriptor, "wb") as file:
            file.write(text.encode())
    if mpi["node"]:
        patience = _PREPARING_SECONDS if had_to_prepare else _CONNECT_SECONDS
        _run_mpi_daemon(family, address, theirs + b"%d\n" % mpi["node"], ours, execute, patience)
    if mpi["nodes"] == 1:
        execute(command, {}, [])
    server = socket.create_server(
        (address[0] if address[0].startswith(b"127.") else b"", address[1]), family=family, backlog=512
    )
    mpirun = _fork(execute, command, {}, [])
    close_gate(keep=server.fileno())
    waiting: dict[int, socket.socket] = {}
    left = mpi["nodes"] - 1
    while left:
        if (ended := os.waitpid(mpirun, os.WNOHANG))[0]:
            os._exit(exit_code(ended[1]))
        if select.select([server], [], [], _POLL_SECONDS)[0]:
            with contextlib.suppress(OSError, ValueError):
                peer = server.accept()[0]
                peer.settimeout(_GREETING_SECONDS)
                if (greeting := peer.recv(64)).startswith(theirs):
                    waiting[int(greeting[_SECRET_BYTES:])] = peer
        for node in list(waiting):
            with contextlib.suppress(OSError):
                descriptor = os.open(f"{mpi['folder']}/sublet-lease-{node}", os.O_RDONLY | os.O_NOFOLLOW)
                with open(descriptor, "rb") as asked, waiting.pop(node) as peer:
                    left -= 1
                    peer.sendall(ours + asked.read())
    server.close()
    os._exit(exit_code(os.waitpid(mpirun, 0)[1]))


def _run_mpi_daemon(
    family: int,
    address: tuple[bytes, int],
    greeting: bytes,
    proof: bytes,
    execute: Exec,
    patience_seconds: float,
) -> None:
    close_gate()
    deadline, heard = time.monotonic() + patience_seconds, b""
    while not heard.startswith(proof):
        if time.monotonic() > deadline:
            where = f"{address[0].decode()}:{address[1]}"
            say(f"no word from the job's first node at {where}; check node.address there")
            os._exit(1)
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError), socket.socket(family) as sock:
            sock.settimeout(_CONNECT_SECONDS)
            sock.connect(address)
            sock.sendall(greeting)
            heard = b"".join(iter(lambda: sock.recv(65536), b""))
    daemon = _fork(execute, ["/bin/sh", "-c", os.fsdecode(heard[len(proof) :])], {}, [])
    if status := os.waitpid(daemon, 0)[1]:
        time.sleep(_MPIRUN_FIRST_SECONDS)
    os._exit(exit_code(status))
