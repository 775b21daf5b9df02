"""Writes and removes a claim's file, which tells an executor that was not running which GPUs are claimed.

A shell in the background does the work, because a thread that waits for a frozen disk would keep its process
from executing a command or exiting, and a fork would run the handlers of the owner's libraries.
"""

import os
import select

from sublet.host import paths

_WAIT_MILLISECONDS = 200


def path_of(node_dir: str, claim_id: str) -> str:
    return os.path.join(node_dir, paths.CLAIMS_DIR, claim_id)


def leave(path: str, request: str) -> None:
    script = '{ test -d "$1" || mkdir -p "$1"; } && umask 022 && set -C && printf %s "$3" > "$2"'
    _try_in_background(script, os.path.dirname(path), path, request)


def remove(path: str) -> None:
    if os.path.lexists(path):
        _try_in_background('rm -f "$1"', path)


def _try_in_background(script: str, *arguments: str) -> None:
    """Wait only briefly for the script. The claim holds whether or not it works."""
    try:
        finished, running = os.pipe()
    except OSError:
        return
    try:
        try:
            shell = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", f"exec 2>&1; ({script}) &", "sh", *arguments],
                {"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
                file_actions=[(os.POSIX_SPAWN_DUP2, running, 1)],
            )
        finally:
            os.close(running)
        poll = select.poll()
        poll.register(finished, select.POLLHUP)
        poll.poll(_WAIT_MILLISECONDS)
        os.waitpid(shell, 0)
    except OSError:
        return
    finally:
        os.close(finished)
