"""What an `Executor` of version 0.1 runs as its worker. Today's sends its own, `sublet_worker`."""

import sys

if __name__ == "__main__":
    sys.exit(f"sublet: {sys.executable} has another version of Sublet than the client; upgrade the client")
