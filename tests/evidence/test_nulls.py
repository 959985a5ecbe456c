"""Null searches against searches of cubes that were really changed."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xstack
from tests.helpers import mover, pixels, write
from xstack.evidence.nulls import shuffles
from xstack.evidence.stored import SCORES, open_run
from xstack.synthetic import Night

NIGHT = Night((110, 130), 14, fwhm=3.0, seeing_change=0.1, cloud_mag=0.5, dither_px=4, stars_per_mpx=1500, uneven=True)
MOTION = pixels(3, 10)


def scores(folder, source, motion=MOTION, **options):
    table = xstack.search(source, motion, output=folder, **options)
    return table, open_run(folder).table(SCORES)


def share_in(some, others):
    """The share of some tracks that are among others, with the same S/N."""
    apart = [np.abs(np.subtract.outer(some[name], others[name])) for name in ("snr", "x", "y", "vx", "vy")]
    assert len(some) >= 5
    return (np.max(apart, axis=0) < 0.15).any(axis=1).mean()


def test_the_views_give_what_changed_cubes_give(tmp_path):
    cube = xstack.ingest(write(NIGHT, tmp_path / "frames"), tmp_path / "cube")
    _, found = scores(tmp_path / "run", cube, nulls=1)
    changed = {
        "shuffled": cube.assign(mjd_utc=cube.mjd_utc.copy(data=shuffles(cube.mjd_utc.values, 1)[0])),
        "inverted": cube.assign(image=-cube.image).compute(),
    }
    for kind, other in changed.items():
        real = (theirs := scores(tmp_path / kind, other, nulls=1)[1])[theirs["run"] == 0]
        assert share_in(np.sort(found[found["kind"] == kind].as_array(), order="snr")[-8:], real) > 0.7, kind


@given(st.lists(st.integers(0, 30), min_size=2, max_size=12), st.integers(1, 20))
def test_shuffles_are_distinct_keep_the_times_and_are_never_the_night_or_its_reverse(steps, count):
    times = 60000 + np.sort(steps) / 100
    made, distinct = shuffles(times, count), np.unique(times)
    assert len({new.tobytes() for new in made}) == len(made) <= count
    assert len(made) == count or len(distinct) < 6
    for new in made:
        assert set(new) == set(times) and ((times[1:] == times[:-1]) == (new[1:] == new[:-1])).all()
        assert (np.diff(new) > 0).any() and (np.diff(new) < 0).any()


def test_bright_movers_are_kept_out_of_the_nulls(tmp_path):
    movers = [mover(NIGHT, 20 + 18 * k, 20 + 14 * k, 5, -2 - k, snr) for k, snr in enumerate((3000, 300, 60, 25, 15))]
    table = xstack.search(write(NIGHT, tmp_path, movers), MOTION)
    nulls, found = table.meta["nulls"], table[table["accepted"]]
    assert nulls["movers_removed"] == len(found) == 5 and (found["level"] == 2).all() and found["extrapolated"].all()
    assert max(run["highest"] for run in nulls["runs"]) < nulls["gaussian_threshold"] + 0.3
    assert (found["false_tracks"] < 0.01).all() and (found["false_tracks_high"] > 0.5).all()


def test_artefacts_that_pass_the_vetting_raise_the_threshold(tmp_path):
    """With three exposures, glints shaped like stars line up by chance, and nothing tells them from a mover."""
    night, (y, x) = Night((120, 120), 3, fwhm=3.0), np.indices((120, 120))

    def edit(index, hdu):
        for at in np.random.default_rng(index).uniform(0, 120, (25, 2)):
            hdu.data += 14 / night.snr_per_count * night.psf(index, x - at[0], y - at[1]).astype(np.float32)

    frames = write(night, tmp_path, [mover(night, 60, 60, 4, 3, 80)], edit)
    plain, table = (xstack.search(frames, MOTION, differenced=True, nulls=nulls) for nulls in (0, None))
    assert plain["accepted"].sum() > 2 and table["accepted"].sum() == 1 and "threshold rose" in table.meta["notes"][-1]
    assert (table["flags"] == "below_threshold").sum() > 2
    grid = xstack.completeness(frames, MOTION, differenced=True, fakes=20)
    assert grid.threshold == pytest.approx(table.meta["threshold"])


# The night is 2023 February 25, when RA 158, Dec 9 is at opposition.
@pytest.mark.parametrize(
    ("centre", "angle", "reversed_too"),
    [
        ((158, 9), (260, 320), True),
        ((158, 9), (80, 140), False),
        ((158, 9), None, False),
        ((75, 22), (260, 320), False),
    ],
    ids=["retrograde at opposition", "prograde there", "every direction", "at quadrature"],
)
def test_motion_is_reversed_only_where_nothing_moves_that_way(tmp_path, centre, angle, reversed_too):
    frames = write(Night((60, 60), 6, centre=centre), tmp_path)
    table = xstack.search(frames, xstack.Linear([2, 5] * u.arcsec / u.hour, angle), differenced=True, nulls=1)
    assert [run["kind"] for run in table.meta["nulls"]["runs"]] == [
        "inverted",
        *["reversed"] * reversed_too,
        "shuffled",
    ]


def test_a_given_threshold_runs_nulls_only_if_asked(plain):
    table, compared = (
        xstack.search(plain.frames, plain.motion, differenced=True, threshold=9, nulls=k) for k in (None, 20)
    )
    assert table.meta["nulls"] is None and np.isnan(table["false_tracks"]).all() and (table["level"] == 0).all()
    assert compared.meta["threshold"] == 9 and compared["level"].tolist() == [2]
    for options in ({"threshold": 9, "fdr": 0.1}, {"nulls": 0, "fdr": 0.1}, {"nulls": -1}, {"nulls": 1.5}, {"fdr": 5}):
        with pytest.raises(xstack.InputError, match=r"--nulls|--fdr"):
            xstack.search(plain.frames, plain.motion, **options)


def test_too_few_nulls_for_the_claim_are_named_and_the_advice_works(plain):
    table = xstack.search(plain.frames, plain.motion, differenced=True, nulls=1, fdr=0.05)
    assert table["accepted"].tolist() == [True] and table["level"].tolist() == [0]
    wanted = int(table.meta["notes"][0].split("--nulls ")[1].rstrip("."))
    assert xstack.search(plain.frames, plain.motion, differenced=True, nulls=wanted, fdr=0.05)["level"][0] == 2


def test_two_exposures_have_only_the_inverted_null(tmp_path):
    night = replace(NIGHT, exposures=2, stars_per_mpx=0)
    table = xstack.search(write(night, tmp_path, [mover(night, 50, 50, 4, 3, 60)]), MOTION, differenced=True)
    assert [run["kind"] for run in table.meta["nulls"]["runs"]] == ["inverted"] and table["accepted"].sum() == 1


SLOW = [(30, 30, 5, 3, 14), (130, 30, -6, 2, 16), (30, 130, 2, -7, 18), (130, 130, -4, -4, 20)]


def with_fast_movers(night, folder):
    """Four movers of the searched rates, and three bright ones that are too fast for them."""
    random, movers = np.random.default_rng(night.seed), [mover(night, *track) for track in SLOW]
    velocities = random.uniform(16, 30, 3) * np.exp(2j * np.pi * random.uniform(size=3))
    fast = [mover(night, *random.uniform(50, 110, 2), v.real, v.imag, random.uniform(20, 60)) for v in velocities]
    table = xstack.search(write(night, folder, movers + fast), MOTION, output=folder / "run")
    return table, night.match(movers, table)


@pytest.mark.parametrize("exposures", [5, 8])
def test_movers_too_fast_for_the_search_do_not_raise_its_threshold(tmp_path, exposures):
    for seed in range(2):
        night = Night((160, 160), exposures, span_h=3, fwhm=3.0, stars_per_mpx=1000, seed=seed)
        table, rows = with_fast_movers(night, tmp_path / str(seed))
        assert table.meta["threshold"] < 8 and (rows >= 0).sum() >= 3


def test_two_short_visits_give_two_positions_and_no_level_2(tmp_path):
    class Visits(Night):
        hours = np.r_[np.linspace(0, 0.15, 8), np.linspace(2.85, 3, 8)] - 1.5

    night = Visits((160, 160), 16, span_h=3, fwhm=3.0, stars_per_mpx=1000, seed=1)
    table, rows = with_fast_movers(night, tmp_path)
    assert (rows >= 0).sum() >= 3 and table["level"].max() < 2 and "two visits" in table.meta["notes"][0]
    times = np.array([each["mjd_utc"] for each in open_run(tmp_path / "run").bundle(rows.max()).about["positions"]])
    assert (times - night.middle_mjd) * 24 == pytest.approx([-1.425, 1.425], abs=0.05)
