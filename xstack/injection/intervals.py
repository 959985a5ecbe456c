"""Intervals on a share of successes."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

CONFIDENCE = 0.95


def wilson(recovered: NDArray, injected: NDArray) -> tuple[NDArray, NDArray]:
    """Wilson's score interval, which stays honest at 0 and 1. NaN where nothing was injected.

    >>> [round(float(edge), 3) for edge in wilson(10, 10)]
    [0.722, 1.0]
    """
    z, count = ndtri((1 + CONFIDENCE) / 2), np.where(np.asarray(injected) > 0, injected, np.nan)
    share = recovered / count
    middle, half = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    scale = 1 + z**2 / count
    return np.clip((middle - half) / scale, 0, share), np.clip((middle + half) / scale, share, 1)
