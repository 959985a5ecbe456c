"""Orbits that the tests and the benchmark share."""

import erfa
import numpy as np
from astropy.table import Table

from tests.helpers import DATA
from xstack.dynamics import kepler, observers, planets
from xstack.dynamics.orbits import KnownOrbits, read_orbits
from xstack.dynamics.sky import observe

EPOCH = 60800.0
KINDS = {  # the ranges of a and e, and the greatest inclination
    "belt": ((2.2, 3.3), (0, 0.25), 20),
    "near": ((0.8, 2.5), (0.2, 0.7), 25),
    "crosser": ((2.0, 2.6), (0.3, 0.45), 25),
    "trojan": ((5.1, 5.3), (0, 0.15), 30),
    "distant": ((35, 60), (0, 0.3), 25),
}


def drawn(seed=0, **counts):
    """Random KEP elements, in rows."""
    rng, parts = np.random.default_rng(seed), []
    for kind, count in counts.items():
        a, e, inc = KINDS[kind]
        parts.append(rng.uniform(*np.transpose([a, e, (0, inc), *[(0, 360)] * 3]), (count, 6)))
    return np.concatenate(parts)


def known(states, epochs=EPOCH):
    states = np.atleast_2d(states)
    blank = np.full(len(states), np.nan)
    return KnownOrbits(np.arange(len(states)).astype(str), states, np.full(len(states), epochs), blank, blank)


def population(seed=0, **counts):
    return known(kepler.from_ecliptic(kepler.from_keplerian(*drawn(seed, **counts).T)))


def beside_the_earth(km, km_s, mjd_tdb=EPOCH):
    """The heliocentric state of a geocentric one."""
    bodies = planets.barycentric(mjd_tdb)[0]
    return bodies[planets.EARTH] - bodies[planets.SUN] + np.r_[km, np.multiply(km_s, 86400)] / kepler.AU_KM


def mpcorb_line(name, a, e, inc, node, peri, ma, *, epoch="K2555", h="15.25"):
    return (
        f"{name:7} {h:>5}  0.15 {epoch} {ma:9.5f}  {peri:9.5f}  {node:9.5f}  {inc:9.5f}  {e:9.7f} "
        f"{0.9856076686 / a**1.5:11.8f} {a:11.7f}  0 MPO000000   100  10 2001-2024 0.50 M-v 3Ek MPCLINUX   0000"
        f"{name:>16}{'20250101':>25}\n"
    )


def arcsec(found, ra, dec):
    return erfa.seps(*np.radians([np.asarray(angle) for angle in (found["ra"], found["dec"], ra, dec)])) * erfa.DR2AS


def sorcha_sample(name):
    """Our predictions for the rows of one of Sorcha's ephemerides, and those rows."""
    orbits = read_orbits(DATA / "sorcha" / "samples" / f"{name}_sample_1000_orbit.csv")
    truth = Table.read(DATA / "sorcha" / "samples" / f"{name}_ephemeris_300.csv").to_pandas()
    mjd = truth["fieldMJD_TAI"].to_numpy() - 37 / 86400
    orbits = orbits[[orbits.ids.tolist().index(name) for name in truth["ObjID"]]]
    found = observe(orbits, mjd, observers.site_offsets("X05", mjd), errors=True)
    return {name: np.diagonal(values) for name, values in found.items()}, truth
