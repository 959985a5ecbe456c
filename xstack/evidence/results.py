"""From a job to its table of candidates, with what the nulls and ECAD say of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.orbit_table import orbit_columns
from xstack.candidates.table import make_table
from xstack.candidates.vet import Flag
from xstack.cube.astrometry import Sky, grid_points
from xstack.engine.plan import Cuts
from xstack.engine.trials import LEAST_SNR
from xstack.evidence.classes import classify
from xstack.evidence.judge import Comparison
from xstack.evidence.nulls import REAL, trace
from xstack.evidence.thirds import GROUPS, shows_motion
from xstack.jobs import Job, provenance
from xstack.known.label import label
from xstack.likelihood.window import NoiseModel
from xstack.motion.metric import metric_of
from xstack.motion.orbit_space import OrbitSpace
from xstack.motion.space import Space
from xstack.stages import measure_noise
from xstack.workspace import Arrays

_TWO_VISITS = (
    "With two visits or two nights, a track may join two unrelated sources. No null search measures how often, so "
    "such tracks stay under level 2, and neither their false_tracks nor their errors allow for it."
)


class Traced(NamedTuple):
    arrays: Arrays  # as from `nulls.trace`
    model: NoiseModel
    space: Space
    cuts: Cuts
    summary: dict[str, Any]  # of the plan


@dataclass(frozen=True)
class Result:
    table: QTable
    tracks: NDArray  # one for each row
    view_p: NDArray  # (row, group)
    model: NoiseModel
    space: Space
    comparison: Comparison | None


def trace_whole(job: Job) -> Traced:
    plan, model = job.plan(), measure_noise(job.stack, job.runner)
    return Traced(
        trace(job, model, plan), model.along(plan.design.space.bends), plan.design.space, plan.cuts, plan.summary
    )


def compared(arrays: Arrays, cuts: Cuts, job: Job) -> Comparison:
    return Comparison(arrays["tracks"], arrays["volumes"], arrays["removed"], cuts, job.asked.detection)


def _notes(comparison: Comparison, assessed: QTable, job: Job) -> list[str]:
    resolution, notes = assessed.meta["resolution"], []
    accepted = comparison.tracks["snr"][assessed["source"]] >= comparison.threshold
    if resolution["unresolved"] and (accepted & (assessed["level"] < 2)).any():
        have = max(assessed.meta["strata"].values())
        wanted = max(
            int(np.ceil(1.6 * resolution["views_needed"] / have * comparison.pooled.sum())),
            job.asked.detection.shuffles + 1,
        )
        notes.append(
            f"The nulls are too few to support level 2 at --fdr {assessed.meta['fdr']:g}, even for tracks that beat "
            f"them all in two thirds of the exposures ({resolution['unresolved']} here). Try --nulls {wanted}."
        )
    elif (accepted & ~(moving := shows_motion(comparison.tracks[assessed["source"]], job.stack))).any():
        notes.append(_TWO_VISITS)
    elif (accepted & moving).any() and (assessed["level"] < 2).all():
        notes += assessed.meta["notes"]
    if comparison.threshold > 1.15 * comparison.cuts.threshold:
        notes.append(
            f"The nulls gave false tracks up to S/N {comparison.tail.scores.max():.1f}, far more than noise would, so "
            f"the threshold rose from {comparison.cuts.threshold:.1f} to {comparison.threshold:.1f}."
        )
    return notes


def _losses(summary: dict[str, Any], threshold: float) -> dict[str, Any]:
    """What the search gives away, stage by stage."""
    return {
        "mismatch": summary.get("mismatch"),
        "worst_mismatch": summary.get("worst_mismatch"),
        "pruning": summary.get("dismissal"),
        "threshold_mag": float(2.5 * np.log10(threshold / LEAST_SNR)),
    }


def _add_classes(table: QTable, job: Job) -> None:
    stack, sky = job.stack, Sky(job.wcs)
    (where,) = sky.to_sky(middle := grid_points(stack.bounds, 3)[4:5] + stack.origin)
    error = metric_of(stack).margin / 3 * np.sqrt(abs(np.linalg.det(sky.jacobian(middle)[0])))
    rates = np.column_stack([table["rate_ra"].value, table["rate_dec"].value])
    names, table["p_class"][:] = classify(rates, where.ra.deg, where.dec.deg, stack.epoch_mjd_utc, error)
    table["motion_class"] = table["motion_class"].copy(data=np.asarray(names, str))


def search_job(job: Job, find: Callable[[Job], Traced] = trace_whole) -> Result:
    with job.unchanged_cube():
        arrays, model, space, cuts, summary = find(job)
    tracks, detection, columns = arrays["tracks"].copy(), job.asked.detection, {}
    listed = (tracks["run"] == REAL) & (np.maximum(tracks["snr"], tracks["raw_snr"]) >= cuts.threshold)
    meta: dict[str, Any] = {"threshold": cuts.threshold, "nulls": None, "levels": None, "notes": []}
    comparison, view_p = None, np.full((len(tracks), GROUPS), np.nan)
    if detection.shuffles:
        comparison = compared(arrays, cuts, job)
        (assessed, view_p), columns = comparison.levels(job.stack), comparison.false_tracks()
        tested = np.asarray(assessed["source"], int)
        for name, blank in (("level", 0), ("p_l1", np.nan), ("p_l2", np.nan), ("q_l2", np.nan)):
            columns[name] = np.full(len(tracks), blank)
            columns[name][tested] = assessed[name]
        listed |= columns["level"] > 0
        meta.update(threshold=comparison.threshold, nulls=comparison.summary(), levels=dict(assessed.meta))
        meta["notes"] = _notes(comparison, assessed, job) if len(tested) else []
        low = (tracks["flags"] == 0) & (tracks["snr"] < comparison.threshold)
        spiked = (tracks["snr"] < cuts.threshold) & (columns["level"] == 0)  # Only its outliers have it listed.
        tracks["flags"][low] = np.where(spiked[low], Flag.FEW_EXPOSURES, Flag.BELOW_THRESHOLD)
    rows = np.flatnonzero(listed)[np.argsort(-tracks["snr"][listed], kind="stable")]
    table = make_table(tracks[rows], model.stack, job.wcs, job.zero_point, {k: v[rows] for k, v in columns.items()})
    if isinstance(space, OrbitSpace):
        table.update(orbit_columns(tracks[rows], model.stack, space, detection.predict))
    if job.wcs and len(table):
        _add_classes(table, job)
    table.meta.update(provenance(job, summary), **meta, losses=_losses(summary, meta["threshold"]))
    if job.asked.catalogue:
        with job.unchanged_cube():
            table.known = label(table, tracks[rows], model, space, job, job.asked.catalogue)
        table.meta.update(tasks_run=job.runner.tasks_run, tasks_reused=job.runner.tasks_reused)
    return Result(table, tracks[rows], view_p[rows], model, space, comparison)
