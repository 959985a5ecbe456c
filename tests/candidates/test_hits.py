import numpy as np
import pytest

from xstack.candidates.hits import hits
from xstack.synthetic import Night

COUNT, (Y, X) = 2000, np.indices((17, 24))


def judged(fwhm, light):
    """For stamps with `light(x, y)` near their middles, whether each is called a hit."""
    random, night = np.random.default_rng(0), Night(fwhm=fwhm)
    where = np.array([12, 8]) + random.uniform(-0.5, 0.5, (COUNT, 2))
    models = night.psf(0, X - where[:, :1, None], Y - where[:, 1:, None])
    data = (
        light(models / np.linalg.norm(models, axis=(1, 2), keepdims=True)) + random.normal(size=models.shape)
    ).astype("f4")
    psf = np.tile(night.psf(0, *np.mgrid[-12:13, -12:13]).astype("f4"), (COUNT, 1, 1))
    curve = np.array([(data * models).sum(axis=(1, 2)), (models**2).sum(axis=(1, 2))])
    return hits(data, np.ones_like(data), psf, where, curve, 0.6 * fwhm + 0.5)


@pytest.mark.parametrize("fwhm", [1.2, 1.7, 2.5, 5])
@pytest.mark.parametrize("snr", [0, 3, 8, 1000])
@pytest.mark.parametrize("off", [0, 1], ids=["on the track", "a pixel off it"])
def test_a_point_source_is_seldom_a_hit(fwhm, snr, off):
    assert judged(fwhm, lambda point: snr * np.roll(point, off, axis=2)).mean() < (0.03 if off else 0.01)


@pytest.mark.parametrize("fwhm", [2.5, 5])
def test_two_bright_pixels_are(fwhm):
    assert judged(fwhm, lambda point: 7.0 * ((Y == 8) & (abs(X - 12.5) < 1))).mean() > 0.95
