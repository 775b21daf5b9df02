"""What a command takes of its standard input, in real shells and pipes. No cluster is needed to see that."""

import os
import pty
import shlex
import signal
import socket
import subprocess
import sys

import pytest

# As `sublet run` does, it takes the input inside an event loop that handles SIGTERM.
TAKE = """
import asyncio, signal, sys
from sublet.errors import SubletError
from sublet_cli import piped_input

async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
    piped_input._SAY_SO_SECONDS = 0.3
    taken = piped_input.take()
    print(f"{len(taken.split())} words" if isinstance(taken, bytes) else taken and taken.name)

try:
    asyncio.run(main())
except SubletError as error:
    sys.exit(str(error))
"""
COMMAND = [sys.executable, "-c", TAKE, "run", "--", "wc"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def in_bash(script, folder, **options):
    (folder / "list").write_text("a\nb\n")
    script = script.replace("TAKE", shlex.join(COMMAND)) + "\nexit"
    (folder / "script.sh").write_text(script)
    done = subprocess.run(["bash", "script.sh"], cwd=folder, timeout=90, **PIPES, **options)
    return done.stdout.splitlines(), done.stderr


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("seq 100 | TAKE", ["100 words"]),
        ("TAKE < list", ["2 words"]),
        ("TAKE <&-", ["None"]),
        ("while read x; do echo $x; TAKE; done < list", ["a", "1 words", "b", "None"]),
        # The process substitution has ended before the loop begins, so that its pipe is known to be closed.
        ("exec < <(cat list); wait $!; while read x; do echo $x; TAKE; done", ["a", "1 words", "b", "None"]),
    ],
)
def test_input_is_taken_and_a_loop_keeps_its_own(tmp_path, script, printed):
    assert in_bash(script, tmp_path, stdin=subprocess.DEVNULL) == (printed, "")


def test_a_pipeline_is_waited_for_even_through_a_wrapper(tmp_path):
    # The second word is written only once the command has said that it waits.
    script = "mkfifo said; { echo one; head -n 1 said >&2; echo two; } | timeout 80 TAKE 2> said"
    printed, said = in_bash(script, tmp_path, stdin=subprocess.DEVNULL)
    assert (printed, "waiting for the end of standard input" in said) == (["2 words"], True)


def test_endless_input_is_refused_and_a_loop_over_a_long_list_is_not(tmp_path):
    script = "yes | TAKE; seq 100000 > long; { read x; TAKE; wc -l; } < long"
    printed, said = in_bash(script, tmp_path, stdin=subprocess.DEVNULL)
    assert printed == ["UNSENT", "99999"]
    refusal, note = said.splitlines()
    assert (
        "over 64 KiB, which is the most" in refusal,
        "over 64 KiB, so the job cannot read it" in note,
    ) == (True, True)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_scripts_input_that_stays_open_as_under_ssh_is_neither_waited_for_nor_taken(tmp_path, kind):
    theirs, ours = os.pipe() if kind == "pipe" else (it.detach() for it in socket.socketpair())
    with open(theirs) as stdin, open(ours, "wb", buffering=0) as held_open:
        held_open.write(b"for the script\n")
        printed, said = in_bash("TAKE; read x; echo $x", tmp_path, stdin=stdin)
    assert (printed, "has not ended" in said) == (["UNSENT", "for the script"], True)


def test_a_socket_that_has_ended_is_copied(tmp_path):
    theirs, ours = socket.socketpair()
    with theirs, ours:
        ours.sendall(b"a b c\n")
        ours.shutdown(socket.SHUT_WR)
        assert in_bash("TAKE; cat", tmp_path, stdin=theirs) == (["3 words", "a b c"], "")


def test_a_parent_that_holds_the_pipe_and_writes_nothing_is_not_waited_for():
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, **PIPES) as child:
        assert (child.stdout.read(), child.stderr.read()) == ("UNSENT\n", "")


def test_a_terminal_is_left_alone():
    with open((ends := pty.openpty())[0], "wb", buffering=0) as keyboard, open(ends[1]) as terminal:
        keyboard.write(b"typed ahead\n")
        assert subprocess.run(COMMAND, stdin=terminal, timeout=90, **PIPES).stdout == "None\n"
        assert terminal.readline() == "typed ahead\n"


def test_sigterm_ends_the_wait():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as source,
        subprocess.Popen(COMMAND, stdin=source.stdout, **PIPES) as child,
    ):
        source.stdout.close()
        assert "waiting for the end" in child.stderr.readline()
        child.terminate()
        assert child.wait(60) == -signal.SIGTERM
