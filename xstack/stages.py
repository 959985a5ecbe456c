"""A search, stage by stage: likelihood images, screen and follow, peel, refine, merge."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.candidates.follow import Night, follow, night_of, promising, sharpened, track_dtype
from xstack.candidates.links import ambiguous
from xstack.candidates.peel import CLEAR, peel
from xstack.candidates.refine import Levels, refine, refined_dtype
from xstack.candidates.vet import Flag, outliers, vet_curve
from xstack.cube.boxes import Box, even_size
from xstack.cube.schema import LARGEST_CHUNK
from xstack.cube.stack import Stack
from xstack.devices import Place, in_pieces
from xstack.engine.blur import blurred
from xstack.engine.cutouts import Cutouts, cutout_boxes, read_cutouts
from xstack.engine.lattice import FILTER_LOSS
from xstack.engine.plan import Plan
from xstack.engine.screen import prepare_templates, screen
from xstack.engine.tiling import Design, ScreenTask
from xstack.errors import InputError
from xstack.likelihood.calibrate import calibrate
from xstack.likelihood.codes import SNR_STEPS
from xstack.likelihood.packed import Images, PackedImages, pack_task
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import basis
from xstack.paths import Location
from xstack.tasks import Runner
from xstack.workspace import Arrays

_TRACKS_PER_TASK = 32
_MOST_SCREENS, _MOST_REFINEMENTS = 20, 4
_RESCORE_MARGIN = 1.0  # The screen's sums are rough, so an exact sum a little lower is still followed.
_BLURRED_KEEP = 0.9  # of the S/N at which a track is kept. A wide filter loses some, and has fewer trials.


@dataclass(frozen=True)
class Context:
    images: Images
    design: Design
    night: Night
    memory_bytes: int
    device: str


@dataclass(frozen=True)
class Found:
    """A search's tracks, and what its earlier stages held."""

    tracks: NDArray
    refined: NDArray
    followed: NDArray
    context: Context


@dataclass(frozen=True)
class RefineTask:
    digest: str  # names the task in the ledger
    tracks: NDArray = field(repr=False)
    crossings: NDArray = field(repr=False)


def search_tile(shared: tuple[Context, Buffers], task: ScreenTask) -> Arrays:
    """Find the tracks of one block of the bank that pass through one tile at the epoch."""
    (context, buffers), design = shared, shared[0].design
    model, tier, space = context.images.model, design.tiers[task.tier], design.space
    (velocity, cells), stack, lattice = tier.bank(task.part).templates(task.block), model.stack, tier.lattice
    middle = np.reshape(task.tile, (2, 2)).mean(axis=1)[::-1]
    states, speed = space.states(task.part, middle, velocity), np.hypot(*velocity.T)
    usual = states[len(states) // 2] + np.pad(middle, (0, states.shape[1] - 2))
    brightness = space.brightness(usual)
    sharp = context.night._replace(response=context.night.response * brightness, turns=space.turns(task.part, usual))
    night, eased = sharp._replace(sigma=tier.blur * sharp.sigma), _BLURRED_KEEP if tier.blur > 1 else 1
    scale, level = np.sqrt(design.metric.kept_at(speed)), tier.level(speed)
    templates = prepare_templates(states, basis(stack), cells, level * scale, stack.share, lattice)
    seeds, reach = (
        np.column_stack([states[:, 2:], (level - _RESCORE_MARGIN) * scale]),
        design.reach(stack, tier, states),
    )

    def sift(cutouts: Cutouts, tile: Box, place: Place) -> tuple[NDArray, bool]:
        with place(cutouts.values) as (values,):
            held = cutouts._replace(values=values)
            survivors, complete = screen(held, model.point_response * brightness, templates, lattice, tile, buffers)
            starts = np.column_stack([survivors[:, :2], seeds[survivors[:, 2]]])
            return promising(*held, night, starts, eased * design.keep), complete

    def followed(cutouts: Cutouts, tile: Box, place: Place) -> NDArray:
        found = []
        for _ in range(_MOST_SCREENS):  # More than once only if bright movers crowd out the faint survivors.
            starts, complete = sift(cutouts, tile, place)
            found.append(follow(cutouts, night, starts, eased * design.keep, eased * design.keep_unsound))
            if complete:
                return np.concatenate(found)
            if len(found[-1]) == 0:
                break
        raise InputError(
            "Millions of tracks pass the screen in one tile, so the data are far from blank sky. Raise --threshold, "
            "or leave out --differenced if the stars are still there."
        )

    def search(tile: Box, place: Place) -> NDArray:
        boxes = cutout_boxes(tile, reach, stack.footprints, 2 * lattice.stride)
        cutouts = read_cutouts(context.images.pixels, boxes, buffers)
        if tier.blur == 1:
            return followed(cutouts, tile, place)
        rough = followed(blurred(cutouts, sharp.sigma, tier.blur, SNR_STEPS), tile, place)
        return follow(cutouts, sharp, sharpened(cutouts, sharp, rough, tier.blur), design.keep, design.keep_unsound)

    return {"tracks": np.concatenate(in_pieces(context.device, search, task.tile, 2 * lattice.stride))}


def refine_tracks(context: Context, tracks: NDArray, crossings: NDArray) -> NDArray:
    voxels = min(context.memory_bytes / 20, 1e7)
    levels = Levels(context.design.threshold, context.design.vetting)
    return refine(context.images, context.night, context.design.space, tracks, crossings, levels, voxels)


def _refine_task(context: Context, task: RefineTask) -> Arrays:
    return {"tracks": refine_tracks(context, task.tracks, task.crossings)}


def _gather(results: list[Arrays], dtype: np.dtype) -> NDArray:
    return np.concatenate([np.empty(0, dtype), *(result["tracks"] for result in results)])


def batches(stack: Stack, states: NDArray, count: int) -> list[NDArray]:
    """The indices of tracks in `count` batches, each within few rows of few of the cube's chunks."""
    columns = states[:, 0] // even_size(stack.shape[1], LARGEST_CHUNK)
    return np.array_split(np.lexsort((states[:, 1], columns)), count) if count else []


def _refine_tasks(stack: Stack, tracks: NDArray, crossings: NDArray, workers: int) -> list[RefineTask]:
    count = min(-(-len(tracks) // (_TRACKS_PER_TASK * workers)) * workers, len(tracks))
    return [
        RefineTask(
            xxhash.xxh3_128_hexdigest(tracks[part].tobytes() + crossings[part].tobytes()), tracks[part], crossings[part]
        )
        for part in batches(stack, tracks["state"], count)
    ]


def _refine_all(tracks: NDArray, context: Context, runner: Runner, threads: int) -> tuple[NDArray, NDArray]:
    """Peel and refine, then refine again where a track's crossings came from tracks that proved false.

    Returns the tracks that stand, and all that were refined at first.
    """
    stack, threshold, design = context.images.model.stack, context.design.threshold, context.design

    def refined(chosen: NDArray, crossings: NDArray) -> NDArray:
        tasks = _refine_tasks(stack, chosen, crossings, threads)
        return _gather(runner.map("Refining", _refine_task, context, tasks), refined_dtype(stack))

    sound = np.array([not vet_curve(a, b, outliers(a, b), stack.least_exposures) for a, b in tracks["curve"]], bool)
    # Tracks that are kept only to be compared with nulls come last, and hide nothing.
    wanted = sound | (strong := tracks["snr"] >= design.keep_unsound)
    standing, crossings = peel(tracks := tracks[wanted], (sound & strong)[wanted], context.night, design.keep)
    tracks = first = refined(tracks[standing], crossings)
    # Going deeper for the nulls' sake must admit nothing above the threshold that a plain search would not.
    tracks = tracks[tracks["followed"] >= design.keep_unsound - np.maximum(design.vetting - tracks["snr"], 0)]
    for attempt in range(_MOST_REFINEMENTS):
        tracks = tracks[(np.maximum(tracks["snr"], tracks["raw_snr"]) >= threshold) & (tracks["snr"] > 0)]
        sound = (tracks["flags"] == 0) & (tracks["snr"] >= design.vetting)
        standing, crossings = peel(tracks, sound, context.night, threshold)
        tracks = tracks[standing]
        before = tracks["crossing"]
        changed = (before["shadow"] != crossings["shadow"]).sum(axis=1) > 1 + len(stack) // 20
        changed |= np.abs(before["borrowed"] - crossings["borrowed"]) > 0.2
        if attempt == _MOST_REFINEMENTS - 1 or not changed.any():
            break
        tracks = np.concatenate([tracks[~changed], refined(tracks[changed], crossings[changed])])
    in_halo = (tracks["flags"] & Flag.EXTENDED > 0) & (tracks["crossing"]["shadow"] != CLEAR).any(axis=1)
    return tracks[~in_halo], first


def measure_noise(stack: Stack, runner: Runner) -> NoiseModel:
    return calibrate(stack, FILTER_LOSS, partial(runner.map, "Measuring noise"))


def pack_images(model: NoiseModel, plan: Plan, runner: Runner, folder: Location) -> Images:
    images = PackedImages.under(folder, model, plan.tiles[0].shape)
    shared = images, runner.resources.device, Buffers()
    return images.holding(runner.map("Likelihood images", pack_task, shared, plan.tiles, folder))


def search_images(images: Images, plan: Plan, runner: Runner) -> Found:
    """Run a plan to one refined, vetted track for each object."""
    images = replace(images, model=images.model.along(plan.design.space.bends))
    stack, design = images.model.stack, plan.design
    night = night_of(images.model, design.metric, design.lattice.clip)
    context = Context(images, design, night, plan.sizes.memory_bytes, runner.resources.device)
    followed = _gather(runner.map("Searching", search_tile, (context, Buffers()), plan.tasks), track_dtype(stack))
    tracks, refined = _refine_all(followed, context, runner, plan.sizes.threads)
    if len(tracks):
        tracks["flags"][design.space.outside(tracks)] |= Flag.OUTSIDE_BANK
    if night.bends.size:
        strong = np.flatnonzero(tracks["snr"] >= design.vetting)
        tracks["flags"][strong[ambiguous(tracks[strong], night)]] |= Flag.AMBIGUOUS_LINK
    return Found(tracks, refined, followed, context)


def trace_tracks(model: NoiseModel, plan: Plan, runner: Runner, scratch: Location) -> Found:
    """A whole search, with likelihood images under `scratch`."""
    return search_images(pack_images(model, plan, runner, scratch / "likelihood"), plan, runner)
