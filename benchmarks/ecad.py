"""`python -m benchmarks.ecad`: the findings of the ECAD paper on simulated scores, and the trap of selection."""

import numpy as np
from scipy.stats import norm

from benchmarks.parts import run_parts
from xstack.evidence import ecad

SOURCES, SHIFT, FDR = 5000, 5.0, 0.1


def as_views(scores):
    """One row of `scores` is one source, seen in three groups."""
    source, group = np.indices(scores.shape).reshape(2, -1)
    return {"source": source, "group": group, **as_reference(scores)}


def as_reference(scores):
    return {"stratum": np.zeros(scores.size, int), "score": scores.ravel()}


def survey(rng, prevalence, shift=SHIFT):
    """Unit Gaussian scores, `shift` higher in every group for the sources that are really unusual."""
    real = np.arange(SOURCES) < round(prevalence * SOURCES)
    return rng.normal(size=(SOURCES, 3)) + shift * real[:, None], real


def false_share(claimed, real):
    return (claimed & ~real).sum() / max(claimed.sum(), 1)


def _with_artefacts(rng, runs, strike):
    """For each target: false shares at L1 and L2, L2 recall, and the shares of single artefacts at L1 and L2."""
    rows = {fdr: [] for fdr in (0.05, 0.1, 0.2)}
    for _ in range(runs):
        (scores, real), struck = survey(rng, 0.02), strike()
        table = ecad.assess(as_views(scores + 6 * struck), as_reference(rng.normal(size=30_000)))
        single = (struck.sum(axis=1) == 1) & ~real
        for fdr, row in rows.items():
            l1, l2 = table["q_l1"] <= fdr, table["q_l2"] <= fdr
            shares = l2[real].mean(), l1[single].mean(), l2[single].mean()
            row.append([false_share(l1, real), false_share(l2, real), *shares])
    return {fdr: np.mean(row, axis=0) for fdr, row in rows.items()}


def replication(folder, runs=200):
    """One view in 50 has an artefact, which the reference lacks.

    Artefacts that fall anywhere strike some sources in two groups. No test of scores can refuse those, so that case
    is shown and has no target.
    """
    rng, met = np.random.default_rng(1), True
    confined = _with_artefacts(rng, runs, lambda: rng.integers(50, size=(SOURCES, 1)) == np.arange(3))
    anywhere = _with_artefacts(rng, runs, lambda: rng.integers(50, size=(SOURCES, 3)) == 0)
    for fdr, (l1, l2, recall, single_l1, single_l2) in confined.items():
        print(
            f"replication, target {fdr:.0%}: false at L1 {l1:.1%}, at L2 {l2:.1%} ({anywhere[fdr][1]:.1%} if artefacts "
            f"can coincide); L2 recall {recall:.2f}; artefacts at L1 {single_l1:.1%}, at L2 {single_l2:.2%}"
        )
        met &= l2 <= fdr < l1 and recall > 0.9
    return met


def calibration(folder, size=1_000_000):
    """Ordinary sources score 0.5 higher in deep exposures, and nine reference views in ten are shallow."""
    rng = np.random.default_rng(2)
    deep = rng.random(size) < 0.1
    reference, scores = rng.normal(size=size) + 0.5 * deep, rng.normal(size=size) + 0.5
    pooled = ecad.conformal_p(scores, reference)
    within = ecad.conformal_p(scores, reference, np.ones(size, bool), deep)
    met = True
    for tail in (0.001, 0.01):
        shares = np.mean(pooled <= tail), np.mean(within <= tail)
        print(f"calibration, p <= {tail}: pooled {shares[0]:.3%}, within strata {shares[1]:.3%}")
        met &= shares[0] > 2 * tail and shares[1] < tail + 3 * np.sqrt(tail / deep.sum() + tail / size)
    return met


def _recall(rng, runs, prevalence, size, contamination=0.0, shift=SHIFT):
    """The L2 recall, and the shares of runs that say the reference is too small, and that it may be impure."""
    rows = []
    for _ in range(runs):
        scores, real = survey(rng, prevalence, shift)
        reference = rng.normal(size=size) + SHIFT * (np.arange(size) < round(contamination * size))
        table = ecad.assess(as_views(scores), as_reference(reference), fdr=FDR)
        impure = any("impure" in note for note in table.meta["notes"])
        rows.append([np.mean(table["level"][real] == 2), not table.meta["resolution"]["met"], impure])
    return np.mean(rows, axis=0)


def resolution(folder, runs=40):
    rng, met = np.random.default_rng(3), True
    for prevalence in (0.004, 0.02, 0.1):
        floor = 2 / (FDR * prevalence)
        rows = {times: _recall(rng, runs, prevalence, round(times * floor)) for times in (0.5, 0.9, 1.1, 2, 5)}
        cells = ", ".join(f"{times}x {recall:.2f} ({warned:.0%})" for times, (recall, warned, _) in rows.items())
        print(f"resolution, {prevalence:.1%} unusual, floor {floor:.0f} views: recall (runs warned) at {cells}")
        met &= rows[0.5][0] == rows[0.9][0] == 0 and rows[0.5][1] == 1 and rows[5][0] > 0.9
    return met


def purity(folder, runs=40):
    rng, limit = np.random.default_rng(4), FDR * 0.02 / 2
    rows = {times: _recall(rng, runs, 0.02, 30_000, times * limit) for times in (0, 0.3, 1, 2, 3, 10)}
    cells = ", ".join(f"{times}x {recall:.2f} ({warned:.0%})" for times, (recall, _, warned) in rows.items())
    print(f"purity, limit {limit:.1%}: recall (runs warned) at {cells}")
    empty, faint = (_recall(rng, runs, 0.02, 30_000, shift=shift)[2] for shift in (0, SHIFT / 2))
    print(f"purity, clean reference: runs warned with nothing to find {empty:.0%}, with faint sources {faint:.0%}")
    return rows[0.3][0] > 0.9 and rows[3][0] < 0.05 and rows[10][0] < 0.05 and rows[0][2] == 0


def known_classes(folder, runs=40):
    """Three known classes of different widths in three features, and a new one beside them."""
    rng, rows = np.random.default_rng(5), []
    centres, widths = np.array([[0, 0, 0], [6, 0, 0], [0, 8, 0], [4, 4, 3]]), np.array([1, 0.5, 2, 1])
    known, tested = np.repeat(range(3), 400), np.repeat(range(4), 500)
    for _ in range(runs):
        examples, features = (rng.normal(centres[kind], widths[kind, None]) for kind in (known, tested))
        rows.append(ecad.class_p(features, examples, known).unexplained.reshape(4, -1).mean(axis=1))
    *shares, new = np.mean(rows, axis=0)
    print(f"known_classes: unexplained at 5% are {', '.join(f'{s:.1%}' for s in shares)} of known, {new:.1%} of new")
    return max(shares) < 0.05 + 3 * 0.018 / np.sqrt(runs) and new > 0.3


def best_of_many(rng, searches, tail, keep=200, trials=1e10):
    """The three groups' scores of the `keep` highest sums in each search of noise, highest first.

    The highest order statistics are drawn directly. Given the sum, Gaussian groups scatter freely about their mean.
    """
    snr = tail(np.cumsum(rng.exponential(size=(searches, keep)), axis=1) / trials)
    scatter = rng.normal(size=(searches, keep, 3))
    return snr[..., None] / np.sqrt(3) + scatter - scatter.mean(axis=2, keepdims=True)


def heavy_tail(chance):
    """Gaussian, then exponential above the 200 best of 1e10, as where leftover starlight is in every group."""
    return norm.isf(2e-8) + np.log(2e-8 / chance)


def trap(folder, runs=200):
    """There is nothing to find, so the false discovery rate is the share of runs with any claim."""
    rng, met = np.random.default_rng(6), True
    for name, tail in (("Gaussian", norm.isf), ("heavy", heavy_tail)):
        rows = []
        for _ in range(runs):
            found, nulls = best_of_many(rng, 1, tail)[0], best_of_many(rng, 20, tail)
            cases = (found, rng.normal(size=30_000)), (found, nulls), (found[:3], nulls), (found[:3], nulls[:, :3])
            rows.append([np.mean(ecad.assess(as_views(a), as_reference(b), fdr=FDR)["level"] == 2) for a, b in cases])
        share, (unselected, same, few, matched) = np.mean(rows, axis=0)[0], np.mean(np.array(rows) > 0, axis=0)
        print(
            f"trap, {name} tail: runs with a false L2: unselected reference {unselected:.1%} ({share:.1%} of sources), "
            f"same selection {same:.1%}, top 3 counted {few:.1%}, top 3 against the nulls' top 3 {matched:.1%}"
        )
        met &= share > 0.99 and max(same, matched) <= FDR and (few > 2 * FDR or tail is not heavy_tail)
    return met


if __name__ == "__main__":
    run_parts(replication, calibration, resolution, purity, known_classes, trap)
