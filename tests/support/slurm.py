"""A real Slurm in a scratch folder, on a network of its own that has only loopback.

    with Slurm(folder, state=cluster.state, gpus=4) as slurm:
        slurm.run("srun", "--gres=gpu:2", "hostname")

It runs the scripts of deploy/slurm, set up as the table in docs/slurm.md says. Its GPUs are stand-in device files.
"""

import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from sublet.host import processes
from tests.support.cluster import SUBLET, alive, until
from tests.support.needs import need, need_program, need_root

DEPLOY = Path(__file__).parents[2] / "deploy/slurm"
NODE = "node1"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Slurm(folder, **PREEMPTING): a job in the partition `owner` takes GPUs from those in `guest`.
PREEMPTING = {
    "settings": {"PreemptType": "preempt/partition_prio", "PreemptMode": "REQUEUE"},
    "lines": [
        "PartitionName=owner Nodes=ALL PriorityTier=10 Default=YES",
        "PartitionName=guest Nodes=ALL PriorityTier=1 GraceTime=0",
    ],
}


def install_hooks(folder, **settings):
    """deploy/slurm, as an admin would copy it. What it sends to syslog goes to the file `said`."""
    shutil.copytree(DEPLOY, folder, symlinks=True)
    (folder / "bin").mkdir()
    (folder / "bin/sublet").symlink_to(SUBLET)
    (folder / "bin/logger").write_text(f"#!/bin/sh\ncat >> {shlex.quote(str(folder / 'said'))}\n")
    (folder / "bin/logger").chmod(0o755)
    (folder / "said").touch()
    configure(folder, **{"PATH": f"{folder}/bin:{PATH}"} | settings)
    return folder


def follow_manual(own, hooks):
    """A site's own settings, changed as the manual says. Its own scripts are edited in place."""
    manual = (DEPLOY.parents[1] / "docs/slurm.md").read_text().replace("/etc/slurm/sublet", str(hooks))
    rows = re.findall(r"^\| `(\w+)` \| `\1=(\S+)` \| Keep it(.*) \|$", manual, re.MULTILINE)
    assert rows, "the manual has no table of settings"
    settings = {name: value for name, value, _ in rows} | own
    for name, _, advice in (row for row in rows if own.get(row[0])):
        if first := re.search(r"make `(.+)` your script's first command", advice):
            own[name].write_text(own[name].read_text().replace("\n", f"\n{first[1]}\n", 1))
        elif flags := re.search(r"append `(.+)`", advice):
            settings[name] += flags[1]
    return settings


def configure(hooks, **settings):
    with open(hooks / "settings", "a") as file:
        for name, value in settings.items():
            print(f"{name}={shlex.quote(str(value))}", file=file)


class Slurm:
    """One node, NODE, with `gpus` device files. The folder's path must be short enough for sockets.

    `state` is Sublet's state folder; with None, Slurm runs without Sublet's scripts. `gres` replaces the
    node's Gres=, `settings` adds to slurm.conf or overrides it, and `lines` replace its one partition.
    `files` are put beside it, with {dev} standing for the folder of the device files.
    """

    def __init__(self, folder, state=None, gpus=4, gres=None, settings=None, lines=None, files=None):
        need_root()
        for program, package in (("slurmctld", "slurmctld"), ("slurmd", "slurmd"), ("munged", "munge")):
            need(shutil.which(program, path=PATH), f"needs {program}; on Debian: sudo apt install {package}")
        need_program("srun", "slurm-client")
        need(shutil.which("ip", path=PATH), "needs ip; on Debian: sudo apt install iproute2")
        self.folder = folder
        self.env = {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        self._started = []
        self._daemons = {}
        for name in ("dev", "spool", "saved"):
            (folder / name).mkdir(parents=True)
        for number in range(gpus):
            os.mknod(folder / f"dev/nvidia{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        conf = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "AuthInfo": f"socket={folder}/munge.sock",
            "StateSaveLocation": folder / "saved",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd.pid",
            "SlurmdParameters": "config_overrides",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
            "GresTypes": "gpu",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "ReturnToService": 2,
        }
        if state:
            self.hooks = install_hooks(
                folder / "sublet", SUBLET_STATE=state, SLURM_CONF=folder / "slurm.conf"
            )
            settings = follow_manual(settings or {}, self.hooks)
        text = [f"{key}={value}" for key, value in (conf | (settings or {})).items() if value is not None]
        text.append(f"NodeName={NODE} NodeAddr=127.0.0.1 CPUs=8 Gres={gres or f'gpu:{gpus}'}")
        text += lines or ["PartitionName=main Nodes=ALL Default=YES"]
        (folder / "slurm.conf").write_text("\n".join(text) + "\n")
        gres_conf = f"Name=gpu File={{dev}}/nvidia[0-{gpus - 1}]"
        for name, content in ({"gres.conf": gres_conf} | (files or {})).items():
            (folder / name).write_text(content.format(dev=folder / "dev") + "\n")

    def __enter__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sleep", "inf"], preexec_fn=processes.stop_with_parent
        )
        try:
            until(lambda: processes.program(self._holder.pid) == "sleep", "the network namespace")
            self.prefix = ["nsenter", "--target", str(self._holder.pid), "--net", "--uts"]
            self.run("ip", "link", "set", "lo", "up")
            # Slurm looks its host up by name, which glibc refuses while 127.0.0.1 is the only address.
            self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
            self.run("hostname", "localhost")
            files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            flags = [f"--{flag}={self.folder}/munge.{ending}" for flag, ending in files.items()]
            self._start("munged", "--foreground", "--force", *flags)
            self._until_up((self.folder / "munge.sock").exists, "munged")
            self._start("slurmctld", "-D")
            self._until_up(
                lambda: ":1AA1 " in Path(f"/proc/{self._holder.pid}/net/tcp").read_text(), "slurmctld's port"
            )
            self._start("slurmd", "-D", "-N", NODE)
            self._until_up(lambda: self.node()[0] == "idle", "the node to register")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        """Kill everything in the network namespace. That finds the job steps too, which leave their parents."""
        with open(f"/proc/{self._holder.pid}/ns/net") as held:
            ours = os.fstat(held.fileno())
            if not os.path.samestat(ours, os.stat("/proc/self/ns/net")):
                until(lambda: not self._kill_all_in(ours), "Slurm's processes to end")
        for process in (self._holder, *self._started):
            process.kill()
            process.communicate()
        print(self.logs())

    def logs(self):
        files = [*sorted(self.folder.glob("slurm*.out")), *self.folder.glob("sublet/said")]
        return "".join(f"--- {file.name}\n{file.read_text()[-3000:]}" for file in files)

    # Commands.

    def run(self, *command):
        """The output of a command that must succeed."""
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.env,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def spawn(self, *command, **streams):
        """A process that lasts until it ends by itself, or Slurm is stopped."""
        self._started.append(
            subprocess.Popen(
                [*self.prefix, *map(str, command)],
                env=self.env,
                cwd=self.folder,
                text=True,
                preexec_fn=processes.stop_with_parent,
                **streams or dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
            )
        )
        return self._started[-1]

    def srun(self, *flags, command=("cat",)):
        """A job that is running, with its `job_id` and `gpus`. By default it lasts until its input is closed."""
        announce = 'echo "$SLURM_JOB_ID" "$CUDA_VISIBLE_DEVICES"; exec "$@"'
        job = self.spawn("srun", "--unbuffered", *flags, "sh", "-c", announce, "sh", *command)
        job.job_id, job.gpus = job.stdout.readline().rstrip().partition(" ")[::2]
        assert job.job_id, "srun failed"
        return job

    def said(self):
        """What Sublet's scripts have sent to syslog."""
        return (self.hooks / "said").read_text()

    def node(self, name=NODE):
        """A node's state, like idle+drain, and the reason."""
        line = self.run("sinfo", "-h", "-N", "-n", name, "-O", "StateComplete:|,Reason:").splitlines()[0]
        return tuple(line.strip().split("|", 1))

    def check_health(self, name=NODE):
        """Run the health check now, with the environment that slurmd gives it."""
        self.run("env", "-i", f"SLURMD_NODENAME={name}", self.hooks / "health-check")

    def _until_up(self, condition, what):
        def is_up():
            assert all(it.poll() is None for it in self._daemons.values()), "a daemon has exited"
            return condition()

        until(is_up, what)

    def _start(self, program, *flags):
        with open(self.folder / f"{program}.out", "a") as log:
            self._daemons[program] = self.spawn(
                program, *flags, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @staticmethod
    def _kill_all_in(namespace):
        found = False
        for pid in processes.all_pids():
            with processes.Handle(pid) as handle, suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), namespace) and alive(pid):
                    handle.signal(signal.SIGKILL)
                    found = True
        return found
