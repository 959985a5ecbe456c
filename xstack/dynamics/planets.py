"""The Sun, the planets and the Moon, from JPL's DE421."""

from functools import cache
from importlib.resources import files

import erfa
import numpy as np
from jplephem.spk import SPK  # type: ignore[import-untyped]
from numpy.typing import ArrayLike, NDArray

from xstack.dynamics.kepler import AU_KM, GM_SUN
from xstack.errors import InputError
from xstack.simd import kernel

FIRST_MJD, LAST_MJD = 15020, 71000
COVERAGE = f"the ephemeris, which runs from MJD {FIRST_MJD} to {LAST_MJD} (1900 to April 2053)"
_BODIES = {  # JPL's centre and target, GM in au^3/day^2, radius in km. From Mars on, GM includes the moons.
    "the Sun": ((0, 10), GM_SUN, 695_700),
    "the Earth": ((3, 399), 8.887692446e-10, 6378.137),
    "the Moon": ((3, 301), 1.093189462e-11, 1737),
    "Mercury": ((0, 1), 4.9125002e-11, 2440),
    "Venus": ((0, 2), 7.243452333e-10, 6052),
    "Mars": ((0, 4), 9.549548830e-11, 3390),
    "Jupiter": ((0, 5), 2.825345825e-7, 69_911),
    "Saturn": ((0, 6), 8.459705993e-8, 58_232),
    "Uranus": ((0, 7), 1.292026565e-8, 25_362),
    "Neptune": ((0, 8), 1.524357348e-8, 24_622),
    "Pluto": ((0, 9), 2.175096e-12, 1188),
}
SUN, EARTH, MOON, COUNT = 0, 1, 2, len(_BODIES)
GM = np.array([gm for _, gm, _ in _BODIES.values()])
RADIUS = np.array([radius for _, _, radius in _BODIES.values()]) / AU_KM
# DE440's Sun less DE421's, in km, as a cubic in centuries from 2000, good to 1 km. DE440 weighs the Kuiper belt.
_SUN_SHIFT_KM = np.array([[-108.1, -47.4, 5.9], [9.9, 3.5, -57.4], [3.8, 4.1, 10.7], [-1.1, -15.5, 4.2]])
Series = tuple[NDArray, NDArray]


def covered(mjd: ArrayLike) -> NDArray:
    """Whether each time is inside the ephemeris."""
    return np.greater_equal(mjd, FIRST_MJD) & np.less_equal(mjd, LAST_MJD)


def require_covered(mjd: ArrayLike, *, margin: float = 0) -> NDArray:
    mjd = np.asarray(mjd, float)
    for outside in mjd[~(covered(mjd - margin) | covered(mjd + margin))][:1]:
        raise InputError(f"MJD {outside} is outside {COVERAGE}.")
    return mjd


@cache
def series() -> Series:
    """All Chebyshev coefficients (term, 3), and each body's first MJD, days a piece, first term and terms a piece.

    The last body is the barycentre of the Earth and the Moon.
    """
    parts: list[NDArray] = []
    layout = []
    # Not by the package's own function, which warns about the age of another file.
    with SPK.open(str(files("skyfield_data") / "data" / "de421.bsp")) as source:
        for pair in (*(pair for pair, _, _ in _BODIES.values()), (0, 3)):
            first_jd, days, terms = source[pair].load_array()
            layout.append((first_jd - erfa.DJM0, days, sum(map(len, parts)), terms.shape[2]))
            parts.append(terms.transpose(1, 2, 0).reshape(-1, 3) / AU_KM)
    return np.concatenate(parts), np.array(layout)


@kernel
def place(terms: NDArray, layout: NDArray, mjd_tdb: float, bodies: NDArray) -> None:
    """Fill `bodies` (COUNT, 6) with barycentric states. The time is not checked."""
    bodies[:] = 0
    for body in range(COUNT + 1):
        days = layout[body, 1]
        piece = int((mjd_tdb - layout[body, 0]) / days)
        s = 2 * (mjd_tdb - (layout[body, 0] + piece * days)) / days - 1
        first = int(layout[body, 2] + piece * layout[body, 3])
        x = y = z = vx = vy = vz = 0.0
        value, before, slope, slope_before = 1.0, s, 0.0, 1.0
        for term in range(first, first + int(layout[body, 3])):
            a, b, c = terms[term, 0], terms[term, 1], terms[term, 2]
            x, y, z, vx, vy, vz = (
                x + a * value,
                y + b * value,
                z + c * value,
                vx + a * slope,
                vy + b * slope,
                vz + c * slope,
            )
            slope, slope_before = 2 * (value + s * slope) - slope_before, slope
            value, before = 2 * s * value - before, value
        for row in range(body, body + 1) if body < COUNT else range(EARTH, MOON + 1):
            for axis, part in enumerate((x, y, z, vx * 2 / days, vy * 2 / days, vz * 2 / days)):
                bodies[row, axis] += part


@kernel
def _place_each(terms: NDArray, layout: NDArray, mjd_tdb: NDArray) -> NDArray:
    bodies = np.empty((len(mjd_tdb), COUNT, 6))
    for row in range(len(mjd_tdb)):
        place(terms, layout, mjd_tdb[row], bodies[row])
    return bodies


def barycentric(mjd_tdb: ArrayLike) -> NDArray:
    """The states (n, COUNT, 6) of all the bodies."""
    return _place_each(*series(), require_covered(mjd_tdb, margin=1).flatten())  # TDB runs a minute ahead of UTC.


def sun(mjd_tdb: ArrayLike) -> NDArray:
    """The Sun's barycentric states (n, 6). Quick where many of the times are the same."""
    times, which = np.unique(np.ravel(mjd_tdb), return_inverse=True)
    return barycentric(times)[which, SUN]


def from_barycentric(states: NDArray, mjd_tdb: NDArray) -> NDArray:
    """Heliocentric states (n, 6), from states about DE440's barycentre, which Horizons and Sorcha use."""
    shift = np.vander((mjd_tdb - erfa.DJM00) / erfa.DJC, 4, increasing=True) @ _SUN_SHIFT_KM / AU_KM
    return states - sun(mjd_tdb) - np.pad(shift, ((0, 0), (0, 3)))
