"""Run a recipe: every field, whatever becomes of the others, then the merged table and the status table."""

import logging
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import astropy.units as u
import numpy as np
import xarray as xr
from astropy.table import QTable
from astropy.utils.exceptions import AstropyWarning

from xstack.candidates.table import RESULT_FORMAT, as_ecsv, described, write_table
from xstack.cluster import Cluster
from xstack.errors import InputError, RunError
from xstack.jobs import versions
from xstack.paths import Name, write_whole
from xstack.recipes.field import STATUS, claim, search_field
from xstack.recipes.grids import claim_grid, measure_field, write_sum
from xstack.recipes.keys import respelt
from xstack.recipes.merge import merge
from xstack.recipes.recipe import Field, Recipe, read_recipe
from xstack.settings import Resources, split_options
from xstack.tasks import Runner, open_runner
from xstack.workspace import Workspace, workspace

log = logging.getLogger("xstack.recipes")
_MOST_AT_ONCE = 8  # Planning and peeling run on the client, which more threads would not speed up.
STATUS_COLUMNS = {
    "field": (None, "the field's name"),
    "state": (None, "done, reused from an earlier run, or failed"),
    "exposures": (None, "exposures searched"),
    "accepted": (None, "accepted tracks in the field's own table"),
    "flagged": (None, "flagged tracks in the field's own table"),
    "duplicates": (None, "tracks for which another field's row stands in the merged table"),
    "threshold": (None, "the S/N above which tracks are accepted; NaN if the field failed"),
    "seconds": (u.s, "time that this run spent on the field"),
    "cause": (None, "why the field failed"),
}


@dataclass(frozen=True)
class _Outcome:
    state: str
    table: QTable | None
    grid: xr.Dataset | None
    seconds: float
    cause: str
    tasks_run: int
    tasks_reused: int


class _Stoppable(Cluster):
    """Ctrl-C reaches only the main thread, which tells the others through `stop`."""

    def __init__(self, client: Any, resources: Resources, stop: threading.Event) -> None:
        super().__init__(client, resources)
        self._stop = stop

    def run(self, calls: Sequence[Callable], context: Any, record: Callable[[dict], None], needed: tuple) -> None:
        def record_or_stop(batch: dict) -> None:
            record(batch)
            if self._stop.is_set():
                raise KeyboardInterrupt

        super().run(calls, context, record_or_stop, needed)


def _cause(error: Exception) -> str:
    text = respelt(str(error)) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))


def _run_fields(recipe: Recipe, shared: Runner, work: Workspace, *, overwrite: bool) -> list[_Outcome]:
    at_once = min(len(shared.cluster.workers), len(recipe.fields), _MOST_AT_ONCE) if shared.cluster else 1
    resources, stop = replace(shared.resources, progress=shared.resources.progress and at_once <= 1), threading.Event()

    def attempt(field: Field) -> _Outcome:
        work.require_owner()
        runner, start = Runner(resources), time.monotonic()
        try:
            if shared.cluster:  # Its workers are listed anew, as they come and go during a long run.
                runner.cluster = _Stoppable(shared.cluster.client, resources, stop)
            table, reused = search_field(field, recipe, runner, overwrite=overwrite)
            grid, grid_reused = measure_field(field, recipe, runner, overwrite=overwrite)
            reused &= grid_reused
        except Exception as error:
            table, grid, state, cause = None, None, "failed", _cause(error)
            log.warning("%s: failed. %s", field.name, cause, exc_info=not isinstance(error, InputError | OSError))
        else:
            state, cause = "reused" if reused else "done", ""
            if shared.resources.progress and not reused:
                log.info("%s: done", field.name)
        return _Outcome(state, table, grid, time.monotonic() - start, cause, runner.tasks_run, runner.tasks_reused)

    if at_once <= 1:
        return list(map(attempt, recipe.fields))
    # Ingest sets and restores the warning filters, which threads would do out of order.
    with warnings.catch_warnings(action="ignore", category=AstropyWarning), ThreadPoolExecutor(at_once) as pool:
        try:
            return list(pool.map(attempt, recipe.fields))
        finally:
            stop.set()


def _status(outcome: _Outcome, rows_kept: int) -> dict[str, Any]:
    meta, accepted = ({}, np.empty(0)) if outcome.table is None else (outcome.table.meta, outcome.table["accepted"])
    return {
        "state": outcome.state,
        "exposures": len(meta.get("inputs", ())),
        "accepted": int(accepted.sum()),
        "flagged": len(accepted) - int(accepted.sum()),
        "duplicates": len(accepted) - rows_kept,
        "threshold": float(meta.get("threshold", np.nan)),
        "seconds": round(outcome.seconds, 2),
        "cause": outcome.cause,
        "settings": meta.get("settings"),
    }


def _merged(recipe: Recipe, outcomes: dict[str, _Outcome], scheduler: str) -> QTable:
    table = merge({name: outcome.table for name, outcome in outcomes.items() if outcome.table is not None})
    failed = {name: outcome.cause for name, outcome in outcomes.items() if outcome.table is None}
    kept = Counter(table["field"].tolist())
    table.meta.update(
        complete=not failed,
        failed=failed,
        format=RESULT_FORMAT,
        recipe=recipe.name,
        output=str(recipe.output),
        fields={name: _status(outcome, kept[name]) for name, outcome in outcomes.items()},
        versions=versions(),
        tasks_run=sum(outcome.tasks_run for outcome in outcomes.values()),
        tasks_reused=sum(outcome.tasks_reused for outcome in outcomes.values()),
        scheduler=scheduler,
    )
    return table


def _status_table(fields: dict[str, dict[str, Any]]) -> QTable:
    rows = [{"field": name, **status} for name, status in fields.items()]
    return described({name: [row[name] for row in rows] for name in STATUS_COLUMNS}, STATUS_COLUMNS)


def run(recipe: Name, *, overwrite: bool = False, **options: Any) -> QTable:
    """Take the fields of a TOML recipe through their steps, and return their candidates as one table.

    Only what is missing or changed is done. A field that fails raises nothing: it is logged, and named with its
    cause in `table.meta["failed"]`. `overwrite` allows replacing results that this recipe did not make.
    `options` are those of `Resources`, and override the recipe's.
    """
    read = read_recipe(recipe)
    (resources,) = split_options(read.resources | options, Resources)
    if read.output.is_file():
        raise InputError(f"{read.output} is a file. Name a folder as the output of {read.name}.")
    with workspace(read.output / "unfinished", {"recipe": read.name}, overwrite=overwrite, kept=False) as work:
        claim(read.output, read, (STATUS,), overwrite=overwrite)
        if any(field.injection is not None for field in read.fields):
            claim_grid(read.output, read, overwrite=overwrite)
        with open_runner(resources) as runner:
            outcomes, scheduler = _run_fields(read, runner, work, overwrite=overwrite), runner.scheduler
        named = dict(zip((field.name for field in read.fields), outcomes, strict=True))
        table = _merged(read, named, scheduler)
        work.require_owner()
        grids = {name: outcome.grid for name, outcome in named.items() if outcome.grid is not None}
        table.meta["completeness"] = write_sum(grids, read, complete=table.meta["complete"])
        write_whole(read.output / STATUS, as_ecsv(_status_table(table.meta["fields"])))
        write_table(table, read.output, work.folder)
    return table
