"""What a search will do, what it will cost, and whether it can be done, before any pixel is read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xstack.cube.boxes import Box, cells_under
from xstack.cube.stack import Stack
from xstack.engine.lattice import followed_snr, target_snr
from xstack.engine.tiers import Tier, make_tiers
from xstack.engine.tiling import Design, ScreenTask, screen_tasks, too_large
from xstack.engine.trials import LEAST_SNR, false_tracks, level_for, metric_volume, threshold_for
from xstack.errors import InputError
from xstack.likelihood import tiles
from xstack.likelihood.packed import Tile
from xstack.motion.choice import Motion
from xstack.motion.linear import LineSpace
from xstack.motion.metric import Metric, metric_of
from xstack.motion.orbit_space import orbit_space
from xstack.motion.orbits import Orbits
from xstack.motion.paths import no_bends
from xstack.motion.space import Space
from xstack.settings import DEFAULT_FALSE_ALARM, Detection
from xstack.tasks import Sizes

MOST_TEMPLATES, MOST_FALSE_TRACKS, MOST_DAYS = 1e7, 1e5, 7
_FOLLOW_SCATTER = 0.45  # Refinement seldom adds more S/N than this.
_BYTES_PER_TASK = 0.2  # the share of memory that is left for all but cutouts and planes
_SECONDS_PER_VOXEL = 1e-8
_NULL_TRACKS = 30  # With nulls, every search goes down to where Gaussian noise gives this many tracks.
_NULL_COST = 0.7  # of the search
_CORES_PER_GPU = 200  # a generous guess, which only moves the limit on time


@dataclass(frozen=True)
class Cuts:
    """The S/N levels of a search, which its patches and its null searches take over."""

    volume: float
    threshold: float  # as given, or else for Gaussian noise
    screened: float  # The screen is designed for tracks of this S/N.
    floor: float  # Tracks are kept down to this: lower to be compared with nulls, and then as high as those call for.


@dataclass(frozen=True)
class Plan:
    design: Design
    cuts: Cuts
    volume: float
    templates: int
    tiles: list[Tile]
    tasks: list[ScreenTask]
    summary: dict[str, Any]
    sizes: Sizes


def _threshold(volume: float, detection: Detection) -> float:
    if volume == 0:
        raise InputError(
            "No requested track joins enough exposures: at these rates a source would leave the field, or the "
            "frames show different sky. Check the range and its unit, and that --rate is given files of one night."
        )
    if detection.threshold is None:
        return threshold_for(volume, detection.false_alarm or DEFAULT_FALSE_ALARM)
    if (count := false_tracks(volume, detection.threshold)) > MOST_FALSE_TRACKS:
        raise InputError(
            f"Noise alone would give about {count:.0e} tracks above --threshold {detection.threshold:g}. "
            f"Raise it: {threshold_for(volume, DEFAULT_FALSE_ALARM):.1f} gives a 1% chance of one."
        )
    return detection.threshold


def cuts_for(volume: float, detection: Detection) -> Cuts:
    threshold = _threshold(volume, detection)
    if not detection.shuffles:
        return Cuts(volume, threshold, threshold, threshold)
    screened, floor = threshold_for(volume, DEFAULT_FALSE_ALARM), level_for(volume, _NULL_TRACKS)
    return Cuts(volume, threshold, min(threshold, screened), min(threshold, floor))


def _require_finishable(stack: Stack, tiers: list[Tier], workers: float) -> None:
    if (templates := sum(tier.lattice.templates for tier in tiers)) > MOST_TEMPLATES:
        raise too_large(f"about {templates:.1e} tracks from each start, and the limit is {MOST_TEMPLATES:.0e}")
    if (days := sum(tier.lattice.seconds_per_pixel for tier in tiers) * stack.usual_area / workers / 86400) > MOST_DAYS:
        raise too_large(f"about {days:.0f} days on these workers, and the limit is {MOST_DAYS}")


def _seconds(stack: Stack, design: Design, task: ScreenTask) -> float:
    """Starts beyond about three fields' worth cross no data, and cost next to nothing."""
    lattice = design.tiers[task.tier].lattice
    starts = min(float(np.prod(task.tile.shape)), 3 * stack.usual_area)
    return float(lattice.seconds_per_pixel / lattice.templates * task.templates * starts)


def space_of(stack: Stack, metric: Metric, motion: Motion, wcs: str, detection: Detection) -> Space:
    if isinstance(motion, Orbits):
        return orbit_space(motion, stack, metric, wcs, detection.mismatch_budget(orbits=True))
    ring = motion.in_pixels(wcs, Box(*(np.array(stack.bounds) + np.repeat(stack.origin[::-1], 2)).tolist()))
    return LineSpace([ring], no_bends(len(stack)), np.zeros((1, 0)), np.inf, ring.sector, stack.origin, metric.margin)


def volume_of(stack: Stack, motion: Motion, wcs: str, detection: Detection) -> float:
    if len(stack) < stack.least_exposures or np.ptp(stack.mjd_utc) == 0:
        return 0.0
    return metric_volume(stack, metric := metric_of(stack), space_of(stack, metric, motion, wcs, detection))


def make_plan(
    stack: Stack,
    motion: Motion,
    wcs: str,
    detection: Detection,
    sizes: Sizes,
    *,
    pieces: int = 0,
    cuts: Cuts | None = None,
) -> Plan:
    """A small search is cut into a multiple of `pieces`, which by default is the number of threads."""
    memory, workers, _ = sizes
    space = space_of(stack, metric := metric_of(stack), motion, wcs, detection)
    stack, fastest = replace(stack, bends=space.bends), max(part.fastest for part in space.parts)
    if fastest * metric.spread_h > 1e8:
        raise too_large(f"tracks {fastest * np.ptp(stack.hours):.0e} pixels long")
    volume = metric_volume(stack, metric, space)
    cuts = cuts or cuts_for(volume, detection)
    threshold, searches = cuts.threshold, 1 + _NULL_COST * (detection.shuffles and detection.shuffles + 2)
    tiers = make_tiers(stack, metric, space, cuts.screened, detection)
    _require_finishable(stack, tiers, (workers + _CORES_PER_GPU * sizes.gpus) / searches)
    keep = followed_snr(target_snr(stack, cuts.screened), metric.sigma) - _FOLLOW_SCATTER
    design = Design(
        metric, tiers, space, cuts.floor, threshold, min(keep, followed_snr(cuts.floor, metric.sigma)), keep
    )
    tasks, lattice = screen_tasks(stack, design, memory * (1 - _BYTES_PER_TASK), pieces or workers), design.lattice
    templates = sum({(task.tier, task.part, task.block): task.templates for task in tasks}.values())
    task_bytes = max((task.size for task in tasks), default=0)
    halo = int(4 * stack.fwhm)
    shape = tiles.tile_shape(stack, halo, memory)
    tile_bytes = (shape[0] + 2 * halo) * (shape[1] + 2 * halo) * tiles.depth(stack) * tiles.BYTES_PER_VOXEL
    if (needed := max(task_bytes, tile_bytes)) > 1.2 * memory:
        raise InputError(f"The smallest task needs {needed / 1e6:.0f}MB. Raise --memory to that or more.")
    voxels = float((stack.footprints[:, 1::2] - stack.footprints[:, ::2]).prod(axis=1).sum())
    seconds = sum(_seconds(stack, design, task) for task in tasks) + _SECONDS_PER_VOXEL * voxels
    limit = threshold / np.sqrt(((stack.flux_scale * stack.psf_norm / stack.noise) ** 2).sum())
    summary = {
        "exposures": len(stack),
        "span_h": float(np.ptp(stack.hours)),
        "fwhm_px": stack.fwhm,
        "longest_track_px": fastest * float(np.ptp(stack.hours)),
        "threshold": threshold,
        "false_tracks_expected": false_tracks(volume, threshold),
        "limiting_flux": float(limit),
        "templates": templates,
        "velocity_step_px_h": lattice.step,
        "start_stride_px": lattice.stride,
        "segments": len(lattice.segments) - 1,
        "slices": len(space.parts),
        "mismatch": lattice.mismatch,
        "worst_mismatch": lattice.worst_mismatch,
        "dismissal": detection.dismissal,
        "threshold_mag": float(2.5 * np.log10(threshold / LEAST_SNR)),
        "screen_threshold": lattice.threshold,
        "screen_tasks": len(tasks),
        "memory_per_worker_bytes": int(max(task_bytes / (1 - _BYTES_PER_TASK), tile_bytes)),
        "scratch_bytes": int((4 if detection.shuffles else 2) * voxels),
        "shuffles": detection.shuffles,
        "core_seconds": float(seconds * searches),
    }
    cells = cells_under(stack.footprints, shape)
    return Plan(design, cuts, volume, templates, [Tile(cell, shape) for cell in cells], tasks, summary, sizes)
