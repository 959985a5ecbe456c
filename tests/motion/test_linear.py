import astropy.units as u
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xstack
from tests.helpers import pixels
from xstack.cube.boxes import Box


@given(st.floats(-360, 360), st.floats(1, 359), st.integers(0, 1000))
def test_distance_from_a_sector_matches_brute_force(start, width, seed):
    velocities = pixels(3, 9, [start % 360, (start + width) % 360]).in_pixels("", Box(0, 10, 0, 10))
    rate, angle = np.meshgrid(np.linspace(3, 9, 80), np.radians(start + np.linspace(0, width, 700)))
    inside = (-rate * np.sin(angle) + 1j * rate * np.cos(angle)).ravel()
    points = np.random.default_rng(seed).uniform(-12, 12, (20, 2))
    brute = np.abs(inside - (points @ [1, 1j])[:, None]).min(axis=1)
    np.testing.assert_allclose(velocities.distance(points), brute, atol=0.07)
    assert velocities.area(0) == pytest.approx(np.radians(width) * (81 - 9) / 2)


def test_any_angular_rate_is_understood():
    assert xstack.Linear(rate=[0.1, 0.2] * u.deg / u.day).describe()["rate"] == pytest.approx([15, 30])


@pytest.mark.parametrize("rate", [[2, 25], [2, 25] * u.km / u.s, 5 * u.pix / u.h, [-1, 2] * u.pix / u.h, "2:25"])
def test_a_rate_must_be_two_speeds_with_a_unit(rate):
    with pytest.raises(xstack.InputError, match="rate"):
        xstack.Linear(rate=rate)
