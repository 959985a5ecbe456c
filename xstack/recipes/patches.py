"""Search a large field a patch at a time, with the result of searching it whole.

The patches' cores tile the plane, and a track belongs to the core that holds it at the field's epoch. A patch is
its core and as much around it as such a track can reach, so a track that a patch cuts short is never its own.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.api import Job
from xstack.candidates.refine import refined_dtype
from xstack.cube.boxes import Box, cells_under, even_size
from xstack.cube.stack import Stack
from xstack.engine.plan import DEFAULT_FALSE_ALARM, velocities_of
from xstack.engine.trials import false_tracks, metric_volume, threshold_for
from xstack.motion.metric import metric_of
from xstack.paths import Location
from xstack.recipes.duplicates import Sightings, leaders
from xstack.workspace import Arrays

_SURROUNDINGS_FWHM = 8  # Stamps and vetting look this far from a track.
_KEPT = ("state", "error", "snr", "flux", "flux_err", "n", "flags")  # The rest are as long as a patch's stack.
_TRACK = np.dtype([(name, refined_dtype(1)[name]) for name in _KEPT])


def _volume(job: Job, stack: Stack) -> float:
    if len(stack) < stack.least_exposures or np.ptp(stack.mjd_utc) == 0:
        return 0.0
    return metric_volume(stack, metric_of(stack), velocities_of(stack, job.asked.motion, job.wcs))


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


def _own_tracks(job: Job, core: Box, margin: int, scratch: Location) -> Arrays:
    """Search one patch. Tracks just outside its core are kept too, as the next patch may place them inside it."""
    whole, patch = job.stack, job.stack.within(core.grown(margin))
    if _volume(job, patch) == 0:
        return {"tracks": np.empty(0, _TRACK)}
    found, _ = replace(job, stack=patch, scratch=scratch).tracks()
    tracks, hours = found[list(_KEPT)].astype(_TRACK), (whole.epoch_mjd_utc - patch.epoch_mjd_utc) * 24
    tracks["state"][:, :2] += tracks["state"][:, 2:] * hours
    tracks["error"][:, :2] = np.hypot(tracks["error"][:, :2], tracks["error"][:, 2:] * hours)
    (y0, y1, x0, x1), (x, y) = core.grown(int(2 * whole.fwhm)), tracks["state"][:, :2].T
    return {"tracks": tracks[(x >= x0) & (x < x1) & (y >= y0) & (y < y1)]}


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


def tracks_in_patches(side: int, job: Job) -> tuple[NDArray, dict[str, Any]]:
    """Like `Job.tracks`. Every patch takes the whole field's threshold, so a false alarm is still per field."""
    stack, detection = job.stack, job.asked.detection
    if side == 0 or max(stack.bounds.shape) <= side or (volume := _volume(job, stack)) == 0:
        return job.tracks()
    threshold = detection.threshold or threshold_for(volume, detection.false_alarm or DEFAULT_FALSE_ALARM)
    job = replace(job, asked=replace(job.asked, detection=replace(detection, threshold=threshold, false_alarm=None)))
    fastest = velocities_of(stack, job.asked.motion, job.wcs).fastest + metric_of(stack).margin
    margin = int(fastest * (np.abs(stack.hours) + stack.exposure_h / 2).max() + _SURROUNDINGS_FWHM * stack.fwhm) + 1
    cores = enumerate(_cores(stack, side, margin))
    parts = [job.part(f"patch-{k}", partial(_own_tracks, job, core, margin))["tracks"] for k, core in cores]
    summary = {"threshold": threshold, "false_tracks_expected": false_tracks(volume, threshold)}
    return _once_each(parts, stack), {**summary, "patches": len(parts), "patch_px": side, "margin_px": margin}
