"""Orbit searches against campaigns whose truth comes from N-body code that shares nothing with them."""

from dataclasses import replace
from itertools import product

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from scipy import optimize, stats

import xstack
from tests.campaign import Campaign
from tests.helpers import mover, pixels, write
from xstack.cli.main import main
from xstack.engine.screen import prepare_templates
from xstack.evidence.stored import open_run
from xstack.jobs import Search, open_job
from xstack.motion.paths import basis
from xstack.synthetic import Night

DISTANT = xstack.Orbits([30, 100] * u.au, [0, 30] * u.deg)
GROUND = Campaign(shape=(200, 200), per_night=6, seeing_change=0.1, dither_px=3)
SPACE = replace(GROUND, observer="leo", from_opposition_deg=35, arcsec_per_px=0.6, fwhm=2.6)
STARRY = replace(GROUND, per_night=8, night_h=5.0, stars_per_mpx=600, shape=(256, 256))
THRESHOLD = 7.5


def cube_of(campaign, bodies, folder):
    return xstack.ingest(
        campaign.write(folder / "frames", bodies), folder / "cube", differenced=not campaign.stars_per_mpx
    )


@pytest.mark.parametrize("campaign", [GROUND, SPACE], ids=["ground", "low Earth orbit"])
def test_bodies_that_no_night_shows_are_found_with_their_orbits(tmp_path, campaign):
    bodies = [body for body in campaign.bodies(14, snr=(11, 15)) if body.night_snr < 6]
    table = xstack.search(cube_of(campaign, bodies, tmp_path), DISTANT, nulls=1, predict=30, output=tmp_path / "run")
    rows = table[campaign.match(bodies, table)]
    assert (
        len(bodies) > 5
        and sorted(rows["id"]) == sorted(table["id"][table["accepted"]])
        and (rows["level"] == 2).mean() > 0.7
    )
    truth = np.array([body.r for body in bodies]) * u.au
    assert ((rows["distance_low"] < truth) & (truth < rows["distance_high"])).mean() > 0.75
    assert np.median((rows["distance_high"] - rows["distance_low"]) / truth) < 0.3
    np.testing.assert_allclose(rows["flux"], [body.flux for body in bodies], rtol=0.3)

    def missed(ra, dec, mjd, **viewpoint):
        true = np.array([np.ravel(campaign.radec_at(body, mjd, **viewpoint)) for body in bodies])
        return SkyCoord(ra, dec).separation(SkyCoord(*true.T, unit="deg"))

    assert np.median(missed(rows["ra"], rows["dec"], rows["mjd_utc"][:1])) < 0.3 * u.arcsec
    later = missed(rows["predicted_ra"], rows["predicted_dec"], rows["predicted_mjd_utc"][:1], geocentre=True)
    assert (later < rows["predicted_err"]).mean() > 0.75 and np.median(later / rows["predicted_err"]) > 0.05
    again = xstack.ephemeris(tmp_path / "run/bundles/orbits.ecsv", rows["predicted_mjd_utc"][:1], site="500")
    assert (
        SkyCoord(again["ra"], again["dec"])
        .separation(SkyCoord(table["predicted_ra"], table["predicted_dec"]))
        .arcsec.max()
        < 0.2
    )
    assert len(xstack.verify(tmp_path / "run")) == len(table) and xstack.report(tmp_path / "run").path.exists()
    (header := tmp_path / "header.toml").write_text(
        f'site = "{"250" if campaign is SPACE else "568"}"\nsubmitter = "A. One"\nmeasurers = "A. One"\n'
        '[telescope]\ndesign = "Reflector"\naperture = 2\ndetector = "CCD"'
    )
    assert len(xstack.ades(tmp_path / "run", header, tmp_path / "out.xml")) >= 2 * len(bodies)
    for body, row in zip(bodies, rows, strict=True):
        for seen in open_run(tmp_path / "run").bundle(row["id"] - 1).about["positions"]:
            true = SkyCoord(*np.ravel(campaign.radec_at(body, np.array([seen["mjd_utc"]]))), unit="deg")
            assert true.separation(SkyCoord(seen["ra"], seen["dec"], unit="deg")).arcsec < 5 * seen["ra_err"]


@pytest.mark.slow
@pytest.mark.parametrize("campaign", [GROUND, SPACE, STARRY], ids=["ground", "low Earth orbit", "ground, with stars"])
def test_depth_is_near_the_ideal_matched_filter(tmp_path, campaign):
    snr, found, inside = [], [], []
    for seed in range(16):
        bodies = (each := replace(campaign, seed=seed)).bodies(20, snr=(5.5, 10.5), seed=seed)
        table = xstack.search(cube_of(each, bodies, tmp_path / str(seed)), DISTANT, threshold=THRESHOLD)
        for body, row in zip(bodies, each.match(bodies, table), strict=True):
            if body.night_snr < 0.75 * body.snr:  # It is in the field on more than a night or two.
                snr, found = [*snr, body.snr], [*found, row >= 0]
                inside += [table["distance_low"][row].value < body.r < table["distance_high"][row].value] * int(
                    row >= 0
                )
    sign = 2 * np.array(found) - 1
    fit = optimize.minimize(lambda p: -stats.norm.logcdf(sign * (np.array(snr) - p[0]) / p[1]).sum(), [THRESHOLD, 1])
    loss, error = 2.5 * np.log10(fit.x[0] / THRESHOLD), 1.086 * fit.hess_inv[0, 0] ** 0.5 / fit.x[0]
    print(f"\nloss {loss:+.3f} +- {error:.3f} mag, from {len(snr)}; {np.mean(inside):.1%} of the distances covered")
    assert loss < 0.1 and np.mean(inside) > 0.88


def screen_losses(job, campaign, bodies):
    """The share of S/N that each body loses on the best track that the screen really sums."""
    plan = job.plan()
    design, stack = plan.design, replace(job.stack, bends=plan.design.space.bends)
    truths, best = [campaign.truth(body) for body in bodies], np.zeros(len(bodies))
    lines = np.array([np.polyfit(stack.hours, each.xy - stack.origin, 1, w=np.sqrt(stack.share)) for each in truths])
    for task in plan.tasks:
        tier, (y0, y1, x0, x1) = design.tiers[task.tier], task.tile
        (velocity, cells), lattice = tier.bank(task.part).templates(task.block), tier.lattice
        states = design.space.states(task.part, np.array([x0 + x1, y0 + y1]) / 2, velocity)
        within, between = prepare_templates(states, basis(stack), cells, velocity[:, 0], stack.share, lattice).signal
        segment = np.searchsorted(lattice.segments, np.arange(len(stack)), "right") - 1
        for k, (truth, (rate, start)) in enumerate(zip(truths, lines, strict=True)):
            near = np.flatnonzero(np.hypot(*(velocity - rate).T) < 1.1 * lattice.step)
            paths = lattice.unit * (within[np.searchsorted(cells, near, "right") - 1] + between[near][:, segment])
            for at in (start // lattice.stride + list(product((-1, 0, 1, 2), repeat=2))) * lattice.stride:
                if len(near) and x0 <= at[0] < x1 and y0 <= at[1] < y1:
                    miss = ((paths + at - truth.xy + stack.origin) ** 2).sum(axis=2) / (2 * design.metric.sigma) ** 2
                    best[k] = max(best[k], np.average(np.exp(-miss), axis=1, weights=stack.share * truth.inside).max())
    return 1 - best, plan.summary


@pytest.mark.parametrize("draws", [2, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("campaign", "distance", "inclination", "budget"),
    [
        (GROUND, (30, 100), (0, 30), 0.5),
        (SPACE, (30, 100), (0, 180), 0.3),
        (
            replace(GROUND, nights=3, follow_au=4, from_opposition_deg=-50, arcsec_per_px=2, latitude_deg=12),
            (3, 6),
            (15, 25),
            0.5,
        ),
    ],
    ids=["ground", "low Earth orbit, any inclination", "three nights at 3 to 6 au"],
)
def test_few_orbits_lose_more_than_the_mismatch_budget(tmp_path, campaign, distance, inclination, budget, draws):
    campaign = replace(campaign, shape=(160, 160))
    bodies = [
        body
        for seed in range(draws)
        for body in campaign.bodies(12, distance, inclination, seed=seed, eccentricity=(0, 0.999))
    ]
    asked = Search.of(cube_of(campaign, [], tmp_path), xstack.Orbits(distance, inclination), {"mismatch": budget})
    with open_job(asked, None, {}, overwrite=False) as job:
        losses, summary = screen_losses(
            job, campaign, [body for body in bodies if body.seen >= job.stack.least_exposures]
        )
    print(
        f"\n{(losses > budget).sum()} of {len(losses)} over {budget}; mean {losses.mean():.3f} and 99% "
        f"{np.quantile(losses, 0.99):.3f}; planned "
        f"{summary['mismatch']:.3f} and {summary['worst_mismatch']:.3f}, in {summary['slices']} slices"
    )
    assert (losses > budget).mean() < 0.01


def test_what_cannot_be_searched_is_refused_before_any_work(tmp_path, plain, capsys):
    short = replace(GROUND, nights=4, per_night=2, shape=(64, 64), latitude_deg=40, follow_au=None)
    frames = short.write(tmp_path / "frames", [])
    no_wcs = write(Night((40, 40), 4), tmp_path / "bare", edit=lambda index, hdu: hdu.header.remove("CTYPE1"))
    for source, options, cause in (
        (plain.frames, "--distance 30:50", "--site"),
        (plain.frames, "--distance 30:50 --site ZZZ9", "MPC code"),
        (no_wcs, "--distance 30:50 --site 568", "no WCS"),
        (frames, "--distance 30:50 --inclination 0:10", "Widen --inclination"),
        (frames, "--distance 0.1:0.3", "No place in this direction"),
        (frames, "--distance 1:50 --nearest 0.01", "too large to finish|turn too far"),
        (frames, "--distance 50:30", "wrong order"),
        (frames, "--distance 30:50 --inclination 0:200", "from 0 to 180"),
        (frames, "--distance 30:50 --rate 1:3", "one kind of motion"),
        (frames, "--inclination 0:10", "motion is required"),
    ):
        assert (
            main(["search", str(source), "--differenced", "-o", str(tmp_path / "run"), "--overwrite", *options.split()])
            == 2
        )
        message = capsys.readouterr().err
        assert any(words in message for words in cause.split("|")), message


@pytest.mark.parametrize("speed", [90, 170])
def test_long_trails_are_found_through_wider_filters(tmp_path, speed):
    night = Night((300, 300), 12, span_h=1.2, exposure_s=300, fwhm=2.2)
    movers = [
        mover(night, x, y, v.real, v.imag, 45)
        for x, y, v in zip((120, 180, 150), (90, 150, 220), speed * np.exp([0.2j, 3j, 6j]), strict=True)
    ]
    table = xstack.search(write(night, tmp_path, movers), pixels(0.8 * speed, 1.3 * speed), differenced=True, nulls=0)
    assert table.meta["plan"]["start_stride_px"] > 1 and sorted(night.match(movers, table)) == [0, 1, 2]
    np.testing.assert_allclose(table["flux"][:3], movers[0].flux, rtol=0.2)


def test_two_nights_a_week_apart_are_not_taken_for_an_orbit(tmp_path):
    campaign = replace(GROUND, nights=8, shape=(256, 256), seed=1)
    bodies = campaign.bodies(6, distance=(42, 48), inclination=(0, 10), snr=(30, 40), eccentricity=(0, 0.1))
    cube = cube_of(campaign, bodies, tmp_path).isel(exposure=np.flatnonzero(campaign.night % 7 == 0)).compute()
    table = xstack.search(cube, xstack.Orbits([35, 60], [0, 30]), nulls=0)
    assert "ambiguous_link" in table["flags"]
    assert set(np.flatnonzero(table["accepted"])) <= set(campaign.match(bodies, table))


def test_the_asked_range_does_not_cut_an_interval_short(tmp_path):
    campaign = replace(GROUND, nights=3)
    bodies = campaign.bodies(10, distance=(43, 50), snr=(20, 30))
    table = xstack.search(cube_of(campaign, bodies, tmp_path), xstack.Orbits([30, 42], [0, 30]), nulls=0)
    rows = campaign.match(bodies, table)
    found = [(body.r, table[row]) for body, row in zip(bodies, rows, strict=True) if row >= 0]
    assert (
        len(found) >= 3
        and np.mean([row["distance_low"].value < r < row["distance_high"].value for r, row in found]) > 0.6
    )
    assert (table["distance"][table["snr"] > 15] < 70 * u.au).all() and (
        table["predicted_err"][table["snr"] > 3] > 0
    ).all()
