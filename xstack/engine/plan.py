"""What a search will do, what it will cost, and whether it can be done, before any pixel is read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.cube.boxes import Box, cells_under, even_size
from xstack.cube.stack import Stack
from xstack.engine.cutouts import cutout_boxes
from xstack.engine.lattice import Lattice, choose_lattice, followed_snr
from xstack.engine.trials import LEAST_SNR, false_tracks, level_for, metric_volume, threshold_for
from xstack.errors import InputError
from xstack.likelihood import tiles
from xstack.likelihood.packed import Tile
from xstack.motion.bank import Bank
from xstack.motion.choice import Motion
from xstack.motion.linear import LineSpace
from xstack.motion.metric import Metric, metric_of
from xstack.motion.orbit_space import orbit_space
from xstack.motion.orbits import Orbits
from xstack.motion.paths import no_bends, positions
from xstack.motion.space import Space
from xstack.settings import DEFAULT_FALSE_ALARM, Detection
from xstack.tasks import Sizes

MOST_TEMPLATES, MOST_TASKS, MOST_FALSE_TRACKS, MOST_DAYS = 1e7, 300_000, 1e5, 7
_BLOCK_TEMPLATES, _LEAST_SIDE = 40_000, 128
_BYTES_PER_VOXEL, _BYTES_PER_TASK = 3.6, 0.2  # cutouts and planes; the share of memory left for the rest
_SECONDS_PER_VOXEL = 1e-8
_NULL_TRACKS = 30  # With nulls, every search goes down to where Gaussian noise gives this many tracks.
_NULL_COST = 0.7  # of the search
_CORES_PER_GPU = 200  # a generous guess, which only moves the limit on time


@dataclass(frozen=True)
class ScreenTask:
    tile: Box  # of starts: positions at the epoch
    part: int  # of the space
    block: Box  # of its bank's cells


@dataclass(frozen=True)
class Cuts:
    """The S/N levels of a search, which its patches and its null searches take over."""

    volume: float
    threshold: float  # as given, or else for Gaussian noise
    screened: float  # The screen is designed for tracks of this S/N.
    floor: float  # Tracks are kept down to this: lower to be compared with nulls, and then as high as those call for.


@dataclass(frozen=True)
class Design:
    """What every task of a search shares."""

    metric: Metric
    lattice: Lattice
    space: Space
    threshold: float
    vetting: float  # See `refine.Levels`.

    def bank(self, part: int = 0) -> Bank:
        return Bank(self.space.parts[part], self.lattice.step, self.lattice.cell)

    def reach(self, stack: Stack, states: NDArray) -> NDArray:
        """How far from their starts a task reads each exposure for some templates, as (y0, y1, x0, x1)."""
        trail = np.abs(states[:, 2:4]).max() * stack.exposure_h / 2
        # Follow-up leaves the lattice.
        margin = 3 * stack.fwhm + 2 * self.lattice.stride + 2 + trail + 4 * self.space.misses.sum(axis=1).max()
        return _spans(stack, states, margin[:, None])


def _spans(stack: Stack, states: NDArray, margin: NDArray | float) -> NDArray:
    """Boxes around the offsets of templates in each exposure."""
    turns = np.exp(2j * np.pi * np.arange(8) / 8)
    ends = positions(states[((states[:, 2] + 1j * states[:, 3])[:, None] * turns).real.argmax(axis=0)], stack)[
        ..., ::-1
    ]
    sides = np.stack([np.floor(ends.min(axis=0) - margin), np.ceil(ends.max(axis=0) + margin)], axis=2)
    return sides.reshape(-1, 4).astype(np.int64)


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


def _too_large(what: str) -> InputError:
    return InputError(
        f"The bank is too large to finish: {what}. Narrow the range of motion, or search a shorter span of time."
    )


def _task_bytes(stack: Stack, design: Design, tile: Box, reach: NDArray) -> float:
    y0, y1, x0, x1 = cutout_boxes(tile, reach, stack.footprints, 2 * design.lattice.stride).T
    return float(((y1 - y0) * (x1 - x0)).sum() * _BYTES_PER_VOXEL)


def _tile_block(stack: Stack, design: Design, states: NDArray, side: int) -> list[Box]:
    """Tiles of every start from which a track of a block crosses enough exposures."""
    starts = stack.footprints - _spans(stack, states, 0)[:, [1, 0, 3, 2]]
    ranked, multiple = np.sort(starts, axis=0), 2 * design.lattice.stride
    low = ranked[stack.least_exposures - 1, ::2] // multiple * multiple
    extent = ranked[-stack.least_exposures, 1::2] - low
    if (extent <= 0).any():
        return []
    height, width = (multiple * even_size(-(-int(length) // multiple), max(1, side // multiple)) for length in extent)
    inside = np.clip(starts - np.repeat(low, 2), 0, np.repeat(extent, 2))
    (top, left), cells = low.tolist(), cells_under(inside, (height, width))
    boxes = (Box(top + j * height, top + (j + 1) * height, left + i * width, left + (i + 1) * width) for j, i in cells)
    return [box for box in boxes if box.meets(starts).sum() >= stack.least_exposures]


def _screen_tasks(
    stack: Stack, design: Design, memory: float, workers: int
) -> tuple[list[ScreenTask], int, float, float]:
    """Tasks that fit in `memory`, the number of templates, the tracks to screen, and the largest task's bytes."""
    lattice, space, span = design.lattice, design.space, float(np.ptp(stack.hours))
    widest = np.sqrt(memory / _BYTES_PER_VOXEL / tiles.depth(stack))
    # Tracks of one block fan out by half its width on average, which should leave most of a cutout useful.
    most_cells = min(2 * widest / (lattice.step * lattice.cell * span), np.sqrt(_BLOCK_TEMPLATES) / lattice.cell)
    blocks = [
        (part, box) for part in range(len(space.parts)) for box in design.bank(part).blocks(max(1, int(most_cells)))
    ]
    if len(blocks) > MOST_TASKS:
        raise _too_large(f"over {MOST_TASKS:,} tasks")
    tasks, templates, tracks, largest = [], 0, 0.0, 0.0
    for part, block in blocks:
        velocity, _ = design.bank(part).templates(block)
        if len(velocity) == 0:
            continue
        states = space.states(part, stack.middle, velocity)
        reach = design.reach(stack, states)
        side = int(min(max(512 * lattice.unit, 2 * np.ptp(velocity, axis=0).max() * span), max(space.widest, 64)))
        while boxes := _tile_block(stack, design, states, side):
            sample = boxes[:: max(1, len(boxes) // 16)]
            size = max(_task_bytes(stack, design, box, reach) for box in sample)
            if size <= memory or side <= 32:
                largest = max(largest, size)
                break
            side = int(0.85 * min(side, max(boxes[0].shape)))
        tasks += [ScreenTask(box, part, block) for box in boxes]
        templates += len(velocity)
        tracks += len(velocity) * sum(box.shape[0] * box.shape[1] for box in boxes)
        if len(tasks) > MOST_TASKS:
            raise _too_large(f"over {MOST_TASKS:,} tasks")
    # Halves read much of the same pixels, so tiles are cut only until the workers can finish together.
    while len(tasks) % workers and len(tasks) < 4 * workers:
        if min(max(task.tile.shape) for task in tasks) < 2 * _LEAST_SIDE * design.lattice.unit:
            break
        tasks = [replace(task, tile=half) for task in tasks for half in task.tile.halves(2 * design.lattice.stride)]
    return tasks, templates, tracks, largest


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


def _require_finishable(stack: Stack, lattice: Lattice, workers: float) -> None:
    if lattice.templates > MOST_TEMPLATES:
        raise _too_large(f"about {lattice.templates:.1e} velocities, and the limit is {MOST_TEMPLATES:.0e}")
    area = np.median((stack.footprints[:, 1::2] - stack.footprints[:, ::2]).prod(axis=1))
    if (days := lattice.seconds_per_pixel * area / workers / 86400) > MOST_DAYS:
        raise _too_large(f"about {days:.0f} days on these workers, and the limit is {MOST_DAYS}")


def space_of(stack: Stack, metric: Metric, motion: Motion, wcs: str, detection: Detection) -> Space:
    if isinstance(motion, Orbits):
        if not wcs:
            raise InputError(
                "The exposures have no WCS, which an orbit search needs. Solve them, or search with --rate."
            )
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
        raise _too_large(f"tracks {fastest * np.ptp(stack.hours):.0e} pixels long")
    volume = metric_volume(stack, metric, space)
    cuts = cuts or cuts_for(volume, detection)
    threshold, searches = cuts.threshold, 1 + _NULL_COST * (detection.shuffles and detection.shuffles + 2)
    lattice = choose_lattice(stack, metric, space, cuts.screened, detection)
    lattice = replace(lattice, keep=min(lattice.keep, followed_snr(cuts.floor, metric.sigma)))
    _require_finishable(stack, lattice, (workers + _CORES_PER_GPU * sizes.gpus) / searches)
    design = Design(metric, lattice, space, cuts.floor, threshold)
    tasks, templates, tracks, task_bytes = _screen_tasks(
        stack, design, memory * (1 - _BYTES_PER_TASK), pieces or workers
    )
    halo = int(4 * stack.fwhm)
    shape = tiles.tile_shape(stack, halo, memory)
    tile_bytes = (shape[0] + 2 * halo) * (shape[1] + 2 * halo) * tiles.depth(stack) * tiles.BYTES_PER_VOXEL
    if (needed := max(task_bytes, tile_bytes)) > 1.2 * memory:
        raise InputError(f"The smallest task needs {needed / 1e6:.0f}MB. Raise --memory to that or more.")
    voxels = float((stack.footprints[:, 1::2] - stack.footprints[:, ::2]).prod(axis=1).sum())
    seconds = lattice.seconds_per_pixel / lattice.templates * tracks + _SECONDS_PER_VOXEL * voxels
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
