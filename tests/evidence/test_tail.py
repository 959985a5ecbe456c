"""The tail's fit, on scores drawn from known laws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xstack.engine.trials import level_for, log_false_tracks, threshold_for
from xstack.evidence.tail import Tail

VOLUME, SEARCHES = 1e9, 4
FLOOR, GAUSSIAN = level_for(VOLUME, 20), threshold_for(VOLUME, 0.01)
GRID = np.linspace(FLOOR, 60, 20_000)


def gaussian(snr, wider=1.0):
    return np.exp(log_false_tracks(VOLUME, snr / wider))


LAWS = {
    "gaussian": gaussian,
    "noise 5% higher than it seems": lambda snr: gaussian(snr, 1.05),
    "patches of noise 40% higher": lambda snr: gaussian(snr) + 10 * gaussian(snr, 1.4) / gaussian(FLOOR, 1.4),
    "five bright artefacts": lambda snr: gaussian(snr) + 5 * np.exp((FLOOR**2 - snr**2) / 100),
}


def drawn(law, seed):
    random, counts = np.random.default_rng(seed), law(GRID)
    scores = np.interp(-random.uniform(0, counts[0], random.poisson(SEARCHES * counts[0])), -counts, GRID)
    return Tail(-np.sort(-scores), SEARCHES, VOLUME, FLOOR)


@pytest.mark.parametrize("name", LAWS)
def test_the_threshold_gives_about_the_chance_that_was_asked_for(name):
    thresholds = np.array([drawn(LAWS[name], seed).threshold(0.01, GAUSSIAN) for seed in range(200)])
    chance = np.mean(-np.expm1(-LAWS[name](thresholds)))
    print(f"\n{name}: {chance:.3f}, and {-np.expm1(-LAWS[name](GAUSSIAN)):.3f} with no nulls")
    assert 0.003 < chance < (0.04 if name != "gaussian" else 0.01) and (thresholds >= GAUSSIAN).all()
    assert name != "gaussian" or np.median(thresholds) < GAUSSIAN + 0.1


def test_intervals_hold_the_truth():
    snr = FLOOR + np.array([0.1, 0.4, 0.7, 2.0])
    low, high = np.array([drawn(gaussian, seed).interval(snr) for seed in range(200)]).transpose(1, 0, 2)
    assert (((low <= gaussian(snr)) & (gaussian(snr) <= high)).mean(axis=0) > 0.93).all()


def test_clean_runs_certify_three_over_their_number():
    tail = Tail(np.empty(0), 10, VOLUME, FLOOR)
    assert np.ravel(tail.interval(np.array([20.0]))) == pytest.approx([0, 0.3], abs=1e-3)
    assert tail.threshold(0.01, GAUSSIAN) == GAUSSIAN


@given(st.lists(st.floats(FLOOR, 1e4), max_size=30), st.floats(1e-6, 0.15))
def test_the_count_falls_and_no_null_track_passes_a_strict_threshold(scores, chance):
    tail = Tail(-np.sort(-np.array(scores)), SEARCHES, VOLUME, FLOOR)
    threshold = tail.threshold(chance, least := threshold_for(VOLUME, chance))
    assert (np.diff(tail.expected(GRID)) <= 0).all() and threshold >= least and threshold > max(scores, default=0)
    assert tail.expected(threshold) <= -np.log1p(-chance) * 1.0001
