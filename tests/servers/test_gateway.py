"""Dask Gateway's local backend, with the configuration from the Helm values."""

import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import xstack
from tests.helpers import assert_same_objects
from tests.servers.running import DEPLOY, exposed, free_ports, running, wait_until

pytestmark = pytest.mark.servers


def serves(gateway):
    with suppress(OSError, ValueError):  # The proxy answers "Not Found" until it has its routes.
        return gateway.list_clusters() == []


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    client = pytest.importorskip("dask_gateway")
    pytest.importorskip("dask_gateway_server")
    folder, password, (web, api) = tmp_path_factory.mktemp("gateway"), uuid.uuid4().hex, free_ports(2)
    settings = {
        "DaskGateway.backend_class": "dask_gateway_server.backends.local.UnsafeLocalBackend",
        "DaskGateway.address": f"127.0.0.1:{api}",
        "Proxy.address": f"127.0.0.1:{web}",
        "SimpleAuthenticator.password": password,
        "LocalBackend.clusters_directory": str(folder),
    }
    shipped = yaml.safe_load((DEPLOY / "helm" / "dask-gateway.yaml").read_text())["gateway"]["extraConfig"]["xstack"]
    shipped += 'c.ClusterConfig.worker_cmd += ["--host", "127.0.0.1"]\n'
    (folder / "config.py").write_text(shipped + "".join(f"c.{key} = {value!r}\n" for key, value in settings.items()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with (
        running(["dask-gateway-server", "-f", "config.py"], folder / "log", env=environment) as process,
        client.Gateway(f"http://127.0.0.1:{web}", auth=client.BasicAuth("user", password)) as connected,
    ):
        wait_until(lambda: serves(connected))
        yield connected, process


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gateway_cluster_gives_what_threads_give(awkward, gateway, tmp_path, adaptive):
    connected, process = gateway
    with (
        connected.new_cluster(environment={"AWS_DEFAULT_REGION": "nowhere"}) as cluster,
        cluster.get_client() as client,
    ):
        cluster.adapt(minimum=0, maximum=2) if adaptive else cluster.scale(2)
        table = xstack.search(awkward.frames, awkward.motion, output=tmp_path)
        assert client.submit(os.getenv, "AWS_DEFAULT_REGION").result() == "nowhere"
        assert exposed(process) == []
    assert table.meta["scheduler"].startswith("gateway://")
    assert_same_objects(table, awkward.table, 1e-6)
