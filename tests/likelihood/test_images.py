import dask
import numpy as np
import pytest
from scipy import ndimage

import xstack
from tests.helpers import write
from xstack.likelihood import images as lazy
from xstack.likelihood.codes import FULL_ROOT, SNR_OF_CODE
from xstack.likelihood.packed import pack
from xstack.synthetic import Night


def test_nothing_is_computed_until_asked(awkward):
    def refuse(*_, **__):
        raise AssertionError("computed too soon")

    with dask.config.set(scheduler=refuse):
        images = xstack.likelihood_images(awkward.cube)
    assert images.psi.chunks is not None and images.phi.shape == awkward.cube.image.shape


def test_psi_and_phi_are_correlations_with_each_exposures_own_psf(awkward):
    cube, random = awkward.cube.compute(), np.random.default_rng(0)
    weight = cube.weight.values * random.uniform(0.5, 1.5, cube.weight.shape)
    image = random.normal(size=weight.shape) * cube.noise.values[:, None, None] / np.sqrt(weight + 1e-9)
    cube = cube.assign(image=(cube.image.dims, image), weight=(cube.image.dims, weight))
    images = xstack.likelihood_images(cube, differenced=True).compute()
    for i in (0, 11, 29):
        w, psf = weight[i] / cube.noise.values[i] ** 2, cube.psf.values[i]
        psi, phi = (
            ndimage.correlate(w * image[i], psf, mode="constant"),
            ndimage.correlate(w, psf**2, mode="constant"),
        )
        full = phi > 0.1 * np.median(phi)
        scale = images.phi.values[i][full] / phi[full]  # the rescaling to unit variance
        assert (
            np.median(scale) == pytest.approx(1, abs=0.03)
            and np.mean(np.abs(scale / np.median(scale) - 1) < 5e-3) > 0.98
        )
        error = (images.psi.values[i][full] / scale - psi[full]) / np.sqrt(phi[full])
        assert error.std() < 0.01


def test_chunks_do_not_show(awkward, monkeypatch):
    whole = xstack.likelihood_images(awkward.cube).compute()
    monkeypatch.setattr(lazy, "_CHUNK_BYTES", 3e6)
    chunked = xstack.likelihood_images(awkward.cube)
    assert chunked.psi.data.npartitions > 8
    close = np.isclose(chunked.psi.values, whole.psi.values, atol=1e-3 * whole.psi.values.std())
    assert close.mean() > 0.9999


@pytest.mark.parametrize("blur", [0, 0.8], ids=["white", "already resampled"])
def test_blank_sky_has_unit_variance_and_stars_are_gone(tmp_path, blur):
    night = Night(exposures=20, seeing_change=0.2, cloud_mag=0.8, dither_px=4, stars_per_mpx=1500, moffat_beta=3.0)

    def edit(_, hdu):
        hdu.data = ndimage.gaussian_filter(hdu.data, blur)

    cube = xstack.ingest(write(night, tmp_path / "frames", edit=edit), tmp_path / "cube")
    images = xstack.likelihood_images(cube).sel(x=slice(10, 245), y=slice(10, 245)).compute()
    snr = (images.psi / np.sqrt(images.phi)).fillna(0).values
    x, y, _ = night.stars[night.stars[:, 2] * night.information[0] ** 0.5 > 300].T[:, :, None, None]
    blank = (np.hypot(images.x.values - x, images.y.values[:, None] - y) > 25).all(axis=0)
    assert snr[:, blank].std() == pytest.approx(1, abs=0.025) and np.abs(snr[:, blank].std(axis=1) - 1).max() < 0.1
    # Far worse seeing than any other exposure's leaves the brightest stars' wings, which no fit can follow.
    usual = night.widths < 1.5 * np.median(night.widths)
    assert usual.sum() == 19 and np.mean(np.abs(snr[usual]) > 5) < 2e-5


def test_packing_keeps_snr_to_a_step(place):
    snr = np.concatenate([np.linspace(-6, 6, 999), np.geomspace(6, 1200, 999), [-50, 1e9]]).astype(np.float32)[None]
    out = np.empty(snr.shape, np.uint16)
    with place(snr[None], np.full((1, *snr.shape), 4096, np.uint16), np.ones(snr.shape, np.float32)) as arrays:
        pack(*arrays, 0, np.zeros(1, int), 0, 0, out[None])
    back = SNR_OF_CODE[out[0] & 255]
    assert (out >> 8 == FULL_ROOT).all() and back[-2] == -6 and back[-1] > 1200
    np.testing.assert_allclose(back[:999], snr[0, :999], atol=1 / 32 + 1e-6)
    np.testing.assert_allclose(back[999:-2], snr[0, 999:-2], rtol=0.17)
