"""Cut a range of orbits into slices of distance and radial velocity, within each of which paths bend alike."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from xstack.dynamics.kepler import GM_SUN
from xstack.errors import InputError
from xstack.motion.metric import Metric
from xstack.motion.orbits import Orbits
from xstack.motion.paths import speed
from xstack.motion.region import Polygons
from xstack.motion.sight import Sight, from_cartesian, orbits_along, paths_of, split_paths

MOST_SLICES = 5000
_MOST_CUTS = 6  # at once, as the bend is not linear in distance
_CORNERS = np.array([[0, 0], [-1, -1], [-1, 1], [1, -1], [1, 1]])


@dataclass(frozen=True)
class Slice:
    limits: NDArray  # (1 / distance or radial velocity, low or high)
    region: Polygons
    misses: NDArray  # px rms, from its middle to its edge, in each of the two
    extremes: NDArray  # some lines (x, y, vx, vy) at the edge of its region


def directions(sight: Sight, xy: NDArray) -> NDArray:
    """Toward some pixels, but for the distortion."""
    toward = np.column_stack([np.ones(len(xy)), (xy - sight.to_pixels[0]) @ sight.to_plane]) @ sight.axes
    return toward / np.linalg.norm(toward, axis=1, keepdims=True)


def corners_of(sight: Sight) -> NDArray:
    """The middle of the data, and their corners."""
    return sight.box[0] + _CORNERS * sight.box[1]


def _region(motion: Orbits, sight: Sight, inverses: NDArray) -> tuple[Polygons, NDArray] | None:
    toward = directions(sight, corners_of(sight))
    places = sight.earth[:3] + (toward / np.linspace(inverses[0], inverses[1], 4)[:, None, None]).reshape(-1, 3)
    clouds = [split_paths(sight, paths_of(sight, from_cartesian(sight, each)))[0] for each in motion.outlines(places)]
    if not clouds:
        return None
    lines = np.concatenate(clouds)
    ends = (lines[:, 2:] @ np.concatenate([_CORNERS[1:], np.eye(2), -np.eye(2)]).T).argmax(axis=0)
    return Polygons.around([cloud[:, 2:] for cloud in clouds]), lines[ends]


def bends_of(sight: Sight, lines: NDArray, values: NDArray) -> NDArray:
    """(value, line, time, (x, y)), for rows of (1 / distance, radial velocity)."""
    wanted = np.concatenate([np.column_stack([lines, np.tile(each, (len(lines), 1))]) for each in values])
    return split_paths(sight, orbits_along(sight, wanted)[1])[1].reshape(len(values), len(lines), -1, 2)


def rms(offsets: NDArray, share: NDArray) -> NDArray:
    return np.sqrt((offsets**2).sum(axis=-1) @ share)


def _misses(sight: Sight, share: NDArray, metric: Metric, limits: NDArray, extremes: NDArray) -> NDArray:
    """Trailed tracks may miss by more, so the worst may be the fastest that is not."""
    middle, slower = limits.mean(axis=1), extremes.copy()
    slower[:, 2:] /= metric.coarseness(speed(extremes))[:, None]
    ends = [[end if k == axis else middle[k] for k in range(2)] for axis in range(2) for end in limits[axis]]
    own, *others = bends_of(sight, lines := np.concatenate([extremes, slower]), np.array([middle, *ends]))
    return (rms(np.array(others) - own, share) / metric.coarseness(speed(lines))).reshape(2, -1).max(axis=1)


def make_slices(motion: Orbits, sight: Sight, share: NDArray, metric: Metric, most_miss: float) -> list[Slice]:
    """Slices in which no orbit bends over `most_miss` px rms from the middle one of its line, in either value."""
    near, far = motion.deltas(sight.earth[:3], directions(sight, corners_of(sight)))
    escape = np.sqrt(2 * GM_SUN / motion.distance.value[0])
    waiting = [np.array([[1 / far, 1 / near], [-escape, escape]])]
    done: list[Slice] = []
    regions: dict[bytes, tuple[Polygons, NDArray] | None] = {}
    while waiting:
        limits = waiting.pop()
        if (key := limits[0].tobytes()) not in regions:
            regions[key] = _region(motion, sight, limits[0])
        places = sight.earth[:3] + sight.axes[0] / np.linspace(limits[0, 0], limits[0, 1], 9)[:, None]
        limits[1] = np.clip(
            limits[1], *np.sqrt(2 * GM_SUN / np.linalg.norm(places, axis=1).min()) * np.array([-1.01, 1.01])
        )
        if (found := regions[key]) is None or limits[1, 0] == limits[1, 1]:
            continue
        misses = _misses(sight, share, metric, limits, found[1])
        if not len(done) + len(waiting) + np.maximum(misses / most_miss, 1).prod() / 10 < MOST_SLICES:
            raise InputError(
                f"The bank is too large to finish: over {MOST_SLICES:,} steps of distance and radial velocity. "
                "Narrow --distance or --inclination, raise --nearest, or search a shorter span of time."
            )
        if (misses <= most_miss).all():
            done.append(Slice(limits, found[0], misses, found[1]))
            continue
        # Distance first: how much the radial velocity matters depends on it.
        cuts = np.minimum(np.ceil(misses / most_miss), _MOST_CUTS).astype(int)
        cuts = np.maximum(cuts * [1, cuts[0] <= 1], 1)
        pieces = (pairwise(np.linspace(ends[0], ends[1], count + 1)) for ends, count in zip(limits, cuts, strict=True))
        waiting += map(np.array, product(*pieces))
    if not done:
        raise InputError(
            "No orbit with an inclination of {:g} to {:g} degrees".format(*motion.inclination.value)
            + " passes through this field, which is too far from the ecliptic. Widen --inclination."
        )
    return done
