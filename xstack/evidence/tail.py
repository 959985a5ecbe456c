"""How many false tracks a search gives above each S/N, from the scores of its null searches.

Scores are measured as `t`, the e-folds by which Gaussian noise's count of tracks has fallen since the floor. For
such noise, `t` is exponential with a mean of 1. Real data are fitted with a larger mean, and with a second one for
the highest few scores if these stand apart. The gap under the j-th highest, times j, is an independent draw of it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import gammaincinv

from xstack.engine.trials import log_false_tracks

_APART = 3.0  # log of the likelihood ratio that earns a second slope
_STEADIER = 3  # A mean is taken as known from this many more draws, or one odd null track would hide everything.
_HIGHEST_SNR = 1e9


@dataclass(frozen=True)
class Tail:
    scores: NDArray  # of the null tracks, highest first
    searches: float  # how many real searches the nulls are worth
    volume: float
    floor: float

    def _folds(self, snr: Any) -> Any:
        return log_false_tracks(self.volume, self.floor) - log_false_tracks(self.volume, snr)

    @cached_property
    def _slopes(self) -> list[tuple[int, float, float]]:
        """For each part: the tracks above its start, its start, and its mean. One Gaussian draw steadies each."""
        folds = np.append(self._folds(self.scores), 0)
        count, top = len(self.scores), np.arange(1, len(self.scores) + 1)
        sums = np.cumsum(top * -np.diff(folds))
        if count == 0:
            return []
        k, upper, lower = top[:-1], sums[:-1] / top[:-1], np.maximum((sums[-1] - sums[:-1]) / (count - top[:-1]), 1)
        whole = max(sums[-1] / count, 1)
        gain = count * np.log(whole) + sums[-1] / whole - k * np.log(np.maximum(upper, lower)) - k
        gain = (gain - (count - k) * np.log(lower) - (sums[-1] - sums[:-1]) / lower) * (upper > lower)
        if gain.max(initial=0) < _APART:
            return [(count, 0.0, max((sums[-1] + 1) / (count + 1), 1))]
        best = gain.argmax()
        return [(count, 0.0, lower[best]), (k[best], folds[best + 1], (sums[best] + lower[best]) / (k[best] + 1))]

    def count(self, snr: Any) -> Any:
        """The null tracks at or above `snr`."""
        return np.searchsorted(-self.scores, -np.asarray(snr), "right")

    def gaussian(self, snr: Any) -> Any:
        return np.exp(log_false_tracks(self.volume, snr))

    def expected(self, snr: Any) -> Any:
        """False tracks at or above `snr` in one search: the fit, but no fewer than were seen, or than theory gives."""
        folds = self._folds(snr)
        # An exponential averaged over the error of its mean, which a tail this far out is very sensitive to.
        fits = (
            count * (1 + np.maximum(folds - start, 0) / mean / (count + _STEADIER)) ** -(count + _STEADIER)
            for count, start, mean in self._slopes
        )
        return np.maximum(np.max([self.count(snr), *fits], axis=0) / self.searches, self.gaussian(snr))

    def interval(self, snr: NDArray) -> tuple[NDArray, NDArray]:
        """Poisson's 95% interval from the count alone, widened to hold the fit. With no count it is 0 to 3."""
        count, fitted = self.count(snr), self.expected(snr)
        low = np.where(count > 0, gammaincinv(np.maximum(count, 1), 0.025), 0)
        high = gammaincinv(count + 1, np.where(count > 0, 0.975, 0.95))
        return np.minimum(low / self.searches, fitted), np.maximum(high / self.searches, fitted)

    def threshold(self, false_alarm: float, least: float) -> float:
        """The lowest S/N, from `least` up, that a search of nothing passes with no more than that chance."""
        wanted = -np.log1p(-false_alarm) * (1 + 1e-9)
        if self.expected(least) <= wanted:
            return least
        level = np.exp(brentq(lambda x: self.expected(np.exp(x)) - wanted, np.log(least), np.log(_HIGHEST_SNR)))
        return float(level * (1 + 1e-9))  # past the step that a null track makes
