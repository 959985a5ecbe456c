"""Start and stop real servers."""

import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
RATES = ["--rate", "3:15", "--rate-unit", "pix/h"]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"not on the PATH: {', '.join(missing)}")


def free_ports(count):
    with ExitStack() as scope:
        return [scope.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(ready, seconds=90):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def family(process):
    return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]


def exposed(process):
    """The commands, of a process and its children, that listen beyond loopback."""
    links = [(one, link) for one in family(process) for link in one.net_connections() if link.status == "LISTEN"]
    return [(one.cmdline(), link.laddr) for one, link in links if link.laddr.ip != "127.0.0.1"]


def kill(process):
    members = family(process) if process.poll() is None else []
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextmanager
def running(command, log, **options):
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent, **options)
    try:
        yield process
    finally:
        kill(process)
