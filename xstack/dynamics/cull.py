"""Which of very many orbits may be in a field."""

from dataclasses import dataclass

import erfa
import numpy as np
from numpy.typing import ArrayLike, NDArray

from xstack.dynamics import nbody, observers, planets
from xstack.dynamics.kepler import C_AU_DAY, GM_SUN, elements, propagate
from xstack.dynamics.orbits import KnownOrbits

_CHUNK, _LOOK_DAYS = 200_000, 0.25
# The least and greatest distance from the Sun, in au, of each body after the Sun in `planets`, but for Pluto.
_REACH = np.array(
    [(0.97, 1.03)] * 2 + [(0.3, 0.47), (0.71, 0.74), (1.38, 1.67), (4.9, 5.5), (9, 10.1), (18.2, 20.2), (29.7, 30.4)]
)
# An orbit that two-body motion misses by under _CALM_AU keeps clear of the planets, and long steps will do.
_CALM_AU, _CALM_AU_DAY, _ROUGH_TOLERANCE = 30, 0.04, 1e-7


@dataclass(frozen=True)
class _Look:
    """A cone that holds the fields of a few hours, give or take `half_days` and the observer's `wander_au`."""

    mjd_tdb: float
    half_days: float
    observer: NDArray
    wander_au: float
    axis: NDArray
    radius: float

    def may_hold(self, states: NDArray, speed: NDArray, margin_au: NDArray) -> NDArray:
        apart = states[:, :3] - self.observer
        delta, along = np.sqrt(np.vecdot(apart, apart)), apart @ self.axis
        with np.errstate(invalid="ignore"):
            outside = np.clip(np.arccos(np.clip(along / delta, -1, 1)) - self.radius, 0, np.pi / 2)
            slack = margin_au + self.wander_au + speed * (self.half_days + (delta + margin_au) / C_AU_DAY)
            return ~(delta * np.sin(outside) > slack)  # In doubt, as with NaN, keep it.


def _looks(times: NDArray, observer: NDArray, axes: NDArray, radii: NDArray) -> list[_Look]:
    looks, order = [], np.argsort(times)
    for group in np.split(order, np.flatnonzero(np.diff(times[order] // _LOOK_DAYS)) + 1):
        middle = group[len(group) // 2]
        wander = np.linalg.norm(observer[group] - observer[middle], axis=1).max()
        radius = (erfa.sepp(axes[group], axes[middle]) + radii[group]).max()
        half = np.abs(times[group] - times[middle]).max()
        looks.append(_Look(times[middle], half, observer[middle], wander, axes[middle], radius))
    return looks


@np.errstate(all="ignore")
def two_body_bounds(states: NDArray, days: NDArray) -> tuple[NDArray, NDArray]:
    """The most speed (au/day) of each object, and the most au by which two-body motion misses it within `days`.

    The miss is infinite for an orbit that crosses a planet's. Its factors make it twice the worst seen in trials.
    """
    orbit = elements(states)
    q, e = orbit["q"], orbit["e"]
    aphelion, pull = np.where(e < 1, orbit["a"] * (1 + e), np.inf), np.zeros(len(q))
    for gm, (least, most) in zip(planets.GM[1:-1], _REACH, strict=True):
        pull += gm / np.maximum(np.maximum(least - aphelion, q - most), 0) ** 2 + gm / least**2
    # A pull that turns with the orbit moves it in step with time, not with its square.
    days_a_radian = np.where(e < 1, np.sqrt(orbit["a"] ** 3 / GM_SUN), np.inf)
    miss = pull * days * np.minimum(days, 6 * days_a_radian) * (1 + e) / np.maximum(1 - e, 0.1)
    return 1.5 * np.sqrt(GM_SUN * (1 + e) / q) + 0.002, miss


def _near(orbits: KnownOrbits, looks: list[_Look]) -> NDArray:
    times = np.array([look.mjd_tdb for look in looks])
    days = np.maximum(times[-1] - orbits.epoch_tdb, orbits.epoch_tdb - times[0])
    speed, miss = two_body_bounds(orbits.states, days)
    maybe = np.zeros(len(orbits), bool)
    for look in looks:
        maybe |= look.may_hold(propagate(orbits.states, look.mjd_tdb - orbits.epoch_tdb), speed, miss)
    near = np.zeros(len(orbits), bool)
    calm, rough_miss = (miss < _CALM_AU) & (speed < _CALM_AU_DAY), 1e-4 + 1e-10 * days**2
    for chosen, tolerance in ((calm, _ROUGH_TOLERANCE), (~calm, nbody.TOLERANCE)):
        left = np.flatnonzero(maybe & chosen)
        for part in np.array_split(left, 1 + len(left) * len(looks) // (10 * _CHUNK)):
            paths = nbody.integrate(orbits.states[part], orbits.epoch_tdb[part], times, tolerance=tolerance)
            for look, states in zip(looks, paths.swapaxes(0, 1), strict=True):
                near[part] |= look.may_hold(states, speed[part], rough_miss[part]) & ~np.isnan(states[:, 0])
    return near


def near_field(
    orbits: KnownOrbits, mjd_utc: ArrayLike, offsets: ArrayLike, ra: ArrayLike, dec: ArrayLike, radius_deg: ArrayLike
) -> NDArray:
    """The indices of all orbits that come within a field at one of the times, and of a few that come close.

    `ra`, `dec` and `radius_deg` may have a value for each time.
    """
    times = observers.tdb(np.atleast_1d(mjd_utc))
    ra, dec, radii = (np.broadcast_to(np.radians(angle), len(times)) for angle in (ra, dec, radius_deg))
    looks = _looks(times, observers.heliocentric(mjd_utc, offsets)[:, :3], erfa.s2c(ra, dec), radii)
    chunks = (_near(orbits[first : first + _CHUNK], looks) for first in range(0, len(orbits) or 1, _CHUNK))
    return np.flatnonzero(np.concatenate(list(chunks)))
