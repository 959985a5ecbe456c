import csv
import json

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS

import xstack
from tests.helpers import DATA, needs_data
from xstack.cli.main import main
from xstack.cube.astrometry import Sky
from xstack.cube.time_columns import to_mjd_utc
from xstack.cube.times import exposure_seconds, mid_exposure
from xstack.cube.wcs_cards import wcs_text

SECOND = 1 / 86400
START, MIDDLE, END = (60000.25 + seconds * SECOND for seconds in (0, 50, 100))
DAY, ISO, ISO_END = "2023-02-25", "2023-02-25T06:00:00", "2023-02-25T06:01:40"


def header_of(cards, **defaults):
    """A value of None leaves a default out."""
    header = fits.Header()
    for key, value in {**defaults, **cards}.items():
        if value is not None:
            header[key if len(key) <= 8 else f"HIERARCH {key}"] = value
    return header


def timed(cards, time_key=None):
    return mid_exposure(header_of(cards, EXPTIME=100), time_key)


@pytest.mark.parametrize(
    "cards",
    [
        {"DATE-OBS": ISO},
        {"DATE-OBS": "2023-02-25 06:00:00.000Z"},
        {"DATE-OBS": "2023/02/25 6:00:00 AM"},
        {"DATE-OBS": "2023-056T06:00:00"},
        {"DATE-OBS": "2023-02-24T23:00:00-0700"},
        {"DATE-OBS": "2023-02-25T11:30:00+05:30", "TIMESYS": "TAI"},
        {"DATE-OBS": "2023-02-25T08:00:00", "TIMESYS": "UTC+2"},
        {"DATE-OBS": ("2023-02-24T23:00:00", "local time"), "UTCOFFS": -7},
        {"DATE-LOC": "2023-02-24T23:00:00", "TIMEZONE": (7, "hours west of Greenwich")},
        {"DATE-LOC": "2023-02-24T23:00:00", "DATE-OBS": ISO},
        {"DATE-OBS": ("2023-02-24T23:00:00", "local time"), "MJD-OBS": START},
        {"DATE-OBS": DAY, "TIME-OBS": " 6:00:00"},
        {"DATE-OBS": DAY, "TIME-OBS": ("23:00:00", "Local time"), "UT": "06:00:00"},
        {"DATE-OBS": DAY, "UTSTART": (6.0, "[h] start")},
        {"DATE-OBS": DAY, "UTC": (21600.0, "[s] UTC at start")},
        {"DATE-OBS": DAY, "UTEND": "06:01:40"},
        {"DATE-OBS": DAY, "EXPSTART": "06:00:00"},
        {"DATE-OBS": DAY, "TAIHMS": "06:00:37.00", "MJD": 60000},
        {"DATE-OBS": "2023-02-24", "UT": "06:00:00", "JD": 2460000.75},
        {"UTDATE": 20230225, "UT": "06:00"},
        {"DATE-OBS": "25/02/23", "TIME-OBS": "06:00:00"},
        {"DATE-OBS": ("23/02/25", "yy/mm/dd"), "TIME-OBS": "06:00:00"},
        {"DATE-OBS": "02/25/2023", "TIME-OBS": "06:00:00"},
        {"DATE-OBS": "25-Feb-2023 06:00:00"},
        {"DATE-OBS": "03/04/2023", "TIME-OBS": "06:00:00", "MJD-OBS": START},
        {"DATE-OBS": DAY, "MJD-OBS": "6.000025D4"},
        {"DATE-OBS": "2023-02-25T06:00:37", "TIMESYS": "TAI"},
        {"DATE-OBS": "2023-02-25T06:00:18", "TIMESYS": "GPS"},
        {"DATE-OBS": (ISO, "from GPS")},
        {"DATE-OBS": (ISO, "UTC"), "DATE-AVG": "2023-02-25T06:01:27", "TIMESYS": "TAI"},
        {"MJD-OBS": START + 37 * SECOND, "FPA.ZP": 25.0},
        {"MJD-OBS": (MIDDLE, "MJD at mid-exposure")},
        {"MJD_OBS": MIDDLE, "TELESCOP": "WISE"},
        {"MJD-AVG": MIDDLE + 69.184 * SECOND, "TIMESYS": "TT"},
        {"MJD-AVG": MIDDLE + 69.184 * SECOND, "TIMESYS": "TDB"},
        {"JD": 2460000.75},
        {"JD": 60000.75},
        {"JD": (10000.75, "JD - 2450000")},
        {"JD": 2460000.75, "HJD": 2460000.754},
        {"HJD": 2460000.75 + 300 * SECOND, "HELIDELT": 300.0},
        {"MJDREF": 60000.0, "TSTART": 21600.0},
        {"MJDREFI": 59999, "MJDREFF": 0.5, "TSTART": 0.75, "TIMEUNIT": "d"},
        {"DATE-END": ISO_END},
        {"DATE-OBS": (ISO_END, "end of exposure")},
        {"DATE-OBS": ISO, "DATE-END": ISO_END, "EXPTIME": None},
        {"DATE-OBS": DAY, "UTSTART": "06:00:00", "UTEND": "06:01:40", "EXPTIME": None},
        {"DATE-BEG": ISO, "DATE-END": ISO_END, "EXPTIME": 60},
        {"DATE-OBS": ISO, "EXPTIME": (100000, "exposure in ms")},
        {"DATE-OBS": ISO, "EXPTIME": None, "EXPOSURE": (100 * SECOND, "[d]")},
        {"DATE-OBS": ISO, "EXPTIME": None, "ITIME": 10, "COADDS": 10},
        {"DATE-OBS": ISO, "NCOMBINE": 5},
        {"DATE-OBS": ISO, "DATE-END": ISO_END, "EXPTIME": (10, "per frame"), "NCOMBINE": 8},
        {"DATE-OBS": ISO, "EXPSTART": START, "EXPEND": END, "EXPTIME": 10, "STACKCNT": 8, "LIVETIME": 80},
    ],
)
def test_times_are_mid_exposure_utc(cards):
    mjd, note = timed(cards)
    assert mjd == pytest.approx(MIDDLE, abs=1e-3 * SECOND)
    assert "disagrees" not in note


@pytest.mark.parametrize(
    ("cards", "middle"),
    [
        ({"DATE-OBS": "25/02/93", "UT": "06:00:00"}, "1993-02-25T06:00:50"),
        ({"DATE-OBS": ("03/04/2021", "mm/dd/yyyy"), "UT": "06:00:00"}, "2021-03-04T06:00:50"),
        ({"DATE-OBS": DAY, "UTSTART": "23:59:30", "UTEND": "00:01:10", "EXPTIME": None}, "2023-02-26T00:00:20"),
        ({"DATE-OBS": DAY, "UTEND": "00:01:10"}, "2023-02-26T00:00:20"),
        ({"DATE-OBS": DAY, "UT": "00:00:00"}, "2023-02-25T00:00:50"),
        ({"DATE-OBS": "2023-02-25T00:00:00", "MJD-OBS": 59990.3}, "2023-02-25T00:00:50"),
        ({"MJD-OBS": 60000.0}, "2023-02-25T00:00:50"),
        ({"DATE-AVG": "2017-01-01T00:00:30", "TIMESYS": "TAI"}, "2016-12-31T23:59:54"),
    ],
)
def test_old_dates_and_times_near_midnight(cards, middle):
    assert timed(cards)[0] == pytest.approx(Time(middle, scale="tai").mjd, abs=1e-3 * SECOND)


@pytest.mark.parametrize(
    ("cards", "loser"),
    [
        ({"DATE-OBS": ISO, "MJD-OBS": 60000.0}, r"MJD-OBS disagrees (6.0 h earlier)"),
        ({"DATE-OBS": ISO, "MJD-OBS": 59990.123456, "JD": 2459990.623456}, "MJD-OBS"),
        ({"DATE-OBS": ISO, "MJD-OBS": START + 69 * SECOND}, "MJD-OBS disagrees (69.0 s later)"),
        ({"DATE-OBS": DAY, "TIME-OBS": "06:00:00", "MJD-OBS": 60000.0}, "MJD-OBS"),
        ({"DATE-OBS": "2023-02-25T00:00:00", "TIME-OBS": "06:00:00"}, "DATE-OBS disagrees"),
        ({"DATE-OBS": ISO, "DATE-END": "2023-02-25T06:02:10"}, "DATE-END"),
        ({"MJD-AVG": MIDDLE, "DATE-OBS": "2023-02-25T06:00:30"}, "DATE-OBS"),
        ({"DATE-BEG": "2023-02-25T03:00:00", "DATE-OBS": ISO, "MJD-OBS": START}, "DATE-BEG"),
        ({"DATE-OBS": "2023-02-25T07:00:00", "UT": "06:00:00", "JD": 2460000.75}, "DATE-OBS disagrees"),
    ],
)
def test_disagreements_are_settled_and_reported(cards, loser):
    mjd, note = timed(cards)
    assert mjd == pytest.approx(MIDDLE, abs=1e-3 * SECOND)
    assert loser in note.split(";", 1)[1]


def test_a_rounded_card_gives_way_in_silence():
    mjd, note = timed({"MJD-AVG": 60000.251, "DATE-OBS": ISO})
    assert mjd == pytest.approx(MIDDLE, abs=1e-3 * SECOND)
    assert note == "time from DATE-OBS (UTC, start of the exposure)"


@pytest.mark.parametrize(
    ("cards", "cause"),
    [
        ({"DATE": ISO}, "looked for"),
        ({"DATE-OBS": DAY}, "looked for"),
        ({"DATE-OBS": DAY, "MJD-OBS": 60000.0}, "looked for"),
        ({"DATE-OBS": "2023-02-31T06:00:00"}, "not a valid time"),
        ({"TIME-OBS": "06:00:00"}, "no date"),
        ({"DATE-OBS": "03/04/2021", "TIME-OBS": "06:00:00"}, "03/04/2021, which could have the day or the month"),
        ({"DATE-LOC": ISO}, "local time"),
        ({"DATE-LOC": ISO, "TIMEZONE": 7}, "local time"),
        ({"DATE-OBS": ISO, "TIMESYS": "MARS"}, "MARS"),
        ({"HJD": 2460000.75}, "heliocentric"),
        ({"BJD_TDB": 2460000.75, "BARYCORR": (0.001, "[km/s]")}, "barycentric"),
        ({"MJD-OBS": START, "JD": 2460000.85}, "MJD-OBS and JD disagree by 2.4 h"),
        ({"MJD-AVG": MIDDLE, "DATE-AVG": "2023-02-25T06:10:50"}, "10.0 min"),
        ({"DATE-OBS": DAY, "TIME-OBS": "01:00:00", "UT": "06:00:00"}, "nothing settles"),
        ({"DATE-OBS": ISO, "DATE-END": ISO_END, "IMCMB001": "a.fits", "IMCMB002": "b.fits"}, "stack of 2"),
        ({"DATE-OBS": ISO, "STACKCNT": 30, "TOTALEXP": 3000}, "stack of 30"),
        ({"DATE-OBS": ISO, "DATE-END": "2023-02-25T06:00:10", "NCOMBINE": 10}, "stack of 10"),
    ],
)
def test_an_ambiguous_time_is_an_error(cards, cause):
    with pytest.raises(xstack.InputError, match=f"{cause}.*--time-key"):
        timed(cards)


@pytest.mark.parametrize(
    ("cards", "key"),
    [
        ({"DATE-OBS": DAY, "SHUTTER": START}, "shutter"),
        ({"DATE-OBS": DAY, "CLOCK": "06:00:00"}, "CLOCK"),
        ({"NIGHT": DAY, "UT": "06:00:00"}, "NIGHT"),
        ({"DATE-OBS": DAY, "UT": "06:00:00", "MJD-AVG": 60000.4}, "DATE-OBS"),
        ({"MJD-OBS": 60000.4, "JD": 2460000.75}, "JD"),
        ({"EPOCHSEC": 1677304800}, "EPOCHSEC"),
        ({"DATE-LOC": ISO}, "DATE-LOC"),
        ({"DATE-OBS": ISO, "STACKCNT": 30, "TOTALEXP": 3000}, "DATE-OBS"),
    ],
)
def test_the_time_key_wins(cards, key):
    assert timed(cards, key)[0] == pytest.approx(MIDDLE, abs=1e-3 * SECOND)


def test_the_primary_header_stands_in_for_uncorrected_barycentric_times():
    image = header_of({"DATE-OBS": "2023-02-25T06:08:00", "TIMEREF": "SOLARSYSTEM", "EXPTIME": 100})
    primary = header_of({"DATE-OBS": ISO, "DATE-END": ISO_END})
    assert mid_exposure(image, None, primary)[0] == pytest.approx(MIDDLE, abs=1e-3 * SECOND)


@pytest.mark.parametrize(
    ("cards", "seconds"),
    [
        ({"EXPTIME": "1.5D1"}, 15),
        ({"EXPTIME": "500 ms"}, 0.5),
        ({"EXPTIME": (30, "[s] camera's time, min 1 ms")}, 30),
        ({"EXPTIME": 0, "EXPOSURE": 30}, 30),
        ({"EXPTIME": 0}, 0),
        ({"EXPTIME": -1}, None),
        ({"EXPOSURE": (7, "Exposure number")}, None),
        ({"XPOSURE": 2, "TIMEUNIT": "min"}, 120),
        ({"DATE-OBS": ISO, "DATE-END": ISO_END}, 100),
    ],
)
def test_exposure_times(cards, seconds):
    assert exposure_seconds(header_of(cards)) == seconds


@pytest.mark.parametrize(
    ("value", "column", "unit", "cards"),
    [
        (START, "MJD", "d", {"MJDREF": 50000.0}),
        (START, "TIME", "", {}),
        (2460000.75, "time", "", {}),
        (60000.75, "JD", "", {}),
        (START + 37 * SECOND, "mjd_tai", "", {}),
        (START + 69.184 * SECOND, "MJD", "", {"TIMESYS": "TT"}),
        (START, "MJD_UTC", "", {"TIMESYS": "TT"}),
        (3000.75 + 69.184 * SECOND, "TIME", "BJD - 2457000, days", {}),
        (3000.75 + 69.184 * SECOND, "TIME", "d", {"BJDREFI": 2457000, "BJDREFF": 0.0, "TIMESYS": "TDB"}),
        (21600, "TIME", "s", {"MJDREF": 60000}),
        (0.25, "TIME", "d", {"JDREF": 2460000.5}),
        (1677304800, "TIME", "s", {}),
        (1361340018, "GPS_TIME", "s", {}),
        (ISO, "DATE-OBS", "", {}),
        (b"2023-02-25 06:00:37 ", "DATE", "", {"TIMESYS": "TAI"}),
        ("2023-02-25T07:00:00+01:00", "local", "", {}),
        ("60000.25", "MJD", "", {}),
    ],
)
def test_columns_of_times(value, column, unit, cards):
    found = to_mjd_utc([value, value], column=column, unit=unit, header=header_of(cards))
    np.testing.assert_allclose(found, [START, START], rtol=0, atol=1e-3 * SECOND)


@pytest.mark.parametrize(
    ("values", "unit"), [([0, 30], "s"), ([21600], "s"), ([3000.7], ""), ([DAY], ""), (np.float32([START]), "d")]
)
def test_an_ambiguous_column_is_an_error(values, unit):
    with pytest.raises(xstack.InputError, match=r"column TIME .*--time-key"):
        to_mjd_utc(values, column="TIME", unit=unit, header=fits.Header())


PLACE = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 359.99, "CRVAL2": -60.0, "CRPIX1": 500, "CRPIX2": 400}
CD = {"CD1_1": -1e-4, "CD1_2": 2e-5, "CD2_1": 2e-5, "CD2_2": 1e-4}
STEPS = {"CDELT1": -1e-4, "CDELT2": 1.2e-4}
SIP = {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 2e-5, "B_1_1": -3e-5}
PV = {"PV1_1": 1.001, "PV1_4": 0.02, "PV2_1": 0.999, "PV2_5": 0.03}
PLATE = {"PLTRAH": 5, "PLTRAM": 30, "PLTRAS": 1.5, "PLTDECSN": "-", "PLTDECD": 5, "PLTDECM": 2, "PLTDECS": 3.0}
PLATE |= {"XPIXELSZ": 25.0, "YPIXELSZ": 25.0, "CNPIX1": 5000, "CNPIX2": 6000, "EQUINOX": 2000.0, "EPOCH": 1983.9}
PLATE |= {f"PPO{n}": 177500.0 * (n % 3 == 0) for n in range(1, 7)}
PLATE |= {f"AMD{axis}{n}": {1: 67.2, 2: 0.01, 3: 90, 4: 1e-5}.get(n, 0.0) for axis in "XY" for n in range(1, 21)}
POINTS = np.random.default_rng(0).uniform(0, 1000, (20, 2))


def axes(first, second):
    return {"CTYPE1": first, "CTYPE2": second}


def sky_of(cards):
    return Sky(wcs_text(header_of(cards, **PLACE)))


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
@pytest.mark.parametrize(
    "cards",
    [
        CD,
        CD | {"CRVAL1": 0.0, "CRVAL2": 0.0},
        CD | SIP | axes("RA---TAN-SIP", "DEC--TAN-SIP"),
        CD | SIP | PV | axes("RA---TAN-SIP", "DEC--TAN-SIP"),
        CD | PV | axes("RA---TPV", "DEC--TPV"),
        CD | axes("RA---ZPN", "DEC--ZPN") | {"PV2_1": 1.0, "PV2_3": -60.0},
        CD | axes("RA---NCP", "DEC--NCP"),
        CD | axes("GLON-CAR", "GLAT-CAR"),
        CD | STEPS | {"CROTA2": 30.0},
        CD | {"EPOCH": 1950.0},
        CD | {"RADECSYS": "FK4", "EQUINOX": 1950.0},
        CD | {"RADESYS": "FK5", "EQUINOX": 2021.5},
        CD | {"CUNIT1": "arcmin", "CUNIT2": "arcmin"},
        STEPS | {"CROTA2": 30.0},
        STEPS | {"CROTA1": 30.0, "CRVAL1": -60.0, "CRVAL2": 10.0} | axes("DEC--TAN", "RA---TAN"),
        STEPS | {"PC1_1": 0.8, "PC1_2": 0.6, "PC2_1": -0.6, "PC2_2": 0.8},
        STEPS | {"PC001001": 0.8, "PC001002": 0.6, "PC002001": -0.6, "PC002002": 0.8},
        dict.fromkeys(PLACE) | PLATE,
        CD | PLATE,
    ],
)
def test_a_wcs_means_what_it_does_to_astropy(cards):
    wcs, sky = WCS(header_of(cards, **PLACE)), sky_of(cards)
    assert sky.to_sky(POINTS).separation(wcs.pixel_to_world(*POINTS.T).icrs).arcsec.max() < 1e-4
    np.testing.assert_allclose(sky.to_pixels(sky.to_sky(POINTS)), POINTS, atol=1e-3)


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ({key: f"{value:E}".replace("E", "D") for key, value in CD.items()}, CD),
        (CD | {"CUNIT1": "DEGREES", "CUNIT2": "", "EQUINOX": 0, "RADESYS": "unknown"}, CD),
        (CD | axes("ra--tan", "dec-tan"), CD),
        (CD | {"EQUINOX": "B1950"}, CD | {"EQUINOX": 1950.0}),
        (CD | {"WCSAXES": 3, "CTYPE3": "TIME", "CRVAL3": 5.0, "CD3_3": 0.0}, CD),
        (CD | {"PC1_1": 1.0, "PC2_2": 1.0}, CD),
        (CD | PV, CD | PV | axes("RA---TPV", "DEC--TPV")),
        (CD | PV | SIP, CD | PV | axes("RA---TPV", "DEC--TPV")),
        (CD | SIP, CD | SIP | axes("RA---TAN-SIP", "DEC--TAN-SIP")),
        (CD | SIP | {"NDRIZIM": 4}, CD),
        (CD | axes("RA---TAN-SIP", "DEC--TAN-SIP"), CD),
        (CD | {"PV2_1": 1.0, "PV2_3": 42.0}, CD),
        (
            CD | axes("RA---ZPN", "DEC--ZPN") | {"PROJP1": 1.0, "PROJP3": 220.0},
            CD | axes("RA---ZPN", "DEC--ZPN") | {"PV2_1": 1.0, "PV2_3": 220.0},
        ),
    ],
)
def test_dialects_are_repaired(odd, plain):
    expected = SkyCoord(WCS(header_of(plain, **PLACE)).pixel_to_world(*POINTS.T)).icrs
    assert sky_of(odd).to_sky(POINTS).separation(expected).arcsec.max() < 1e-4


@pytest.mark.parametrize(("code", "plain", "radial"), [("TNX", "TAN", {}), ("ZPX", "ZPN", {1: 1.0, 3: 300.0})])
@pytest.mark.parametrize(
    ("surface", "formula"),
    [
        (
            "3. 3. 3. 2. 0. 1. 0. 1. 1.2E-4 0.001 0.02 0. 0.01 0.03",
            lambda x, y: 0.02 * x * x + 0.01 * x * y + 0.03 * y * y + 0.001 * x + 1.2e-4,
        ),
        ("1. 3. 2. 0. -0.5 0.5 -0.25 0.25 0. 0. 0.001 0.002", lambda x, y: 0.001 * (8 * x * x - 1) + 0.008 * y),
        ("2. 2. 3. 1. -1. 1. -1. 1. 0. 0. 0. 0. 0. 0.002", lambda x, y: 0.001 * x * (3 * y * y - 1)),
    ],
)
def test_iraf_corrections_follow_their_formula(code, plain, radial, surface, formula):
    cards = CD | axes(f"RA---{code}", f"DEC--{code}")
    for axis, name in ((1, "ra"), (2, "dec")):
        text = f"wtype={code.lower()} axtype={name} " + "".join(f"projp{n}={p} " for n, p in radial.items())
        text += f'lngcor = "{surface} "' * (axis == 1)
        cards |= {f"WAT{axis}_{n + 1:03d}": text[68 * n : 68 * n + 68] for n in range(len(text) // 68 + 1)}
    xi, eta = np.reshape(list(CD.values()), (2, 2)) @ (POINTS + 1 - [500, 400]).T
    plane = axes(f"RA---{plain}", f"DEC--{plain}") | {f"PV2_{n}": p for n, p in radial.items()}
    expected = WCS(header_of(plane | {"CRPIX1": 1, "CRPIX2": 1}, **PLACE)).pixel_to_world(xi + formula(xi, eta), eta)
    assert sky_of(cards).to_sky(POINTS).separation(expected).arcsec.max() < 1e-4


@pytest.mark.parametrize(
    "cards",
    [
        {},
        CD | axes("RA---TNX", "DEC--TNX") | {"WAT1_001": 'lngcor = "3. 4. 4."'},
        {"CRVAL1": 0.0, "CRVAL2": 0.0, "CDELT1": 1.0, "CDELT2": 1.0},
        CD | axes("LINEAR", "LINEAR"),
        CD | axes("PIXEL", "PIXEL"),
        CD | axes("RA---TAN", "WAVE"),
        CD | axes("RA---XYZ", "DEC--XYZ"),
        CD | axes("RA---ZPN", "DEC--ZPN"),
        CD | {"CRVAL2": 99.0},
        CD | {"CRVAL1": "UNKNOWN"},
        dict.fromkeys(CD, 0.0),
        dict.fromkeys(CD, 1e-4),
        {"CDELT1": 1e-12, "CDELT2": 1e-12},
        {"CDELT1": 1e300, "CDELT2": 1e300},
    ],
)
def test_placeholders_are_no_wcs(cards):
    assert wcs_text(header_of(cards, **PLACE)) == ""


@needs_data
@pytest.mark.parametrize("alone", [False, True])
def test_real_headers_give_the_known_centres_and_times(alone, capsys):
    def info(path):
        main(["info", str(path), "--json"])
        return json.loads(capsys.readouterr().out)

    folder = DATA / "headers"
    rows = [] if alone else info(folder)
    for truth in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        name = truth["file"]
        row = next(row for row in (info(folder / name) if alone else rows) if row["file"].endswith(name))
        assert row["has_wcs"] == (truth["has_wcs"] == "true"), name
        for column, tolerance in {"mjd_utc": 2 * SECOND, "exposure_s": 1e-3}.items():
            assert row[column] == (pytest.approx(float(truth[column]), abs=tolerance) if truth[column] else None), name
        if row["has_wcs"]:
            found, known = (SkyCoord(float(each["ra"]), float(each["dec"]), unit="deg") for each in (row, truth))
            assert found.separation(known).arcsec < 0.2, name
        else:
            assert row["ra"] is row["dec"] is None, name
