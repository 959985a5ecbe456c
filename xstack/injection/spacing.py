"""Place fakes so that none disturbs another, in as few passes as that allows.

A fake is tried at random places until it fits. Distances wrap around the box, so no place differs from any
other, and each fake's position is exactly uniform however full the pass becomes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.motion.metric import Metric
from xstack.simd import kernel

_TRIES = 300
_APART, _APART_PER_DEX = 9.0, 3.0  # sigmas of the PSF: as far as peeling and vetting look; more for bright wings
_MOST_TAKEN = 0.05  # S/N that one fake's imprint on the static sky may take from another
_WINGS = 1.3  # Real PSFs overlap as a Gaussian this much wider does.


class _Rules(NamedTuple):
    hours: NDArray
    share: NDArray
    first_h: float
    last_h: float
    sigma: float
    static: bool


@kernel
def _through_the_sky(dx: float, dy: float, own: NDArray, other: NDArray, rules: _Rules) -> float:
    """How much two tracks overlap when every exposure of one is set against every exposure of the other."""
    width, total = (2 * _WINGS * rules.sigma) ** 2, 0.0
    speed = other[0] ** 2 + other[1] ** 2 + 1e-30
    for i in range(len(rules.hours)):
        x, y = dx + own[0] * rules.hours[i], dy + own[1] * rules.hours[i]
        hour = min(max((x * other[0] + y * other[1]) / speed, rules.first_h), rules.last_h)
        if (x - other[0] * hour) ** 2 + (y - other[1] * hour) ** 2 < 12 * width:
            for j in range(len(rules.hours)):
                square = (x - other[0] * rules.hours[j]) ** 2 + (y - other[1] * rules.hours[j]) ** 2
                total += rules.share[i] * rules.share[j] * np.exp(-square / width)
    return total


@kernel
def _disturb(dx: float, dy: float, own: NDArray, other: NDArray, rules: _Rules) -> bool:
    """For two fakes (dx, dy) apart at the epoch, each given as (vx, vy, S/N, room, reach)."""
    if dx * dx + dy * dy > (own[4] + other[4]) ** 2:
        return False
    vx, vy = own[0] - other[0], own[1] - other[1]
    hour = min(max(-(dx * vx + dy * vy) / (vx * vx + vy * vy + 1e-30), rules.first_h), rules.last_h)
    if np.hypot(dx + vx * hour, dy + vy * hour) < own[3] + other[3]:
        return True
    return rules.static and max(own[2], other[2]) * _through_the_sky(dx, dy, own, other, rules) > _MOST_TAKEN


@kernel
def _fits(k: int, xy: NDArray, fakes: NDArray, lists: tuple, size: NDArray, rules: _Rules) -> bool:
    """Whether fake k disturbs none of its pass. Each cell's fakes are a linked list, latest first."""
    latest, earlier, first = lists
    columns, rows = latest.shape
    column, row = int(xy[k, 0] / size[0] * columns), int(xy[k, 1] / size[1] * rows)
    for i in range(min(columns, 3)):
        for j in range(min(rows, 3)):
            other = latest[(column + i - 1) % columns, (row + j - 1) % rows]
            while other >= first:
                x, y = (xy[k, 0] - xy[other, 0]) % size[0], (xy[k, 1] - xy[other, 1]) % size[1]
                for dx, dy in ((x, y), (x - size[0], y), (x, y - size[1]), (x - size[0], y - size[1])):
                    if _disturb(dx, dy, fakes[k], fakes[other], rules):
                        return False
                other = earlier[other]
    return True


@kernel
def _place(fakes: NDArray, size: NDArray, cells: NDArray, rules: _Rules, random: np.random.Generator) -> tuple:
    xy, passes = np.empty((len(fakes), 2)), np.empty(len(fakes), np.int64)
    latest, earlier, first, number = np.full((cells[0], cells[1]), -1), np.empty(len(fakes), np.int64), 0, 0
    for k in range(len(fakes)):
        for attempt in range(_TRIES + 1):
            if attempt == _TRIES:
                first, number = k, number + 1
            xy[k, 0], xy[k, 1] = random.random() * size[0], random.random() * size[1]
            if _fits(k, xy, fakes, (latest, earlier, first), size, rules):
                break
        cell = int(xy[k, 0] / size[0] * cells[0]), int(xy[k, 1] / size[1] * cells[1])
        passes[k], earlier[k], latest[cell] = number, latest[cell], k
    return xy, passes


def spread(
    velocity: NDArray, snr: NDArray, size: NDArray, metric: Metric, ends_h: NDArray, random: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Each fake's (x, y) in a box of `size`, and its pass. `ends_h` are the first and last times."""
    speed = np.hypot(*velocity.T)
    room = (
        metric.sigma * (_APART + 2 * _APART_PER_DEX * np.log10(np.maximum(snr / 10, 1))) + speed * metric.exposure_h
    ) / 2
    reach = speed * np.abs(ends_h).max() + room
    cells = np.clip(size // (2 * reach.max()), 1, 1024).astype(np.int64)
    rules = _Rules(
        metric.hours, metric.share, float(ends_h[0]), float(ends_h[1]), metric.sigma, bool(metric.kept.min() < 1)
    )
    return _place(np.column_stack([velocity, snr, room, reach]), size, cells, rules, random)
