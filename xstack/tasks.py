"""Run coarse, idempotent tasks through Dask, on local threads or a cluster, and remember the finished ones."""

import json
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.system
import dask.threaded
import numpy as np
import xxhash
from dask.callbacks import Callback
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from xstack.errors import InputError
from xstack.settings import Resources

Arrays = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a name to write to, which becomes `path` only once it is whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def workspace(folder: Path, signature: Mapping[str, Any], *, overwrite: bool) -> Iterator[Path]:
    """A folder for unfinished work, which outlives an interruption and admits only the same job again."""
    record, wanted = folder / "job.json", json.loads(json.dumps(signature))
    if record.exists() and (found := json.loads(record.read_text())) != wanted:
        if not overwrite:
            changed = ", ".join(key for key in wanted if found.get(key) != wanted[key])
            raise InputError(
                f"{folder} holds an interrupted run with other settings ({changed}). "
                "Repeat those settings to resume it, or start afresh with --overwrite."
            )
        shutil.rmtree(folder)
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} is in the way, and xstack did not make it. Choose another output.")
        with replacing(record) as draft:
            draft.write_text(json.dumps(wanted))
    try:
        yield folder
    except InputError:
        _discard(folder)  # Nothing to resume: the corrected command will differ.
        raise
    _discard(folder)


def _discard(folder: Path) -> None:
    # Renamed first, so that an interruption cannot leave task records whose data are gone.
    shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}")))


def _run_and_record(function: Callable[..., Arrays], item: Any, record: Path | None, context: Any) -> Arrays:
    result = {name: np.asarray(value) for name, value in function(context, item).items()}
    if record is not None:
        with replacing(record) as draft:
            np.savez(draft, **result)  # type: ignore[arg-type]
    return result


@dataclass
class Runner:
    """Maps functions over tasks, and counts them."""

    resources: Resources
    client: Any = None
    tasks_run: int = 0
    tasks_reused: int = 0

    @property
    def workers(self) -> int:
        if self.client is not None:
            return max(1, sum(self.client.nthreads().values()))
        return self.resources.workers or dask.system.CPU_COUNT

    @property
    def scheduler(self) -> str:
        return "threads" if self.client is None else self.client.scheduler.address

    def map(
        self,
        label: str,
        function: Callable[[Any, Any], Arrays],
        context: Any,
        items: Sequence[Any],
        ledger: Path | None = None,
    ) -> list[Arrays]:
        """Return `function(context, item)` for each item.

        With a `ledger` folder each result is saved under its item's `repr`, and is not computed again.
        """
        results: dict[int, Arrays] = {}
        calls = {}
        for index, item in enumerate(items):
            name = xxhash.xxh3_128_hexdigest(f"{label} {item!r}".encode(errors="surrogateescape"))
            record = None if ledger is None else ledger / f"{name}.npz"
            if record is not None and record.exists():
                with np.load(record) as saved:
                    results[index] = dict(saved)
            else:
                calls[index] = partial(_run_and_record, function, item, record)
        self.tasks_reused += len(results)
        self.tasks_run += len(calls)
        console = Console(stderr=True)
        shown = self.resources.progress and (console.is_terminal or console.is_jupyter)
        with Progress(console=console, transient=True, disable=not shown) as progress:
            bar = progress.add_task(label, total=len(items), completed=len(results))
            computed = self._compute(list(calls.values()), context, partial(progress.advance, bar))
        results.update(zip(calls, computed, strict=True))
        return [results[index] for index in range(len(items))]

    def _compute(self, calls: Sequence[Callable[..., Arrays]], context: Any, tick: Callable[[], None]) -> Any:
        if not calls:
            return []
        if self.client is None:
            graph = {("task", index): (partial(call, context),) for index, call in enumerate(calls)}
            hooks = Callback(posttask=lambda *_: tick())._callback
            return dask.threaded.get(graph, list(graph), num_workers=self.workers, callbacks=[hooks])
        from distributed import as_completed

        [shared] = self.client.scatter([context], hash=False)
        futures = [self.client.submit(call, shared, pure=False) for call in calls]
        for future in as_completed(futures):
            future.result()
            tick()
        return self.client.gather(futures)


@contextmanager
def open_runner(resources: Resources) -> Iterator[Runner]:
    """Use the named scheduler, else the active Dask client, else local threads."""
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))  # BLAS threads would multiply with Dask's.
        client = None
        if resources.scheduler is not None:
            from distributed import Client

            try:
                client = stack.enter_context(Client(resources.scheduler, set_as_default=False, timeout=10))
            except (OSError, ValueError) as error:
                raise InputError(f"No Dask scheduler answers at {resources.scheduler}: {error}") from error
        elif "distributed" in sys.modules:  # No client can exist otherwise, and the import is slow.
            from distributed.client import _get_global_client

            client = _get_global_client()
        yield Runner(resources, client)
