"""`sublet top` on a real terminal, `sublet trace`, and completion in a real bash."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios

from tests.support.cluster import SUBLET, guest, until

ENTER_SCREEN, LEAVE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"


class Terminal:
    def __init__(self, env, *arguments):
        self.near, self.far = pty.openpty()
        fcntl.ioctl(self.far, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.modes = termios.tcgetattr(self.far)
        env = {name: it for name, it in env.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
        self.process = subprocess.Popen([SUBLET, *arguments], env=env, stdin=self.far, stdout=self.far)
        self._seen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.near)
        os.close(self.far)

    def expect(self, text):
        """Waits for it to be printed, after what was last expected."""

        def printed():
            while select.select([self.near], [], [], 0)[0]:
                self._seen += os.read(self.near, 65536)
            return text in self._seen

        until(printed, text)
        self._seen = self._seen.partition(text)[2]


def test_top_follows_a_job_through_an_eviction_and_an_outage_and_trace_tells_its_story(up):
    cluster = up()
    with Terminal(cluster.env, "top", "--interval", "100ms") as terminal:
        terminal.expect(ENTER_SCREEN)
        terminal.expect(b"no job is running or queued")
        job_id = cluster.client.submit(guest("first_attempt_stays"), name="\x1b[2J")
        until(lambda: "pids" in cluster.output(job_id))
        terminal.expect(b"lent to job 1")
        terminal.expect(rb"\x1b[2J")
        with cluster.claim():
            terminal.expect(b"0 running, 1 queued")
            once = cluster.sublet("top").stdout
            assert ("2 GPUs (all simulated)" in once, "\x1b" in once) == (True, False)
            assert [it["id"] for it in cluster.json("top")["queued"]] == [job_id]
        job = cluster.client.wait(job_id)
        terminal.expect(b"no job is running or queued")  # and so past all that was drawn before

        cluster.keep_down("nats")
        terminal.expect(b"LOST THE CLUSTER")
        cluster.let_recover()
        terminal.expect(b"\x1b[H\x1b[1m")  # a frame begins with its heading again

        terminal.process.send_signal(signal.SIGTSTP)
        terminal.expect(LEAVE_SCREEN)
        os.waitpid(terminal.process.pid, os.WUNTRACED)
        assert termios.tcgetattr(terminal.far) == terminal.modes
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect(ENTER_SCREEN)

        os.write(terminal.near, b"q")
        terminal.expect(LEAVE_SCREEN)
        assert terminal.process.wait() == 0
        assert termios.tcgetattr(terminal.far) == terminal.modes

    spans = cluster.json("trace", "last")["spans"]
    attempt = ["queued", "starting", "running"]
    assert [it["phase"] for it in spans] == [*attempt, "hand-back", *attempt]
    assert spans[3]["seconds"] == job.attempts[0].handback_seconds
    assert "no node is named like 'nonesuch'" in cluster.sublet("top", "--node", "nonesuch").stderr


def test_bash_completes_commands_flags_choices_and_the_users_own_command():
    script = f"""
        source <({SUBLET} completion bash)
        function=$(complete -p sublet | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for line in 'tra' 'run --gpu-mo' 'quarantine cl' 'jobs --state ru' 'run -- mapfil'; do
            COMP_WORDS=(sublet $line); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            $function; echo "${{COMPREPLY[@]}}"
        done
    """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["trace", "--gpu-model", "clear", "running", "mapfile"], done.stderr
