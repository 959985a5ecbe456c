"""Hot pixels and whatever else is fixed on the detector: whether there is any, and taking it out."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.cube.background import remove_background
from xstack.cube.robust import core_spread
from xstack.paths import Location, reaching, write_whole

CELL = 64
_LEAST_SHARE = 0.15  # of a pixel's variance. A weaker pattern is not worth the noise of its estimate.
_STAR_SHOULDER = 0.45  # Neighbouring pixels of any sky correlate by more than this.
MOST_VARIANCE = 16.0  # A noisier pixel is replaced by its neighbours.


def middle_of(image: NDArray) -> NDArray:
    y, x = (max(0, length // 2 - 384) for length in image.shape)
    return image[y : y + 768, x : x + 768].copy()


def is_patterned(first: NDArray, second: NDArray) -> bool:
    """Whether two exposures share structure that is too sharp to be sky."""
    a, b = middle_of(first), middle_of(second)
    for image in (a, b):
        remove_background(image, None, CELL)
    a, b = (np.clip(image / core_spread(image), -4, 4) for image in (a, b))
    a, b = a - a.mean(), b - b.mean()
    beside = min(np.mean(a[1:] * b[:-1] + a[:-1] * b[1:]), np.mean(a[:, 1:] * b[:, :-1] + a[:, :-1] * b[:, 1:])) / 2
    sharp = np.mean(a * b) - max(beside, 0) / _STAR_SHOULDER
    return bool(sharp > _LEAST_SHARE + 8 / np.sqrt(a.size))


def strength_in(image: NDArray, pattern: NDArray) -> float:
    """How many times a pattern is in an image. Steps between pixels are blind to the sky, and stars are clipped."""
    rows = slice(None, None, max(1, image.size // 200_000))
    steps, known = np.diff(image[rows], axis=1).ravel(), np.diff(pattern[rows], axis=1).ravel()
    steps, known = steps[kept := np.isfinite(steps) & (known != 0)], known[kept]
    if len(known) < 10:
        return 0.0
    weights = np.minimum(np.abs(known), np.quantile(np.abs(known), 0.999)) ** 2
    return float(np.quantile(steps / known, 0.5, weights=weights, method="inverted_cdf"))


@dataclass(frozen=True)
class PatternFile:
    """One detector's pattern, where every worker can read it."""

    path: Location

    def write(self, values: dict[str, Any]) -> str:
        np.savez(content := io.BytesIO(), **values)
        write_whole(self.path, content.getbuffer())
        return self.path.path

    def subtract(self, image: NDArray) -> NDArray:
        """Take the pattern out of an image. Returns the factor on each pixel's variance."""
        with reaching(self.path), self.path.open("rb") as file:
            pattern, slope, unsteady = map(np.load(file).get, ("pattern", "slope", "unsteady"))
        strength = np.float32(strength_in(image, pattern))
        image -= strength * (pattern + (strength - 1) * slope)
        return unsteady
