"""Fakes in the view, against sources that `synthetic` draws from formulas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

import xstack
from tests.helpers import write
from xstack.buffers import Buffers
from xstack.cube.stack import stack_of
from xstack.injection.field import Field
from xstack.injection.photons import variance_per_count
from xstack.injection.proposal import FAKE
from xstack.injection.spacing import spread
from xstack.injection.view import with_fakes
from xstack.motion.metric import metric_of
from xstack.synthetic import Mover, Night

NIGHT = Night((90, 110), 10, exposure_s=900, seeing_change=0.15, cloud_mag=0.7, dither_px=6, seed=4)
MOVER = Mover(50.3, 41.7, 17.0, -9.0, 3e6, variation_mag=0.8, period_h=3.0)


def whole(stack):
    image, weight = stack.read(np.arange(len(stack)), np.zeros((1, 1, 2), int), stack.shape, Buffers())
    return np.where(weight[0] > 0, image[0], 0)


def as_fake(stack, mover):
    hours = (stack.epoch_mjd_utc - NIGHT.middle_mjd) * 24
    x, y = np.array([mover.x + mover.vx * hours, mover.y + mover.vy * hours]) - stack.origin
    phase = 0.5 + hours / mover.period_h
    return np.array([((x, y, mover.vx, mover.vy), mover.flux, mover.variation_mag, mover.period_h, phase, 7, 0)], FAKE)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("view")
    return stack_of(xstack.ingest(write(NIGHT, folder / "frames"), folder / "cube", differenced=True))


def test_a_fake_has_each_exposures_psf_scale_trail_and_light_curve(stack, tmp_path):
    real = whole(stack_of(xstack.ingest(write(NIGHT, tmp_path, [MOVER]), tmp_path / "cube", differenced=True)))
    fake = whole(with_fakes(stack, as_fake(stack, MOVER), np.zeros(len(stack))))
    np.testing.assert_allclose(fake.sum(axis=(1, 2)), real.sum(axis=(1, 2)), rtol=0.004)
    assert (np.abs(fake - real).max(axis=(1, 2)) < 0.015 * real.max(axis=(1, 2))).all()


def test_photon_noise_is_poisson(stack):
    fakes = as_fake(stack, MOVER)
    clean, noisy = (whole(with_fakes(stack, fakes, np.full(len(stack), v))) - whole(stack) for v in (0.0, 0.25))
    pulls = ((noisy - clean) / np.sqrt(0.25 * np.maximum(clean, 1)))[clean > 100]
    assert len(pulls) > 1000 and kstest(pulls, "norm").pvalue > 0.01


@given(st.integers(-20, 90), st.integers(-20, 100), st.integers(1, 50), st.integers(0, 9))
def test_any_window_shows_what_the_whole_does(stack, y, x, side, exposure):
    view = with_fakes(stack, as_fake(stack, replace(MOVER, flux=3e3)), np.ones(len(stack)))
    image, weight = view.read(np.array([exposure]), np.array([[[y, x]]]), (side, side), Buffers())
    expected = np.pad(whole(view)[exposure], 60)[y + 60 : y + 60 + side, x + 60 : x + 60 + side]
    np.testing.assert_allclose(np.where(weight > 0, image, 0)[0, 0], expected, atol=1e-3)


@pytest.mark.parametrize(("stars", "cards", "expected"), [(3000, {}, 1), (0, {"GAIN": 4.0}, 0.25), (0, {}, 0)])
def test_the_gain_comes_from_the_sky_or_the_header(tmp_path, stars, cards, expected):
    frames = write(Night((128, 128), 4, stars_per_mpx=stars), tmp_path, edit=lambda _, hdu: hdu.header.update(cards))
    cube = xstack.ingest(frames, tmp_path / "cube", differenced=not stars)
    np.testing.assert_allclose(variance_per_count(cube, stack_of(cube), None), expected, rtol=0.1)


def test_crowded_passes_keep_fakes_apart_and_uniform(stack):
    random, metric, size = np.random.default_rng(1), metric_of(stack), np.array([150.0, 100.0])
    velocity = random.normal(0, 5, (6000, 2))
    xy, passes = spread(
        np.pad(velocity, ((0, 0), (2, 0))), np.full(6000, 10.0), size, metric, stack.hours[[0, -1]], random
    )
    assert 8 < 6000 / passes.max() < 100
    assert min(kstest(xy[:, axis] / size[axis], "uniform").pvalue for axis in (0, 1)) > 0.01
    paths = (xy @ [1, 1j])[:, None] + (velocity @ [1, 1j])[:, None] * stack.hours
    for number in range(passes.max() + 1):
        apart = np.abs(paths[passes == number][:, None] - paths[passes == number]).min(axis=2)
        assert apart[np.triu_indices(len(apart), 1)].min(initial=99) > 3.5 * stack.fwhm


def test_the_field_of_a_turned_detector_has_its_area(tmp_path):
    class Turned(Night):
        def wcs(self, index):
            wcs, turn = super().wcs(index), np.radians(35 * (index > 0))
            wcs.wcs.cd = wcs.wcs.cd @ [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
            return wcs

    cube = xstack.ingest(write(Turned((200, 300), 8), tmp_path), tmp_path / "cube", differenced=True)
    field = Field(stack_of(cube))
    corners, fill = field.outline()
    assert field.area == pytest.approx(200 * 300, rel=0.03) and fill > 0.95 and len(corners) <= 40
