"""Orbits as the engine's tracks.

A state is the best line (x, y, vx, vy), then 1 / distance and the radial velocity, then the sizes of the few bends
that between them give the path of any orbit in the range. They are the principal components of many such paths.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.cube.stack import Stack
from xstack.dynamics.kepler import hg_dimming, propagate
from xstack.errors import InputError
from xstack.motion.metric import Metric, bin_times
from xstack.motion.orbits import Orbits, is_bound
from xstack.motion.paths import speed
from xstack.motion.sight import Sight, cartesian, orbits_along, paths_of, sight_of, split_paths
from xstack.motion.slices import Slice, bends_of, corners_of, make_slices, rms
from xstack.motion.space import Freedom, Space

FREE = 6
SLACK = 0.03  # An orbit counts as inside the range if its distance and speed are within this share of it.
_PLANNING_TIMES, _SAMPLES, _MOST_BENDS = 48, 600, 16
_LEFT_OVER, _OVER_A_TILE = 0.006, 0.2  # sigmas of the PSF, rms: what the bends leave out, and their change in a tile
_MISS = 0.9  # sigmas rms at the edge of a slice, for a mismatch budget of 1
_BEYOND = 0.1  # the prior on a bound orbit outside the range
_ZOOMS, _ENOUGH = 3, 20  # rounds of draws, and the fewest that describe an orbit
_DRAWS, _REACH = 2000, 4.0  # of an orbit's distance and radial velocity, and how many of their errors they span


def _quadratic(points: NDArray) -> NDArray:
    x, y = points.T
    return np.column_stack([np.ones(len(x)), x, y, x * x, x * y, y * y])


@dataclass(frozen=True)
class OrbitSpace(Space):
    motion: Orbits
    sight: Sight
    limits: NDArray  # (part, 1 / distance or radial velocity, low or high)
    sizes: NDArray  # (bend, exposure and (x, y)): gives the sizes of a path's bends, in px rms

    def _states(self, orbits: NDArray, paths: NDArray) -> NDArray:
        lines, left = split_paths(self.sight, paths)
        return np.column_stack([lines, orbits[:, 4:], left.reshape(len(left), self.sizes.shape[1]) @ self.sizes.T])

    def states_of(self, orbits: NDArray) -> NDArray:
        """For rows of `sight`'s six values."""
        return self._states(orbits, paths_of(self.sight, np.ascontiguousarray(orbits)))

    def settled(self, states: NDArray) -> NDArray:
        """Whole states, from their first six values."""
        wanted = np.array(states[..., :FREE], ndmin=2)
        wanted[:, 4:] = wanted[:, 4:].clip(*self._widest)
        return self._states(*orbits_along(self.sight, wanted)).reshape(*states.shape[:-1], 4 + self.bends.shape[-1])

    def states(self, part: int, xy: NDArray, velocity: NDArray) -> NDArray:
        middle, half = (velocity.max(axis=0) + velocity.min(axis=0)) / 2, np.ptp(velocity, axis=0) / 2 + 1e-9
        grid = np.indices((3, 3)).reshape(2, -1).T - 1
        exact = self.settled(
            np.column_stack(
                [np.tile(xy, (9, 1)), middle + half * grid, np.tile(self.limits[part].mean(axis=1), (9, 1))]
            )
        )
        bends = _quadratic((velocity - middle) / half) @ np.linalg.lstsq(_quadratic(grid), exact[:, 4:])[0]
        return np.column_stack([np.zeros_like(velocity), velocity, bends])

    def _slopes(self, state: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """A state's orbit, and the changes of the state and of the orbit with each of the first six values."""
        (orbit,), _ = orbits_along(self.sight, state[None, :FREE].copy())
        steps = np.array([1e-6, 1e-6, 1e-7, 1e-7, 1e-3 * orbit[4], 1e-5])
        changes = np.subtract(*(self.states_of(orbit + sign * np.diag(steps)) for sign in (1, -1))).T / (2 * steps)
        inverse = np.linalg.inv(changes[:FREE])
        return orbit, changes @ inverse, inverse

    def turns(self, part: int, state: NDArray) -> NDArray:
        turns = self._slopes(state)[1][:, 4:].T * np.ptp(self.limits[part], axis=1)[:, None]
        return np.ascontiguousarray(np.linalg.svd(turns[:, FREE:], full_matrices=True)[0].T @ turns)

    def brightness(self, state: NDArray) -> NDArray:
        """By the distances, and by the phase as for an asteroid with G = 0.15."""
        start = cartesian(self.sight, orbits_along(self.sight, state[None, :FREE].copy())[0])
        places = propagate(start, np.append(self.sight.days, 0))[:, :3]
        mag = dimming(places, np.concatenate([self.sight.observer, self.sight.earth[None, :3]]))
        return 10 ** (-0.4 * np.clip(mag[:-1] - mag[-1], -1, 5))

    def _draws(self, state: NDArray, low: NDArray, high: NDArray) -> NDArray:
        """Changes to the distance and the radial velocity, spread over a box evenly in log distance."""
        unit = np.column_stack([(np.arange(_DRAWS) + 0.5) / _DRAWS, np.arange(_DRAWS) * 0.6180339887 % 1])
        return (
            np.column_stack([low[0] * (high[0] / low[0]) ** unit[:, 0], low[1] + unit[:, 1] * (high - low)[1]])
            - state[4:FREE]
        )

    @property
    def _range(self) -> NDArray:
        """(low or high, value), of all the parts."""
        ends = np.array([self.limits[..., 0].min(axis=0), self.limits[..., 1].max(axis=0)])
        return ends * [[1 / (1 + SLACK), 1], [1 + SLACK, 1]]

    @property
    def _widest(self) -> NDArray:
        """Likewise, how far any fit may stray."""
        return self._range * [[0.1, 5], [3, 5]]

    def freedom(self, state: NDArray) -> Freedom:
        """The prior is a little wider than the orbits of the range that have this line, if there are any."""
        orbit, tangent, inverse = self._slopes(state)
        changes, prior, centre = self._draws(state, *self._range), np.zeros((FREE, FREE)), state[:FREE].copy()
        allowed = self.motion.allows(cartesian(self.sight, orbit + changes @ inverse[:, 4:].T), SLACK)
        if allowed.sum() > 5:
            centre[4:] += (changes := changes[allowed]).mean(axis=0)
        prior[4:, 4:] = np.diag(1 / (2 * changes.var(axis=0) + 1e-4 * np.ptp(self._range, axis=0) ** 2))
        return Freedom(tangent, prior, centre, self.settled, self.brightness(state))

    def posterior(self, track: np.void) -> tuple[NDArray, NDArray, bool]:
        """Orbits that fit a refined track, as `sight` has them, their weights, and whether any is of the range.

        The prior is uniform in distance and radial velocity over bound orbits, and lower outside the range, so that
        the range does not cut an interval short. If no bound orbit fits, it is over any orbits.
        """
        state, size = track["state"], np.sqrt(np.abs(np.diag(track["precision"]))) + 1e-30
        # What the static sky takes is approximate, and may leave less than nothing of a direction.
        strengths, ways = np.linalg.eigh(track["precision"] / size / size[:, None])
        ways, known = ways * size[:, None], strengths > 1e-9
        precision = ways * np.where(known, strengths, 1e-9) @ ways.T
        pull = ways[:, known] @ (ways[:, known].T @ (track["pull"] / size**2))
        orbit, _, inverse = self._slopes(state)
        line = np.linalg.inv(precision[:4, :4])
        follows = -line @ precision[:4, 4:]  # how the line must change with the other two
        tight, slope = precision[4:, 4:] + precision[4:, :4] @ follows, pull[4:] + pull[:4] @ follows
        spread = np.linalg.inv(tight + np.diag(np.ptp(self._range, axis=0) ** -2.0) / 25)
        box = state[4:FREE] + spread @ slope + _REACH * np.sqrt(np.diag(spread)) * np.array([[-1], [1]])
        noise = np.random.default_rng(0).multivariate_normal(line @ pull[:4], line, _DRAWS, check_valid="ignore")
        least = slope @ spread @ slope / 2 - _REACH**2 / 2

        def drawn(ends: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
            changes = self._draws(state, *ends)
            orbits = orbit + np.column_stack([changes @ follows.T + noise, changes]) @ inverse.T
            fit = changes @ slope - ((changes @ tight) * changes).sum(axis=1) / 2
            return state[4:FREE] + changes, orbits, cartesian(self.sight, orbits), fit

        ends = box.clip(*self._range * [[1 / 3, 1.5], [1.5, 1.5]])
        for _ in range(_ZOOMS):  # Few of the first draws may be both bound and near the pixels' liking.
            values, orbits, states, fit = drawn(ends)
            if not (good := is_bound(states, SLACK) & (fit > least)).any():
                break
            margin = np.ptp(ends, axis=0) / np.sqrt(_DRAWS) * 2
            ends = np.clip([values[good].min(axis=0) - margin, values[good].max(axis=0) + margin], *ends)
        inside = good & self.motion.allows(states, SLACK)
        prior = np.where(inside, 1, _BEYOND * good)
        if good.sum() < _ENOUGH:
            (values, orbits, _, fit), prior = drawn(box.clip(*self._widest)), np.ones(_DRAWS)
        weights = np.exp(np.minimum(fit - np.sort(fit[prior > 0])[-_ENOUGH], 0)) * prior / values[:, 0]
        return orbits, weights / weights.sum(), bool(inside.any() and good.sum() >= _ENOUGH)

    def outside(self, tracks: NDArray) -> NDArray:
        return np.array([track["snr"] > 3 and not self.posterior(track)[2] for track in tracks], bool)


def dimming(places: NDArray, observer: NDArray) -> NDArray:
    """Magnitudes fainter than H."""
    r, delta = np.linalg.norm(places, axis=-1), np.linalg.norm(places - observer, axis=-1)
    return hg_dimming(
        r, delta, np.arccos(np.clip((places * (places - observer)).sum(axis=-1) / r / delta, -1, 0.9999999))
    )


def _sample(slices: list[Slice], sight: Sight) -> NDArray:
    """The first six values of states all over the slices, out to their edges and a little beyond."""
    random = np.random.default_rng(0)
    chosen = [slices[k] for k in np.linspace(0, len(slices) - 1, _SAMPLES).round().astype(int)]
    ends = np.array([each.extremes[random.integers(len(each.extremes), size=2), 2:] for each in chosen])
    limits, unit = np.array([each.limits for each in chosen]), random.random((_SAMPLES, 5))
    xy, velocity = (
        sight.box[0] + (2 * unit[:, :2] - 1) * sight.box[1],
        ends[:, 0] + unit[:, 2:3] * np.diff(ends, axis=1)[:, 0],
    )
    return np.column_stack([xy, velocity, limits[..., 0] + unit[:, 3:] * np.diff(limits)[..., 0]])


def _bends(sight: Sight, moving: NDArray, stack: Stack, wanted: NDArray, metric: Metric) -> tuple[NDArray, NDArray]:
    """The stack's `bends`, and the matrix that gives their sizes."""
    orbits, paths = orbits_along(sight, wanted)
    lines, left = split_paths(sight, paths)
    if not np.abs(lines - wanted[:, :4])[:, :2].max() < 1:
        raise InputError(
            "These orbits turn too far during the exposures. Search a shorter span, or raise --distance or --nearest."
        )
    root = np.repeat(np.sqrt(stack.share), 2)
    care = metric.coarseness(speed(lines))[:, None] ** -2  # A fast track soon leaves the data.
    sizes, strength, shapes = np.linalg.svd(left.reshape(len(left), -1) * root * care, full_matrices=False)
    rest = np.sqrt(np.cumsum((sizes * strength)[:, ::-1] ** 2, axis=1)[:, ::-1])
    count = int(np.clip((np.quantile(rest, 0.99, axis=0) > _LEFT_OVER * metric.sigma).sum(), 2, _MOST_BENDS))
    half = np.maximum(stack.exposure_h, 1e-3) / 48
    before, after = (
        paths_of(sight._replace(days=sight.days + step, observer=sight.observer + moving * step[:, None]), orbits)
        for step in (-half, half)
    )
    both = np.stack([left, (after - before) / (48 * half[:, None]) - lines[:, None, 2:]], axis=2)
    bends = np.tensordot(both, sizes[:, :count] * care / np.maximum(strength[:count], 1e-9), (0, 0))
    return np.pad(bends, [(0, 0)] * 3 + [(2, 0)]), shapes[:count] * root


def orbit_space(motion: Orbits, stack: Stack, metric: Metric, wcs: str, mismatch: float) -> OrbitSpace:
    sight, moving = sight_of(stack, wcs)
    # Slices are chosen on fewer times. Each stands for its neighbours, and is picked from them by turns.
    starts, _, share = (
        bin_times(stack.hours, stack.share, _PLANNING_TIMES)
        if len(stack) > _PLANNING_TIMES
        else (np.arange(len(stack)), 0, stack.share)
    )
    few = sight.at(
        starts + (np.arange(len(starts)) * 0.6180339887 % 1 * np.diff(starts, append=len(stack))).astype(int), share
    )
    slices = make_slices(motion, few, share, metric, _MISS * metric.sigma * np.sqrt(mismatch))
    sample = _sample(slices, sight)
    bends, sizes = _bends(sight, moving, stack, sample, metric)
    nearest = max(slices, key=lambda each: each.limits[0, 1])
    lines = np.concatenate(
        [np.column_stack([np.tile(xy, (8, 1)), nearest.extremes[:, 2:]]) for xy in corners_of(sight)]
    )
    middle, *corners = bends_of(few, lines, nearest.limits[None, :, 1])[0].reshape(5, 8, -1, 2)
    change = float((rms(np.array(corners) - middle, share) / metric.coarseness(speed(nearest.extremes))).max()) + 1e-9
    widest = _OVER_A_TILE * metric.sigma / change * float(np.hypot(*sight.box[1])) * np.sqrt(2)
    misses, limits = (np.array([getattr(each, name) for each in slices]) for name in ("misses", "limits"))
    return OrbitSpace([each.region for each in slices], bends, misses, widest, motion, sight, limits, sizes)
