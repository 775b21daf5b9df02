"""Programs that tests run as guests and as owners. Each prints `pids ...` once it is ready."""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path

from sublet import simulated


def use_gpu(gpus=None, mib=1024):
    """Hold GPU memory, on the stand-in driver if there is one, else on a simulated GPU."""
    if root := os.environ.get("STAND_IN_NVML"):
        for gpu in gpus or os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            folder = next(
                it for it in Path(root).glob("gpu*") if gpu in (it.name[3:], (it / "uuid").read_text())
            )
            descriptor = os.open(folder / f"compute/{os.getpid()}_{mib}", os.O_CREAT | os.O_WRONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    else:
        simulated.occupy(gpus, memory_bytes=mib * 2**20)


def device_names(cluster):
    """What CUDA_VISIBLE_DEVICES calls each simulated GPU. Beside a real driver, an index would name a real one."""
    return [it.uuid if os.path.exists("/dev/nvidiactl") else str(it.index) for it in cluster.client.gpus()]


def report_ready(*pids):
    os.write(1, f"pids {' '.join(map(str, (os.getpid(), *pids)))}\n".encode())


def stay():
    time.sleep(170)  # not for ever, in case a broken Sublet leaves it behind
    os._exit(0)


def escape():
    """Start a grandchild that has its own session, no parent and no environment, and ignores SIGTERM. Returns its PID."""
    reader, writer = os.pipe()
    if (middle := os.fork()) == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if descriptor > 2 and descriptor != writer and os.path.exists(f"/proc/self/fd/{descriptor}"):
                    os.set_inheritable(descriptor, True)
            os.write(writer, str(os.getpid()).encode())
            os.execve("/bin/sleep", ["sleep", "170"], {})
        os._exit(0)
    os.waitpid(middle, 0)
    return int(os.read(reader, 20))


def plain(*gpus):
    use_gpu(gpus or None)
    report_ready()
    stay()


def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    use_gpu()
    report_ready(escape())
    stay()


def with_a_worker():
    if (worker := os.fork()) == 0:
        use_gpu()
        stay()
    report_ready(worker)
    stay()


def leaves_a_child():
    use_gpu()
    report_ready(escape())


def forks_without_end():
    """Each process makes another and exits, so there is never a fixed set to kill."""
    use_gpu()
    report_ready()
    if os.fork() == 0:
        for _ in range(100_000):
            if os.fork():
                os._exit(0)
            os.setsid()
            time.sleep(0.001)
    stay()


def first_attempt_stays():
    use_gpu()
    print("attempt", os.environ["SUBLET_ATTEMPT"])
    if os.environ["SUBLET_ATTEMPT"] == "1":
        report_ready()
        stay()


def saves_on_sigterm():
    def save(*_):
        time.sleep(0.3)
        print("saved")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    plain()


def floods():
    use_gpu()
    report_ready()
    while True:
        os.write(1, b"x" * 65535 + b"\n")


def waits_for(path):
    report_ready()
    while not os.path.exists(path):
        time.sleep(0.01)
    print("done")


def stops_its_keeper(then):
    use_gpu()
    os.kill(os.getppid(), signal.SIGSTOP)
    while then == "again":
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(0.001)


def brief(seconds):
    use_gpu()
    time.sleep(float(seconds))


def dies_leaving_its_memory(gpu):
    """An owner whose forked worker keeps the GPU under the dead parent's PID."""
    use_gpu([gpu])
    if os.fork() == 0:
        sys.stdin.read()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
