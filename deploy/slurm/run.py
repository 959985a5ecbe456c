"""Run one xstack command on workers that Slurm starts, and cancel them when it ends."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

import dask.config
import yaml
from dask_jobqueue import SLURMCluster
from distributed import Client

from xstack.cli.main import main as xstack


def _refusal(script: str) -> str:
    """Why Slurm would not take a job. dask-jobqueue only logs that, and the run would wait for ever."""
    try:
        trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    except FileNotFoundError:
        return "there is no sbatch on the PATH"
    return " ".join(trial.stderr.split()) if trial.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("jobqueue.yaml"), help="one job")
    parser.add_argument("--jobs", type=int, default=4, help="how many to submit (default 4)")
    parser.add_argument("--adapt", action="store_true", help="submit up to --jobs, only while there are tasks")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what would follow `xstack`")
    options = parser.parse_args()
    if options.jobs < 1 or not options.command:
        parser.error("give at least one job, and a command such as `search night/ --rate 1:5 -o run`.")
    try:
        dask.config.update(dask.config.config, yaml.safe_load(options.config.read_text()) or {})
    except (OSError, yaml.YAMLError) as error:
        parser.error(f"--config cannot be read: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are cancelled then too.
    with (
        SLURMCluster(
            security=True,  # Without TLS, anyone on the site's network could run code as you.
            shared_temp_directory=str(Path.cwd()),  # for the keys, which only you can read
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            worker_extra_args=[
                *dask.config.get("jobqueue.slurm.worker-extra-args"),
                "--no-dashboard",
                "--dashboard-address=127.0.0.1:0",
            ],
        ) as cluster,
        Client(cluster),
    ):
        if cause := _refusal(cluster.job_script()):
            parser.error(f"Slurm refuses the job in {options.config}: {cause}")
        if options.adapt:
            cluster.adapt(maximum_jobs=options.jobs, wait_count=60)  # A job outlasts the pauses between stages.
        else:
            cluster.scale(jobs=options.jobs)
        return xstack(options.command)


if __name__ == "__main__":
    sys.exit(main())
