"""Where orbits put their objects on an observer's sky."""

import math

import erfa
import numpy as np
from numpy.typing import ArrayLike, NDArray

from xstack.dynamics import nbody, observers, planets
from xstack.dynamics.kepler import AU_KM, C_AU_DAY, GM_SUN, advance, hg_dimming
from xstack.dynamics.orbits import KnownOrbits
from xstack.dynamics.planets import SUN
from xstack.simd import kernel

DEFAULT_G = 0.15
_PLACE_ERROR_AU = 0.5 / AU_KM  # of the observer, mostly from taking UT1 to be UTC


@kernel
def _sight(states: NDArray, observer: NDArray, bodies: NDArray) -> tuple[NDArray, NDArray]:
    """Each object's state from the observer, and its position from the Sun, when its light left it."""
    seen, lit = np.empty_like(states), np.empty((*states.shape[:2], 3))
    for time in range(states.shape[1]):
        now, sun, eye = bodies[time], bodies[time, SUN], observer[time]
        for row in range(len(states)):
            state, delay = states[row, time], 0.0
            pull = nbody.pull(now, SUN + 1, state[0] + sun[0], state[1] + sun[1], state[2] + sun[2])[:3]
            for _ in range(3):
                then = advance(state, -delay, GM_SUN)
                square = receding = moving = 0.0
                for axis in range(3):
                    apart = then[axis] - eye[axis] + delay * (pull[axis] * delay / 2 - sun[3 + axis])
                    speed = then[3 + axis] - pull[axis] * delay
                    lit[row, time, axis], seen[row, time, axis], seen[row, time, 3 + axis] = then[axis], apart, speed
                    square, receding = square + apart * apart, receding + apart * speed
                    moving += apart * eye[3 + axis]
                delta = math.sqrt(square)
                delay += (delta - C_AU_DAY * delay) / (C_AU_DAY + receding / delta)
            slowing = 1 - (receding - moving) / (C_AU_DAY * delta + receding)  # The delay changes with time.
            for axis in range(3, 6):
                seen[row, time, axis] = (seen[row, time, axis] + sun[axis]) * slowing - sun[axis] - eye[axis]
    return seen, lit


def observe(orbits: KnownOrbits, mjd_utc: ArrayLike, offsets: ArrayLike, *, errors: bool = False) -> dict[str, NDArray]:
    """Arrays (object, time) for an observer at geocentric `offsets` (time, 6), in km and km/s.

    `ra`, `dec` (astrometric) and `phase` are in degrees, `rate_ra` (with cos dec) and `rate_dec` in arcsec/h,
    `distance` (from the Sun) and `delta` in au. `mag` is NaN with no H, and all are NaN beyond a collision.
    `errors` doubles the work, and adds `model_error`: the arcseconds by which even an exact orbit may be missed.
    """
    times = observers.tdb(np.atleast_1d(mjd_utc))
    states = nbody.integrate(orbits.states, orbits.epoch_tdb, times)
    seen, lit = _sight(states, observers.heliocentric(mjd_utc, offsets), planets.barycentric(times))
    with np.errstate(invalid="ignore"):
        ra, dec, delta, ra_rate, dec_rate, _ = erfa.ufunc.pv2s(seen.view(erfa.dt_pv)[..., 0])
        distance, phase = np.linalg.norm(lit, axis=-1), erfa.ufunc.sepp(lit, seen[..., :3])
        found = {
            "ra": np.degrees(ra) % 360,
            "dec": np.degrees(dec),
            "rate_ra": ra_rate * np.cos(dec) * erfa.DR2AS / 24,
            "rate_dec": dec_rate * erfa.DR2AS / 24,
            "distance": distance,
            "delta": delta,
            "phase": np.degrees(phase),
            "mag": orbits.h[:, None]
            + hg_dimming(distance, delta, phase, np.nan_to_num(orbits.g, nan=DEFAULT_G)[:, None]),
        }
    if errors:
        other = nbody.integrate(orbits.states, orbits.epoch_tdb, times, disturbed=True)
        miss = np.hypot(np.linalg.norm((other - states)[..., :3], axis=-1), _PLACE_ERROR_AU)
        found["model_error"] = np.where(np.isnan(other[..., 0]), np.inf, miss) / delta * erfa.DR2AS
    return found
