"""The model populations against textbook rates, JPL Horizons and a real night."""

import numpy as np
import pytest
from astropy.table import Table

from tests.helpers import DATA, needs_data
from xstack.errors import InputError
from xstack.evidence.classes import class_rates, classify

OPPOSITION = 180.0, 0.0, 60389.13  # the equinox of March 2024
WESTWARD = np.array([-np.cos(np.radians(23.44)), np.sin(np.radians(23.44))])


def opposition_rate(r_au):
    """For a circular orbit in the ecliptic, in arcsec/h."""
    return 147.8 / (r_au + np.sqrt(r_au))


def horizons(name):
    """Rates, direction and time on each of an object's 30 nights."""
    table = Table.read(DATA / "horizons" / "expected.csv", converters={"ObjID": str})
    rows = table[table["ObjID"] == name]
    for first, middle, last in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        east = ((last["ra"] - first["ra"] + 180) % 360 - 180) * np.cos(np.radians(middle["dec"]))
        rate = np.array([[east, last["dec"] - first["dec"]]]) * 3600 / 24 / (last["mjd_utc"] - first["mjd_utc"])
        yield rate, middle["ra"], middle["dec"], middle["mjd_utc"]


@pytest.mark.parametrize(("name", "r_au"), [("main_belt", 2.6), ("centaur", 15), ("trans_neptunian", 43)])
def test_rates_at_opposition_are_the_textbook_ones(name, r_au):
    median = np.median(class_rates(*OPPOSITION)[name], axis=0)
    assert np.hypot(*(median - opposition_rate(r_au) * WESTWARD)) < 0.1 * opposition_rate(r_au)
    assert classify([opposition_rate(r_au) * WESTWARD], *OPPOSITION, 0.1)[0].tolist() == [name]


def test_trojans_are_only_near_the_lagrange_points():
    # Jupiter was at opposition on 2023 November 3, and its trailing cloud two months before.
    assert "trojan" not in class_rates(38.2, 15.0, 60251.0)
    speed = np.hypot(*class_rates(340.0, -8.4, 60188.0)["trojan"].T)
    assert np.median(speed) == pytest.approx(opposition_rate(5.2), rel=0.05)


def test_only_near_earth_objects_reach_the_ecliptic_pole():
    assert list(class_rates(270.0, 66.56, 60389.0)) == ["near_earth"]


@pytest.mark.parametrize("dec", [-90, -35, 0, 50, 90])
def test_every_direction_has_classes_that_can_reject(dec):
    for ra in range(0, 360, 45):
        assert classify([[1e7, 1e7]], ra, dec, 60389.0, 0.0)[0].tolist() == ["unexplained"]


def test_a_large_error_widens_the_classes():
    eastward = [-3 * WESTWARD]
    assert classify(eastward, *OPPOSITION, 0.1)[0][0] in ("near_earth", "unexplained")
    assert classify(eastward, *OPPOSITION, 5.0)[0][0] == "trans_neptunian"


def test_a_verdict_does_not_depend_on_the_other_candidates():
    names, p = classify([[-33, 14], [np.nan, 0], [5000, 0]], *OPPOSITION, 0.1)
    assert names.tolist() == ["main_belt", "", "unexplained"] and np.isnan(p[1]) and p[2] <= 0.05
    assert classify([[-33, 14]], *OPPOSITION, 0.1)[1][0] == p[0]
    assert [len(each) for each in classify([], *OPPOSITION, 0.1)] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], *OPPOSITION, 0.1), "rates has shape"),
        (([[1, 2]], *OPPOSITION, np.nan), "rate_error is nan"),
        (([[1, 2]], 0, 100, 60000, 0.1), "no place and time"),
        (([[1, 2]], [0, 1], 0, 60000, 0.1), "single numbers"),
        (([[1, 2]], 0, 0, 2460000, 0.1), "Julian date"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        classify(*arguments)


@needs_data
@pytest.mark.parametrize(
    ("name", "objects"),
    [
        ("near_earth", ["2020AV2", "2010TK7", "54509", "1221", "433"]),
        ("main_belt", ["434", "2001", "2", "6522", "10297", "202930"]),
        ("trojan", ["911", "1143", "3317"]),
        ("centaur", ["5145"]),
        ("trans_neptunian", ["15760", "15789"]),
    ],
)
def test_real_objects_get_their_class_or_the_commoner_main_belt(name, objects):
    names = np.array([classify(*night, 0.1)[0][0] for each in objects for night in list(horizons(each))[::4]])
    assert np.mean(names == name) >= 0.5
    assert np.mean(np.isin(names, [name, "main_belt"])) >= 0.9 and "unexplained" not in names


def test_the_asteroids_of_a_real_night_are_in_the_main_belt():
    # (5945) Roachapproach's field on 2019 March 26, near the stationary point: the slowest, fastest and brightest.
    rates = [[1.5, -5.0], [5.1, -4.0], [24.7, -6.3], [8.5, -17.1], [3.9, -8.4], [14.5, -3.8]]
    assert set(classify(rates, 124.6, 25.3, 58568.2, 0.1)[0]) == {"main_belt"}
