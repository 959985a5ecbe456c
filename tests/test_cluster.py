"""Real Dask schedulers and worker processes on loopback, and data at URLs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker

import xstack
from tests import host_cuda
from tests.helpers import RESULT_FILES, assert_same_objects
from xstack.candidates.table import read_table
from xstack.cli.main import main
from xstack.errors import RunError
from xstack.paths import files_under, locate
from xstack.settings import Resources
from xstack.tasks import open_runner

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1.5GB", **LOOPBACK) as local:
        yield local


@pytest.fixture
def own_client():
    """For a test that changes its workers."""
    with Client(n_workers=2, threads_per_worker=1, **LOOPBACK) as active:
        yield active


@pytest.fixture
def client(cluster):
    with Client(cluster) as active:
        active.wait_for_workers(2)
        yield active


def test_an_active_client_gives_what_threads_give(awkward, client):
    table = xstack.search(awkward.frames, awkward.motion)
    assert table.meta["scheduler"] == client.scheduler.address
    assert_same_objects(table, awkward.table, 1e-6)


def test_a_separate_scheduler_gives_what_threads_give(awkward, tmp_path):
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    with ExitStack() as scope:
        for command in (["scheduler", "--port", "0"], ["worker", "--nthreads", "2", "--no-nanny"]):
            scope.callback(scope.enter_context(subprocess.Popen([*dask, *command, *common])).terminate)
        Client(scheduler_file=file, set_as_default=False).close()
        address = json.loads(file.read_text())["address"]
        options = ["--rate", "3:15", "--rate-unit", "pix/h", "--scheduler", address, "-o", str(tmp_path)]
        assert main(["search", str(awkward.frames), *options]) == 0
    table = read_table(locate(tmp_path))
    assert table.meta["scheduler"] == address
    assert_same_objects(table, awkward.table, 1e-6)


@pytest.mark.parametrize(("budget", "expected"), [(None, 625e6), ("100MB", 100e6), ("8GB", 625e6)])
def test_tasks_are_sized_to_the_workers(client, budget, expected):
    with open_runner(Resources(memory=budget)) as runner:
        assert runner.sizes == (expected, 2, 0)


def die_once(folder, item):
    (folder / f"{item}-{os.getpid()}").touch()
    if item == 25 and len(list(folder.glob("25-*"))) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"item": item, "worker": get_worker().address}


def test_a_dead_worker_costs_only_the_tasks_it_held(client, tmp_path):
    with open_runner(Resources()) as runner:
        results = runner.map("Dying", die_once, tmp_path, range(50))
    assert [int(result["item"]) for result in results] == list(range(50))
    assert 51 <= len(list(tmp_path.iterdir())) <= 60  # Instant tasks can finish faster than they are fetched.


def test_a_search_outlives_a_killed_worker(awkward, own_client, tmp_path):
    def arm():
        from xstack import stages

        def fatal(*_):
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        stages.follow = fatal

    own_client.run(arm)
    assert_same_objects(xstack.search(awkward.cube, awkward.motion), awkward.table, 1e-6)
    assert (tmp_path / "killed").exists()


def test_a_tasks_error_comes_back_as_it_is(client):
    def refuse(_, item):
        raise xstack.InputError(f"item {item} is bad")

    with open_runner(Resources()) as runner, pytest.raises(xstack.InputError, match="is bad"):
        runner.map("Refusing", refuse, None, range(9))


def test_cpu_and_gpu_workers_share_a_search(awkward, own_client):
    with pytest.raises(xstack.InputError, match="no usable GPU on any worker"):
        xstack.search(awkward.cube, awkward.motion, device="cuda")
    with host_cuda.installed():  # This skips the test where there is no compiler.
        one = list(own_client.nthreads())[:1]
    own_client.run(host_cuda.install, workers=one)
    table = xstack.search(awkward.cube, awkward.motion, device="cuda", memory="16MB")
    [launched] = own_client.run(lambda: sys.modules["cupy"].launched, workers=one).values()
    assert table.meta["gpus"] == 1 and {"correlate", "test_tracks"} <= launched
    assert_same_objects(table, awkward.table)


def test_workers_that_cannot_read_the_input_say_so_at_once(plain, client, tmp_path):
    (hidden := locate(f"memory://{tmp_path.name}")).fs.put(f"{plain.frames}/", hidden.path, recursive=True)
    with pytest.raises(xstack.InputError, match=r"worker at .* cannot read memory:.*\.fits"):
        xstack.search(hidden, plain.motion, differenced=True)
    with pytest.raises(xstack.InputError, match="cannot write the cube"):
        xstack.ingest(plain.frames, hidden / "cube.zarr", differenced=True)
    with pytest.raises(xstack.InputError, match="--scratch"):
        xstack.search(plain.frames, plain.motion, differenced=True, scratch=hidden)
    assert len(files_under(hidden)) == 12


def test_workers_need_not_see_the_output(plain, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cube = xstack.ingest(plain.frames, "data/cube.zarr", differenced=True)
    for name, source in (("cube", cube), ("files", plain.frames)):
        hidden = locate(f"memory://{tmp_path.name}/{name}")
        assert xstack.search(source, plain.motion, differenced=True, output=hidden)["accepted"].sum() == 1
        assert sorted(path.name for path in hidden.iterdir()) == RESULT_FILES and len(xstack.verify(hidden)) == 1
    assert [path.name for path in (*tmp_path.iterdir(), *Path("data").iterdir())] == ["data", "cube.zarr"]


def test_a_worker_that_joins_late_is_checked_too(client, tmp_path):
    with open_runner(Resources()) as runner:
        assert runner.unshared(locate(tmp_path)) == ""
        (tmp_path / "shared").unlink()
        with pytest.raises(RunError, match="cannot read"):
            runner.map("Nothing", lambda *_: {}, None, [0])


def test_a_worker_with_another_version_is_refused(plain, client):
    client.run(lambda: setattr(__import__("xstack"), "__version__", "0.0.1"))
    with pytest.raises(xstack.InputError, match=r"has xstack 0\.0\.1"):
        xstack.info(plain.frames)
    client.run(lambda version: setattr(__import__("xstack"), "__version__", version), xstack.__version__)


def test_files_cubes_and_results_may_be_urls(awkward, tmp_path):
    (root := locate(f"memory://{tmp_path.name}")).fs.put(f"{awkward.frames}/", f"{root.path}/night", recursive=True)
    cube = xstack.ingest(f"{root}/night/*.fits", f"{root}/cube")
    np.testing.assert_array_equal(cube.image[3], awkward.cube.image[3])
    assert (cube.checksum.values == awkward.cube.checksum.values).all()
    assert main(["search", f"{root}/cube", "--rate", "3:15", "--rate-unit", "pix/h", "-o", f"{root}/run"]) == 0
    assert_same_objects(read_table(root / "run"), awkward.table, 1e-9)
    assert sorted(path.name for path in (root / "run").iterdir()) == RESULT_FILES
    with pytest.raises(xstack.InputError, match="--overwrite"):
        xstack.ingest(f"{root}/night", f"{root}/cube")
    with pytest.raises(xstack.InputError, match="left alone"):
        xstack.ingest(f"{root}/night", f"{root}/night", overwrite=True)
    assert xstack.ingest(sorted((root / "night").iterdir())[:9], f"{root}/cube", overwrite=True).sizes["exposure"] == 9
    assert len(files_under(root / "cube" / "image" / "c")) == 9


@pytest.mark.parametrize(
    ("url", "message"), [("nonesuch://cube.zarr", "cannot be opened"), ("memory://me:secret@host/c", "password")]
)
def test_a_bad_url_gets_one_message(url, message):
    with pytest.raises(xstack.InputError, match=message) as caught:
        xstack.open_cube(url)
    assert "secret" not in str(caught.value)
