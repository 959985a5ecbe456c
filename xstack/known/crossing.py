"""Which known objects cross the exposures, and their paths over the pixels."""

from dataclasses import dataclass, field

import numpy as np
from astropy.coordinates import SkyCoord
from numpy.typing import NDArray

from xstack.cube.astrometry import Sky
from xstack.cube.stack import Stack
from xstack.dynamics.cull import near_field
from xstack.dynamics.kepler import hg_dimming
from xstack.dynamics.orbits import KnownOrbits
from xstack.dynamics.sky import DEFAULT_G, observe
from xstack.motion.space import Freedom, Space
from xstack.tasks import Runner
from xstack.workspace import Arrays

_PER_TASK, _MOST_PLACES = 100_000, 200_000  # orbits; and objects times exposures at once
_FAR = 1000  # px off the data. Further out the WCS means nothing, and a path is held there.
_AT_MIDDLE = ("ra", "dec", "rate_ra", "rate_dec", "distance", "delta", "mag", "model_error")


def path_dtype(exposures: int) -> np.dtype:
    """`orbit` is a row of the catalogue. `line` and `bend` make the path, and `on` is where the exposures hold it.

    `light`, `xy`, the WCS's `jacobian` and the ephemeris are about one of those exposures, the `middle`.
    """
    whole = [("orbit", "i8"), ("middle", "i8"), ("line", "f8", 4), ("xy", "f8", 2), ("jacobian", "f8", (2, 2))]
    each = [("bend", "f8", (exposures, 2, 2)), ("light", "f8", (exposures,)), ("on", "?", (exposures,))]
    return np.dtype([*whole, *each, *((name, "f8") for name in _AT_MIDDLE)])


@dataclass(frozen=True)
class KnownSpace(Space):
    """Some known paths. Each has a bend of its own, which is 1 in its state and 0 in the others'."""

    light: NDArray

    @classmethod
    def of(cls, paths: NDArray) -> "KnownSpace":
        return cls([], np.moveaxis(paths["bend"], 0, -1).copy(), np.zeros((0, 0)), np.inf, paths["light"])

    def with_bends(self, lines: NDArray) -> NDArray:
        return np.column_stack([lines, np.eye(len(self.light))])

    def brightness(self, state: NDArray) -> NDArray:
        return self.light[state[4:].argmax()]

    def freedom(self, state: NDArray) -> Freedom:
        return Freedom.first(2, len(state))._replace(brightness=self.brightness(state))

    def outside(self, tracks: NDArray) -> NDArray:
        return np.zeros(len(tracks), bool)


@dataclass(frozen=True)
class _Task:
    first: int
    orbits: KnownOrbits = field(repr=False)


def _cones(stack: Stack, sky: Sky) -> tuple[NDArray, NDArray, NDArray]:
    """The RA, Dec and radius, in degrees, of each exposure's."""
    corners = stack.footprints[:, [[2, 0], [2, 1], [3, 0], [3, 1]]] + stack.origin - 0.5
    middle = sky.to_sky(corners.mean(axis=1))
    radius = sky.to_sky(corners.reshape(-1, 2)).reshape(-1, 4).separation(middle[:, None]).deg.max(axis=1)
    return middle.ra.deg, middle.dec.deg, 1.05 * radius


def _pixels(stack: Stack, sky: Sky, seen: dict[str, NDArray]) -> NDArray:
    xy, real = np.full((*seen["ra"].shape, 2), np.nan), np.isfinite(seen["ra"])
    if real.any():
        xy[real] = sky.to_pixels(SkyCoord(seen["ra"][real], seen["dec"][real], unit="deg")) - stack.origin
    return np.nan_to_num(xy, nan=-_FAR).clip(-_FAR, np.array(stack.shape[::-1]) + _FAR)


def _fill(path: np.void, stack: Stack, sky: Sky, xy: NDArray, seen: dict[str, NDArray], g: float) -> None:
    on, hours, rates = path["on"], stack.hours, np.zeros_like(xy)
    share = stack.share * on / (stack.share @ on)
    away = hours - share @ hours
    path["middle"] = middle = np.where(on, np.abs(away), np.inf).argmin()
    jacobians, on_sky = sky.jacobian(xy[on] + stack.origin), np.column_stack([seen["rate_ra"], seen["rate_dec"]])
    rates[on] = np.linalg.solve(jacobians, on_sky[on, :, None])[..., 0]
    velocity = share * away @ xy / (share @ away**2) if np.ptp(hours[on]) else rates[middle]
    path["line"] = *(start := share @ xy - velocity * (share @ hours)), *velocity
    path["bend"] = np.stack([xy - start - velocity * hours[:, None], rates - velocity], axis=1)
    path["xy"], path["jacobian"] = xy[middle], jacobians[on[:middle].sum()]
    mag = hg_dimming(seen["distance"], seen["delta"], np.radians(seen["phase"]), g)
    with np.errstate(invalid="ignore"):
        path["light"] = 10 ** (-0.4 * np.nan_to_num(mag - mag[middle]).clip(-5, 5))
    for name in _AT_MIDDLE:
        path[name] = seen[name][middle]


def _paths(stack: Stack, sky: Sky, orbits: KnownOrbits, rows: NDArray) -> NDArray:
    seen = observe(orbits[rows], stack.mjd_utc, stack.observer, errors=True)
    xy, edges = _pixels(stack, sky, seen), stack.footprints - 0.5
    on = ((xy[..., ::-1] > edges[:, ::2]) & (xy[..., ::-1] < edges[:, 1::2])).all(axis=-1)
    paths = np.zeros(len(held := np.flatnonzero(on.any(axis=1))), path_dtype(len(stack)))
    paths["orbit"], paths["on"], slopes = rows[held], on[held], np.nan_to_num(orbits.g[rows], nan=DEFAULT_G)
    for path, k in zip(paths, held, strict=True):
        _fill(path, stack, sky, xy[k], {name: values[k] for name, values in seen.items()}, slopes[k])
    return paths


def _crossing_task(context: tuple[Stack, str], task: _Task) -> Arrays:
    stack, sky = context[0], Sky(context[1])
    near, step = near_field(task.orbits, stack.mjd_utc, stack.observer, *_cones(stack, sky)), _MOST_PLACES // len(stack)
    parts = [_paths(stack, sky, task.orbits, near[first : first + step]) for first in range(0, len(near), step)]
    paths = np.concatenate([np.empty(0, path_dtype(len(stack))), *parts])
    paths["orbit"] += task.first
    return {"paths": paths}


def crossing(orbits: KnownOrbits, stack: Stack, wcs: str, runner: Runner) -> NDArray:
    """A row of `path_dtype` for each object that an exposure holds."""
    tasks = [_Task(first, orbits[first : first + _PER_TASK]) for first in range(0, len(orbits), _PER_TASK)]
    return np.concatenate([each["paths"] for each in runner.map("Ephemerides", _crossing_task, (stack, wcs), tasks)])
