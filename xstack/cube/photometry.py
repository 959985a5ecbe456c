"""Flux scales: how many counts each exposure gives for the same source."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

_LEAST_MATCHES = 2


def scales_from_stars(catalogues: list[NDArray], fwhm: float) -> NDArray:
    """Relative scales from rows of (x, y, flux, S/N). NaN for an exposure that shares no stars with the rest.

    The richest exposure starts a list of standard stars and each other exposure adds its own, so that a
    pointing may move on until it no longer overlaps the first.
    """
    scales = np.full(len(catalogues), np.nan)
    counts = np.array([len(stars) for stars in catalogues])
    if counts.max() < _LEAST_MATCHES:
        return scales
    seed = int(counts.argmax())
    scales[seed], standards = 1.0, catalogues[seed]
    tree, progress = KDTree(standards[:, :2]), True
    while progress:
        progress = False
        waiting = np.flatnonzero(np.isnan(scales) & (counts >= _LEAST_MATCHES))
        for index in waiting[np.argsort(np.abs(waiting - seed), kind="stable")]:
            stars = catalogues[index]
            distance, nearest = tree.query(stars[:, :2])
            matched = distance < max(1.0, fwhm / 2)
            overlap = (stars[:, :2] >= tree.mins).all(axis=1) & (stars[:, :2] <= tree.maxes).all(axis=1)
            if matched.sum() < max(_LEAST_MATCHES, 0.05 * overlap.sum()):
                continue
            ours, theirs = stars[matched], standards[nearest[matched]]
            ratios = np.log(ours[:, 2] / theirs[:, 2])
            variance = 0.01**2 + ours[:, 3] ** -2.0 + theirs[:, 3] ** -2.0
            middle = np.quantile(ratios, 0.5, weights=1 / variance, method="inverted_cdf")
            agree = (ratios - middle) ** 2 < 9 * variance
            scales[index] = np.exp(np.average(ratios[agree], weights=1 / variance[agree]))
            progress = True
            if (new := distance > 20 * fwhm).sum() > 0.1 * len(stars):
                standards = np.concatenate([standards, stars[new] / [1, 1, scales[index], 1]])
                tree = KDTree(standards[:, :2])
    return scales
