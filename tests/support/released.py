"""The released Sublet, installed in a scratch folder from the archive in tests/stored/released.

A checkout may lack the released commit, so the archive is kept in the tree. This command made it:

    git archive 2aeb2dd libs services README.md ':(glob)docs/*.md' examples | xz -9e > tests/stored/released/0.1.0.tar.xz
"""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

from sublet.host import processes
from tests.support import manual
from tests.support.cluster import TEST_SETTINGS

ARCHIVE = Path(__file__).parents[1] / "stored/released/0.1.0.tar.xz"


class Released:
    """A virtual environment that has the released code and today's dependencies, and none of today's code."""

    def __init__(self, folder):
        self.source = folder / "source"
        self.source.mkdir()
        subprocess.run(
            ["tar", "--extract", "--xz", "--file", ARCHIVE, "--directory", self.source], check=True
        )
        self.pages = manual.read_pages(self.source)
        venv.create(folder / "venv", symlinks=True)
        self.python, self.program = str(folder / "venv/bin/python"), str(folder / "venv/bin/sublet")
        # Python does not read the path files in a folder that a path file names, so the editable install stays out.
        path = [self.source / "libs", self.source / "services", sysconfig.get_path("purelib")]
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "released.pth").write_text("".join(f"{it}\n" for it in path))
        # The tests give every node settings that the release would refuse as unknown.
        lines = [
            "import os",
            *(f"os.environ.pop({name!r}, None)" for name in (*TEST_SETTINGS, "SUBLET_PORTS_STORAGE")),
            "from sublet_cli.main import main",
        ]
        Path(self.program).write_text("\n".join([f"#!{self.python}", *lines, "main()\n"]))
        Path(self.program).chmod(0o755)

    def run_python(self, program, *arguments, **options):
        """Run a program that prints JSON, and return what it printed."""
        command = [self.python, "-c", program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def assert_runs_under(self, supervisor_pid):
        """Check that a node's services and keepers are all released code."""
        lines = [
            processes.read(f"/proc/{pid}/cmdline").decode() for pid in processes.descendants(supervisor_pid)
        ]
        ours = [line for line in lines if "sublet_" in line]
        keepers = [line for line in ours if "sublet_executor.keeper" in line]
        assert {line.partition("\0")[0] for line in ours} == {self.python}
        assert {str(self.source / "services") in line for line in keepers} == {True}
