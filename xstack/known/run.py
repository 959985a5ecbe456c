"""`xstack stack`: forced stacks along known orbits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.evidence.files import write_result
from xstack.evidence.gather import Shared, gather
from xstack.evidence.nulls import traced_dtype
from xstack.evidence.results import Result
from xstack.evidence.thirds import GROUPS
from xstack.jobs import Search, Source, find_source, open_job, provenance
from xstack.known.catalogue import Catalogue
from xstack.known.crossing import KnownSpace
from xstack.known.table import known_in
from xstack.motion.orbits import LEAST_AU, MOST_AU, Orbits
from xstack.paths import Name
from xstack.settings import Detection, Forcing, Reading, Resources, split_options
from xstack.stages import measure_noise
from xstack.tasks import Runner

_AT_ONCE = 128  # Objects that share a stack's bends make each other's states longer.


@dataclass(frozen=True)
class Stacking(Search):
    """A search of given orbits only. Its `motion` is any orbit, and makes no bank."""

    @property
    def settings(self) -> dict[str, Any]:
        assert self.catalogue is not None
        verdict = {name: getattr(self.detection, name) for name in ("threshold", "false_alarm")}
        return {"motion": "known", **self.catalogue.about, **verdict, **asdict(self.reading)}


def _gather(
    paths: NDArray, shared: Shared, tracks: NDArray, about: list[dict[str, Any]], runner: Runner
) -> Iterator[tuple[int, bytes]]:
    """As `gather`, with each track along its own bend."""
    for first in range(0, len(paths), _AT_ONCE):
        space = KnownSpace.of(paths[some := slice(first, first + _AT_ONCE)])
        model = shared.model.along(space.bends)
        bent = np.zeros(len(space.light), traced_dtype(model.stack))
        bent["state"] = space.with_bends(tracks["state"][some])
        for name in ("pairs", "used", "flux", "terms"):
            bent[name] = tracks[name][some]
        for row, content in gather(replace(shared, model=model, space=space), bent, about[some], runner):
            yield first + row, content


def stack(
    source: Source, orbits: Any, *, output: Name | None = None, overwrite: bool = False, **options: Any
) -> QTable:
    """Stack a cube or FITS files along each known orbit that crosses them. Every such object has a row.

    `orbits` is a file in one of Sorcha's formats, MPCORB, or a table. With an `output` folder or URL the table and its
    evidence are also written there. `options` are those of `Forcing`, `Reading` and `Resources`.
    """
    forcing, reading, resources = split_options(options, Forcing, Reading, Resources)
    detection = Detection(threshold=forcing.threshold, false_alarm=forcing.false_alarm, nulls=0)
    found, catalogue = find_source(source, reading), Catalogue.read(orbits, forcing.radius)
    asked = Stacking(found, Orbits([LEAST_AU, MOST_AU]), reading, detection, resources, catalogue)
    with open_job(asked, output, asked.signature() if output else {}, overwrite=overwrite) as job:
        with job.unchanged_cube():
            model = measure_noise(job.stack, job.runner)
            table, paths, tracks = known_in(job, catalogue, model, detection.threshold)
        threshold = float(np.median(tracks["threshold"])) if len(tracks) else detection.threshold or 0.0
        summary = {"orbits": len(catalogue.orbits), "span_h": float(np.ptp(job.stack.hours))}
        table.meta.update(provenance(job, summary), threshold=threshold, nulls=None, levels=None, notes=[])
        if output:
            view_p = np.full((len(tracks), GROUPS), np.nan)
            result = Result(table, tracks, view_p, model, KnownSpace.of(paths), None)
            write_result(result, job, partial(_gather, paths))
    return table
