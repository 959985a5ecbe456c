"""Place fakes so that none disturbs another, in as few passes as that allows.

A fake is tried at random places until it fits. Distances wrap around the box, so no place differs from any
other, and each fake's position is exactly uniform however full the pass becomes.
"""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube.stack import Stack
from xstack.injection.view import sway
from xstack.motion.metric import Metric
from xstack.motion.paths import speed
from xstack.simd import kernel

_TRIES = 300
_APART, _APART_PER_DEX = 9.0, 3.0  # sigmas of the PSF: as far as peeling and vetting look; more for bright wings
_MOST_TAKEN = 0.05  # S/N that one fake's imprint on the static sky may take from another
_MOST_JOINED = 0.64  # of the information, that one track may find on two fakes together
_WINGS = 1.3  # Real PSFs overlap as a Gaussian this much wider does.
_SNR, _ROOM, _REACH, _SWAY, _STATE = range(5)  # the columns of a fake's row


class Curved(NamedTuple):
    """What more is needed for orbits."""

    stack: Stack
    depth: float  # the share of the information from which a pixel's static sky is made


class _Rules(NamedTuple):
    hours: NDArray
    share: NDArray
    first_h: float
    last_h: float
    sigma: float
    most_taken: float  # infinite with no static sky
    common: NDArray  # the velocity at the middle of the bank
    fastest: float  # px/h from that, to its edge
    visits: NDArray  # pairs of times near which much of the information lies
    bends: NDArray  # (time, (x, y), value)


@kernel
def _closest(x: float, y: float, vx: float, vy: float, first: float, last: float) -> float:
    """The square of the least distance from the origin of a point that moves in a line from one time to another."""
    time = min(max(-(x * vx + y * vy) / (vx * vx + vy * vy + 1e-30), first), last)
    return (x + vx * time) ** 2 + (y + vy * time) ** 2


@kernel
def _path(x: float, y: float, state: NDArray, rules: _Rules) -> NDArray:
    """(time, (x, y)), with its line moved to start at (x, y)."""
    path = np.empty((len(rules.hours), 2))
    for i in range(len(path)):
        path[i, 0], path[i, 1] = x + state[2] * rules.hours[i], y + state[3] * rules.hours[i]
        for k in range(4, len(state)):
            path[i, 0] += state[k] * rules.bends[i, 0, k - 4]
            path[i, 1] += state[k] * rules.bends[i, 1, k - 4]
    return path


@kernel
def _meet(apart: NDArray, room: float) -> bool:
    """Whether a path comes within `room` of the origin."""
    for i in range(len(apart) - 1):
        x, y = apart[i, 0], apart[i, 1]
        if _closest(x, y, apart[i + 1, 0] - x, apart[i + 1, 1] - y, 0.0, 1.0) < room**2:
            return True
    return False


@kernel
def _through_the_sky(ours: NDArray, other: NDArray, rules: _Rules) -> float:
    """How much two tracks overlap when every exposure of one is set against every exposure of the other."""
    width, total, state = (2 * _WINGS * rules.sigma) ** 2, 0.0, other[_STATE:]
    theirs, near = _path(0.0, 0.0, state, rules), (np.sqrt(12 * width) + other[_SWAY]) ** 2
    for i in range(len(ours)):
        x, y = ours[i, 0], ours[i, 1]
        if _closest(x, y, -state[2], -state[3], rules.first_h, rules.last_h) < near:
            for j in range(len(theirs)):
                square = (x - theirs[j, 0]) ** 2 + (y - theirs[j, 1]) ** 2
                if square < 40 * width:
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
def _joinable(dx: float, dy: float, own: NDArray, other: NDArray, sway: float, rules: _Rules) -> bool:
    """Whether a track through one fake in one visit and the other in another would rival their own."""
    for k in range(len(rules.visits)):
        first, second = rules.visits[k, 0], rules.visits[k, 1]
        vx = (dx + own[0] * first - other[0] * second) / (first - second)
        vy = (dy + own[1] * first - other[1] * second) / (first - second)
        if np.hypot(vx - rules.common[0], vy - rules.common[1]) < rules.fastest + 2 * sway / abs(first - second):
            ours = _share_near(first, np.hypot(vx - own[0], vy - own[1]), rules)
            if ours + _share_near(second, np.hypot(vx - other[0], vy - other[1]), rules) > _MOST_JOINED:
                return True
    return False


@kernel
def _disturb(dx: float, dy: float, own: NDArray, other: NDArray, rules: _Rules) -> bool:
    """For the rows of two fakes that are placed (dx, dy) apart."""
    if dx * dx + dy * dy > (own[_REACH] + other[_REACH]) ** 2:
        return False
    a, b, room, sway = own[_STATE:], other[_STATE:], own[_ROOM] + other[_ROOM], own[_SWAY] + other[_SWAY]
    dx, dy = dx + (a[0] - b[0]), dy + (a[1] - b[1])
    near = _closest(dx, dy, a[2] - b[2], a[3] - b[3], rules.first_h, rules.last_h) < (room + sway) ** 2
    if near and (sway == 0 or _meet(_path(dx, dy, a - b, rules), room)):
        return True
    if _joinable(dx, dy, a[2:4], b[2:4], sway, rules):
        return True
    snr = max(own[_SNR], other[_SNR])
    return snr > rules.most_taken and snr * _through_the_sky(_path(dx, dy, a, rules), other, rules) > rules.most_taken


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


def _rules(metric: Metric, ends_h: NDArray, velocity: NDArray, curved: Curved | None) -> _Rules:
    taken, common = _MOST_TAKEN if metric.kept.min() < 1 else np.inf, np.zeros(2)
    bends = np.zeros((len(metric.hours), 2, 0))
    if curved:  # Orbits share most of their motion, so their bank is far smaller than their speeds.
        taken, common = taken * curved.depth, (velocity.max(axis=0) + velocity.min(axis=0)) / 2
        bends = np.apply_along_axis(partial(np.interp, metric.hours, curved.stack.hours), 0, curved.stack.bends[:, 0])
    fastest, (first_h, last_h) = float(np.hypot(*(velocity - common).T).max()) + 4 * metric.margin, ends_h.tolist()
    visits, bends = np.empty((0, 2)), np.ascontiguousarray(bends)
    rules = _Rules(metric.hours, metric.share, first_h, last_h, metric.sigma, taken, common, fastest, visits, bends)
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
    states: NDArray,
    snr: NDArray,
    size: NDArray,
    metric: Metric,
    ends_h: NDArray,
    random: np.random.Generator,
    curved: Curved | None = None,
) -> tuple[NDArray, NDArray]:
    """Each track's shift (x, y) into a box of `size`, and its pass. `ends_h` are the first and last times."""
    speeds, wings = speed(states), 2 * _APART_PER_DEX * np.log10(np.maximum(snr / 10, 1))
    rules, aside = _rules(metric, ends_h, states[:, 2:4], curved), sway(states, curved.stack) if curved else 0 * snr
    room = (metric.sigma * (_APART + wings) + speeds * metric.exposure_h) / 2
    reach = speeds * np.abs(ends_h).max() + room + rules.fastest * np.abs(np.diff(rules.visits)).max(initial=0) / 2
    reach += 2 * aside + np.hypot(*states[:, :2].T)
    cells = np.clip(size // (2 * reach.max()), 1, 1024).astype(np.int64)
    return _place(np.column_stack([snr, room, reach, aside, states]), size, cells, rules, random)
