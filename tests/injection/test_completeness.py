import hashlib
from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
import xarray as xr
from astropy.table import Table
from distributed import Client
from scipy.stats import fisher_exact, ncx2

import xstack
from tests.helpers import DATA, mover, needs_data, pixels, write
from xstack.cli.main import main
from xstack.injection import passes
from xstack.synthetic import Mover, Night

pytestmark = pytest.mark.usefixtures("no_nulls")
WHITE = Night((300, 300), 16, sky=1e5, seed=11)
STARRY = Night(
    (320, 320),
    20,
    exposure_s=240,
    fwhm=3.0,
    seeing_change=0.15,
    cloud_mag=0.5,
    elongation=0.2,
    moffat_beta=3.0,
    dither_px=5,
    stars_per_mpx=1200,
    seed=12,
)


def fakes_of(run):
    table = Table.read(run / "fakes.ecsv")
    table["lost_at"] = np.ma.filled(table["lost_at"].astype("U16"), "")
    return table


@pytest.fixture(scope="module")
def white(tmp_path_factory):
    folder = tmp_path_factory.mktemp("white")
    return xstack.ingest(write(WHITE, folder / "frames"), folder / "cube.zarr", differenced=True)


def _against_theory(nights, folder, count):
    """Recovered and expected counts by S/N. A peak over four coordinates is a noncentral chi with 5 degrees."""
    rows = []
    for night in nights:
        frames, flux = write(night, folder / f"{night.seed}"), np.array([4, 12]) / night.snr_per_count
        options = {"threshold": 8, "differenced": True, "seed": night.seed, "output": frames / "run"}
        xstack.completeness(frames, pixels(2, 8), flux=flux, fakes=count, **options)
        fakes = fakes_of(frames / "run")
        inner = np.maximum(np.abs(fakes["x"] - 150), np.abs(fakes["y"] - 150)) < 128
        rows.append([fakes["flux"][inner] * night.snr_per_count, fakes["recovered"][inner]])
    snr, recovered = np.concatenate(rows, axis=1)
    chance, cell = ncx2.sf(8**2, 5, snr**2), np.digitize(snr, [6.5, 7.5, 8.5, 9.5])
    return (np.bincount(cell, values) for values in (recovered, chance, chance * (1 - chance)))


def test_white_noise_follows_the_theory(tmp_path):
    found, expected, variance = _against_theory([WHITE], tmp_path, 800)
    assert (np.abs(found - expected) < 3 * np.sqrt(variance) + 1).all()


@pytest.mark.slow
def test_white_noise_follows_the_theory_closely(tmp_path):
    found, expected, variance = _against_theory([replace(WHITE, seed=seed) for seed in range(20)], tmp_path, 500)
    print(f"\nWhite noise: recovered {found}, expected {expected.round()} +- {np.sqrt(variance).round()}")
    assert (np.abs(found - expected) < 3 * np.sqrt(variance) + 0.01 * expected).all()


def _against_drawn_movers(folder, nights, fakes):
    """Recovered and planted in each cell of brightness: of movers drawn into the files, and of the grid."""
    flux, motion = np.array([5, 20]) / STARRY.snr_per_count, pixels(3, 8)
    random, drawn, grids = np.random.default_rng(5), [], []
    for seed in range(nights):
        night = replace(STARRY, seed=100 + seed)
        # One to a cell of 40 px, the whole lattice shifted at random: uniform, and seldom close.
        xy = (np.indices((8, 8)).reshape(2, -1).T * 40 + random.uniform(0, 320, 2)) % 320 - 0.5
        velocity = random.uniform(3, 8, 64) * np.exp(2j * np.pi * random.uniform(size=64))
        counts = flux[0] * 4 ** random.uniform(size=64)
        movers = [Mover(*row) for row in zip(*xy.T, velocity.real, velocity.imag, counts, strict=True)]
        found = night.match(movers, xstack.search(write(night, folder / f"with{seed}", movers), motion)) >= 0
        drawn.append([counts, found])
        blank = write(night, folder / f"blank{seed}")
        grids.append(xstack.completeness(blank, motion, flux=flux, fakes=fakes, seed=seed).drop_attrs(deep=False))
    grid, (counts, found) = xstack.collapse(xstack.add_grids(grids)), np.concatenate(drawn, axis=1)
    cell = np.searchsorted(grid.flux_high.values[2::3], counts)
    ours = [grid[name].values.reshape(5, 3).sum(axis=1) for name in ("n_recovered", "n_injected")]
    return np.array([[np.bincount(cell, found), np.bincount(cell)], ours], int)


@pytest.mark.parametrize(("nights", "fakes"), [(3, 150), pytest.param(40, 150, marks=pytest.mark.slow)])
def test_movers_drawn_into_the_files_follow_the_grid(tmp_path, nights, fakes):
    counts = _against_drawn_movers(tmp_path, nights, fakes)
    print(f"\nDrawn into the files: {counts[0, 0]} of {counts[0, 1]}. The grid: {counts[1, 0]} of {counts[1, 1]}.")
    assert counts[0, 0, 0] < 0.3 * counts[0, 1, 0] and counts[0, 0, -1] > 0.8 * counts[0, 1, -1]
    for found, planted in counts.transpose(2, 1, 0):
        assert fisher_exact([found, planted - found]).pvalue > 0.005


@pytest.mark.slow
def test_fakes_do_not_disturb_each_other(tmp_path, monkeypatch):
    cube = xstack.ingest(write(replace(STARRY, shape=(400, 400)), tmp_path / "frames"), tmp_path / "cube")
    xstack.completeness(cube, pixels(2, 12), fakes=2000, output=tmp_path / "dense")
    draw = xstack.injection.proposal.Proposal.draw

    def thinly(proposal, model):
        fakes = draw(proposal, model)
        fakes["pass"] = np.unique(fakes["pass"] + np.arange(len(fakes)) // 8, return_inverse=True)[1]
        return fakes

    monkeypatch.setattr(xstack.injection.proposal.Proposal, "draw", thinly)
    xstack.completeness(cube, pixels(2, 12), fakes=2000, output=tmp_path / "sparse")
    dense, sparse = fakes_of(tmp_path / "dense"), fakes_of(tmp_path / "sparse")
    agree = (dense["recovered"] == sparse["recovered"]).mean()
    totals = [(table.meta["passes"], int(table["recovered"].sum())) for table in (dense, sparse)]
    print(f"\nPasses and recovered fakes, dense and sparse: {totals}; {agree:.2%} agree.")
    assert agree >= 0.99


@needs_data
@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_bright_fakes_come_back_from_a_real_night(tmp_path, count):
    frames, motion = DATA / "lowell_5945" / "calibrated", xstack.Linear([2, 25] * u.arcsec / u.hour)
    xstack.completeness(frames, motion, flux=(120, 9000), fakes=count, output=tmp_path)
    fakes = fakes_of(tmp_path)
    fakes = fakes[(fakes["ideal_snr"] > 15) & (fakes["ideal_snr"] < 1000) & (np.hypot(fakes["vx"], fakes["vy"]) > 3)]
    fakes = fakes[fakes["coverage"] > 0.9999]
    print(
        f"\nLowell: {fakes['recovered'].sum()} of {len(fakes)}; {np.unique(fakes['lost_at'].value, return_counts=True)}"
    )
    assert len(fakes) > 0.7 * count and fakes["recovered"].mean() >= 0.97


def test_the_command_writes_every_product_and_leaves_the_cube_alone(white, tmp_path, capsys):
    cube = xstack.paths.locate(white.encoding["source"])

    def content():
        return [hashlib.md5(path.read_bytes()).digest() for path in sorted(cube.rglob("*")) if path.is_file()]

    before = content()
    command = f"completeness {cube} --rate 1:4 --angle 350:60 --fakes 300 --amplitude 0:0.3 -o {tmp_path}".split()
    assert main(command) == 0 and content() == before
    assert "subtraction upstream" in capsys.readouterr().out
    grid, fakes = xr.open_zarr(tmp_path / "completeness.zarr").load(), fakes_of(tmp_path)
    assert grid.n_injected.dims == ("mag", "rate", "angle", "field_y", "field_x")
    assert grid.n_injected.sum() == len(fakes) == 300 and grid.n_recovered.sum() == fakes["recovered"].sum()
    for name in ("completeness", "lower", "upper"):
        assert (grid[name].isnull() == (grid.n_injected == 0)).all()
    assert ((fakes["lost_at"] == "") == fakes["recovered"]).all() and fakes["counted"].all()
    assert (((fakes["angle"] + 10) % 360 <= 70) & (fakes["rate"] >= 1) & (fakes["rate"] <= 4)).all()
    np.testing.assert_allclose(np.hypot(fakes["vx"], fakes["vy"]) * 0.5, fakes["rate"], rtol=1e-4)
    curve = xstack.collapse(grid).completeness
    assert curve[:5].mean() > 0.9 and curve[-3:].mean() < 0.1  # The range that it chose holds the limit.
    limit = 28 - 2.5 * np.log10(grid.threshold / WHITE.snr_per_count)
    fit = next(row for row in Table.read(tmp_path / "curves.ecsv") if row["all_rates"] and row["form"] == "logistic")
    assert fit["m50"] == pytest.approx(limit, abs=0.12)
    assert grid.area_deg2 == pytest.approx((150 / 3600) ** 2, rel=1e-3)
    assert "xstack.eff" in (tmp_path / "pointings.list").read_text() and (tmp_path / "xstack.eff").exists()
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("count", [60, 500])  # Passes are split into tasks, or are tasks.
def test_workers_and_interruptions_change_nothing(white, tmp_path, monkeypatch, count):
    def run(name, **options):
        grid = xstack.completeness(white, pixels(2, 30), fakes=count, seed=3, output=tmp_path / name, **options)
        return grid, fakes_of(tmp_path / name)

    grid, fakes = run("one", workers=1)
    assert (grid.passes > 4) == (count > 100)
    judge, calls = passes.judge, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == min(grid.passes, 4):
            raise KeyboardInterrupt
        return judge(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes, "judge", interrupted)
        run("resumed", workers=1)
    with pytest.raises(xstack.InputError, match="other settings"):
        run("resumed", threshold=9)
    with Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address="127.0.0.1:0"):
        others = [run("cluster")]
    for other, table in [*others, run("resumed", workers=3)]:
        xr.testing.assert_equal(grid, other)
        assert all(np.array_equal(fakes[name], table[name]) for name in ("x", "vy", "flux", "lost_at"))
        np.testing.assert_array_equal(fakes["found_snr"], table["found_snr"])
    assert other.tasks_reused > 1


def test_each_planted_fake_is_lost_where_it_should_be(tmp_path):
    night = Night((200, 260), 24, seed=6)
    cases = {
        "found": ("", mover(night, 40, 40, 5, 2, 30)),
        "faint": ("threshold", mover(night, 100, 40, -4, 3, 3)),
        "beyond": ("off_field", mover(night, -60, 100, 4, 0, 30)),
        "leaving": ("off_field", mover(night, -8, 160, 8, 0, 10)),
        "in the gap": ("masked", mover(night, 200, 100, 0, 6, 30)),
        "fast": ("outside_bank", mover(night, 100, 160, 22, 0, 12)),
        "a bit fast": ("outside_bank", mover(night, 60, 100, 0, 9.5, 60)),
        "bright twin": ("", mover(night, 140, 100, -5, -3, 40)),
        "faint twin": ("merged", mover(night, 141, 101, -5, -3, 12)),
        "on a real one": ("merged", mover(night, 150, 30, 3, 4, 1)),
        "flaring": ("halves_disagree", mover(night, 240, 160, 0, 5, 8, variation_mag=5, period_h=4)),
    }

    def with_gap(_, hdu):
        hdu.data[:, 190:211] = np.nan

    movers = [case[1] for case in cases.values()]
    frames = write(night, tmp_path / "frames", [*movers, mover(night, 150, 30, 3, 4, 25)], with_gap)
    rows = [(name, night.middle_mjd, m.x, m.y, m.vx, m.vy, m.flux) for name, m in zip(cases, movers, strict=True)]
    Table(rows=rows, names=("name", "mjd_utc", "x", "y", "vx", "vy", "flux")).write(planted := tmp_path / "p.csv")
    grid = xstack.completeness(frames, pixels(2, 8.5), planted=planted, differenced=True, output=tmp_path / "run")
    fakes = fakes_of(tmp_path / "run")
    lost = dict(zip(fakes["id"], fakes["lost_at"], strict=True))
    assert lost.pop("flaring") in ("halves_disagree", "few_exposures")
    assert lost == {name: case[0] for name, case in cases.items() if name != "flaring"}
    assert grid.n_injected.sum() == len(cases) and "4 of the 11" in grid.notes[0]
    assert xstack.collapse(grid).n_injected.sum() == fakes["counted"].sum() == len(cases) - 4


def test_fakes_in_two_visits_are_not_joined_to_each_other(tmp_path):
    class Visits(Night):
        hours = np.r_[np.arange(6), 150 + np.arange(4)] / 50 - 1.53

    night = Visits((256, 256), 10, span_h=3.06, stars_per_mpx=500)
    flux = 50 / night.snr_per_count
    xstack.completeness(write(night, tmp_path), pixels(3, 10), flux=(flux, flux), fakes=150, output=tmp_path / "run")
    fakes = fakes_of(tmp_path / "run")
    assert fakes["recovered"][fakes["coverage"] > 0.999].mean() > 0.95


def test_three_exposures_keep_movers_well_above_the_threshold(tmp_path):
    night = Night((300, 300), 3, span_h=3, fwhm=3.0, stars_per_mpx=400, seed=1)
    flux = np.array([12, 22]) / night.snr_per_count
    xstack.completeness(write(night, tmp_path), pixels(3, 10), flux=flux, fakes=100, output=tmp_path / "run")
    fakes = fakes_of(tmp_path / "run")
    assert fakes["recovered"][fakes["coverage"] > 0.999].mean() > 0.93


def test_fakes_under_a_bright_mover_are_merged_and_never_recovered(tmp_path):
    night = Night((40, 60), 16, fwhm=3.0, seed=2)
    frames, flux = write(night, tmp_path, [mover(night, 30, 20, 6, 0, 700)]), np.array([1, 100]) / night.snr_per_count
    xstack.completeness(
        frames, pixels(5, 7, [260, 280]), flux=flux, fakes=200, differenced=True, output=tmp_path / "run"
    )
    fakes = fakes_of(tmp_path / "run")
    under = fakes[np.hypot(fakes["x"].value - 30, fakes["y"].value - 20) < 6]
    assert len(under) > 5 and set(under["lost_at"]) <= {"merged", "threshold"} and "merged" in under["lost_at"]
    assert (fakes["lost_at"] == "screen").sum() <= 2


@pytest.mark.parametrize("angle", ["90:90", "80:100"])
def test_too_little_for_an_ossos_file_is_a_note(white, tmp_path, capsys, angle):
    assert (
        main(f"completeness {white.encoding['source']} --rate 1:4 --angle {angle} --fakes 9 -o {tmp_path}".split()) == 0
    )
    assert "No OSSOS files" in capsys.readouterr().out and not list(tmp_path.glob("*.eff"))


def test_a_grid_beside_the_candidates_of_another_search_says_so(white, tmp_path):
    xstack.search(white, pixels(2, 8), output=tmp_path)
    for threshold in (None, 9):
        grid = xstack.completeness(white, pixels(2, 8), fakes=5, threshold=threshold, output=tmp_path, overwrite=True)
        assert any("not theirs" in note for note in grid.notes) == bool(threshold)


def test_a_careless_screen_is_blamed(white, tmp_path):
    flux = np.array([7.5, 9]) / WHITE.snr_per_count
    for name, dismissal in (("careless", 0.5), ("careful", 1e-4)):
        xstack.completeness(
            white, pixels(2, 8), flux=flux, fakes=300, threshold=8, dismissal=dismissal, output=tmp_path / name
        )
    careless, careful = fakes_of(tmp_path / "careless"), fakes_of(tmp_path / "careful")
    blamed, rescued = careless["lost_at"] == "screen", careful["recovered"] & ~careless["recovered"]
    assert rescued.sum() > 10 and (blamed != rescued).sum() <= 0.2 * rescued.sum()


def test_magnitudes_need_a_zero_point(tmp_path, capsys):
    frames = write(Night((80, 96), 8), tmp_path / "frames", edit=lambda _, hdu: hdu.header.remove("MAGZP"))
    command = f"completeness {frames} --differenced --rate 1:3 --mag 20:22 --fakes 20 -o {tmp_path / 'run'}".split()
    assert main(command) == 2
    message = capsys.readouterr().err
    assert "--zero-point" in message and "--flux" in message
    assert main([*command, "--zero-point", "28"]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mag": (25, 22)}, "wrong order"),
        ({"mag": (20, 22), "flux": (1, 2)}, "not both"),
        ({"flux": (0, 10)}, "--flux"),
        ({"mag": (np.nan, 3)}, "two numbers"),
        ({"mag": 24}, "two numbers"),
        ({"mag": (-20, -19)}, "far from the limit"),
        ({"fakes": 10**7}, "--fakes"),
        ({"seed": -1}, "--seed"),
        ({"planted": "nowhere.csv"}, "no such file"),
        ({"fake": 3}, "Did you mean 'fakes'"),
    ],
)
def test_bad_options_name_their_cause(white, options, cause):
    with pytest.raises(xstack.InputError, match=cause):
        xstack.completeness(white, pixels(2, 8), **options)


def test_grids_add_in_the_cells_that_they_share(white):
    first, second, single = (
        xstack.completeness(white, pixels(2, 8), mag=mag, fakes=60, seed=seed)
        for seed, mag in enumerate([(17, 19), (18, 20) * u.mag, (18, 18)])
    )
    total = xstack.add_grids([first, second])
    assert total.mag_low.min() == 18 and total.mag_high.max() == 19
    xr.testing.assert_equal(total.n_recovered, first.n_recovered + second.n_recovered)
    by_rate = xstack.collapse(total, "rate")
    assert (by_rate.lower <= by_rate.completeness).all() and (by_rate.completeness <= by_rate.upper).all()
    assert single.sizes["mag"] == 1 and single.n_injected.sum() == 60
    with pytest.raises(xstack.InputError, match="share no cell of mag"):
        xstack.add_grids([first, single])
    with pytest.raises(xstack.InputError, match="same fakes"):
        xstack.add_grids([first, first])


def test_a_recipe_measures_each_field_and_adds_them(tmp_path):
    for seed in (1, 2):
        write(Night((100, 100), 10, seed=seed), tmp_path / "data" / f"f{seed}")
    top = 'output = "out"\nrate = "1:4"\ndifferenced = true\n'
    field, recipe = '[[field]]\neach = "data/*"\n', tmp_path / "r.toml"
    recipe.write_text(f'{top}[completeness]\nfakes = 25\nmag = "20:22"\n{field}')
    for state in ("done", "reused"):
        table = xstack.run(recipe)
        assert {status["state"] for status in table.meta["fields"].values()} == {state}
        assert xr.open_zarr(table.meta["completeness"]).n_injected.sum() == 50
    alone = xstack.completeness(
        tmp_path / "data" / "f2", xstack.Linear([1, 4] * u.arcsec / u.h), differenced=True, fakes=25, mag=(20, 22)
    )
    xr.testing.assert_equal(alone, xr.open_zarr(tmp_path / "out" / "fields" / "f2" / "completeness.zarr").load())
    recipe.write_text(f"{top}threshold = 9\n{field}")
    assert xstack.run(recipe).meta["completeness"] is None
    assert not [*tmp_path.rglob("completeness.*"), *tmp_path.rglob("fakes.ecsv")]
