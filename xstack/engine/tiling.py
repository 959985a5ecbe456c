"""Cut a bank and its starts into tasks that fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from xstack.cube.boxes import Box, cells_under, even_size
from xstack.cube.stack import Stack
from xstack.engine.cutouts import cutout_boxes
from xstack.engine.kernels.layout import MOST_SURVIVORS
from xstack.engine.lattice import Lattice
from xstack.engine.tiers import Tier
from xstack.errors import InputError
from xstack.likelihood import tiles
from xstack.motion.metric import Metric
from xstack.motion.paths import positions
from xstack.motion.space import Space

MOST_TASKS = 300_000
_BLOCK_TEMPLATES, _USUAL_SIDE, _LEAST_SIDE = 40_000, 512, 128
_BYTES_PER_VOXEL, _BLURRED_BYTES = 3.6, 2.0  # cutouts and planes; a blurred copy


@dataclass(frozen=True)
class ScreenTask:
    tile: Box  # of starts: positions at the epoch
    tier: int
    part: int  # of the space
    block: Box  # of its bank's cells
    templates: int = field(repr=False)
    size: float = field(repr=False)  # bytes


@dataclass(frozen=True)
class Design:
    """What every task of a search shares."""

    metric: Metric
    tiers: list[Tier]
    space: Space
    threshold: float
    vetting: float  # See `refine.Levels`.
    keep: float  # A followed track goes on to refinement above this,
    keep_unsound: float  # or above this if its light curve already fails the vetting.

    @property
    def lattice(self) -> Lattice:
        """Of the slowest tracks."""
        return self.tiers[0].lattice

    def reach(self, stack: Stack, tier: Tier, states: NDArray) -> NDArray:
        """How far from their starts a task reads each exposure for some templates, as (y0, y1, x0, x1)."""
        trail, bend = np.abs(states[:, 2:4]).max() * stack.exposure_h / 2, self.space.misses.sum(axis=1).max()
        margin = (
            3 * stack.fwhm * tier.blur + 2 * tier.lattice.stride + 2 + trail + 4 * bend * tier.blur
        )  # Follow-up leaves the lattice.
        return _spans(stack, states, margin[:, None])


def too_large(what: str) -> InputError:
    return InputError(
        f"The bank is too large to finish: {what}. Narrow the range of motion, or search a shorter span of time."
    )


def _spans(stack: Stack, states: NDArray, margin: NDArray | float) -> NDArray:
    """Boxes around the offsets of templates in each exposure."""
    along = ((states[:, 2] + 1j * states[:, 3])[:, None] * np.exp(2j * np.pi * np.arange(8) / 8)).real
    ends = positions(states[along.argmax(axis=0)], stack)[..., ::-1]
    sides = np.stack([np.floor(ends.min(axis=0) - margin), np.ceil(ends.max(axis=0) + margin)], axis=2)
    return sides.reshape(-1, 4).astype(np.int64)


def _task_bytes(stack: Stack, tier: Tier, tile: Box, reach: NDArray) -> float:
    y0, y1, x0, x1 = cutout_boxes(tile, reach, stack.footprints, 2 * tier.lattice.stride).T
    return float(((y1 - y0) * (x1 - x0)).sum() * (_BYTES_PER_VOXEL + _BLURRED_BYTES * (tier.blur > 1)))


def _tile_block(stack: Stack, multiple: int, states: NDArray, side: int) -> list[Box]:
    """Tiles of every start from which a track of a block crosses enough exposures."""
    starts = stack.footprints - _spans(stack, states, 0)[:, [1, 0, 3, 2]]
    ranked = np.sort(starts, axis=0)
    low = ranked[stack.least_exposures - 1, ::2] // multiple * multiple
    extent = ranked[-stack.least_exposures, 1::2] - low
    if (extent <= 0).any():
        return []
    height, width = (multiple * even_size(-(-int(length) // multiple), max(1, side // multiple)) for length in extent)
    inside = np.clip(starts - np.repeat(low, 2), 0, np.repeat(extent, 2))
    (top, left), cells = low.tolist(), cells_under(inside, (height, width))
    boxes = (Box(top + j * height, top + (j + 1) * height, left + i * width, left + (i + 1) * width) for j, i in cells)
    return [box for box in boxes if box.meets(starts).sum() >= stack.least_exposures]


def _tier_tasks(stack: Stack, design: Design, number: int, memory: float) -> Iterator[ScreenTask]:
    tier, space, span = design.tiers[number], design.space, float(np.ptp(stack.hours))
    lattice, widest = tier.lattice, np.sqrt(memory / _BYTES_PER_VOXEL / tiles.depth(stack))
    passing = ndtr(-tier.level(np.array(max(region.fastest for region in tier.regions.values())))) / lattice.stride**2
    most = min(_BLOCK_TEMPLATES, MOST_SURVIVORS / 2 / (passing * (_USUAL_SIDE * lattice.unit) ** 2))
    # Tracks of one block fan out by half its width on average, which should leave most of a cutout useful.
    most_cells = max(1, int(min(2 * widest / (lattice.step * span), np.sqrt(most)) / lattice.cell))
    for part in tier.regions:
        if len(blocks := tier.bank(part).blocks(most_cells)) > MOST_TASKS:
            raise too_large(f"over {MOST_TASKS:,} tasks")
        for block in blocks:
            if len(velocity := tier.bank(part).templates(block)[0]) == 0:
                continue
            states = space.states(part, stack.middle, velocity)
            reach, fan = design.reach(stack, tier, states), 2 * np.ptp(velocity, axis=0).max() * span
            side = int(min(max(_USUAL_SIDE * lattice.unit * tier.blur, fan), max(space.widest * tier.blur, 64)))
            while boxes := _tile_block(stack, 2 * lattice.stride, states, side):
                size = max(_task_bytes(stack, tier, box, reach) for box in boxes[:: max(1, len(boxes) // 16)])
                starts = min(np.prod(boxes[0].shape), 2 * stack.usual_area)
                if (size <= memory and passing * starts * len(states) < MOST_SURVIVORS) or side <= 32:
                    break
                side = int(0.85 * min(side, max(boxes[0].shape)))
            yield from (ScreenTask(box, number, part, block, len(states), size) for box in boxes)


def screen_tasks(stack: Stack, design: Design, memory: float, workers: int) -> list[ScreenTask]:
    tasks = []
    for number in range(len(design.tiers)):
        for task in _tier_tasks(stack, design, number, memory):
            tasks.append(task)
            if len(tasks) > MOST_TASKS:
                raise too_large(f"over {MOST_TASKS:,} tasks")
    # Halves read much of the same pixels, so tiles are cut only until the workers can finish together.
    while len(tasks) % workers and len(tasks) < 4 * workers:
        lattices = [design.tiers[task.tier].lattice for task in tasks]
        if any(max(task.tile.shape) < 2 * _LEAST_SIDE * each.unit for task, each in zip(tasks, lattices, strict=True)):
            break
        tasks = [
            replace(task, tile=half)
            for task, each in zip(tasks, lattices, strict=True)
            for half in task.tile.halves(2 * each.stride)
        ]
    return tasks
