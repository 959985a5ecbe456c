"""Filters over a few pixels, on the last two axes."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.typing import NDArray


def _padded(image: NDArray, radius: int) -> NDArray:
    return np.pad(image, [(0, 0)] * (image.ndim - 2) + [(radius, radius)] * 2, "edge")


def over_box(image: NDArray, join: Callable[[NDArray, NDArray], NDArray], radius: int) -> NDArray:
    """Reduce the square around each pixel, with `np.add`, `np.maximum` or the like."""
    (height, width), padded = image.shape[-2:], _padded(image, radius)
    down = reduce(join, (padded[..., k : k + height, :] for k in range(2 * radius + 1)))
    return reduce(join, (down[..., k : k + width] for k in range(2 * radius + 1)))


def _middle(a: NDArray, b: NDArray, c: NDArray) -> NDArray:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def median_of_nine(image: NDArray) -> NDArray:
    """With each column of three in order, the middle of the highest low, middle middle and lowest high."""
    padded = _padded(image, 1)
    rows = padded[..., :-2, :], padded[..., 1:-1, :], padded[..., 2:, :]
    low, middle, high = (
        (values[..., :-2], values[..., 1:-1], values[..., 2:])
        for values in (reduce(np.minimum, rows), _middle(*rows), reduce(np.maximum, rows))
    )
    return _middle(reduce(np.maximum, low), _middle(*middle), reduce(np.minimum, high))
