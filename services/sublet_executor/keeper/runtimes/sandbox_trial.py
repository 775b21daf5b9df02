"""A program that makes a sandbox and joins it, as a guest would. The executor has threads, and so cannot join one."""

import os
import sys

from sublet_executor.keeper.runtimes import sandbox_contents, sandbox_mounts
from sublet_executor.keeper.runtimes.sandbox_process import NoSandbox, Sandbox


def main() -> None:
    """Arguments: "UID:GID" or "" for this account, and bubblewrap with its arguments other than mounts."""
    account, *command = sys.argv[1:]
    try:
        if account:
            uid, gid = map(int, account.split(":"))
            os.setgroups([])
            os.setgid(gid)
            os.setuid(uid)
        mounts = sandbox_mounts.arguments([(path, "read") for path in sandbox_contents.SYSTEM], 0)
        sandbox = Sandbox([*command, *mounts], {})
        sandbox.join()
        sandbox.close()
    except (NoSandbox, OSError) as error:
        sys.exit(str(error))
