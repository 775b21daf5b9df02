"""A job has what its shell had, and nothing of the launcher that started its node."""

import os
import shlex
import stat
import subprocess
import venv

import pytest

from tests.support.cluster import SUBLET
from tests.support.needs import need_program, need_root

IN_A_LAUNCHER = {
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PBS_JOBID"], "2"),
    **dict.fromkeys(
        ["LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SUBLET_TASK_ID", "VIRTUAL_ENV"], "2"
    ),
}


@pytest.fixture
def cluster(shared):
    env = IN_A_LAUNCHER | {"SLURM_CONF": "/s.conf", "LD_LIBRARY_PATH": "/driver", "SUBLET_NODE_CORES": "4"}
    return shared(window="0", stop_grace=0, env=env)


def in_shell(cluster, script, **variables):
    """Run a script in a shell that was not started by the launcher."""
    env = {name: it for name, it in cluster.env.items() if name not in {*IN_A_LAUNCHER, "LD_LIBRARY_PATH"}}
    script = f'sublet() {{ command {shlex.quote(SUBLET)} "$@"; }}\n{script}'
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(["bash", "-c", script], env=env | variables, cwd=cluster.folder, **options)


def test_a_job_has_its_shells_variables_and_limits_and_none_of_the_nodes_launcher(cluster):
    (cluster.folder / ".env").write_text("HF_TOKEN=hush\n")
    flags = "--env-file .env --env 'WANDB_*'"
    script = f"ulimit -Ss hard; ulimit -s; sublet run {flags} -- bash -c 'ulimit -s; env'"
    done = in_shell(cluster, script, WANDB_MODE="offline", PYTHONPATH="/py", OTHER_TOKEN="hush")
    own_stack, jobs_stack, *lines = done.stdout.splitlines()
    seen = dict(line.partition("=")[::2] for line in lines)
    assert (jobs_stack, seen.keys() & {*IN_A_LAUNCHER, "OTHER_TOKEN", "SUBLET_SHELL"}) == (own_stack, set())
    names = ("HF_TOKEN", "WANDB_MODE", "PYTHONPATH", "SLURM_CONF")
    assert [seen[name] for name in names] == ["hush", "offline", "/py", "/s.conf"]


def test_a_program_from_a_module_finds_its_library(cluster, monkeypatch):
    need_program("cc", "gcc libc6-dev")
    (module := cluster.folder / "module").mkdir()
    (module / "answer.c").write_text("int answer(void) { return 42; }")
    (module / "solver.c").write_text("int answer(void); int main(void) { return answer(); }")
    build = "cc -shared -fPIC -o libanswer.so answer.c && cc -o solver solver.c -L. -lanswer"
    subprocess.run(["sh", "-c", build], cwd=module, check=True)
    monkeypatch.setenv("PATH", f"{module}:{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(module))
    assert cluster.client.run(["solver"], cwd="/").exit_code == 42


def test_results_have_the_umask_of_the_shell_that_ran_the_job_and_of_the_one_that_fetches_them(cluster):
    def modes(*names):
        return [stat.S_IMODE((cluster.folder / name).stat().st_mode) for name in names]

    done = in_shell(
        cluster,
        "umask 077; sublet run --keep out -- sh -c 'echo > out/made; echo > out/open; chmod 755 out/open'\n"
        "umask 027; sublet get last --to back",
    )
    assert done.returncode == 0, done.stderr
    assert modes("out", "out/made", "out/open") == [0o700, 0o600, 0o755]
    assert modes("back/out/made", "back/out/open") == [0o600, 0o750]


def test_piped_input_is_read_again_after_an_eviction(cluster):
    count = "wc -l; test $SUBLET_ATTEMPT = 2 || exec sleep 170"
    command = f"seq 100 | {shlex.join([SUBLET, 'run', '--', 'sh', '-c', count])}"
    running = cluster.spawn("sh", "-c", command)
    assert running.stdout.readline() == "100\n"
    cluster.claim().acquire().release()
    assert (running.stdout.read(), running.wait(60)) == ("100\n", 0)


def test_each_task_and_each_rank_reads_all_of_the_input(cluster):
    most = bytes(range(256)) * 256
    for options in ({"array": "1-2"}, {"layout": {"ranks": 2}}):
        job = cluster.client.run(["wc", "-c"], cwd="/", stdin=most, **options)
        assert (job.state, cluster.output(job.id).count("65536\n")) == ("succeeded", 2)


def test_a_job_that_reads_input_that_came_too_late_fails_and_is_told_why(cluster):
    script = "echo started; until test -e go; do sleep 0.02; done; exec wc -l"
    running = cluster.spawn(SUBLET, "run", "--", "sh", "-c", script)
    assert running.stdout.readline() == "started\n"
    print("late", file=running.stdin, flush=True)
    (cluster.folder / "go").touch()
    assert ("add --stdin -" in running.stderr.read(), running.wait(60)) == (True, 1)


def test_a_virtualenv_that_was_deleted_while_its_job_waited_is_named(cluster):
    venv.create(top := cluster.folder / "env", symlinks=True)
    with cluster.claim():
        job_id = cluster.client.submit(["python3", "-V"], cwd="/", env={"PATH": f"{top}/bin:{os.defpath}"})
        top.rename(cluster.folder / "gone")
    job = cluster.client.wait(job_id, 60)
    assert (job.exit_code, f"the node lacks your Python environment {top}," in job.reason) == (127, True)


def test_on_a_fleet_the_nodes_python_never_runs_in_place_of_the_users(fleet, scratch):
    need_root()
    need_program("bwrap", "bubblewrap")
    for name in ("shown/env", "hidden/env"):
        (scratch / name / "bin").mkdir(parents=True)
        (scratch / name / "bin/python3").write_text("#!/bin/sh\necho mine\n")
        (scratch / name / "bin/python3").chmod(0o755)
    (scratch / "shown/dangling/bin").mkdir(parents=True)
    (scratch / "shown/dangling/bin/python3").symlink_to("/no/such/python")
    site = fleet(guest_user="nobody").up(guests_readable=scratch / "shown")

    def run(name, *command):
        env = {"VIRTUAL_ENV": str(scratch / name), "PATH": f"{scratch / name}/bin:{os.defpath}"}
        job = site.client("alice").run(command, cwd="/", env=env, stdin="piped\n")
        return job.exit_code, site.output(job.id) or job.reason

    assert run("shown/env", "python3") == (0, "mine\n")
    assert run("laptop/env", "cat", "/dev/stdin") == (0, "piped\n")
    for name, command, cause in (
        ("laptop/env", ["python3", "-V"], f"lacks your Python environment {scratch}/laptop/env,"),
        ("laptop/env", ["sh", "-c", "python3 -V"], "cannot run python3: the node lacks"),
        ("shown/dangling", ["python3", "-V"], "lacks /no/such/python"),
        ("hidden/env", ["env", "python3", "-V"], "guests.readable"),
    ):
        code, said = run(name, *command)
        assert (code, cause in said) == (127, True), said
