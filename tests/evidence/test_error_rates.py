"""Stated error rates against those of many simulated nights. The slow versions give the figures in the docs."""

import numpy as np
import pytest
from scipy import stats

from tests.evidence.nights import DIRTY, score, searched


@pytest.mark.parametrize("nights", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_nights_of_artefacts_alone_give_false_alarms_at_the_stated_rate(tmp_path, nights):
    """One search at a loose --false-alarm lists every track that a stricter one would accept."""
    tables = [searched(tmp_path, seed, false_alarm=0.3, workers=1)[2] for seed in range(1000, 1000 + nights)]
    least = np.array([np.fmin.reduce(table["false_tracks"], initial=np.inf) for table in tables])
    assert [table["accepted"].any() for table in tables] == list(least <= -np.log1p(-0.3))
    for chance in (0.01, 0.1, 0.3):
        print(f"\n{(alarms := int((least <= -np.log1p(-chance)).sum()))} of {nights} nights at {chance}", end="")
        assert stats.binomtest(alarms, nights, chance, alternative="greater").pvalue > 0.025
    print(f"; {(claims := sum((table['level'] == 2).any() for table in tables))} had a track at level 2")
    assert stats.binomtest(int(claims), nights, 0.1, alternative="greater").pvalue > 0.025


@pytest.mark.parametrize("nights", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_level_2_holds_its_false_discovery_rate(tmp_path, nights):
    runs = [searched(tmp_path, seed, with_movers=True, fdr=0.2, workers=1) for seed in range(2000, 2000 + nights)]
    snr = np.array([each.flux * night.snr_per_count for night, movers, _ in runs for each in movers])
    accepted = np.concatenate([night.match(movers, table) >= 0 for night, movers, table in runs])
    rise = [table.meta["threshold"] - table.meta["nulls"]["gaussian_threshold"] for *_, table in runs]
    print(f"\n{accepted.mean():.1%} accepted; thresholds rose by {np.quantile(rise, [0.5, 0.9]).round(2)} (50%, 90%)")
    for fdr in (0.05, 0.1, 0.2):
        claims, false, found, touched = zip(*(score(*run, fdr) for run in runs), strict=True)
        share, found = np.mean(np.divide(false, np.maximum(claims, 1))), np.concatenate(found)
        artefacts = nights * DIRTY.exposures * (DIRTY.rays + DIRTY.flashes)
        print(
            f"fdr {fdr}: {share:.2%} false ({sum(false)} of {sum(claims)}); recall {found.mean():.1%}, and "
            f"{found[snr > 15].mean():.1%} above S/N 15; {sum(touched)} of {artefacts} artefacts at level 2"
        )
        assert share <= fdr and sum(touched) < max(1e-3 * artefacts, 2)  # Three nights have under 1,000.
    assert found[snr > 15].mean() > 0.8
