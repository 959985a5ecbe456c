import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

import xstack
from tests.helpers import DATA, accepted, needs_data
from xstack.cube.astrometry import Sky

pytestmark = needs_data
RATE = [2, 25] * u.arcsec / u.hour


@pytest.fixture(scope="module")
def lowell(tmp_path_factory):
    return xstack.ingest(DATA / "lowell_5945" / "calibrated", tmp_path_factory.mktemp("lowell") / "cube.zarr")


def _has_each(found, count=11, offset=(0, 0), tolerance=1.0):
    for truth in Table.read(DATA / "lowell_5945" / "movers.csv")[:count]:
        hours = (truth["mjd_utc"] - found["mjd_utc"]) * 24
        x, y = found["x"] + found["vx"] * hours - offset[0], found["y"] + found["vy"] * hours - offset[1]
        [row] = np.flatnonzero((miss := np.hypot(x - truth["x"], y - truth["y"])) < 10)
        assert miss[row] < tolerance and np.hypot(found["vx"][row] - truth["vx"], found["vy"][row] - truth["vy"]) < 0.4


def test_each_listed_mover_is_accepted_once(lowell):
    found = accepted(xstack.search(lowell, xstack.Linear(rate=RATE)))
    _has_each(found)
    assert (found["level"][found["snr"] > 15] == 2).all() and set(found["motion_class"]) == {"main_belt"}
    angles = np.degrees(np.arctan2(found["rate_ra"], found["rate_dec"])) % 360
    assert ((angles > 90) & (angles < 200)).all()


def test_nothing_is_accepted_where_nothing_moves(lowell):
    assert xstack.search(lowell, xstack.Linear(rate=RATE, angle=[280, 20] * u.deg))["accepted"].sum() == 0


@pytest.mark.parametrize("count", [4, 6, 9])
def test_a_few_real_frames_give_no_false_tracks(count):
    files = sorted((DATA / "lowell_5945" / "calibrated").iterdir())
    files = [files[index] for index in np.linspace(1, len(files) - 2, count).astype(int)]
    assert xstack.search(files, xstack.Linear(RATE, [280, 20]))["accepted"].sum() <= 1


def test_with_no_wcs_and_a_flip_the_same_movers_are_found(tmp_path):
    files = sorted((DATA / "lowell_5945" / "calibrated").iterdir())
    for index, file in enumerate(files):
        data, header = fits.getdata(file, header=True)
        kept = fits.Header({key: header[key] for key in ("DATE-OBS", "UTCSTART", "EXPTIME")})
        fits.writeto(tmp_path / f"{index}.fits", data[::-1, ::-1] if 2 * index >= len(files) else data, kept)
    table = xstack.search(tmp_path, xstack.Linear([1.8, 22.6] * u.pix / u.hour), nulls=0)
    assert not table.meta["set_aside"]
    _has_each(accepted(table))


def test_raw_frames_give_the_four_brightest_movers():
    table = xstack.search(DATA / "lowell_5945" / "raw", xstack.Linear(RATE))
    _has_each(accepted(table), 4, offset=(200, 160), tolerance=3)
    assert table["accepted"].sum() <= 5


def test_a_comet_is_the_one_candidate_among_hot_pixels():
    [comet] = accepted(xstack.search(DATA / "neossat_leonard", xstack.Linear([20, 120] * u.arcsec / u.hour)))
    hours = (59530.9905453 - comet["mjd_utc"]) * 24
    assert np.hypot(comet["x"] + comet["vx"] * hours - 408.54, comet["y"] + comet["vy"] * hours - 251.78) < 2
    assert [comet["rate_ra"], comet["rate_dec"]] == pytest.approx([61.6, -13.6], abs=3)


def test_survey_cutouts_keep_their_planes_and_their_star_stays_put(tmp_path):
    cube = xstack.ingest(DATA / "decam_static" / "field", tmp_path / "cube")
    assert cube.usable.sum() == 8 and all("variance from the file" in row["notes"] for row in cube.exposures)
    x, y = Sky(cube.wcs).to_pixels(SkyCoord([244.77974], [12.07233], unit="deg"))[0]
    near = cube.image.fillna(0).sel(x=slice(x - 4, x + 4), y=slice(y - 4, y + 4)) ** 2
    for axis, expected in (("x", x), ("y", y)):
        np.testing.assert_allclose((near * near[axis]).sum(["x", "y"]) / near.sum(["x", "y"]), expected, atol=0.4)


@pytest.mark.slow
def test_an_orbit_search_finds_each_listed_mover(lowell):
    found = accepted(xstack.search(lowell, xstack.Orbits([1.2, 4] * u.au), site="688"))
    _has_each(found)
    assert (found["distance_high"] / found["distance_low"])[found["snr"] < 30].min() > 1.3


@pytest.mark.slow
def test_a_spacecrafts_parallax_gives_a_comets_distance():
    [comet] = accepted(xstack.search(DATA / "neossat_leonard", xstack.Orbits([0.8, 2] * u.au)))
    assert comet["delta"] == pytest.approx(1.16, rel=0.1)
