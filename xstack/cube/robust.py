"""Statistics of pixels among which are NaNs, cosmic rays and stars."""

import numpy as np
from numpy.typing import NDArray

_SIGNIFICANT = 4.5


def sample(image: NDArray) -> NDArray:
    """Up to about 100,000 finite values, from all over."""
    step = int((image.size / 1e5) ** (1 / image.ndim)) | 1  # Odd, to meet every colour of a Bayer pattern.
    values = image[(slice(None, None, step),) * image.ndim]
    return values[np.isfinite(values)]


def level(image: NDArray) -> float:
    return float(np.median(values)) if len(values := sample(image)) else np.nan


def spread(image: NDArray) -> float:
    """A clipped standard deviation. The median deviation of whole counts would be too coarse."""
    if not len(values := sample(image)):
        return 0.0
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9], method="nearest")
    return float(values[np.abs(values - middle) <= 1.6 * (high - low)].std(dtype=float))


def core_spread(image: NDArray) -> float:
    """Half the width of the middle 68%, for values with a long tail. Never quite 0."""
    low, high = np.quantile(sample(image), [0.16, 0.84])
    return float(high - low) / 2 + 1e-30


def pixel_noise(image: NDArray) -> float:
    """From pixels two apart in a row, which are of one colour in a Bayer pattern."""
    rows = image[:: max(1, image.size // 100_000)]
    return spread(rows[:, 2:] - rows[:, :-2]) / 2**0.5


def is_whole(image: NDArray) -> bool:
    """Whether the pixels are counts as a camera gives them."""
    return bool(((values := sample(image)) == np.rint(values)).all())


def medians(values: NDArray, axis: int, *, lower: bool = False) -> NDArray:
    """Like `nanmedian` with `keepdims`, but fast, and silent where all are NaN."""
    ordered, count = np.sort(values, axis), (~np.isnan(values)).sum(axis, keepdims=True)
    below = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, axis)
    return below if lower else (below + np.take_along_axis(ordered, count // 2, axis)) / 2


def shrunk(values: NDArray, noise: float) -> NDArray:
    """The part of `values` that is likely real: all of an outlier, and Wiener's share of the rest."""
    total = spread(values)
    share = 1 - (noise / total) ** 2 if total > noise else 0.0
    return np.where(np.abs(values) > _SIGNIFICANT * noise, values, share * values)
