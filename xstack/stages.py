"""A search, stage by stage: likelihood images, screen and follow, peel, refine, merge."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.candidates.follow import Night, follow, night_of, track_dtype
from xstack.candidates.peel import CLEAR, peel
from xstack.candidates.refine import refine, refined_dtype
from xstack.candidates.vet import Flag, outliers, vet_curve
from xstack.cube.stack import Stack
from xstack.engine.cutouts import cutout_boxes, read_cutouts
from xstack.engine.lattice import FILTER_LOSS
from xstack.engine.plan import Design, Plan, ScreenTask
from xstack.engine.screen import prepare_templates, screen
from xstack.errors import InputError
from xstack.likelihood.calibrate import calibrate
from xstack.likelihood.packed import PackedImages, pack_task
from xstack.motion.bank import straight_offsets
from xstack.tasks import Arrays, Runner

_TRACKS_PER_TASK = 32
_MOST_SCREENS, _MOST_REFINEMENTS = 20, 4
_RESCORE_MARGIN = 1.0  # The screen's sums are rough, so an exact sum a little lower is still followed.
_LEAST_TRAIL_EFFICIENCY = 0.85  # A lower screen threshold would let the noise swamp the follow-up.


@dataclass(frozen=True)
class Context:
    images: PackedImages
    design: Design
    night: Night
    memory_bytes: int


@dataclass(frozen=True)
class RefineTask:
    digest: str  # names the task in the ledger
    tracks: NDArray = field(repr=False)
    crossings: NDArray = field(repr=False)


def search_tile(shared: tuple[Context, Buffers], task: ScreenTask) -> Arrays:
    """Find the tracks of one block of the bank that pass through one tile at the epoch."""
    context, buffers = shared
    model, design = context.images.model, context.design
    stack, metric, lattice = model.stack, design.metric, design.lattice
    velocity, cells = design.bank.templates(task.block)
    speed = np.hypot(*velocity.T)
    scale = np.sqrt(metric.kept_at(speed))
    level = lattice.threshold * np.maximum(metric.untrailed_efficiency(speed), _LEAST_TRAIL_EFFICIENCY)
    templates = prepare_templates(
        lambda part: straight_offsets(velocity[part], stack.hours), cells, level * scale, stack.share, lattice
    )
    boxes = cutout_boxes(task.tile, design.reach(stack, velocity), stack.footprints, 2 * lattice.stride)
    cutouts = read_cutouts(context.images.pixels, boxes, buffers)
    found = []
    for _ in range(_MOST_SCREENS):  # More than once only if bright movers crowd out the faint survivors.
        survivors, complete = screen(cutouts, model.point_response, templates, lattice, task.tile, buffers)
        chosen = survivors[:, 2]
        seeds = np.column_stack([survivors[:, :2], velocity[chosen], ((level - _RESCORE_MARGIN) * scale)[chosen]])
        found.append(follow(cutouts, context.night, seeds, lattice.keep))
        if complete:
            return {"tracks": np.concatenate(found)}
        if len(found[-1]) == 0:
            break
    raise InputError(
        "Millions of tracks pass the screen in one tile, so the data are far from blank sky. Raise --threshold, "
        "or leave out --differenced if the stars are still there."
    )


def refine_tracks(context: Context, task: RefineTask) -> Arrays:
    voxels = min(context.memory_bytes / 20, 1e7)
    return {
        "tracks": refine(context.images, context.night, task.tracks, task.crossings, context.design.threshold, voxels)
    }


def _gather(results: list[Arrays], dtype: np.dtype) -> NDArray:
    return np.concatenate([np.empty(0, dtype), *(result["tracks"] for result in results)])


def _refine_tasks(tracks: NDArray, crossings: NDArray, workers: int) -> list[RefineTask]:
    order = np.lexsort((tracks["state"][:, 0], tracks["state"][:, 1] // 512))  # Neighbours share chunk files.
    count = max(-(-len(order) // _TRACKS_PER_TASK), min(workers, len(order)))
    return [
        RefineTask(
            xxhash.xxh3_128_hexdigest(tracks[part].tobytes() + crossings[part].tobytes()), tracks[part], crossings[part]
        )
        for part in (np.array_split(order, count) if count else [])
    ]


def _refine_all(tracks: NDArray, context: Context, runner: Runner, work: Path) -> NDArray:
    """Peel and refine, then refine again where a track's crossings came from tracks that proved false."""
    stack, threshold = context.images.model.stack, context.design.threshold

    def refined(chosen: NDArray, crossings: NDArray) -> NDArray:
        tasks = _refine_tasks(chosen, crossings, runner.workers)
        return _gather(runner.map("Refining", refine_tracks, context, tasks, work), refined_dtype(len(stack)))

    sound = [not vet_curve(a, b, outliers(a, b), stack.least_exposures) for a, b in tracks["curve"]]
    standing, crossings = peel(tracks, np.array(sound, bool), context.night, context.design.lattice.keep)
    tracks = refined(tracks[standing], crossings)
    for attempt in range(_MOST_REFINEMENTS):
        tracks = tracks[(np.maximum(tracks["snr"], tracks["raw_snr"]) >= threshold) & (tracks["snr"] > 0)]
        standing, crossings = peel(tracks, tracks["flags"] == 0, context.night, threshold)
        tracks = tracks[standing]
        before = tracks["crossing"]
        changed = (before["shadow"] != crossings["shadow"]).sum(axis=1) > 1 + len(stack) // 20
        changed |= np.abs(before["borrowed"] - crossings["borrowed"]) > 0.2
        if attempt == _MOST_REFINEMENTS - 1 or not changed.any():
            break
        tracks = np.concatenate([tracks[~changed], refined(tracks[changed], crossings[changed])])
    in_halo = (tracks["flags"] & Flag.EXTENDED > 0) & (tracks["crossing"]["shadow"] != CLEAR).any(axis=1)
    return tracks[~in_halo]


def find_tracks(stack: Stack, plan: Plan, runner: Runner, work: Path) -> NDArray:
    """Run a plan, keeping unfinished work under `work`. Returns one refined, vetted track for each object."""
    design = plan.design
    model = calibrate(stack, FILTER_LOSS, partial(runner.map, "Measuring noise"))
    images = PackedImages.under(work, model, plan.tiles[0].shape)
    runner.map("Likelihood images", pack_task, (images, Buffers()), plan.tiles, work)
    night = night_of(model, design.metric, design.lattice.clip)
    context = Context(images, design, night, runner.resources.memory_bytes)
    followed = _gather(
        runner.map("Searching", search_tile, (context, Buffers()), plan.tasks, work), track_dtype(len(stack))
    )
    tracks = _refine_all(followed, context, runner, work)
    if len(tracks):
        sector = design.bank.velocities.sector
        outside = sector.distance(tracks["state"][:, 2:], sector.matrices(tracks["state"][:, :2] + stack.origin))
        tracks["flags"][outside > design.metric.margin] |= Flag.OUTSIDE_BANK
    return tracks
