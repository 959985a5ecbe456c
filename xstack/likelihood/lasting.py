"""Noise that lasts from one exposure to the next, which makes a stack noisier than its exposures say.

What calibration leaves on the detector is like this. It is measured on stacks of blank sky, at several speeds.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from xstack.likelihood.window import NoiseModel, Window
from xstack.motion.metric import metric_of, nights_of

_LENGTHS = np.array([3.0, 6, 12, 24, 48])  # of the tracks, in FWHM
_DIRECTIONS = np.exp(1j * (0.3 + np.arange(3) * np.pi / 3))
_QUANTILES = np.array([0.5, 0.995])
_MOST_SIDE, _CLIP = 48, 4.0
_SLACK = 0.15  # of the variance. Up to this is put down to movers and to the model of the static sky.


def speeds_of(model: NoiseModel) -> NDArray:
    """Over a night, if exposures of one night differ in time."""
    hours, visit = model.stack.hours, nights_of(model.stack.hours)
    longest = (hours - hours[np.searchsorted(visit, visit)]).max()
    return _LENGTHS * model.stack.fwhm / (longest or np.ptp(hours))


def stack_variances(model: NoiseModel, window: Window, blank: NDArray) -> NDArray:
    """For each speed, the variance of S/N by its core and by its tail, and the number of tracks.

    They wrap around a window, and keep to its `blank` sky.
    """
    inner = slice(model.halo, -model.halo)
    response = model.point_response[window.exposures, None, None].astype(np.float32)
    roots = response * window.root[:, inner, inner] * (window.trust[inner, inner] * blank)
    signal = roots * np.clip(window.snr[:, inner, inner] * window.trust[inner, inner], -_CLIP, _CLIP)
    side, out = len(blank), np.zeros((3, len(_LENGTHS)))
    step = max(int(np.ceil(model.stack.fwhm)), side // _MOST_SIDE)
    starts, layers, squares = np.arange(0, side, step), np.arange(len(roots))[:, None, None], roots**2
    for k, speed in enumerate(speeds_of(model)):
        scores = []
        for path in speed * _DIRECTIONS[:, None] * model.stack.hours[window.exposures]:
            y, x = ((starts + np.rint(along).astype(int)[:, None]) % side for along in (path.imag, path.real))
            a, b = (values[layers, y[:, :, None], x[:, None]].sum(axis=0) for values in (signal, squares))
            scores.append(a[seen := b > 0.5 * b.max()] / np.sqrt(b[seen]))
        if len(joined := np.concatenate(scores)):
            out[:, k] = *(np.quantile(np.abs(joined), _QUANTILES) / ndtri((1 + _QUANTILES) / 2)) ** 2, len(joined)
    return out


def lasting_factors(model: NoiseModel, patches: NDArray) -> NDArray:
    """Rows of speeds and of how many times too large the variance is, given each patch's `stack_variances`."""
    speeds, count = speeds_of(model), patches[:, 2]
    if not count.any(axis=0).all():
        return np.array([speeds, np.ones(len(speeds))])
    kept = metric_of(model.stack).kept_at(speeds)
    core, tail = (
        np.quantile(patches[:, k], [0.5, 0.75][k], axis=0, weights=count, method="inverted_cdf") / kept
        for k in range(2)
    )
    # Movers fill the tail, so the core says whether there is such noise. It is neither Gaussian nor even.
    there = core > 1 + _SLACK + 12 / np.sqrt(count.sum(axis=0))
    return np.array([speeds, np.where(there, np.clip(tail, core, core**2), 1)])
