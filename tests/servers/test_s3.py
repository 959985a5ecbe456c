"""Every kind of file on a real S3 server: SeaweedFS."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import xstack
from tests.helpers import RESULT_FILES, assert_same_objects
from tests.servers.running import RATES, answers, exposed, free_ports, require, running, wait_until
from xstack import stages
from xstack.candidates.table import read_table
from xstack.cube import store
from xstack.cube.chunks import ChunkFiles
from xstack.errors import RunError
from xstack.paths import files_under, locate

pytestmark = pytest.mark.servers
# SeaweedFS makes a missing bucket for an administrator, which S3 does not, so xstack runs as a plain user.
ROLES = {"admin": ["Admin"], "user": ["Read", "Write", "List"]}
ONE_TRY = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
PARTS = ("master", "volume", "filer", "s3")


def takes_writes(fs):
    """SeaweedFS refuses writes until it has made a bucket's volumes."""
    with suppress(OSError):
        return fs.pipe_file("sky/ready", bytes(2**16)) is not None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The administrator's file system. The environment holds the plain user's keys."""
    require("weed")
    s3fs = pytest.importorskip("s3fs")
    folder = tmp_path_factory.mktemp("s3")
    ports = dict(zip([f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")], free_ports(8), strict=True))
    users = [{"name": n, "credentials": [{"accessKey": n, "secretKey": n}], "actions": a} for n, a in ROLES.items()]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=500", "-volume.max=100", "-filer.localSocket=filer.sock"),
        *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=users.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        with running(command, folder / "log") as process:
            for name, value in {
                "ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
                "ACCESS_KEY_ID": "user",
                "SECRET_ACCESS_KEY": "user",
                "DEFAULT_REGION": "us-east-1",
                "EC2_METADATA_DISABLED": "true",
                "CONFIG_FILE": os.devnull,
                "SHARED_CREDENTIALS_FILE": os.devnull,
            }.items():
                patch.setenv(f"AWS_{name}", value)
            wait_until(lambda: answers(ports["s3.port"]))
            assert exposed(process) == []
            s3fs.S3FileSystem.clear_instance_cache()
            (admin := s3fs.S3FileSystem(key="admin", secret="admin")).mkdir("sky")
            wait_until(lambda: takes_writes(admin))
            yield admin
    for part in PARTS:  # It takes no option for the place of these.
        Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


@pytest.fixture
def root(server):
    return locate(f"s3://sky/{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def night(server, awkward):
    server.put(f"{awkward.frames}/", "sky/night", recursive=True)
    return "s3://sky/night"


@pytest.fixture(scope="module")
def small(server, plain):
    server.put(f"{plain.frames}/", "sky/small", recursive=True)
    return "s3://sky/small"


@pytest.fixture(scope="module")
def cube(night):
    return xstack.ingest(f"{night}/*.fits", "s3://sky/cube.zarr")


@pytest.fixture
def outage(server, monkeypatch):
    """Call this with a rule, and the requests that it picks go to a port on which nothing listens."""
    reachable, [port] = type(server)._call_s3, free_ports(1)
    dead = type(server)(endpoint_url=f"http://127.0.0.1:{port}", **ONE_TRY)

    def start(rule):
        async def call(self, method, *arguments, **request):
            return await reachable(dead if rule(method, request) else self, method, *arguments, **request)

        monkeypatch.setattr(type(server), "_call_s3", call)

    return start


def nth(count, wanted, ending):
    """Picks one request alone."""
    seen = []

    def rule(method, request):
        if match := method == wanted and ending in request.get("Key", request.get("Prefix", "")):
            seen.append(request)
        return match and len(seen) == count

    return rule


def test_everything_at_urls_gives_what_a_disk_gives(awkward, cube, root):
    np.testing.assert_array_equal(cube.image, awkward.cube.image)
    assert (cube.checksum.values == awkward.cube.checksum.values).all()
    xstack.search(cube, awkward.motion, output=root / "run", scratch=f"{root}/scratch")
    assert_same_objects(read_table(root / "run"), awkward.table, 1e-9)
    assert {name.removeprefix(f"{root.path}/run/").split("/")[0] for name in files_under(root)} == set(RESULT_FILES)
    assert len(xstack.verify(root / "run")) == len(awkward.table)


def test_worker_processes_give_the_same(awkward, night, root, tmp_path):
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        table = xstack.search(night, awkward.motion, output=root)
        assert table.meta["scheduler"] == client.scheduler.address
        assert_same_objects(read_table(root), awkward.table, 1e-6)
        xstack.search(root / "cube.zarr", awkward.motion, output=tmp_path, scratch=f"{root}/scratch")
        assert_same_objects(read_table(locate(tmp_path)), awkward.table, 1e-6)

        def cut_off(port):
            import s3fs

            call, dead = (
                s3fs.S3FileSystem._call_s3,
                s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", **ONE_TRY),
            )
            s3fs.S3FileSystem._call_s3 = lambda self, method, *arguments, **request: call(
                dead if "image/c/" in request.get("Key", "") else self, method, *arguments, **request
            )

        client.run(cut_off, *free_ports(1))
        with pytest.raises(RunError, match="cannot be reached"):
            xstack.search(root / "cube.zarr", awkward.motion)


def test_overwrite_replaces_a_cube_and_a_result(plain, small, root):
    xstack.search(small, plain.motion, differenced=True, output=root)
    with pytest.raises(xstack.InputError, match="--overwrite"):
        xstack.search(small, plain.motion, differenced=True, output=root)
    fewer = sorted(locate(small).iterdir())[:9]
    xstack.search(fewer, plain.motion, differenced=True, output=root, overwrite=True)
    assert len(read_table(root).meta["inputs"]) == len(files_under(root / "cube.zarr" / "image" / "c")) == 9


def test_a_run_that_loses_its_server_resumes(plain, small, root, outage, monkeypatch):
    refine = stages.refine
    with monkeypatch.context() as patch, pytest.raises(RunError, match="cannot be reached"):
        patch.setattr(stages, "refine", lambda *arguments: outage(lambda *_: True) or refine(*arguments))
        xstack.search(small, plain.motion, differenced=True, output=root)
    outage(lambda *_: False)
    resumed = xstack.search(small, plain.motion, differenced=True, output=root)
    assert resumed.meta["tasks_run"] == 1 and resumed.meta["tasks_reused"] >= 3
    assert_same_objects(resumed, xstack.search(plain.frames, plain.motion, differenced=True), 1e-9)


@pytest.mark.parametrize(
    "request_",
    [
        *(("head_object", "00000.fits", count) for count in (1, 2, 3, 4)),
        *(("get_object", "00000.fits", count) for count in (1, 2, 3)),
        ("list_objects_v2", "small", 2),
        ("put_object", "image/c/3", 1),
        ("copy_object", "image/c/3", 1),
        ("get_object", "cube.zarr/psf/zarr.json", 1),
    ],
    ids=str,
)
def test_one_failed_request_sets_no_exposure_aside(plain, small, root, outage, request_):
    outage(nth(request_[2], *request_[:2]))
    with pytest.raises(RunError, match="cannot be reached"):
        xstack.ingest(small, root / "cube.zarr", differenced=True)
    if not store.stored_attrs(root / "cube.zarr"):
        xstack.ingest(small, root / "cube.zarr", differenced=True)
    cube = xstack.open_cube(root / "cube.zarr")
    assert [row["usable"] for row in cube.attrs["exposures"]] == [True] * 12
    assert np.isfinite(cube.image).any(["y", "x"]).all()


def test_a_ruined_file_is_still_set_aside(server, small, root):
    server.pipe_file(f"{root.path}/cut.fits", next(locate(small).iterdir()).read_bytes()[:4000])
    assert sum(not row["usable"] for row in xstack.info([small, root], differenced=True)) == 1


def test_only_a_chunk_never_written_reads_as_no_data(cube, root, outage):
    def read(windows):
        return windows.read(np.arange(3), np.zeros((1, 3, 2), int), (100, 100))

    assert not read(ChunkFiles(root, (1, 8, 8), "float32")).any()
    for folder, cause in ((locate("s3://nonesuch/cube"), "bucket"), (root, "missing or damaged")):
        with pytest.raises(RunError, match=cause):
            read(ChunkFiles(folder, (1, 64, 64), "float32").holding([f"{folder.path}/c/0/0/0"]))
    for view in (cube, cube.isel(exposure=slice(5))):
        outage(lambda _, request: "image/c/1/" in request.get("Key", ""))
        with pytest.raises(RunError, match="cannot be reached"):
            read(store.windows_of(view, "image"))


@pytest.mark.parametrize("role", ["files", "cube", "output", "scratch"])
@pytest.mark.parametrize("fault", ["bucket", "credentials", "server"])
def test_a_fault_gets_one_message(awkward, cube, tmp_path, role, fault):
    url = "s3://nonesuch" if fault == "bucket" else "s3://sky"
    local = [awkward.folder / "cube.zarr", "-o"]
    arguments = {
        "files": [f"{url}/night", "-o", tmp_path],
        "cube": [f"{url}/cube.zarr", "-o", tmp_path],
        "output": [*local, f"{url}/run"],
        "scratch": [*local, tmp_path, "--scratch", f"{url}/scratch"],
    }[role]
    changed = {
        "credentials": {"AWS_SECRET_ACCESS_KEY": "wrong"},
        "server": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}", "AWS_MAX_ATTEMPTS": "1"},
    }.get(fault, {})
    command = [sys.executable, "-m", "xstack", "search", *arguments, *RATES]
    done = subprocess.run(command, env=os.environ | changed, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    # SeaweedFS answers a plain user's write to a missing bucket with "Access Denied".
    other = {("bucket", "cube"): "no such cube", ("bucket", "scratch"): "Access Denied"}
    assert done.returncode == 2 and url in line and other.get((fault, role), fault) in line
