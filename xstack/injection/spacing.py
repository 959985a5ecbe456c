"""Place fakes so that none disturbs another, in as few passes as that allows.

A fake is tried at random places until it fits. Distances wrap around the box, so no place differs from any
other, and each fake's position is exactly uniform however full the pass becomes.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.motion.metric import Metric
from xstack.simd import kernel

_TRIES = 300
_APART, _APART_PER_DEX = 9.0, 3.0  # sigmas of the PSF: as far as peeling and vetting look; more for bright wings
_MOST_TAKEN = 0.05  # S/N that one fake's imprint on the static sky may take from another
_MOST_JOINED = 0.64  # of the information, that one track may find on two fakes together
_WINGS = 1.3  # Real PSFs overlap as a Gaussian this much wider does.


class _Rules(NamedTuple):
    hours: NDArray
    share: NDArray
    first_h: float
    last_h: float
    sigma: float
    static: bool
    fastest: float  # px/h, of the bank
    visits: NDArray  # pairs of times near which much of the information lies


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
def _share_near(hour: float, drift: float, rules: _Rules) -> float:
    """What a track collects of a source that it meets at `hour`, and leaves at `drift` px/h."""
    total = 0.0
    for i in range(len(rules.hours)):
        total += rules.share[i] * np.exp(-((drift * (rules.hours[i] - hour) / (2 * rules.sigma)) ** 2))
    return total


@kernel
def _joinable(dx: float, dy: float, own: NDArray, other: NDArray, rules: _Rules) -> bool:
    """Whether a track through one fake in one visit and the other in another would rival their own."""
    for k in range(len(rules.visits)):
        first, second = rules.visits[k, 0], rules.visits[k, 1]
        vx = (dx + own[0] * first - other[0] * second) / (first - second)
        vy = (dy + own[1] * first - other[1] * second) / (first - second)
        if np.hypot(vx, vy) < rules.fastest:
            ours = _share_near(first, np.hypot(vx - own[0], vy - own[1]), rules)
            if ours + _share_near(second, np.hypot(vx - other[0], vy - other[1]), rules) > _MOST_JOINED:
                return True
    return False


@kernel
def _disturb(dx: float, dy: float, own: NDArray, other: NDArray, rules: _Rules) -> bool:
    """For two fakes (dx, dy) apart at the epoch, each given as (vx, vy, S/N, room, reach)."""
    if dx * dx + dy * dy > (own[4] + other[4]) ** 2:
        return False
    vx, vy = own[0] - other[0], own[1] - other[1]
    hour = min(max(-(dx * vx + dy * vy) / (vx * vx + vy * vy + 1e-30), rules.first_h), rules.last_h)
    if np.hypot(dx + vx * hour, dy + vy * hour) < own[3] + other[3] or _joinable(dx, dy, own, other, rules):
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


def _rules(metric: Metric, ends_h: NDArray, fastest: float) -> _Rules:
    static, none = bool(metric.kept.min() < 1), np.empty((0, 2))
    rules = _Rules(metric.hours, metric.share, float(ends_h[0]), float(ends_h[1]), metric.sigma, static, fastest, none)
    times = np.quantile(metric.hours, (np.arange(6) + 0.5) / 6, weights=metric.share, method="inverted_cdf")
    # Where times are evenly spread, no track can leave one fake for another and keep much of both.
    pairs = [
        (first, second)
        for first, second in permutations(np.unique(times), 2)
        for drift in [_APART * metric.sigma / abs(first - second)]
        if _share_near(first, drift, rules) + _share_near(second, drift, rules) > _MOST_JOINED
    ]
    return rules._replace(visits=np.reshape(pairs, (-1, 2)))


def spread(
    velocity: NDArray, snr: NDArray, size: NDArray, metric: Metric, ends_h: NDArray, random: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Each fake's (x, y) in a box of `size`, and its pass. `ends_h` are the first and last times."""
    speed, wings = np.hypot(*velocity.T), 2 * _APART_PER_DEX * np.log10(np.maximum(snr / 10, 1))
    rules = _rules(metric, ends_h, float(speed.max()) + 4 * metric.margin)
    room = (metric.sigma * (_APART + wings) + speed * metric.exposure_h) / 2
    reach = speed * np.abs(ends_h).max() + room + rules.fastest * np.abs(np.diff(rules.visits)).max(initial=0) / 2
    cells = np.clip(size // (2 * reach.max()), 1, 1024).astype(np.int64)
    return _place(np.column_stack([velocity, snr, room, reach]), size, cells, rules, random)
