"""Search a large field a patch at a time, with the result of searching it whole.

The patches' cores tile the plane, and a track belongs to the core that holds it at the field's epoch. A patch is
its core and as much around it as such a track can reach, so a track that a patch cuts short is never its own.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xstack.cube.boxes import Box, cells_under, even_size
from xstack.cube.stack import Stack
from xstack.engine.plan import Cuts, cuts_for, space_of, volume_of
from xstack.engine.trials import false_tracks
from xstack.evidence.nulls import PER_EXPOSURE, REAL, trace, traced_dtype
from xstack.evidence.results import Traced, trace_whole
from xstack.jobs import Job
from xstack.motion.metric import metric_of
from xstack.paths import Location
from xstack.recipes.duplicates import Sightings, leaders
from xstack.stages import measure_noise
from xstack.workspace import Arrays

_SURROUNDINGS_FWHM = 8  # Stamps and vetting look this far from a track.


def _cores(stack: Stack, side: int, margin: int) -> list[Box]:
    """Squares over every place where a track can be at the epoch, the outermost drawn out to the last."""
    y0, y1, x0, x1 = bounds = stack.bounds
    (height, width), outer = (even_size(length, side) for length in bounds.shape), bounds.grown(margin)
    grown = stack.footprints + np.array([-margin, margin] * 2) - [y0, y0, x0, x0]
    cores = []
    for row, column in cells_under(np.clip(grown, 0, np.repeat(bounds.shape, 2)), (height, width)):
        top, left = y0 + row * height, x0 + column * width
        rows = top if row else outer.y0, top + height if top + height < y1 else outer.y1
        cores.append(Box(*rows, left if column else outer.x0, left + width if left + width < x1 else outer.x1))
    return cores


def _own_tracks(job: Job, cuts: Cuts, core: Box, margin: int, scratch: Location) -> Arrays:
    """Search one patch. Tracks just outside its core are kept too, as the next patch may place them inside it."""
    whole, patch = job.stack, replace(job, stack=job.stack.within(core.grown(margin)), scratch=scratch)
    if volume_of(patch.stack, job.asked.motion, job.wcs, job.asked.detection) == 0:
        return {}
    found = trace(patch, measure_noise(patch.stack, job.runner), patch.plan(cuts=cuts))
    tracks, real = np.zeros(len(found["tracks"]), traced_dtype(whole)), found["tracks"]["run"] == REAL
    for name in tracks.dtype.names or ():
        exposures = whole.exposure_of_layer[patch.stack.layers] if name in PER_EXPOSURE else slice(None)
        tracks[name][..., exposures] = found["tracks"][name]
    hours = real[:, None] * (whole.epoch_mjd_utc - patch.stack.epoch_mjd_utc) * 24
    tracks["state"][:, :2] += tracks["state"][:, 2:] * hours
    tracks["error"][:, :2] = np.hypot(tracks["error"][:, :2], tracks["error"][:, 2:] * hours)
    own = np.where(real, _holds(core.grown(int(2 * whole.fwhm)), tracks["state"]), _holds(core, tracks["state"]))
    return {**found, "tracks": tracks[own], "removed": found["removed"][_holds(core, found["removed"])]}


def _holds(box: Box, states: NDArray) -> NDArray:
    x, y = states[:, :2].T
    return (x >= box.x0) & (x < box.x1) & (y >= box.y0) & (y < box.y1)


def _once_each(parts: list[NDArray], stack: Stack) -> NDArray:
    tracks = np.concatenate(parts)
    each = np.ones(len(tracks))
    seen = Sightings(
        search=np.repeat(np.arange(len(parts)), list(map(len, parts))),
        position=tracks["state"][:, :2],
        velocity=tracks["state"][:, 2:],
        position_err=tracks["error"][:, :2].max(axis=1),
        velocity_err=tracks["error"][:, 2:].max(axis=1),
        fwhm=each * stack.fwhm,
        epoch=each * 0,
        first=each * stack.hours[0],
        last=each * stack.hours[-1],
        snr=tracks["snr"],
        accepted=tracks["flags"] == 0,
    )
    return tracks[leaders(seen) == np.arange(len(tracks))]


def trace_in_patches(side: int, job: Job) -> Traced:
    """Like `trace_whole`. Patches take the field's cuts and pool their nulls, so a false alarm is still per field."""
    stack = job.stack
    if (
        side == 0
        or max(stack.bounds.shape) <= side
        or (volume := volume_of(stack, job.asked.motion, job.wcs, job.asked.detection)) == 0
    ):
        return trace_whole(job)
    cuts = cuts_for(volume, job.asked.detection)
    space = space_of(stack, metric := metric_of(stack), job.asked.motion, job.wcs, job.asked.detection)
    fastest = space.parts[0].fastest + metric.margin
    margin = int(fastest * (np.abs(stack.hours) + stack.exposure_h / 2).max() + _SURROUNDINGS_FWHM * stack.fwhm) + 1
    cores = enumerate(_cores(stack, side, margin))
    parts = [job.part(f"patch-{k}", partial(_own_tracks, job, cuts, core, margin)) for k, core in cores]
    summary = {"threshold": cuts.threshold, "false_tracks_expected": false_tracks(volume, cuts.threshold)}
    summary.update(span_h=float(np.ptp(stack.hours)), patches=len(parts), patch_px=side, margin_px=margin)
    tracks, volumes, removed = (
        [part[name] for part in parts if name in part] for name in ("tracks", "volumes", "removed")
    )
    real = _once_each([each[each["run"] == REAL] for each in tracks], stack)
    joined = np.concatenate([real, *(each[each["run"] != REAL] for each in tracks)])
    arrays = {"tracks": joined, "volumes": np.sum(volumes, axis=0), "removed": np.concatenate(removed)}
    return Traced(arrays, measure_noise(stack, job.runner), space, cuts, summary)
