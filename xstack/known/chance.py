"""How often noise gives a peak within a disc, by the Euler characteristic of a Gaussian field."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr


def chance(snr: float, reach: float) -> float:
    """`reach` is the disc's radius, in units over which the S/N's slope has unit variance.

    >>> round(chance(3, 0), 5), round(chance(3, 2), 3)
    (0.00135, 0.038)
    """
    high = max(snr, 1.0)  # Below that the characteristic counts holes, not peaks.
    peaks = (reach / 2 + reach**2 * high / np.sqrt(8 * np.pi)) * np.exp(-(high**2) / 2)
    return float(-np.expm1(log_ndtr(snr) - peaks))


def threshold(probability: float, reach: float) -> float:
    """The inverse of `chance`."""
    return float(brentq(lambda snr: chance(snr, reach) - probability, -10, 30))
