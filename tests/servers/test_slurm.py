"""deploy/slurm on a one-node Slurm. Its daemons listen on every address, so they get a network of their own."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.helpers import assert_same_objects
from tests.servers.running import DEPLOY, RATES, require, running, wait_until
from xstack.candidates.table import read_table
from xstack.paths import locate

pytestmark = pytest.mark.servers
# Slurm resolves no name where 127.0.0.1 is the only address.
NETWORK = "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch up && sleep infinity"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, holder, folder):
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "env", f"SLURM_CONF={folder}/slurm.conf"]
        self.network = Path(f"/proc/{holder.pid}/ns/net").readlink()

    def ask(self, *command):
        return subprocess.run([*self.inside, *command], capture_output=True, text=True).stdout.strip()

    def launcher(self, folder, *arguments, **changes):
        """The shipped files, with jobs that fit this node."""
        config = yaml.safe_load((DEPLOY / "slurm" / "jobqueue.yaml").read_text())
        config["jobqueue"]["slurm"].update(cores=1, memory="2GB", interface="lo", **changes)
        (folder / "site.yaml").write_text(yaml.safe_dump(config))
        return [*self.inside, sys.executable, DEPLOY / "slurm" / "run.py", "--config", "site.yaml", *arguments]

    def end_jobs(self):
        """Job steps leave the daemon's family, but not its network."""
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self.network:
                    process.kill()


@pytest.fixture(scope="module")
def slurm():
    require("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
    pytest.importorskip("dask_jobqueue")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        pytest.skip("Slurm and a network namespace need root")
    with ExitStack() as scope:
        folder = Path(scope.enter_context(tempfile.TemporaryDirectory()))  # Short, as sockets' paths must be.
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        holder = scope.enter_context(running(["unshare", "--net", "--uts", "sh", "-c", NETWORK], folder / "log"))
        wait_until((folder / "up").exists)
        slurm = Slurm(holder, folder)
        assert slurm.network != Path("/proc/self/ns/net").readlink()
        scope.callback(slurm.end_jobs)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        for daemon in (
            ["munged", "-F", f"--socket={folder}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            scope.enter_context(running([*slurm.inside, *daemon], folder / "log"))
            wait_until((folder / "munge.socket").exists)
        try:
            wait_until(lambda: slurm.ask("sinfo", "-h", "-o", "%T") == "idle", 40)
        finally:
            print((folder / "log").read_text())
        yield slurm


@pytest.mark.parametrize("scaling", [[], ["--adapt"]], ids=["fixed", "adaptive"])
def test_slurm_workers_give_what_threads_give(awkward, slurm, tmp_path, scaling):
    queued = {"job-extra-directives": ["--begin=now+10"]}  # The search starts with no workers.
    command = slurm.launcher(tmp_path, "--jobs", "2", *scaling, "search", awkward.frames, *RATES, "-o", "run", **queued)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Waiting for a worker" in done.stderr and "Traceback" not in done.stderr, (
        done.stderr
    )
    table = read_table(locate(tmp_path / "run"))
    assert table.meta["scheduler"].startswith("tls://")
    assert_same_objects(table, awkward.table, 1e-6)
    assert not list(tmp_path.glob(".dask-jobqueue*"))
    wait_until(lambda: not slurm.ask("squeue", "-h"))


def test_a_job_that_slurm_refuses_gets_a_message(plain, slurm, tmp_path):
    command = slurm.launcher(tmp_path, "info", plain.frames, queue="nonesuch")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "partition" in done.stderr and "Traceback" not in done.stderr, done.stderr


def test_a_stopped_run_cancels_its_queued_jobs(plain, slurm, tmp_path):
    later = {"job-extra-directives": ["--begin=now+1hour"]}
    with running(slurm.launcher(tmp_path, "info", plain.frames, **later), tmp_path / "log") as process:
        wait_until(lambda: len(slurm.ask("squeue", "-h").splitlines()) == 4)
        wait_until(lambda: "Waiting" in (tmp_path / "log").read_text())
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert not slurm.ask("squeue", "-h")
