"""How S/N falls as a track moves away from the source, given the PSFs and the times."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import erf

from xstack.cube.stack import Stack

LEAST_KEPT = 0.1  # A track that leaves less than this of its information cannot be told from a star.
_TIME_BINS = 192
_NIGHTS_APART_H = 6.0
_DITHERED = 0.8  # Exposures that share this much of their sky count as one pointing.


@dataclass(frozen=True)
class Metric:
    """A track that misses by `d` in an exposure keeps `exp(-d² / 4 sigma²)` of that exposure's S/N."""

    sigma: float  # px, of the Gaussian with the PSFs' mean curvature
    hours: NDArray  # from the epoch, binned
    share: NDArray
    exposure_h: float
    speeds: NDArray  # px/h
    kept: NDArray  # at each speed, the share of information that the static template leaves

    @property
    def spread_h(self) -> float:
        return float(np.sqrt(self.share @ self.hours**2))

    @property
    def margin(self) -> float:
        """px/h: about three times the velocity error of a track at the threshold."""
        return 0.7 * self.sigma / self.spread_h

    def speed_for(self, blur: float) -> float:
        """px/h at which a trail is, in its rms, `blur` times as long as the PSF is wide."""
        return float(self.sigma * np.sqrt(12 * (blur**2 - 1)) / max(self.exposure_h, 1e-12))

    def coarseness(self, speed: NDArray) -> NDArray:
        """No more than the blur with which a speed is screened."""
        return np.clip(speed / self.speed_for(2) / 1.15, 1, 16)

    def kept_at(self, speed: NDArray) -> NDArray:
        return np.interp(speed, self.speeds, self.kept)

    def untrailed_efficiency(self, speed: NDArray) -> NDArray:
        """The share of a trailed source's S/N that the untrailed PSF gets."""
        trail = np.maximum(speed * self.exposure_h / self.sigma, 1e-6)
        return 2 * np.sqrt(np.pi) * erf(trail / 4) / trail * (1 + trail**2 / 12) ** 0.25


def nights_of(hours: NDArray) -> NDArray:
    """For sorted times, the number of each one's night."""
    return np.cumsum(np.diff(hours, prepend=hours[0]) > _NIGHTS_APART_H)


def bin_times(hours: NDArray, share: NDArray, bins: int) -> tuple[NDArray, NDArray, NDArray]:
    """Merge sorted times into at most `bins` intervals: each one's first index, mean time and share.

    If there are enough, each night gets the same number. They are of equal length.
    """
    visit = nights_of(hours)
    visit *= bins > visit[-1]
    first, last = (hours[np.searchsorted(visit, visit, side) - (side == "right")] for side in ("left", "right"))
    bins //= visit[-1] + 1
    label = np.minimum((hours - first) / np.maximum(last - first, 1e-30) * bins, bins - 1).astype(int) + visit * bins
    starts = np.flatnonzero(np.diff(label, prepend=-1))
    total = np.add.reduceat(share, starts)
    return starts, np.add.reduceat(share * hours, starts) / total, total


def _cover(stack: Stack, starts: NDArray) -> NDArray:
    """For some exposures, the share of all the information that lies on the sky of each, and so makes its template."""
    own, others = stack.footprints[starts, None], stack.footprints
    sides = np.minimum(own, others)[..., 1::2] - np.maximum(own, others)[..., ::2]
    cover = np.maximum(sides, 0).prod(axis=2) @ stack.share / np.diff(own[:, 0].reshape(-1, 2, 2)).prod(axis=(1, 2))
    return np.minimum(cover / _DITHERED, 1)


def metric_of(stack: Stack) -> Metric:
    size = 2 * stack.psf.shape[-1]
    every = slice(None, None, max(1, len(stack) // 64))
    spectra = np.abs(np.fft.fft2(stack.psf[every] / stack.psf_norm[every, None, None], (size, size))) ** 2
    power = np.tensordot(stack.share[every] / stack.share[every].sum(), spectra, 1)
    frequency = 2 * np.pi * np.fft.fftfreq(size)
    sigma = float(np.sqrt(power.sum() / ((frequency[:, None] ** 2 + frequency**2) * power).sum()))
    starts, hours, share = bin_times(stack.hours, stack.share, _TIME_BINS)
    speeds = np.geomspace(0.1, 1e4, 60) * sigma / np.ptp(hours)
    kept = np.ones(len(speeds))
    if not stack.differenced:
        lags = np.fft.ifft2(power).real
        overlap = (lags[0, : size // 2] + lags[: size // 2, 0]) / 2
        gaps, pairs = (
            np.abs(hours[:, None] - hours).ravel(),
            np.outer(share / (cover := _cover(stack, starts)), share).ravel(),
        )
        taken = np.array([pairs @ np.interp(speed * gaps, np.arange(size // 2), overlap, right=0) for speed in speeds])
        # The likelihood images already allow for each exposure's own part in the template.
        own = np.add.reduceat(stack.share**2, starts) @ (1 / cover)
        kept = np.clip((1 - taken) / max(1 - own, 1e-3), LEAST_KEPT, 1)
    return Metric(sigma, hours, share, float(stack.share @ stack.exposure_h), speeds, kept)
