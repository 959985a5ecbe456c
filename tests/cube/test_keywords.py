import pytest

from tests.cube.test_headers import header_of
from xstack.cube import keywords

HST = {"PHOTFLAM": 7.9064521e-20, "PHOTPLAM": 5917.6797}


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"MAGZP": 26.2}, 26.2),
        ({"MAGZP": (21.2, "for 1 count/s")}, 26.2),
        ({"MAGZP": (21.2, "for 1 count/s"), "BUNIT": "electron s-1"}, 21.2),
        ({"MAGZERO": 30.1, "MAGZPT": 25.0}, 30.1),
        ({"MAGZERO": 25.1, "MAGZERO_RMS": 0.01}, 30.1),
        ({"MAGZERO": 25.1, "MAGZERO_RMS": 0.01, "BUNIT": "nJy"}, 31.4),
        ({"MAGZPT": 24.0, "EXTINCT": 0.05, "AMSTART": 2.0}, 28.95),
        ({"PHOT_C": 26.5, "PHOT_K": -0.15, "AIRMASS": 1.4}, 31.44),
        ({"PHOT_C": 26.5, "PHOTZP": 30.0}, 30.0),
        ({"L1ZP": 23.0}, 28.0),
        ({"ZMAG": "20.0"}, 25.0),
        ({"FPA.ZP": 24.5}, 29.5),
        ({"FLUXMAG0": 1e12}, 30.0),
        (HST | {"BUNIT": "ELECTRONS/S"}, 26.486),
        (HST | {"BUNIT": "ELECTRONS"}, 31.486),
        ({"BUNIT": "MJy/sr", "PIXAR_SR": 9.31e-14}, 26.478),
        ({"BUNIT": "MJy/sr", "CDELT1": -0.6 / 3600, "CDELT2": 0.6 / 3600}, 21.581),
        ({"BUNIT": "Jy/pixel"}, 8.9),
        ({"BUNIT": "mJy"}, 16.4),
        ({"BUNIT": "nanojansky"}, 31.4),
        ({"BUNIT": "nanomaggies"}, 22.5),
        ({"BUNIT": "Jy/beam"}, None),
        ({"BUNIT": "MJy/sr", "MAGZP": 20.0}, None),
        *[({"MAGZP": value}, None) for value in (0, 1, 99, -999, "N/A", True)],
        ({"MAGZP": 99.0, "ZP": 25.0}, 25.0),
    ],
)
def test_the_zero_point_is_for_one_count_as_stored(cards, expected):
    assert keywords.zero_point(header_of(cards), 100) == pytest.approx(expected, abs=1e-3)


def test_a_zero_point_for_rates_needs_an_exposure_time():
    assert keywords.zero_point(header_of({"L1ZP": 23.0}), None) is None


@pytest.mark.parametrize(
    ("expected", "units"),
    [
        (True, ["e-/s", "ELECTRONS/S", "ct s**-1", "DN per second", "cps", "nJy", "MJy/sr", "nanomaggy"]),
        (False, ["", "ADU", "electrons", "counts/sr", "DN"]),
    ],
)
def test_rates_and_fluxes_do_not_grow_with_the_exposure(expected, units):
    assert [unit for unit in units if keywords.per_second(header_of({"BUNIT": unit})) != expected] == []


@pytest.mark.parametrize(
    ("key", "expected", "words"),
    [
        ("IMAGETYP", "science", ["Light Frame", "object", "EXPOSE", "standard", "sky", "", "sky offset"]),
        ("IMAGETYP", "bias", ["zero", "Bias Frame", "Master Bias", "masterBias", "offset"]),
        ("FRAME", "dark", ["Dark", "Master Dark", "dark flat", "FLATDARK", "DarkFlat"]),
        ("OBSTYPE", "flat", ["SKYFLAT", "dome flat", "Flat Field", "twiflat"]),
        ("ESO DPR TYPE", "flat", ["FLAT,SKY", "LAMP,FLAT"]),
        ("ESO DPR TECH", "science", ["IMAGE,JITTER", "IMAGE,OFFSET"]),
        ("EXPTYPE", "focus frame", ["FOCUS"]),
        ("OBSTYPE", "arc", ["ARC", "comp"]),
        ("OBSTYPE", "spectrum", ["SPECTROSCOPIC", "SPECTRUM"]),
        ("OBJECT", "science", ["Dark Nebula", "Flatiron", "dark sky", "Tobias", "Dark Shark", "Arc", "comp 1"]),
        ("OBJECT", "flat", ["flat", "Dome Flat V", "twilight flat"]),
        ("OBJECT", "dark", ["DARK", "dark_300s", "flat dark"]),
    ],
)
def test_kinds_in_their_usual_spellings(key, expected, words):
    assert [word for word in words if keywords.kind(header_of({key: word})) != expected] == []


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("r", ["r", " r'", "rp", "SDSS-r", "ZTF_r", "r-SLOAN", "r.MP9601", "r DECam SDSS c0002 6415.0 1480.0"]),
        ("R", ["R", "Red", "Cousins R"]),
        ("VR", ["VR", "vr"]),
        ("clear", ["Clear", "OPEN"]),
        (None, ["", "N/A"]),
    ],
)
def test_one_filter_has_one_name(expected, names):
    assert {keywords.band(header_of({"FILTER": name})) for name in names} == {expected}


def test_a_band_may_take_two_wheels():
    assert keywords.band(header_of({"FILTER1": "CLEAR1L", "FILTER2": "F814W"})) == "F814W"
    assert keywords.band(header_of({"TELESCOP": "JWST", "FILTER": "F444W", "PUPIL": "F470N"})) == "F444W+F470N"


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"GAIN": "1.5"}, 1.5),
        ({"GAIN": 139}, None),
        ({"GAIN": 26, "OFFSET": 30}, None),
        ({"GAIN": 10, "INSTRUME": "ZWO ASI294MC"}, None),
        ({"GAIN": 100, "EGAIN": 0.25}, 0.25),
        ({"GAIN": (0.5, "ADU/e-")}, 2),
        ({"GAIN": 0, "GAINA": 4.0, "GAINB": 5.0}, 4.5),
        ({"GAIN": 4.0, "BUNIT": "electron"}, 1),
        ({"GAIN": 2.0, "BUNIT": "ADU/s", "EXPTIME": 30}, 60),
        ({"GAIN": 4.0, "BUNIT": "nJy"}, None),
    ],
)
def test_the_gain_is_electrons_per_count(cards, expected):
    assert keywords.gain(header_of(cards)) == expected


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"SATURATE": 60000}, 60000),
        ({"SATURATE": 0}, None),
        ({"SATURATE": True}, None),
        ({"SATURATA": 47000, "SATURATB": 46000}, 46000),
        ({"SATURATE": (47000, "[ADU]"), "BUNIT": "nJy"}, None),
    ],
)
def test_saturation_is_in_the_units_of_the_pixels(cards, expected):
    assert keywords.saturation(header_of(cards)) == expected
