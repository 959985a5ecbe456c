import astropy.units as u
import erfa
import numpy as np
import pytest
from astropy.coordinates import EarthLocation
from astropy.time import Time
from astropy.utils import iers

from xstack import InputError
from xstack.dynamics.kepler import AU_KM
from xstack.dynamics.observers import heliocentric, site_offsets, tdb

MJD = np.array([48000.3, 55000.9, 59000.1])


def test_times_and_places_agree_with_astropy():
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        time = Time(MJD, format="mjd")
        position, velocity = EarthLocation.from_geodetic(-70.7, -30.2, 2650).get_gcrs_posvel(time)
        np.testing.assert_allclose(tdb(MJD), time.tdb.mjd, rtol=0, atol=1e-4 / 86400)
    offsets = site_offsets("-70.7, -30.2, 2650", MJD)
    np.testing.assert_allclose(offsets[:, :3], position.xyz.to_value(u.km).T, atol=0.4)
    np.testing.assert_allclose(offsets[:, 3:], velocity.xyz.to_value(u.km / u.s).T, atol=1e-4)


def test_the_earth_agrees_with_erfa():
    state, earth = heliocentric(MJD, site_offsets("500", MJD)), erfa.epv00(erfa.DJM0, tdb(MJD))[0]
    np.testing.assert_allclose(state[:, :3], earth["p"], atol=12 / AU_KM, rtol=0)
    np.testing.assert_allclose(state[:, 3:], earth["v"], atol=1 / AU_KM, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("typed", "meant"), [("x05", "X05"), ("5", "005"), ("289,-30", "-71,-30,0")])
def test_spellings_of_a_site_at_any_date(typed, meant):
    mjd = [15020, 64000, 71000]
    np.testing.assert_allclose(*(heliocentric(mjd, site_offsets(site, mjd)) for site in (typed, meant)))


@pytest.mark.parametrize(
    ("site", "mjd", "message"),
    [
        ("Rubin", 60000, "not in the list"),
        ("250", 60000, "Hubble.*no fixed place"),
        ("247", 60000, "no fixed place"),
        ("-30,110", 60000, "not on the Earth"),
        ("nan,0", 60000, "not on the Earth"),
        ("1,2,3,4", 60000, "cannot be read"),
        ("X05", 2460000.5, "outside the ephemeris.*15020 to 71000"),
        ("X05", np.nan, "outside the ephemeris"),
    ],
)
def test_refusals(site, mjd, message):
    with pytest.raises(InputError, match=message):
        site_offsets(site, [mjd])
