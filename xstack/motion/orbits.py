"""Bound orbits: the distances and inclinations that a user asks for, and which of them a field can hold."""

from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
from numpy.typing import NDArray

from xstack.dynamics.kepler import GM_SUN, from_ecliptic
from xstack.errors import InputError
from xstack.motion.linear import pair

LEAST_AU, MOST_AU, DEFAULT_NEAREST_AU = 0.05, 1e4, 0.25
_POLE = from_ecliptic(np.array([0.0, 0, 1]))
_STEPS = 7  # of each angle in an outline of the velocities
_OUTWARD = 1.045  # An outline's corners are this far out, so that its sides clear the escape speed.


@dataclass(frozen=True, eq=False)
class Orbits:
    """Motion on bound orbits about the Sun.

    `distance` is the least and greatest distance from the Sun, and `inclination` a range of inclinations to the
    ecliptic; the default is all, retrograde ones included. Where those distances come close to the observer, whatever
    is `nearest` moves fastest, so nothing nearer is searched.

    >>> Orbits(distance=[30, 100] * u.au).describe()["inclination"]
    [0.0, 180.0]
    """

    distance: Any
    inclination: Any = None
    nearest: Any = None

    def __post_init__(self) -> None:
        inclination = (0, 180) if self.inclination is None else self.inclination
        nearest = DEFAULT_NEAREST_AU if self.nearest is None else self.nearest
        for name, values, unit, low, high in (
            ("distance", self.distance, u.au, LEAST_AU, MOST_AU),
            ("inclination", inclination, u.deg, 0, 180),
            ("nearest", [nearest, nearest], u.au, 1e-3, MOST_AU),
        ):
            first, last = (both := pair(name, values, (unit,), unit)).value
            if first > last:
                raise InputError(
                    f"The {name} range {first:g}:{last:g} is in the wrong order. Write {last:g}:{first:g}."
                )
            if first < low or last > high:
                raise InputError(f"--{name} must lie from {low:g} to {high:g} {unit}, and {values} does not.")
            object.__setattr__(self, name, both[0] if name == "nearest" else both)

    def describe(self) -> dict[str, Any]:
        return {
            "motion": "orbits",
            **{name: getattr(self, name).value.tolist() for name in ("distance", "inclination", "nearest")},
        }

    def deltas(self, observer: NDArray, toward: NDArray) -> tuple[float, float]:
        """The least and greatest distance from an observer, in any of the directions `toward`."""
        along = toward @ observer
        square = along**2 - observer @ observer + self.distance.value[:, None] ** 2
        (inner, outer), (cuts_inner, cuts_outer) = np.sqrt(np.maximum(square, 0)), square > 0
        low, high = np.maximum(-along - outer, self.nearest.value), -along + outer
        low = np.where(cuts_inner & (low > -along - inner), np.maximum(low, -along + inner), low)
        if not (seen := cuts_outer & (high >= low)).any():
            raise InputError(
                "No place in this direction is {:g} to {:g} au from the Sun".format(*self.distance.value)
                + f" and over {self.nearest.value:g} au from the observer. Check --distance and --nearest."
            )
        return float(low[seen].min()), float(high[seen].max())

    def allows(self, states: NDArray, slack: float = 0.0) -> NDArray:
        """Which heliocentric ICRF states are of the range, if distances and speeds may be off by a share `slack`."""
        (low, high), (least, most) = self.distance.value, self.inclination.value
        r, spin = np.linalg.norm(states[:, :3], axis=1), np.cross(states[:, :3], states[:, 3:])
        inclination = np.degrees(np.arccos(np.clip(spin @ _POLE / np.linalg.norm(spin, axis=1), -1, 1)))
        tilted = (inclination >= least - np.degrees(slack)) & (inclination <= most + np.degrees(slack))
        return is_bound(states, slack) & tilted & (r >= low * (1 - slack)) & (r <= high * (1 + slack))

    def _tilts(self, places: NDArray) -> tuple[NDArray, NDArray]:
        """The least and greatest inclination of an orbit through each place. There is none if they are reversed."""
        latitude = np.abs(np.arcsin(places @ _POLE / np.linalg.norm(places, axis=1)))
        least, most = np.radians(self.inclination.value)
        return np.maximum(least, latitude), np.minimum(most, np.pi - latitude)

    def outlines(self, places: NDArray) -> list[NDArray]:
        """States at `places` whose velocities outline those allowed: one convex set for each quarter of the compass."""
        (least, most), sets = self._tilts(places), []
        climb, steps = np.linspace(-np.pi / 2, np.pi / 2, _STEPS), np.linspace(0, 1, _STEPS)
        for low, high in ((least, np.minimum(most, np.pi / 2)), (np.maximum(least, np.pi / 2), most)):
            if (some := low <= high).any():
                tilt = low[some, None] + (high - low)[some, None] * steps
                for side in (1, -1):
                    states = _moving(places[some, None, None], tilt[..., None], side, climb, _OUTWARD).reshape(-1, 6)
                    sets.append(states)
        return sets

    def draw(self, places: NDArray, random: np.random.Generator) -> NDArray:
        """A state at each place, uniform in inclination and otherwise in velocity. NaN where there is none."""
        (least, most), (tilt, side, climb, speed) = self._tilts(places), random.random((4, len(places)))
        tilt = np.where(least <= most, least + tilt * (most - least), np.nan)
        return _moving(places, tilt, np.sign(side - 0.5), np.arcsin(2 * climb - 1), np.cbrt(speed))


def is_bound(states: NDArray, slack: float) -> NDArray:
    """For heliocentric states whose speeds may be off by a share `slack`."""
    return (states[:, 3:] ** 2).sum(axis=1) * np.linalg.norm(states[:, :3], axis=1) <= 2 * GM_SUN * (1 + slack) ** 2


def _moving(places: NDArray, inclination: NDArray, side: Any, climb: NDArray, speed: Any) -> NDArray:
    """States that head north (`side` 1) or south, `climb` above the horizontal, at a share of the escape speed."""
    r = np.linalg.norm(places, axis=-1)
    up, east = places / r[..., None], np.cross(_POLE, places / r[..., None])
    level = np.maximum(np.linalg.norm(east, axis=-1), 1e-12)
    east, eastward = east / level[..., None], np.clip(np.cos(inclination) / level, -1, 1)
    heading = eastward[..., None] * east + (side * np.sqrt(1 - eastward**2))[..., None] * np.cross(up, east)
    velocity = np.cos(climb)[..., None] * heading + np.sin(climb)[..., None] * up
    velocity = velocity * (speed * np.sqrt(2 * GM_SUN / r))[..., None]
    return np.concatenate([np.broadcast_to(places, velocity.shape), velocity], axis=-1)
