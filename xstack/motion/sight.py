"""From an orbit to its path over the pixels, and back.

An orbit is given as Bernstein and Khushalani (2000) do, by how it looks from the Earth's centre at the epoch: its
place and rate on a tangent plane, the inverse of its distance, and its speed along the line of sight. The path is
nearly linear in these six, so a short arc leaves only the last two loose. The motion is about the Sun alone: a fitted
orbit takes up the planets' pull over the weeks of a campaign.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube.astrometry import PixelMap, Sky, grid_points
from xstack.cube.boxes import Box
from xstack.cube.stack import Stack
from xstack.dynamics.kepler import C_AU_DAY, GM_SUN, advance
from xstack.dynamics.observers import heliocentric, tdb
from xstack.errors import InputError
from xstack.simd import kernel

_MOST_STEPS, _SETTLED_PX = 20, 1e-4
_BEYOND = 1.3  # half-widths of the data, out to which the WCS's distortion is followed
_GRAZING = 0.05  # the cosine of the angle from the field at which the tangent plane is cut off


class Sight(NamedTuple):
    """Times are days from the epoch, vectors are heliocentric ICRF in au, and pixels are the stack's indices."""

    days: NDArray
    observer: NDArray  # (time, 3)
    line: NDArray  # (2, time): the weights that give a path's best (place, px/h)
    earth: NDArray  # its state at the epoch
    axes: NDArray  # toward the field, east and north
    to_pixels: NDArray  # (3, 2), from (1, east, north) on the tangent plane
    to_plane: NDArray  # (2, 2), from steps in pixels
    box: NDArray  # the middle and the half-size of the data, each as (x, y)
    distortion: NDArray  # (power of x, power of y, 2), added to `to_pixels`

    def at(self, times: NDArray, share: NDArray) -> "Sight":
        """At some of its times, each with its share of the information."""
        days = self.days[times]
        return self._replace(days=days, observer=self.observer[times], line=_line(days * 24, share))


def _line(hours: NDArray, share: NDArray) -> NDArray:
    design = np.column_stack([np.ones(len(hours)), hours])
    return np.ascontiguousarray(np.linalg.solve(design.T * share @ design, design.T * share))


def _mapping(stack: Stack, wcs: str) -> tuple[NDArray, ...]:
    bounds = stack.bounds
    xy = grid_points(bounds, 25)
    toward = Sky(wcs).to_sky(xy + stack.origin).cartesian.xyz.value.T
    middle = toward[len(xy) // 2]
    if not (toward @ middle > 0.7).all():
        raise InputError("The exposures cover over 45 degrees of sky, which is too much for one orbit search.")
    east = np.cross([0, 0, 1] if abs(middle[2]) < 0.9 else [1, 0, 0], middle)
    axes = np.array([middle, east := east / np.linalg.norm(east), np.cross(middle, east)])
    plane = toward @ axes.T / (toward @ middle)[:, None]
    to_pixels = np.linalg.lstsq(plane, xy)[0]
    fitted = PixelMap.fit(plane @ to_pixels, xy - plane @ to_pixels, Box(*bounds))
    distortion, size = np.zeros((fitted.degree + 1, fitted.degree + 1, 2)), np.array(bounds.shape[::-1])
    distortion[tuple(np.transpose([(n - k, k) for n in range(fitted.degree + 1) for k in range(n + 1)]))] = (
        fitted.coefficients
    )
    box = np.array([[bounds.x0, bounds.y0] + (size - 1) / 2, size / 2])
    return axes, np.ascontiguousarray(to_pixels), np.linalg.inv(to_pixels[1:]), box, distortion


def sight_of(stack: Stack, wcs: str) -> tuple[Sight, NDArray]:
    """At the middles of the exposures, and the observer's velocity then."""
    observer = heliocentric(stack.mjd_utc, stack.observer)
    epoch = np.array([stack.epoch_mjd_utc])
    days, (earth,) = tdb(stack.mjd_utc) - tdb(epoch), heliocentric(epoch, np.zeros((1, 6)))
    line = _line(stack.hours, stack.share)
    return Sight(days, observer[:, :3].copy(), line, earth.copy(), *_mapping(stack, wcs)), observer[:, 3:]


@kernel
def _cartesian(sight: Sight, orbit: NDArray, out: NDArray) -> None:
    """The state when the light left that reaches the Earth at the epoch."""
    length, along, earth_along = np.sqrt(1 + orbit[0] ** 2 + orbit[1] ** 2), 0.0, 0.0
    for k in range(3):
        out[k] = (sight.axes[0, k] + orbit[0] * sight.axes[1, k] + orbit[1] * sight.axes[2, k]) / length
        out[3 + k] = (orbit[2] * sight.axes[1, k] + orbit[3] * sight.axes[2, k]) / length / orbit[4]
        along, earth_along = along + out[k] * out[3 + k], earth_along + out[k] * sight.earth[3 + k]
    for k in range(3):
        out[3 + k] += sight.earth[3 + k] + (orbit[5] - along - earth_along) * out[k]
        out[k] = sight.earth[k] + out[k] / orbit[4]


@kernel
def cartesian(sight: Sight, orbits: NDArray) -> NDArray:
    states = np.empty((len(orbits), 6))
    for row in range(len(orbits)):
        _cartesian(sight, orbits[row], states[row])
    return states


def from_cartesian(sight: Sight, states: NDArray) -> NDArray:
    """The inverse of `cartesian`."""
    apart = states - sight.earth
    (depth, *place), (closing, *rate) = sight.axes @ apart[:, :3].T, sight.axes @ apart[:, 3:].T
    plane, distance = np.array(place) / depth, np.linalg.norm(apart[:, :3], axis=1)
    away = (apart[:, :3] * states[:, 3:]).sum(axis=1) / distance
    return np.column_stack([*plane, *((rate - plane * closing) / depth), 1 / distance, away])


@kernel
def _trace(sight: Sight, orbit: NDArray, state: NDArray, path: NDArray) -> None:
    """Fill `path` (time, (x, y)). `state` is scratch."""
    _cartesian(sight, orbit, state)
    axes, to_pixels, box, distortion = sight.axes, sight.to_pixels, sight.box, sight.distortion
    for i in range(len(sight.days)):
        x, y, z, vx, vy, vz = advance(state, sight.days[i], GM_SUN)
        x, y, z = x - sight.observer[i, 0], y - sight.observer[i, 1], z - sight.observer[i, 2]
        late = (np.sqrt(x * x + y * y + z * z) - 1 / orbit[4]) / C_AU_DAY
        x, y, z = x - vx * late, y - vy * late, z - vz * late
        depth = max(x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2], _GRAZING * np.sqrt(x * x + y * y + z * z))
        east = (x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2]) / depth
        north = (x * axes[2, 0] + y * axes[2, 1] + z * axes[2, 2]) / depth
        for axis in range(2):
            path[i, axis] = to_pixels[0, axis] + east * to_pixels[1, axis] + north * to_pixels[2, axis]
        u = min(max((path[i, 0] - box[0, 0]) / box[1, 0], -_BEYOND), _BEYOND)
        v = min(max((path[i, 1] - box[0, 1]) / box[1, 1], -_BEYOND), _BEYOND)
        for axis in range(2):
            total = 0.0
            for j in range(len(distortion) - 1, -1, -1):
                inner = 0.0
                for k in range(len(distortion) - 1 - j, -1, -1):
                    inner = inner * v + distortion[j, k, axis]
                total = total * u + inner
            path[i, axis] += total


@kernel
def paths_of(sight: Sight, orbits: NDArray) -> NDArray:
    """(orbit, time, (x, y))."""
    paths, state = np.empty((len(orbits), len(sight.days), 2)), np.empty(6)
    for row in range(len(orbits)):
        _trace(sight, orbits[row], state, paths[row])
    return paths


@kernel
def orbits_along(sight: Sight, wanted: NDArray) -> tuple[NDArray, NDArray]:
    """The orbits, and their paths, for rows of a best line (x, y, vx, vy) and an orbit's own last two values."""
    orbits, paths = np.zeros((len(wanted), 6)), np.empty((len(wanted), len(sight.days), 2))
    state, miss = np.empty(6), np.empty((2, 2))
    for row in range(len(wanted)):
        orbit, path = orbits[row], paths[row]
        orbit[4], orbit[5] = wanted[row, 4], wanted[row, 5]
        for axis in range(2):
            miss[0, axis], miss[1, axis] = wanted[row, axis] - sight.to_pixels[0, axis], wanted[row, 2 + axis]
        for _ in range(_MOST_STEPS):
            for axis in range(2):
                orbit[axis] += miss[0, 0] * sight.to_plane[0, axis] + miss[0, 1] * sight.to_plane[1, axis]
                orbit[2 + axis] += 24 * (miss[1, 0] * sight.to_plane[0, axis] + miss[1, 1] * sight.to_plane[1, axis])
            _trace(sight, orbit, state, path)
            for k in range(2):
                for axis in range(2):
                    miss[k, axis] = wanted[row, 2 * k + axis] - (sight.line[k] * path[:, axis]).sum()
            if np.abs(miss[0]).sum() + 24 * abs(sight.days[0]) * np.abs(miss[1]).sum() < _SETTLED_PX:
                break
    return orbits, paths


def split_paths(sight: Sight, paths: NDArray) -> tuple[NDArray, NDArray]:
    """Paths as their best lines (x, y, vx, vy), and what is left."""
    lines = sight.line @ paths
    return lines.reshape(-1, 4), paths - lines[:, :1] - lines[:, 1:] * 24 * sight.days[:, None]
