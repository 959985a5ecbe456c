"""Artefacts are flagged for the right reason, and awkward real movers are not."""

from dataclasses import replace

import numpy as np
import pytest

import xstack
from tests.helpers import mover, pixels, write
from xstack.candidates.vet import Flag, outliers, vet_curve
from xstack.synthetic import Night

pytestmark = pytest.mark.usefixtures("no_nulls")
NIGHT = Night(shape=(200, 200), exposures=36, seeing_change=0.1, moffat_beta=3.0, stars_per_mpx=1500, seed=6)
BLANK = Night(shape=(128, 128), exposures=36, seed=7)


def search(night, folder, movers=(), edit=lambda *_: None, rates=(2, 15)):
    return xstack.search(write(night, folder, movers, edit), pixels(*rates), differenced=not night.stars_per_mpx)


def blob(night, index, x, y, snr):
    dy, dx = np.indices(night.shape)
    return (snr / night.snr_per_count * night.psf(index, dx - x, dy - y)).astype(np.float32)


@pytest.mark.parametrize("night", [NIGHT, BLANK], ids=["stars", "differenced"])
@pytest.mark.parametrize("snr", [30, 1e3, 1e5])
@pytest.mark.parametrize("speed", [3.5, 12])
def test_a_mover_gives_one_row_however_bright(tmp_path, night, snr, speed):
    truth = mover(night, 60, 70, 0.8 * speed, -0.6 * speed, snr)
    table = search(night, tmp_path, [truth])
    near = np.hypot(table["x"].value - truth.x, table["y"].value - truth.y) < 60
    assert list(night.match([truth], table)) == [0] and (near | table["accepted"]).sum() == 1
    assert table["flux"][0] == pytest.approx(truth.flux, abs=0.04 * truth.flux + 3 * table["flux_err"][0])


def test_a_saturated_mover_gives_one_accepted_row(tmp_path):
    def saturate(_, hdu):
        hdu.data, hdu.header["SATURATE"] = np.minimum(hdu.data, 30000), 30000

    truth = mover(NIGHT, 100, 100, 9, 5, 1e5)
    table = search(NIGHT, tmp_path, [truth], saturate)
    assert NIGHT.match([truth], table)[0] >= 0 and table["accepted"].sum() == 1


@pytest.mark.parametrize("period_h", [1.3, 4, 8])
@pytest.mark.parametrize("snr", [14, 300])
def test_a_mover_that_varies_by_a_magnitude_is_accepted(tmp_path, period_h, snr):
    truth = mover(NIGHT, 100, 90, 9, 5, snr, variation_mag=1.0, period_h=period_h)
    table = search(NIGHT, tmp_path, [truth])
    assert NIGHT.match([truth], table)[0] >= 0 and table["accepted"].sum() == 1


def test_movers_that_pass_over_the_brightest_stars_are_accepted(tmp_path):
    inner = NIGHT.stars[(np.abs(NIGHT.stars[:, :2] - 100) < 80).all(axis=1)]
    stars = inner[np.argsort(-inner[:, 2])[:4]]
    movers = [mover(NIGHT, x - 9 * t, y - 6 * t, 9, 6, 20) for (x, y, _), t in zip(stars, (0, 1, -1, 0.5), strict=True)]
    table = search(NIGHT, tmp_path, movers)
    assert (NIGHT.match(movers, table) >= 0).all() and table["accepted"].sum() == 4


def test_a_faint_mover_that_crosses_a_bright_one_keeps_its_own_flux(tmp_path):
    movers = [mover(BLANK, 64, 64, 10, 2, 3000), mover(BLANK, 65, 63, -3, 11, 16)]
    table = search(BLANK, tmp_path, movers)
    assert list(BLANK.match(movers, table)) == [0, 1] and table["accepted"].sum() == 2
    assert table["flux"][1] == pytest.approx(movers[1].flux, abs=3 * table["flux_err"][1])


def test_a_bright_mover_outside_the_range_is_flagged_and_makes_no_others(tmp_path):
    table = search(BLANK, tmp_path, [mover(BLANK, 64, 64, 14, 6, 500)], rates=(2, 10))
    assert not table["accepted"].any() and table["flags"][0] == "outside_bank"


def test_cosmic_rays_and_a_satellite_make_no_candidates_and_spoil_none(tmp_path):
    def edit(index, hdu):
        random = np.random.default_rng(index)
        for x, y in random.uniform(5, 123, (3, 2)):
            hdu.data += blob(BLANK, index, x, y, 150)  # as wide as a star, so that only vetting can tell
        hdu.data[tuple(random.integers(0, 128, (2, 40)))] += 3000
        if index == 11:
            hdu.data[60:64] += 500

    truth = mover(BLANK, 64, 64, 8, 1, 14)
    table = search(BLANK, tmp_path, [truth], edit)
    assert BLANK.match([truth], table)[0] >= 0 and table["accepted"].sum() == 1


def test_a_source_in_only_half_of_the_night_is_flagged(tmp_path):
    def edit(index, hdu):
        hours = BLANK.hours[index]
        hdu.data += blob(BLANK, index, 64 + 8 * hours, 64, 30) * (hours < 0)

    table = search(BLANK, tmp_path, edit=edit)
    assert len(table) > 0 and not table["accepted"].any()


def test_a_star_left_in_difference_images_is_flagged(tmp_path):
    def edit(index, hdu):
        hdu.data += blob(BLANK, index, 50, 70, 60)

    table = search(BLANK, tmp_path, edit=edit, rates=(0, 10))
    assert not table["accepted"].any() and "star_residual" in table["flags"][0]


def test_a_blemish_that_drifts_with_the_detector_is_flagged(tmp_path):
    def edit(index, hdu):
        hdu.header["CRPIX1"] += 6 * (BLANK.hours[index] + 2)
        hdu.data += blob(BLANK, index, 50, 70, 40)

    table = search(BLANK, tmp_path, edit=edit)
    assert not table["accepted"].any() and table["flags"][0] == "detector_fixed"
    assert table["vx"][0].value == pytest.approx(-6, abs=0.2)


def test_a_moving_ridge_is_flagged(tmp_path):
    def edit(index, hdu):
        hdu.data += 14 * np.exp(-0.5 * ((np.arange(128) - 60 - 6 * BLANK.hours[index]) / 1.5) ** 2, dtype=np.float32)

    table = search(BLANK, tmp_path, edit=edit)
    assert not table["accepted"].any() and any("extended" in flags for flags in table["flags"])


def test_a_glow_that_creeps_along_the_edge_is_flagged(tmp_path):
    table = search(replace(BLANK, seed=9), tmp_path, [mover(BLANK, 64, -0.5, 8, 0, 16)])
    assert list(table["flags"]) == ["edge"]


@pytest.mark.parametrize("count", [5, 12, 60, 400])
def test_curve_tests_pass_almost_every_real_source_at_the_threshold(count):
    random, flagged = np.random.default_rng(count), 0
    for _ in range(1000):
        b = random.uniform(0.5, 1.5, count)
        a = 7.5 * b / np.sqrt(b.sum()) + random.normal(0, np.sqrt(b))
        flagged += vet_curve(a, b, outliers(a, b), 3) != Flag(0)
    assert flagged <= 10
