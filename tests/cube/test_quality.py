"""Poor exposures, mixed exposures, and the marks of a detector that nobody calibrated."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from astropy.io import fits
from scipy import ndimage

import xstack
from tests.helpers import accepted, mover, name_of, pixels, write
from xstack.synthetic import Night

pytestmark = pytest.mark.usefixtures("no_nulls")
NIGHT = Night((220, 260), 20, fwhm=3.2, seeing_change=0.06, dither_px=4, stars_per_mpx=2000, seed=5)
MOVERS = [mover(NIGHT, 70, 150, 7, -3, 16), mover(NIGHT, 180, 70, -4, -6, 60)]


def assert_only_the_movers(night, table, flux_error=0.2):
    rows = night.match(MOVERS, table)
    assert (rows >= 0).all() and table["accepted"].sum() == len(MOVERS), accepted(table)["x", "y", "vx", "vy", "snr"]
    np.testing.assert_allclose(table["flux"][rows], [each.flux for each in MOVERS], rtol=flux_error)


def test_poor_exposures_are_set_aside_with_their_causes(tmp_path):
    random, causes = (
        np.random.default_rng(1),
        {3: "clouded", 5: "clouded", 8: "trailed", 11: "trailed", 14: "blurred", 17: "unregistrable"},
    )

    def edit(index, hdu):
        light = hdu.data - 400
        changed = {
            3: 0.1 * light,
            5: 0 * light,
            8: ndimage.uniform_filter1d(light, 10, axis=1),
            11: ndimage.uniform_filter1d(light, 40, axis=0),
            14: ndimage.gaussian_filter(light, 4),
            17: replace(NIGHT, seed=77).image(0, []) - 400,
        }
        if index in changed:
            hdu.data = (changed[index] + random.normal(400, 20 * (index != 17), hdu.shape)).astype(np.float32)

    frames = write(NIGHT, tmp_path, MOVERS, edit)
    shutil.copy(frames / name_of(6), frames / "z.fits")
    (frames / "log.txt").write_text("clear")
    notes = {row["file"].split("/")[-1]: row["notes"][0] for row in xstack.info(frames) if not row["usable"]}
    assert "a copy of" in notes.pop("z.fits") and set(notes) == set(map(name_of, causes))
    for index, cause in causes.items():
        assert cause in notes[name_of(index)], index


def test_the_nights_own_stack_is_not_an_exposure(tmp_path):
    frames = write(night := replace(NIGHT, dither_px=0), tmp_path, MOVERS)
    stack = np.median([night.image(index, MOVERS) for index in range(20)], axis=0)
    fits.writeto(frames / "stack.fits", stack, fits.getheader(frames / name_of(0)))
    table = xstack.search(frames, pixels(3, 10))
    assert list(table.meta["set_aside"]) == [str(frames / "stack.fits")]
    assert_only_the_movers(night, table)


def test_a_nominal_zero_point_holds_for_the_clear_exposures_of_any_length(tmp_path):
    def edit(index, hdu):
        length = 1 + index % 2
        hdu.data = hdu.data * length * (0.5 if index > 4 else 1)
        hdu.header.update(EXPTIME=60 * length, MAGZP=28 + 2.5 * np.log10(length))

    cube = xstack.ingest(write(NIGHT, tmp_path / "frames", edit=edit), tmp_path / "cube")
    assert cube.zero_point == pytest.approx(28, abs=0.03)


def test_other_files_are_listed(plain, tmp_path, caplog):
    shutil.copytree(plain.frames, tmp_path, dirs_exist_ok=True)
    (tmp_path / "log.txt").write_text("clear")
    assert len(xstack.info(tmp_path, differenced=True)) == 12 and "log.txt" in caplog.text


@pytest.mark.parametrize("kind", ["stars", "differenced", "rates"])
def test_mixed_exposure_times_are_scaled(tmp_path, kind):
    night, random = NIGHT if kind == "stars" else replace(NIGHT, stars_per_mpx=0), np.random.default_rng(2)

    def edit(index, hdu):
        del hdu.header["MAGZP"]
        if index % 3 == 1:  # A sixth as long, about the same middle.
            hdu.data = (hdu.data / 6 + random.normal(0, np.sqrt(400 / 6 - 400 / 36), hdu.shape)) * (
                6 if kind == "rates" else 1
            )
            hdu.header.update({"EXPTIME": 10, "MJD-AVG": night.middle_mjd + night.hours[index] / 24})

    cube = xstack.ingest(
        write(night, tmp_path / "frames", MOVERS, edit), tmp_path / "cube", differenced=kind != "stars"
    )
    np.testing.assert_allclose(
        cube.flux_scale, np.where((np.arange(20) % 3 == 1) & (kind != "rates"), 1 / 6, 1), rtol=0.03
    )
    assert_only_the_movers(night, xstack.search(cube, pixels(3, 10)))


@pytest.mark.parametrize("block", [1, 10])
def test_stars_of_many_colours_leave_no_tracks_in_mixed_filters(tmp_path, block):
    blue = replace(NIGHT, seed=NIGHT.seed)
    blue.__dict__["stars"] = (
        NIGHT.stars
        * np.c_[np.ones((len(NIGHT.stars), 2)), np.random.default_rng(3).lognormal(0, 0.4, len(NIGHT.stars))]
    )

    def edit(index, hdu):
        other = index // block % 2
        hdu.header.update(FILTER="rg"[other], MAGZP=[28, 26][other])
        hdu.data = 0.2 * blue.image(index, MOVERS) if other else hdu.data

    table = xstack.search(write(NIGHT, tmp_path, MOVERS, edit), pixels(2, 10))
    assert not table.meta["set_aside"] and table.meta["zero_point"] == pytest.approx(28, abs=0.02)
    assert_only_the_movers(NIGHT, table, 0.25)


@dataclass(frozen=True)
class Drifting(Night):
    """What is fixed on the detector then moves as an asteroid does."""

    def wcs(self, index):
        wcs = super().wcs(index)
        wcs.wcs.crpix += np.array([1.2, 0.7]) * index
        return wcs


@pytest.mark.parametrize("pointing", ["dithered", "drifting", "guided"])
@pytest.mark.parametrize("share", [0.003, 0.3])
def test_hot_pixels_dust_cosmic_rays_and_trails_make_no_candidates(tmp_path, pointing, share):
    night = {
        "dithered": NIGHT,
        "drifting": Drifting(**vars(replace(NIGHT, dither_px=0.2))),
        "guided": replace(NIGHT, dither_px=0.4),
    }[pointing]
    random, (y, x) = np.random.default_rng(4), np.indices(night.shape)
    hot = (random.uniform(size=night.shape) < share) * 10 ** random.uniform(1.3, 4 if share < 0.1 else 3, night.shape)
    hot[40:42, 120:122], hot[:, 30] = 3000, hot[:, 30] + 25
    rings = sum(np.abs(np.hypot(x - at, y - 110) - size) < 0.4 * size for at, size in ((30, 4), (130, 9), (220, 18)))
    flat = 1 - 0.1 * ndimage.gaussian_filter(rings.astype(float), 1) - 0.2 * ((x - 130) ** 2 + (y - 110) ** 2) / 170**2

    def edit(index, hdu):
        data = hdu.data * flat + random.poisson(hot * (1 - 0.005 * index)) + 1000
        for row, column, length in random.integers((0, 0, 1), (215, 250, 6), (15, 3)):
            data[row + np.arange(length) // 2, column + np.arange(length)] += random.uniform(200, 3000)
        if index in (4, 12):
            data += 600 * np.exp(-((y - (index - 8) * x / 12 - 100) ** 2) / 4)
        hdu.data = np.minimum(data, 65535).astype(np.uint16)

    table = xstack.search(write(night, tmp_path, MOVERS, edit), pixels(3, 10))
    assert not table.meta["set_aside"]
    assert_only_the_movers(night, table, 0.3)


def test_noise_that_lasts_is_allowed_for(tmp_path):
    night, random = Night((400, 400), 30, seed=8), np.random.default_rng(5)
    blotches = [ndimage.gaussian_filter(random.normal(0, 50, night.shape), 1.5).astype(np.float32) for _ in range(3)]

    def edit(index, hdu):
        hdu.data += blotches[index // 10]

    truth = mover(night, 200, 200, 4, 2, 60)
    table = xstack.search(write(night, tmp_path, [truth], edit), pixels(2, 6), differenced=True)
    assert list(night.match([truth], table)) == [0] and table["accepted"].sum() == 1
