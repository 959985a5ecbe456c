import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

from xstack import InputError
from xstack.candidates.table import COLUMNS, described
from xstack.injection.planted import MAX_ROWS, read_planted

EPOCH = 60000.5


def read(source, wcs="", zero_point=None):
    return read_planted(source, epoch_mjd_utc=EPOCH, span_h=6, wcs=wcs, zero_point=zero_point)


def field(ra=0.0, dec=70.0, angle=0.5, parity=1, distorted=False):
    """A WCS of 0.36 arcsec a pixel, and its text."""
    c, s, suffix = 1e-4 * np.cos(angle), 1e-4 * np.sin(angle), "-SIP" if distorted else ""
    cards = {"CTYPE1": f"RA---TAN{suffix}", "CTYPE2": f"DEC--TAN{suffix}", "CRVAL1": ra, "CRVAL2": dec}
    cards |= {"CRPIX1": 500, "CRPIX2": 400, "CD1_1": parity * c, "CD1_2": -s, "CD2_1": parity * s, "CD2_2": c}
    wcs = WCS(cards | ({"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-6, "B_0_2": -2e-6} if distorted else {}))
    return wcs, wcs.to_header(relax=True).tostring(sep="\n", endcard=False, padding=False)


def test_rows_keep_their_order_and_move_to_the_epoch(tmp_path):
    path = tmp_path / "fakes.csv"
    path.write_text("MJD,x,y,vx [pix/d],vy,mag,ra\n60000.25,10,20,48,-1,25,01:02:03\n60000.5,5,6,0,3,22.5,\n")
    expected = {"x": [22, 5], "y": [14, 6], "vx": [2, 0], "vy": [-1, 3], "flux": [1, 10], "name": ["1", "2"]}
    assert {name: values.tolist() for name, values in read(path, zero_point=25).items()} == expected


@given(st.floats(0, 360), st.floats(-89, 89), st.floats(0, 6.3), st.sampled_from([1, -1]), st.booleans())
def test_sky_tracks_give_the_pixel_tracks_that_they_came_from(ra, dec, angle, parity, distorted):
    wcs, text = field(ra, dec, angle, parity, distorted)
    x, y, vx, vy, hours = np.random.default_rng(1).uniform([0, 0, -20, -20, -3], [999, 999, 20, 20, 3], (5, 5)).T
    start, end = (wcs.pixel_to_world(x + vx * time, y + vy * time) for time in (hours, hours + 0.01))
    east, north = (offset / (0.01 * u.hour) for offset in start.spherical_offsets_to(end))
    table = Table({"mjd": EPOCH + hours / 24, "ra": start.ra, "dec": start.dec, "rate_ra": east, "rate_dec": north})
    table["flux"], table["x"] = 1.0, np.nan
    found = read(table, text)
    np.testing.assert_allclose([found[name] for name in ("x", "y", "vx", "vy")], [x, y, vx, vy], atol=1e-3)


@pytest.mark.parametrize("distorted", [False, True])
def test_fakes_elsewhere_on_the_sky_are_far_off_the_field_at_their_own_rate(distorted):
    where = SkyCoord(0, 70, unit="deg").directional_offset_by(1, [0, 5, 45, 89.999, 90, 120, 180] * u.deg)
    table = Table({"ra": where.ra, "dec": where.dec})
    table["mjd"], table["rate_ra"], table["rate_dec"], table["flux"] = EPOCH - 1, 3.6, 0.0, 1.0
    found = read(table, field(distorted=distorted)[1])
    distance = np.hypot(found["x"], found["y"])
    assert np.isfinite(distance).all() and distance[0] < 1000 and (distance[1:] > 10_000).all()
    np.testing.assert_allclose(np.hypot(found["vx"], found["vy"])[3:], 10, rtol=0.01)


@pytest.mark.parametrize("name", ["candidates.ecsv", "candidates.parquet"])
@pytest.mark.parametrize("unused", [np.nan, 20.0])
def test_candidates_read_back_by_their_pixels_and_flux(tmp_path, name, unused):
    values = {name: [unused] * 2 for name in COLUMNS} | {"id": [7, 8], "mjd_utc": [EPOCH] * 2, "flags": ["", "a|b"]}
    given = {name: [1.0 + index, 9.0] for index, name in enumerate(("x", "y", "vx", "vy", "flux"))}
    described(values | given, COLUMNS).write(tmp_path / name)
    found = read(tmp_path / name, field()[1], zero_point=30)
    assert {name: values.tolist() for name, values in found.items()} == given | {"name": ["7", "8"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mjd x y vx vy flux", "no rows"),
        ("x y vx vy flux\n1 2 3 4 5", "no column mjd_utc"),
        ("mjd x y vx flux\n60000 1 2 3 5", "no column vy"),
        ("mjd x y vx vy\n60000 1 2 3 4", "flux, or else mag"),
        ("mjd x y vx vy flux\n60000 1 2 3 4 5\n60000 1 2 3 4 0", "line 3: flux is 0"),
        ("mjd,x,y,vx,vy,flux\n60000,1,2,3,4,5\n\n60000,1,,3,4,5", "line 4: y has no value"),
        ("mjd x y vx vy flux\nnan 1 2 3 4 5", "line 2: mjd_utc has no value"),
        ("mjd x y vx vy flux\n2460001 1 2 3 4 5", "line 2: .* JD"),
        ("mjd x y vx vy flux\n60031 1 2 3 4 5", "line 2: .* 30 days"),
        ("mjd x y vx vy flux mag\n60000 1 2 3 4 nan 22", "--zero-point.* flux column"),
        ("mjd x y vx vy mag\n60000 1 2 3 4 99", "line 2: mag is '99'"),
        ("mjd x y vx vy flux[nJy]\n60000 1 2 3 4 5", "nJy"),
        ("mjd(TAI) x y vx vy flux\n60000 1 2 3 4 5", "TAI"),
        ("mjd ra dec rate_ra rate_dec flux\n60000 1 2 3 4 5", "no WCS"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    (tmp_path / "fakes.txt").write_text(text)
    with pytest.raises(InputError, match=rf"fakes\.txt.*{message}"):
        read(tmp_path / "fakes.txt")


def test_too_many_fakes_are_refused():
    with pytest.raises(InputError, match="1,000,000 rows"):
        read(Table({"mjd": np.zeros(MAX_ROWS + 1)}))
