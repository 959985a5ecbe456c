"""A Dask cluster: what its workers have and see, and running tasks there."""

import logging
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import cloudpickle
import dask.system

from xstack import devices
from xstack.errors import InputError, RunError
from xstack.paths import locate
from xstack.settings import Resources
from xstack.version import __version__

log = logging.getLogger("xstack")
# A worker pauses at 80% of its limit, and holds this much before any task: the libraries and compiled kernels.
_USABLE_SHARE, _RESIDENT_BYTES = 0.75, 500e6


class Worker(NamedTuple):
    threads: int
    limit_bytes: float
    gpu_problem: str  # empty if it has a usable GPU


def _describe(device: str, dask_worker: Any) -> Worker:
    problem = devices.why_no_gpu(device)
    return Worker(dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or float("inf"), problem)


def _unseen(paths: Sequence[str]) -> str:
    """Why this process cannot read one of `paths`; empty if it can read all."""
    for path in paths:
        try:
            with locate(path).open("rb"):
                pass
        except Exception as error:  # Each store's library has its own errors for missing credentials.
            return f"{path} ({'no such file' if isinstance(error, FileNotFoundError) else error})"
    return ""


@cache
def _require_fit(run: str, version: str, paths: tuple[str, ...]) -> None:
    """Check, once a run, a worker that may have joined since the others were checked."""
    if version != __version__:
        raise RunError(f"A worker has xstack {__version__}, and this process {version}. Install the same on both.")
    if cause := _unseen(paths):
        raise RunError(f"A worker cannot read {cause}. Every worker must see the input and the scratch folder.")


def _run(call: Callable[[Any], Any], shared: Any) -> Any:
    check, context = pickle.loads(shared) if isinstance(shared, bytes) else shared
    check()
    return call(context)


class Cluster:
    def __init__(self, client: Any, resources: Resources) -> None:
        self.client, self.address, self._id = client, str(client.scheduler.address), uuid.uuid4().hex
        self.workers: list[Worker] = []
        while not self.workers:  # An adaptive cluster may retire its only worker before that has answered.
            if not client.nthreads():
                log.warning("Waiting for a worker to join %s", self.address)
                client.submit(int, pure=False).result()  # It starts a worker only for a task.
            self._require_version()
            self.workers = list(self._ask(_describe, resources.device).values())

    def _ask(self, function: Callable, *arguments: Any, allowed: Any = ()) -> dict[str, Any]:
        """Each worker's answer, or its `allowed` error. Workers come and go, so one that has gone is passed over."""
        answers = self.client.run(function, *arguments, on_error="return")
        answers = {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, allowed):
                raise answer
        return answers

    def _require_version(self) -> None:
        # A lambda travels as code, so it runs on a worker that lacks xstack.
        versions = self._ask(lambda: getattr(__import__("xstack"), "__version__", None), allowed=Exception)
        for address, version in versions.items():
            if version != __version__:
                found = f"xstack {version}" if isinstance(version, str) else f"no xstack ({version})"
                raise InputError(f"The worker at {address} has {found}. Install xstack {__version__} on every worker.")

    def task_bytes(self, budget: float | None) -> float:
        """The memory that every thread can give a task, if each worker keeps to its limit and to `budget`."""
        return min(
            min(_USABLE_SHARE * worker.limit_bytes - _RESIDENT_BYTES, budget or float("inf")) / worker.threads
            for worker in self.workers
        )

    def unseen(self, files: Sequence[str]) -> str:
        """Why some worker cannot read one of these files; empty if all can."""
        causes = self._ask(_unseen, files)
        return next((f"The worker at {address} cannot read {cause}" for address, cause in causes.items() if cause), "")

    def run(self, calls: Sequence[Callable], context: Any, record: Callable[[dict], None], needed: tuple) -> None:
        """Run each call on `context`, handing results to `record` by index as they finish."""
        from distributed import KilledWorker, as_completed
        from distributed.comm import CommClosedError

        check = partial(_require_fit, self._id, __version__, needed)
        shared: Any = cloudpickle.dumps((check, context))
        # Dask would send a few tasks all to the one worker that held their context, so those carry it. As a
        # task's result, rather than scattered data, it survives that worker's death.
        if len(calls) > 2 * sum(worker.threads for worker in self.workers):
            shared = self.client.submit(pickle.loads, shared, pure=False)
        futures = self.client.map(_run, calls, [shared] * len(calls), pure=False, key="xstack")
        waiting = {future: index for index, future in enumerate(futures)}
        del futures
        try:
            for batch in as_completed(waiting, loop=self.client.loop).batches():
                done = [future for future in batch if future.status not in ("error", "cancelled")]
                if done:
                    record(dict(zip(map(waiting.pop, done), self.client.gather(done), strict=True)))
                for future in batch:
                    future.result() if future in waiting else future.release()
        except KilledWorker as error:
            raise RunError(
                "One task killed every worker that tried it, most likely for want of memory. Lower --memory, or "
                "give the workers more, and run the same command again."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise RunError("The Dask cluster stopped. Start another, and run the same command again.") from error
        finally:
            if waiting and self.client.status == "running":
                with suppress(OSError):
                    self.client.cancel(list(waiting))


def _connect(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error


def _local_gpus(scope: ExitStack, resources: Resources, count: int) -> Any:
    """One worker for each GPU. They share the cores, which ingest and refinement need."""
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    threads = max(2, (resources.workers or dask.system.CPU_COUNT) // count)
    cluster = LocalCUDACluster(threads_per_worker=threads, host="127.0.0.1", dashboard_address=None)
    return Client(scope.enter_context(cluster), set_as_default=False)


def find_cluster(resources: Resources, scope: ExitStack) -> Cluster | None:
    """The named scheduler, else the active Dask client, else a new cluster if there are several GPUs."""
    client = None
    if resources.scheduler is not None:
        client = scope.enter_context(_connect(resources.scheduler))
    elif "distributed" in sys.modules:  # No client can exist otherwise, and the import is slow.
        with suppress(ValueError):
            client = sys.modules["distributed"].Client.current()
    if client is None and resources.device != "cpu" and (count := devices.gpu_count()) > 1:
        if find_spec("dask_cuda"):
            client = scope.enter_context(_local_gpus(scope, resources, count))
        else:
            log.warning("Using one of the %d GPUs. To use all, install xstack with its cuda extra.", count)
    return None if client is None else Cluster(client, resources)
