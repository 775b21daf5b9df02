import os
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.cluster import http

pytestmark = pytest.mark.http


def test_a_built_wheel_runs_a_job_away_from_the_source_tree(tmp_path, up):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, Path(__file__).parents[2]], check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(packages)
    (installed,) = metadata.distributions(path=[str(packages)])
    assert {it.name: it.load().name() for it in installed.entry_points.select(group="submitit")} == {
        "executor": "sublet",
        "job_environment": "sublet",
    }
    # With an __init__.py there, it would hide every other plugin of Hydra's.
    assert [it.name for it in (packages / "hydra_plugins").iterdir()] == ["sublet_launcher.py"]
    # A path file brings the dependencies, and not the editable install that sits among them.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = str(tmp_path / "venv/bin/python")
    cluster = up(prefix=[python])
    (cluster.folder / "my.py").write_text("import sublet; print(sublet.__file__); exit(4)")
    done = cluster.sublet(
        "run", "--", "python", "my.py", prefix=[python], env={"PATH": os.path.dirname(python)}
    )
    assert (done.returncode, done.stdout) == (4, f"{packages}/sublet/__init__.py\n")
    assert [http(cluster.connect["gateway_url"] + it)[0] for it in ("/", "/static/main.js")] == [200, 200]
