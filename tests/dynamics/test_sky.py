import erfa
import numpy as np
import pytest
from astropy.table import Table

from tests.dynamics.samples import EPOCH, arcsec, beside_the_earth, known, population, sorcha_sample
from tests.helpers import DATA, needs_data
from xstack.dynamics import kepler, planets
from xstack.dynamics.cull import near_field, two_body_bounds
from xstack.dynamics.nbody import integrate
from xstack.dynamics.observers import site_offsets
from xstack.dynamics.orbits import read_orbits
from xstack.dynamics.sky import observe


def seen(orbits, mjd, site="X05", **options):
    return observe(orbits, mjd, site_offsets(site, mjd), **options)


def flyby(days_before):
    """An orbit that passes 38,000 km from the Earth's centre at EPOCH."""
    state = beside_the_earth([38000, 0, 0], [0, 6, 4.4])
    return known(integrate(state[None], EPOCH, EPOCH - days_before)[0], EPOCH - days_before)


@needs_data
@pytest.mark.parametrize(("name", "median", "worst"), [("mba", 0.1, 3), ("tno", 0.001, 0.001)])
def test_sorcha_after_15_years(name, median, worst):
    found, truth = sorcha_sample(name)
    miss = arcsec(found, truth["RA_deg"], truth["Dec_deg"])
    assert np.median(miss) < median and miss.max() < worst
    assert np.mean(miss < found["model_error"]) > 0.95 and (miss[found["model_error"] < 0.5] < 1).all()
    np.testing.assert_allclose(found["rate_ra"], truth["RARateCosDec_deg_day"] * 150, atol=1e-3)
    np.testing.assert_allclose(found["rate_dec"], truth["DecRate_deg_day"] * 150, atol=1e-3)
    np.testing.assert_allclose(found["phase"], truth["phase_deg"], atol=1e-3)


@needs_data
def test_magnitudes_and_distances_agree_with_sorchas_check():
    truth = Table.read(DATA / "sorcha" / "golden" / "verification_truth.csv")
    truth = truth[truth["ObjID"] == "2010 TU149"]
    orbits = Table.read(DATA / "sorcha" / "golden" / "verification_orbits.txt", format="ascii")[1:]
    orbits["H"] = 20.7
    found = seen(read_orbits(orbits), np.array(truth["MJD_TDB"]) - 69.184 / 86400)
    np.testing.assert_allclose(found["distance"][0], truth["r"], rtol=1e-4)
    phase = np.radians(truth["S-T-O"])
    first, second = np.exp(-3.33 * np.tan(phase / 2) ** 0.63), np.exp(-1.87 * np.tan(phase / 2) ** 1.22)
    mag = 20.7 + 5 * np.log10(truth["r"] * truth["delta"]) - 2.5 * np.log10(0.85 * first + 0.15 * second)
    np.testing.assert_allclose(found["mag"][0], mag, atol=0.04)


def test_relativity_turns_a_perihelion_as_einstein_said():
    state = kepler.from_cometary(0.02, 0.8, 0, 0, 10, 0)
    period = 2 * np.pi * np.sqrt(0.1**3 / kepler.GM_SUN)
    turned = kepler.elements(integrate(state[None], EPOCH, EPOCH + 3 * period)[0, 0])
    expected = 3 * 6 * np.pi * kepler.GM_SUN / kepler.C_AU_DAY**2 / (0.02 * 1.8)
    assert np.radians(turned["node"] + turned["argPeri"] - 10) % (2 * np.pi) == pytest.approx(expected, rel=0.02)


def test_a_flyby_agrees_with_rebound():
    rebound = pytest.importorskip("rebound")
    orbit, simulation = flyby(5), rebound.Simulation()
    bodies = planets.barycentric(EPOCH - 5)[0]
    for gm, state in zip([*planets.GM, 0], [*bodies, orbit.states[0] + bodies[0]], strict=True):
        simulation.add(m=gm, **dict(zip(("x", "y", "z", "vx", "vy", "vz"), state, strict=True)))
    simulation.integrate(6)
    truth = np.subtract(simulation.particles[planets.COUNT].xyz, simulation.particles[0].xyz)
    miss = integrate(orbit.states, orbit.epoch_tdb, EPOCH + 1)[0, 0, :3] - truth
    assert np.linalg.norm(miss) * kepler.AU_KM < 10  # Its Earth is a point.


def test_the_earths_bulge_turns_a_satellites_plane():
    speed = np.sqrt(398600.4 / 8000 / 2)
    after = integrate(beside_the_earth([8000, 0, 0], [0, speed, speed])[None], EPOCH, EPOCH + 0.5)[0, 0]
    orbit = kepler.elements(after - beside_the_earth([0] * 3, [0] * 3, EPOCH + 0.5), planets.GM[planets.EARTH])
    assert orbit["node"] - 360 == pytest.approx(-9.964 * (6378.137 / 8000) ** 3.5 * np.sqrt(0.5) / 2, rel=0.03)


def test_a_flyby_is_as_exact_in_a_crowd_of_other_epochs():
    orbit, crowd, times = flyby(20), population(near=200), EPOCH + np.array([10, -25, 0, 10])
    epochs = np.r_[orbit.epoch_tdb, EPOCH + np.linspace(-40, 40, 200)]
    together = integrate(np.r_[orbit.states, crowd.states], epochs, times)
    alone = [
        integrate(state[None], epoch, times)[0]
        for state, epoch in ((orbit.states[0], epochs[0]), (crowd.states[7], epochs[8]))
    ]
    assert np.abs(together[[0, 8]] - alone)[..., :3].max() * kepler.AU_KM < 0.1


def test_a_flyby_states_its_error():
    before, during, after = seen(flyby(100), EPOCH + np.array([-90, 0, 200]), errors=True)["model_error"][0]
    assert before < 0.01 and during > 1 and after > 0.5


@pytest.mark.filterwarnings("error")
def test_nothing_is_seen_beyond_an_impact():
    orbits = known([beside_the_earth([1e5, 0, 0], [-15, 0, 0]), population(belt=1).states[0]])
    found = seen(orbits, EPOCH + np.array([-1, 0.05, 0.1, 3]), errors=True)
    assert np.isnan(found["ra"]).tolist() == [[False, False, True, True], [False] * 4]


def test_rates_are_the_slopes_of_positions():
    found = seen(population(near=20, distant=5), EPOCH + 3 + np.array([-1, 0, 1]) / 2400)
    east = ((found["ra"][:, 2] - found["ra"][:, 0] + 180) % 360 - 180) * np.cos(np.radians(found["dec"][:, 1]))
    np.testing.assert_allclose(found["rate_ra"][:, 1], east * 180_000, atol=1e-4)
    np.testing.assert_allclose(found["rate_dec"][:, 1], (found["dec"][:, 2] - found["dec"][:, 0]) * 180_000, atol=1e-4)


def test_two_body_motion_stays_within_its_bound():
    orbits, days = population(1, belt=300, distant=100), np.array([2, 200, 3000])
    miss = integrate(orbits.states, EPOCH, EPOCH - days) - kepler.propagate(orbits.states[:, None], -days)
    for span, apart in zip(days, np.linalg.norm(miss[..., :3], axis=-1).T, strict=True):
        assert (apart < two_body_bounds(orbits.states, span)[1] / 2).all()


@pytest.mark.parametrize("days", [5, -700])
@pytest.mark.parametrize(("ra", "dec", "radius"), [(0, 0, 4), (100, 90, 60), ([50, 51, 200], 10, 5)])
def test_the_cull_loses_nothing_and_keeps_little_more(days, ra, dec, radius):
    orbits, mjd = population(2, belt=1500, near=20, trojan=50, distant=200), EPOCH + days + np.array([0, 0.2, 9])
    found = seen(orbits, mjd)
    apart = np.degrees(erfa.seps(*map(np.radians, (found["ra"], found["dec"], ra, dec)))).min(1)
    near = near_field(orbits, mjd, site_offsets("X05", mjd), ra, dec, radius)
    assert set() < set(np.flatnonzero(apart <= radius)) <= set(near) <= set(np.flatnonzero(apart < radius + 2))


def test_the_cull_keeps_a_flyby():
    orbit, mjd = flyby(30), EPOCH + np.array([0.01, 0.1, 0.2])
    found = seen(orbit, mjd)
    for ra, dec in zip(found["ra"][0], found["dec"][0], strict=True):
        assert near_field(orbit, mjd, site_offsets("X05", mjd), ra, dec, 0.01).tolist() == [0]
