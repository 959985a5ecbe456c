"""deploy/local_gpus.py, with CPU workers standing in for dask-cuda's."""

import subprocess
import sys
from threading import Timer

import pytest
from distributed import Client

import xstack
from tests.helpers import assert_same_objects
from tests.servers.running import DEPLOY, exposed, kill, running, wait_until
from xstack import devices
from xstack.errors import RunError
from xstack.settings import Resources
from xstack.tasks import open_runner

pytestmark = pytest.mark.servers
STAND_IN = """
import functools, runpy, sys, types, distributed, xstack.devices
xstack.devices.gpu_count = lambda: 2
sys.modules["dask_cuda"] = types.ModuleType("dask_cuda")
sys.modules["dask_cuda"].LocalCUDACluster = functools.partial(distributed.LocalCluster, n_workers=2)
runpy.run_path(sys.argv.pop(1))["main"]()
"""


@pytest.fixture
def launched(tmp_path):
    command = [sys.executable, "-c", STAND_IN, DEPLOY / "local_gpus.py", "--port", "0", "--memory", "3GB"]
    with running(command, log := tmp_path / "log") as process:
        wait_until(lambda: "--scheduler" in log.read_text())
        yield process, next(line for line in log.read_text().splitlines() if line.startswith("tcp://"))


def test_the_launcher_serves_searches_until_it_is_stopped(awkward, launched):
    process, address = launched
    with Client(address, set_as_default=False) as client:
        assert min(client.nthreads().values()) >= 2
    assert_same_objects(xstack.search(awkward.cube, awkward.motion, scheduler=address), awkward.table, 1e-6)
    assert exposed(process) == []
    process.terminate()
    assert process.wait(60) == 0


def test_a_cluster_that_dies_gets_one_message(launched):
    process, address = launched
    with pytest.raises(RunError, match="cluster stopped"), open_runner(Resources(scheduler=address)) as runner:
        Timer(2, kill, [process]).start()
        runner.map("Sleeping", lambda *_: __import__("time").sleep(60), None, range(9))


def test_the_launcher_says_when_there_is_no_gpu():
    if devices.gpu_count():
        pytest.skip("there is a GPU")
    done = subprocess.run([sys.executable, DEPLOY / "local_gpus.py"], capture_output=True, text=True)
    assert done.returncode == 2 and "no usable GPU" in done.stderr
