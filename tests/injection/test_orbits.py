"""Completeness along orbits, against bodies whose paths come from independent N-body code."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from astropy.table import Table
from scipy.stats import kstest

import xstack
from tests.campaign import LIGHT_AU_D, Campaign
from tests.helpers import write
from tests.injection.test_completeness import fakes_of
from tests.injection.test_view import whole
from xstack.cli.main import main
from xstack.dynamics.kepler import propagate
from xstack.dynamics.observers import tdb
from xstack.errors import InputError
from xstack.injection.populations import population_of
from xstack.injection.proposal import Brightness, Proposal, fake_dtype
from xstack.injection.view import with_fakes
from xstack.jobs import Search, open_job
from xstack.motion.paths import positions
from xstack.motion.sight import from_cartesian
from xstack.settings import Injection
from xstack.stages import measure_noise

ORBITS = xstack.Orbits([30, 100], [0, 30])
SHORT = Campaign(shape=(260, 260), nights=5, per_night=4, seed=3)
OPTIONS = {"threshold": 8, "nulls": 0, "differenced": True, "workers": 1}
RECIPE = """
output = "out"
search = {distance = "30:100", inclination = "0:30", threshold = 8, nulls = 0, differenced = true}
completeness = {fakes = 10, flux = "100:400"}
field = [{name = "a", inputs = "a"}, {name = "b", inputs = "b"}]
"""


def prepared(folder, campaign, motion, bodies=()):
    """The noise model, with the search's bends, its design and its population."""
    cube = xstack.ingest(write(campaign, folder / "frames", bodies), folder / "cube", differenced=True)
    with open_job(Search.of(cube, motion, OPTIONS), None, {}, overwrite=False) as job:
        design = job.plan().design
        model = measure_noise(job.stack, job.runner).along(design.space.bends)
        return model, design, population_of(design.space, model.stack, job.wcs)


@pytest.mark.parametrize("observer", ["568", "leo"])
def test_a_fake_has_the_path_trail_and_brightness_of_its_orbit(tmp_path, observer):
    campaign = Campaign(
        shape=(120, 120), nights=5, per_night=3, exposure_s=900, arcsec_per_px=2, follow_au=5, observer=observer
    )
    body = replace(campaign._body(campaign._field, 5.0, 3.0, 0.05, 1.0), flux=3e6)
    motion = xstack.Orbits([4.9, 5.1], [0, 5])
    model, design, population = prepared(tmp_path / "empty", campaign, motion)
    stack, space, truth = model.stack, design.space, campaign.truth(body)
    emitted = propagate(np.array([body.state]), tdb([stack.epoch_mjd_utc]) - body.epoch_tdb - body.delta / LIGHT_AU_D)
    fakes = np.zeros(1, fake_dtype(4 + space.bends.shape[-1]))
    fakes["state"], fakes["flux"], fakes["period"] = space.states_of(from_cartesian(space.sight, emitted)), body.flux, 1
    assert np.abs(positions(fakes["state"][0], stack) + stack.origin - truth.xy).max() < 0.03
    assert truth.inside.all() and np.ptp(truth.flux) > 0.01 * body.flux
    assert np.abs(positions(fakes["state"][0], stack) - positions(fakes["state"][0, :4], stack)).max() > 0.5
    columns = population.columns(fakes["state"])
    np.testing.assert_allclose(np.ravel(list(columns.values())), [body.r, body.delta, body.inclination], rtol=1e-3)

    real = whole(prepared(tmp_path / "real", campaign, motion, [body])[0].stack)
    fake = whole(with_fakes(stack, fakes, np.zeros(len(stack)), space))
    np.testing.assert_allclose(fake.sum(axis=(1, 2)), real.sum(axis=(1, 2)), rtol=0.004)
    assert (np.abs(fake - real).max(axis=(1, 2)) < 0.03 * real.max(axis=(1, 2))).all()


@pytest.mark.parametrize("changes", [{"nights": 15, "per_night": 2, "from_opposition_deg": 70}, {"nights": 2}])
def test_fakes_are_uniform_where_the_middle_night_points_and_stay_apart(tmp_path, changes):
    model, design, population = prepared(tmp_path, replace(SHORT, **changes), ORBITS)
    stack, field = model.stack, population.field
    fakes = Proposal(Injection(fakes=1000), Brightness("flux", 100, 200, None), population, design).draw(model)
    places = (population.places(fakes["state"]) - field.corner) / field.size
    distance = population.columns(fakes["state"])["distance"]
    assert field.area == pytest.approx(260**2, rel=0.03) and fakes["pass"].max() < 300
    assert min(kstest(values, "uniform").pvalue for values in (*places.T, (distance - 30) / 70)) > 0.003
    paths = positions(fakes["state"], stack) @ [1, 1j]
    for number in range(fakes["pass"].max() + 1):
        apart = np.abs((own := paths[fakes["pass"] == number])[:, None] - own).min(axis=2)
        assert apart[np.triu_indices(len(apart), 1)].min(initial=99) > 3.5 * stack.fwhm


def _against_bodies(campaign, folder, rounds, fakes, options):
    """By step of brightness: the bodies, those found, and the number and variance that the grid expects."""
    flux, rows = np.array([5, 16]) / campaign.snr_per_count, []
    frames = write(campaign, folder / "frames")
    grid = xstack.completeness(frames, ORBITS, flux=flux, fakes=fakes, output=folder / "run", **options)
    for seed in range(rounds):
        # `bodies` keeps off the edges and draws eccentricities evenly, so it is a slightly different population.
        fluxes = flux[0] * (flux[1] / flux[0]) ** np.random.default_rng(seed).random(25)
        bodies = [replace(body, flux=own) for body, own in zip(campaign.bodies(25, seed=seed), fluxes, strict=True)]
        table = xstack.search(write(campaign, folder / f"{seed}", bodies), ORBITS, **options)
        rows.append([fluxes, campaign.match(bodies, table) >= 0])
    fluxes, found = np.concatenate(rows, axis=1)
    counts = xstack.collapse(grid, "flux")
    step = np.arange(counts.sizes["flux"]) * 4 // counts.sizes["flux"]
    injected, recovered = (np.bincount(step, counts[name]) for name in ("n_injected", "n_recovered"))
    cell = step[np.searchsorted(counts.flux_high[:-1], fluxes)]
    total, found = np.bincount(cell, minlength=4), np.bincount(cell, found, 4)
    pooled = (found + recovered) / (total + injected)
    return total, found, total * recovered / injected, total * pooled * (1 - pooled) * (1 + total / injected)


def test_bodies_in_the_files_are_found_as_often_as_the_grid_says(tmp_path):
    total, found, expected, variance = _against_bodies(SHORT, tmp_path, 3, 150, OPTIONS)
    assert (np.abs(found - expected) < 3 * np.sqrt(variance) + 1).all()
    assert found[0] < 0.4 * total[0] and found[-1] > 0.7 * total[-1]


@pytest.mark.slow
def test_bodies_among_stars_are_found_as_often_as_the_grid_says(tmp_path):
    campaign = Campaign(shape=(300, 300), nights=7, per_night=5, stars_per_mpx=400, seeing_change=0.15, seed=5)
    total, found, expected, variance = _against_bodies(campaign, tmp_path, 16, 800, OPTIONS | {"differenced": False})
    print(f"\nOrbits: of {total} bodies, found {found}, expected {expected.round()} +- {np.sqrt(variance).round()}")
    assert (np.abs(found - expected) < 3 * np.sqrt(variance) + 1).all()
    assert abs((found - expected).sum()) < 3 * np.sqrt(variance.sum())


def test_the_command_the_sum_over_fields_and_the_report(tmp_path, capsys):
    options = {"distance": "30:100", "inclination": "0:30", "threshold": 8, "nulls": 0, "workers": 1}
    grids, motion = [], [*(f"--{name}={value}" for name, value in options.items()), "--differenced"]
    for away in (0, 40):
        frames = write(replace(SHORT, shape=(120, 120), nights=4, from_opposition_deg=away), tmp_path / f"{away}")
        run, flux = tmp_path / f"run{away}", "{:.0f}:{:.0f}".format(*np.array([3, 40]) / SHORT.snr_per_count)
        assert main(["completeness", str(frames), *motion, "--flux", flux, "--fakes", "20", "-o", str(run)]) == 0
        grids.append(xr.open_zarr(run / "completeness.zarr"))
    printed, fakes = capsys.readouterr().out, fakes_of(run)
    assert "distance (au)" in printed and "30 to 44" in printed and "No OSSOS files" in printed
    assert grids[0].n_injected.dims == ("flux", "distance", "inclination", "rate", "field_y", "field_x")
    assert xstack.collapse(xstack.add_grids(grids), "distance").n_injected.sum() == 40
    assert fakes["counted"].all() and np.allclose(fakes["distance"] - fakes["delta"], 0.77, atol=0.05)
    assert np.abs(fakes["found_x"] - fakes["x"])[fakes["recovered"]].max() < 3
    assert set(Table.read(run / "curves.ecsv")["distance_low"]) == {30, 44, 58, 72, 86}
    assert main(["search", str(frames), *motion, "-o", str(run)]) == 0 == main(["report", str(run)])
    assert "other exposures or settings, so" not in (run / "report.html").read_text()


def test_a_recipe_sums_the_grids_of_its_fields(tmp_path):
    for name, seed in (("a", 1), ("b", 2)):
        write(replace(SHORT, shape=(100, 100), nights=4, seed=seed), tmp_path / name)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    assert main(["run", str(tmp_path / "recipe.toml"), "--workers", "1"]) == 0
    assert xstack.collapse(xr.open_zarr(tmp_path / "out/completeness.zarr"), "distance").n_injected.sum() == 20


def test_fakes_inside_the_earths_orbit_lie_on_both_sides_of_the_sun(tmp_path):
    campaign = Campaign(shape=(100, 100), nights=1, night_h=0.3, exposure_s=5, from_opposition_deg=140, follow_au=None)
    _, _, population = prepared(tmp_path, campaign, xstack.Orbits([0.5, 0.9], [0, 20]))
    random = np.random.default_rng(0)
    states = population.draw(random.random((400, 2)), random)[1](np.full((400, 2), 50.0))
    drawn = population.columns(states[np.isfinite(states[:, 0])])
    assert 0.63 < drawn["distance"].min() < 0.66 and 0.3 < (drawn["delta"] < 0.76).mean() < 0.7
    assert population.possible == pytest.approx(0.65, abs=0.05) and drawn["inclination"].max() < 20.01


def test_planted_lines_are_refused_before_any_work():
    with pytest.raises(InputError, match="straight lines"):
        xstack.completeness("nowhere", ORBITS, planted=Table())
