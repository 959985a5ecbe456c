"""Depth, errors and false alarms against theory. The slow versions give the figures in the docs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

import xstack
from tests.helpers import accepted, mover, pixels, write
from xstack.synthetic import Night

THRESHOLD = 7.5
DIFFERENCED = Night(shape=(900, 900), exposures=40, seeing_change=0.12, cloud_mag=0.4, dither_px=5, sky=1e5)
STARRY = replace(DIFFERENCED, stars_per_mpx=1000, moffat_beta=3.0, elongation=0.2)


def recover(night, folder, lengths_fwhm, snr_range):
    """Plant a grid of movers away from stars. Returns their ideal S/N, and truth and result where found."""
    random, movers = np.random.default_rng(night.seed), []
    stars = night.stars[night.stars[:, 2] * night.snr_per_count > 10]
    for y, x in np.mgrid[60:850:65, 60:850:65].reshape(2, -1).T + random.uniform(-5, 5, (169, 2)):
        v = random.uniform(*lengths_fwhm) * night.fwhm / night.span_h * np.exp(2j * np.pi * random.uniform())
        apart = np.abs((stars[:, 0] + 1j * stars[:, 1])[:, None] - (x + 1j * y + v * night.hours))
        if apart.min(initial=np.inf) > 2 * night.fwhm:
            movers.append(mover(night, x, y, v.real, v.imag, random.uniform(*snr_range)))
    motion = pixels(*np.array(lengths_fwhm) * night.fwhm / night.span_h)
    table = xstack.search(write(night, folder, movers), motion, threshold=THRESHOLD, differenced=not len(stars))
    rows, found = night.match(movers, table[table["accepted"]]), accepted(table)
    hours = (found["mjd_utc"][0] - night.middle_mjd) * 24
    truth = np.array([(m.x + m.vx * hours, m.y + m.vy * hours, m.vx, m.vy, m.flux) for m in movers])
    assert len(found) <= (rows >= 0).sum() + 1
    return truth[:, 4] * night.snr_per_count, rows >= 0, truth[rows >= 0], found[rows[rows >= 0]]


@pytest.mark.parametrize("nights", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("night", "lengths", "allowed"),
    [(DIFFERENCED, (5, 15), 0.05), (STARRY, (5, 15), 0.15), pytest.param(STARRY, (5, 6), 0.15, marks=pytest.mark.slow)],
    ids=["differenced", "stars", "stars, shortest tracks"],
)
def test_depth_is_near_the_ideal_matched_filter(tmp_path, night, lengths, allowed, nights):
    runs = [recover(replace(night, seed=seed), tmp_path / str(seed), lengths, (5.5, 10.5)) for seed in range(nights)]
    snr, found = (np.concatenate([run[k] for run in runs]) for k in range(2))
    fit = optimize.minimize(lambda p: -stats.norm.logcdf((2 * found - 1) * (snr - p[0]) / p[1]).sum(), [THRESHOLD, 1])
    loss = 2.5 * np.log10(fit.x[0] / THRESHOLD)
    print(f"\nloss {loss:+.3f} +- {1.086 * fit.hess_inv[0, 0] ** 0.5 / fit.x[0]:.3f} mag, from {len(snr)} movers")
    assert loss < allowed


@pytest.mark.parametrize("nights", [2, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("night", [DIFFERENCED, STARRY], ids=["differenced", "stars"])
def test_errors_are_near_the_bound_and_honest(tmp_path, night, nights):
    ratios, pulls = [], []
    for seed in range(nights):
        night = replace(night, seed=100 + seed)
        snr, found, truth, rows = recover(night, tmp_path / str(seed), (5, 15), (12, 30))
        assert found.mean() > 0.98
        errors = np.column_stack([rows[name] for name in ("x", "y", "vx", "vy", "flux")]) - truth
        quoted = np.column_stack([rows[f"{name}_err"] for name in ("x", "y", "vx", "vy", "flux")])
        dy, dx = np.mgrid[-15:16, -15:16]
        slopes = [(night.psf(i, dx + 0.01, dy) - night.psf(i, dx - 0.01, dy)) / 0.02 for i in range(night.exposures)]
        information = np.sum(night.transparency**2 * (np.array(slopes) ** 2).sum(axis=(1, 2)) / night.sky)
        ratios.append(errors[:, :2] * (snr[found] / night.snr_per_count * np.sqrt(information))[:, None])
        pulls.append(errors / quoted)
    ratio, pulls = np.sqrt(np.mean(np.concatenate(ratios) ** 2)), np.concatenate(pulls)
    print(f"\nposition error {ratio:.2f} of the bound; pulls {pulls.std(axis=0).round(2)}, from {len(pulls)} movers")
    assert ratio < 1.2
    assert np.abs(pulls.std(axis=0) - 1).max() < 0.15 and np.abs(pulls[:, :4].mean(axis=0)).max() < 0.25


SMALL = Night(shape=(128, 160), exposures=20, seeing_change=0.1, cloud_mag=0.3, dither_px=3, fwhm=3.0)


@pytest.mark.slow
@pytest.mark.parametrize("stars", [0, 2000], ids=["differenced", "stars"])
def test_noise_alone_rarely_gives_a_candidate(tmp_path, stars):
    nights = (replace(SMALL, seed=seed, stars_per_mpx=stars) for seed in range(200))
    tables = (xstack.search(write(n, tmp_path / str(n.seed)), pixels(2, 10), differenced=not stars) for n in nights)
    alarms = sum(table["accepted"].any() for table in tables)
    print(f"\n{alarms} of 200 nights had a false alarm")
    assert stats.binomtest(int(alarms), 200, 0.01, alternative="greater").pvalue > 0.05


@pytest.mark.parametrize("stars", [0, 300], ids=["differenced", "stars"])
def test_the_count_of_noise_tracks_follows_the_metric_volume(tmp_path, stars):
    night = Night(shape=(700, 700), exposures=24, seeing_change=0.1, dither_px=3, stars_per_mpx=stars, seed=5)
    table = xstack.search(write(night, tmp_path), pixels(4, 20), differenced=not stars, threshold=5.0)
    expected, count = table.meta["plan"]["false_tracks_expected"], table["accepted"].sum()
    print(f"\n{count} noise tracks accepted, {len(table)} found, {expected:.0f} expected")
    assert expected > 100 and 0.6 * expected < count < 1.15 * expected
