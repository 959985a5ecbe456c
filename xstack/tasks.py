"""Run coarse, idempotent tasks through Dask, on local threads or a cluster, and remember the finished ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import dask.system
import dask.threaded
import numpy as np
import xxhash
from dask.callbacks import Callback
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from xstack import devices
from xstack.cluster import Cluster, find_cluster
from xstack.errors import InputError, RunError
from xstack.paths import Location, files_under, write_whole
from xstack.settings import LEAST_MEMORY, Resources
from xstack.workspace import Arrays, Workspace

_USUAL_MEMORY = 1e9  # Larger tasks are no faster.
SHARE_IT = "Use a disk that every worker shares, or a URL such as s3://."
Planned = TypeVar("Planned")


class Sizes(NamedTuple):
    """What a job's tasks are cut to fit."""

    memory_bytes: int  # for one task
    threads: int
    gpus: int


def _call(function: Callable[[Any, Any], Arrays], item: Any, context: Any) -> Arrays:
    # Every result has "files", so that even one with nothing to say leaves a record.
    return {name: np.asarray(value) for name, value in {"files": [], **function(context, item)}.items()}


def require_stored(folder: Location, results: Sequence[Arrays]) -> set[str]:
    """Check that what tasks wrote is still there. Returns the other files."""
    written, stored = {name for result in results for name in result["files"].tolist()}, set(files_under(folder))
    if lost := written - stored:
        raise RunError(f"{min(lost)} was deleted during the run. Run the same command again to replace it.")
    return stored - written


@dataclass
class Runner:
    """Maps functions over tasks, and counts them."""

    resources: Resources
    cluster: Cluster | None = None
    tasks_run: int = 0
    tasks_reused: int = 0
    _title: str = ""
    _work: Workspace | None = None
    _maps: Counter[str] = field(default_factory=Counter)
    _needed: tuple[str, ...] = ()  # files that a worker must see, however late it joins

    @property
    def scheduler(self) -> str:
        return "threads" if self.cluster is None else self.cluster.address

    @cached_property
    def gpu_problems(self) -> list[str]:
        """For each worker, why it uses no GPU; empty if it uses one."""
        if self.cluster is not None:
            return [worker.gpu_problem for worker in self.cluster.workers]
        return [devices.why_no_gpu(self.resources.device)]

    @cached_property
    def sizes(self) -> Sizes:
        budget, gpus = self.resources.memory_bytes, self.gpu_problems.count("")
        if self.cluster is None:
            return Sizes(int(budget or _USUAL_MEMORY), self.resources.workers or dask.system.CPU_COUNT, gpus)
        memory = max(min(self.cluster.task_bytes(budget), budget or _USUAL_MEMORY), LEAST_MEMORY)
        return Sizes(int(memory), sum(worker.threads for worker in self.cluster.workers), gpus)

    def fit(self, make_plan: Callable[[Sizes], Planned]) -> Planned:
        """Plan for the workers at hand. A resumed job keeps its tasks, unless they no longer fit in memory."""
        sizes = self.sizes
        if self._work is not None and (saved := self._work.finished.get("sizes")):
            earlier = Sizes(*saved["values"].tolist())
            sizes = earlier if earlier.memory_bytes <= sizes.memory_bytes else sizes
        plan = make_plan(sizes)
        if self._work is not None:
            self._work.save({"sizes": {"values": np.array(sizes)}})
        return plan

    def _unseen(self, files: Sequence[Location]) -> str:
        if self.cluster is None:
            return ""
        if not (cause := self.cluster.unseen(names := tuple(map(str, files)))):
            self._needed += names
        return cause

    def require_visible(self, files: Sequence[Location]) -> None:
        if cause := self._unseen(files):
            raise InputError(f"{cause}. {SHARE_IT}")

    def unshared(self, folder: Location) -> str:
        """Why the workers cannot exchange files with this process in a new folder; empty if they can."""
        marker = folder / "shared"
        try:
            write_whole(marker, b"x")
        except RunError as error:
            return str(error).rstrip(".")
        except OSError as error:
            return f"{folder.parent} cannot be written ({error.strerror or error})"
        if cause := self._unseen([marker]):
            marker.unlink()
            with suppress(OSError):
                folder.rmdir(recursive=False)
        return cause

    @contextmanager
    def recording(self, work: Workspace | None) -> Iterator[None]:
        """Within this, each task's result is saved in `work`, and is not computed again."""
        outer, self._work, self._maps = (self._work, self._maps, self._needed), work, Counter()
        try:
            yield
        finally:
            self._work, self._maps, self._needed = outer

    @contextmanager
    def titled(self, title: str) -> Iterator[None]:
        """Within this, progress bars say which of several searches they belong to."""
        self._title = f"{title}: "
        try:
            yield
        finally:
            self._title = ""

    def map(
        self,
        label: str,
        function: Callable[[Any, Any], Arrays],
        context: Any,
        items: Sequence[Any],
        writes: Location | None = None,
    ) -> list[Arrays]:
        """Return `function(context, item)` for each item, which its `repr` names.

        Tasks that write under a folder list their "files", and are repeated if any is gone.
        """
        self._maps[label] += 1
        texts = (f"{label} {self._maps[label]} {item!r}" for item in items)
        names = [xxhash.xxh3_128_hexdigest(text.encode(errors="surrogateescape")) for text in texts]
        results = self._finished(names, writes)
        wanted = [index for index in range(len(items)) if index not in results]
        self.tasks_reused += len(results)
        self.tasks_run += len(wanted)
        console = Console(stderr=True)
        shown = self.resources.progress and (console.is_terminal or console.is_jupyter)
        with Progress(console=console, transient=True, disable=not shown) as progress:
            bar = progress.add_task(self._title + label, total=len(items), completed=len(results))

            def record(batch: dict[int, Arrays]) -> None:
                results.update({wanted[index]: result for index, result in batch.items()})
                if self._work is not None and batch:
                    self._work.save({names[wanted[index]]: result for index, result in batch.items()})
                progress.advance(bar, len(batch))

            calls = [partial(_call, function, items[index]) for index in wanted]
            if calls and self.cluster is not None:
                self.cluster.run(calls, context, record, self._needed)
            elif calls:
                self._in_threads(calls, context, record)
        return [results[index] for index in range(len(items))]

    def _finished(self, names: list[str], writes: Location | None) -> dict[int, Arrays]:
        if self._work is None:
            return {}
        self._work.require_owner()
        found = {index: self._work.finished[name] for index, name in enumerate(names) if name in self._work.finished}
        stored = set(files_under(writes) if found and writes is not None else ())
        return {index: result for index, result in found.items() if stored.issuperset(result["files"].tolist())}

    def _in_threads(self, calls: Sequence[Callable], context: Any, record: Callable[[dict[int, Arrays]], None]) -> None:
        graph = {("task", index): (partial(call, context),) for index, call in enumerate(calls)}
        hooks = Callback(posttask=lambda key, result, *_: record({key[1]: result}))._callback
        # A pool of its own, so that no task outlives a failure and writes into a folder that is being deleted.
        with ThreadPoolExecutor(self.sizes.threads) as pool:
            dask.threaded.get(graph, list(graph), pool=pool, callbacks=[hooks])


@contextmanager
def open_runner(resources: Resources) -> Iterator[Runner]:
    with ExitStack() as scope:
        scope.enter_context(threadpool_limits(1))  # BLAS threads would multiply with Dask's.
        runner = Runner(resources, find_cluster(resources, scope))
        if resources.device == "cuda" and all(runner.gpu_problems):
            where = "here" if runner.cluster is None else "on any worker"
            raise InputError(f"--device cuda finds no usable GPU {where}: {runner.gpu_problems[0]}")
        yield runner
