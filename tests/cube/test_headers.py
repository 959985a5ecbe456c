import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import xstack
from tests.helpers import DATA, needs_data
from xstack.cube.astrometry import Sky, wcs_text
from xstack.cube.times import mid_exposure

MIDDLE = 60000.25 + 50 / 86400


@pytest.mark.parametrize(
    "cards",
    [
        {"DATE-OBS": "2023-02-25T06:00:00"},
        {"DATE-OBS": "2023-02-25 06:00:00.000Z"},
        {"DATE-OBS": "2023-02-24T23:00:00-0700"},
        {"DATE-OBS": "2023-02-25", "TIME-OBS": " 6:00:00", "MJD-OBS": 60000.0},
        {"DATE-OBS": "2023-02-25", "MJD-OBS": "60000.25"},
        {"DATE-OBS": "2023-02-25T06:00:37", "TIMESYS": "TAI"},
        {"DATE-AVG": "2023-02-25T06:01:27", "TIMESYS": "TAI", "DATE-OBS": "2023-02-25T06:00:00"},
        {"MJD-OBS": (MIDDLE, "MJD at mid-exposure")},
        {"MJD-AVG": MIDDLE + 69.184 / 86400, "TIMESYS": "TT"},
        {"JD": 2460000.75},
    ],
)
def test_times_are_mid_exposure_utc(cards):
    header = fits.Header({"EXPTIME": 100})
    header.update(cards)
    assert mid_exposure(header, None)[0] == pytest.approx(MIDDLE, abs=1e-3 / 86400)


def test_the_time_key_wins_and_a_bare_date_is_no_time():
    header = fits.Header({"EXPTIME": 100, "DATE-OBS": "2023-02-25", "SHUTTER": 60000.25})
    assert mid_exposure(header, "shutter")[0] == pytest.approx(MIDDLE, abs=1e-8)
    with pytest.raises(xstack.InputError, match="--time-key"):
        mid_exposure(header, None)


def test_distortion_survives_the_trip_through_text():
    header = fits.Header({"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "CRVAL1": 359.99, "CRVAL2": -80.0})
    header.update(CRPIX1=500.0, CRPIX2=400.0, CD1_1=1e-4, CD1_2=2e-5, CD2_1=-2e-5, CD2_2=1e-4)
    header.update(A_ORDER=2, B_ORDER=2, A_2_0=2e-5, B_1_1=-3e-5)
    xy, sky = np.random.default_rng(0).uniform(0, 1000, (50, 2)), Sky(wcs_text(header))
    assert sky.to_sky(xy).separation(WCS(header).pixel_to_world(*xy.T)).arcsec.max() < 1e-6
    np.testing.assert_allclose(sky.to_pixels(sky.to_sky(xy)), xy, atol=1e-4)


@needs_data
def test_real_headers_give_the_known_centres_and_times():
    found = {row["file"].split("/")[-1]: row for row in xstack.info(DATA / "headers")}
    for truth in Table.read(DATA / "headers" / "expected.csv"):
        row = found[truth["file"]]
        assert row["has_wcs"] == (truth["has_wcs"] == "true"), truth["file"]
        if row["has_wcs"]:
            assert [row["ra"], row["dec"]] == pytest.approx([truth["ra"], truth["dec"]], abs=1e-4), truth["file"]
        if truth["mjd_utc"]:
            assert row["mjd_utc"] == pytest.approx(truth["mjd_utc"], abs=2 / 86400), truth["file"]
