"""Search once for each pass of fakes."""

import tempfile
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xstack.engine.plan import Plan
from xstack.injection.fates import judge
from xstack.injection.view import with_fakes
from xstack.jobs import Job
from xstack.likelihood.window import NoiseModel
from xstack.paths import Location, locate
from xstack.settings import Resources
from xstack.stages import trace_tracks
from xstack.tasks import Runner
from xstack.workspace import Arrays

_SMALL_SECONDS, _SMALL_BYTES = 60, 2**28
_PIECES = 4  # How a search is cut can tip a marginal fake, so here it does not follow the number of workers.


@dataclass(frozen=True)
class Trial:
    """What the passes share. The noise was measured without fakes, which one real mover would not change."""

    model: NoiseModel
    plan: Plan
    variance_per_count: NDArray | None  # None if the fakes are in the exposures already
    resources: Resources

    @property
    def is_small(self) -> bool:
        summary = self.plan.summary
        return bool(summary["core_seconds"] < _SMALL_SECONDS and summary["scratch_bytes"] < _SMALL_BYTES)

    def search(self, fakes: NDArray, runner: Runner, scratch: Location) -> Arrays:
        model = self.model
        if self.variance_per_count is not None:
            view = with_fakes(model.stack, fakes, self.variance_per_count, self.plan.design.space)
            model = replace(model, stack=view)
        return {"fates": judge(trace_tracks(model, self.plan, runner, scratch), fakes, runner)}


@dataclass(frozen=True)
class _Pass:
    number: int
    fakes: NDArray = field(repr=False)


def _whole_pass(trial: Trial, task: _Pass) -> Arrays:
    with tempfile.TemporaryDirectory(prefix="xstack-") as scratch:
        runner = Runner(replace(trial.resources, workers=1, progress=False))
        return trial.search(task.fakes, runner, locate(scratch))


def run_passes(job: Job, trial: Trial, fakes: NDArray) -> NDArray:
    """The fates of `fakes`. A small search has too few tasks to share out, so there a whole pass is one task."""
    parts = np.split(fakes, np.flatnonzero(np.diff(fakes["pass"])) + 1)
    if trial.is_small and len(parts) > _PIECES:
        results = job.runner.map(
            "Searching with fakes", _whole_pass, trial, [_Pass(*pair) for pair in enumerate(parts)]
        )
    else:
        trial = replace(trial, plan=job.plan(_PIECES, trial.plan.cuts))
        results = [job.part(f"pass-{k}", partial(trial.search, part, job.runner)) for k, part in enumerate(parts)]
    return np.concatenate([result["fates"] for result in results])
