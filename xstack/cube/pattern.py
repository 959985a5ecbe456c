"""Hot pixels and whatever else is fixed on the detector, learnt from the exposures where there are no darks."""

import io
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from xstack.paths import Location, reaching, write_whole

LEAST_FRAMES, MOST_FRAMES = 5, 24
_LEAST_SHARE = 0.05  # of a pixel's variance. A weaker pattern is not worth the noise of its estimate.
_STAR_SHOULDER = 0.45  # Neighbouring pixels of any sky correlate by more than this.
_BAND_VALUES, _HALO = 2**23, 12
MOST_VARIANCE = 16.0  # A noisier pixel is replaced by its neighbours.


def _spread(values: NDArray) -> float:
    low, high = np.quantile(values.ravel()[:: max(1, values.size // 100_000) | 1], [0.16, 0.84])
    return float(high - low) / 2 + 1e-30


def is_patterned(first: NDArray, second: NDArray) -> bool:
    """Whether two exposures, less their backgrounds, share structure that is too sharp to be sky."""
    y, x = (max(0, length // 2 - 384) for length in first.shape)
    a, b = (image[y : y + 768, x : x + 768] for image in (first, second))
    a, b = (np.clip(image / _spread(image), -4, 4) for image in (a, b))
    a, b = a - a.mean(), b - b.mean()
    beside = min(np.mean(a[1:] * b[:-1] + a[:-1] * b[1:]), np.mean(a[:, 1:] * b[:, :-1] + a[:, :-1] * b[:, 1:])) / 2
    sharp = np.mean(a * b) - max(beside, 0) / _STAR_SHOULDER
    return bool(sharp > _LEAST_SHARE + 8 / np.sqrt(a.size))


def _strength(image: NDArray, pattern: NDArray) -> float:
    """How many times a pattern is in an image. Steps between pixels are blind to the sky, and stars are clipped."""
    rows = slice(None, None, max(1, image.size // 200_000))
    steps, known = np.diff(image[rows], axis=1).ravel(), np.diff(pattern[rows], axis=1).ravel()
    steps, known = steps[kept := np.isfinite(steps) & (known != 0)], known[kept]
    if len(known) < 10:
        return 0.0
    weights = np.minimum(np.abs(known), np.quantile(np.abs(known), 0.999)) ** 2
    return float(np.quantile(steps / known, 0.5, weights=weights, method="inverted_cdf"))


def _sky_free(frames: NDArray, noise: float) -> tuple[NDArray, NDArray]:
    """Each pixel's mean over the frames in which no source is on it, and its variance over the usual."""
    count, middle = len(frames), np.median(frames, axis=0)
    nearby = ndimage.gaussian_filter(np.arcsinh((frames - middle) / (3 * noise)), 1.5, axes=(1, 2))
    darkest = np.partition(nearby, count // 9, axis=0)[count // 9]
    ranked = np.sort(np.where(nearby < darkest + 5 * _spread(nearby), frames, np.inf), axis=0)
    clear = np.isfinite(ranked).sum(axis=0)
    middle = np.take_along_axis(ranked, (clear[None] - 1) // 2, axis=0)
    squares = (ranked - middle) ** 2
    scatter = 2.2 * np.take_along_axis(np.sort(squares, axis=0), clear[None] // 2, axis=0)[0]
    kept = squares <= 12 * np.maximum(scatter, noise**2)
    mean, error = np.where(kept, ranked, 0).sum(axis=0) / kept.sum(axis=0), noise**2 / kept.sum(axis=0)
    unsteady = np.where(scatter > (2 + 24 / clear) * noise**2, scatter / noise**2, 1)
    return mean * mean**2 / (mean**2 + error), unsteady


def _without_stars(pattern: NDArray, unsteady: NDArray, noise: float) -> None:
    """Where the pointing stood still, the stars are in the pattern. Only plain hot pixels are kept there."""
    local, spread = ndimage.median_filter(pattern, 3), max(_spread(pattern), noise / 3)
    cores = ndimage.minimum_filter(pattern, 3) > 3 * spread  # Hot pixels that happen to touch leave gaps.
    sky = ndimage.binary_dilation(ndimage.binary_dilation(cores, iterations=8, mask=local > spread), iterations=3)
    excess = pattern - local
    pattern[sky] = np.where(excess > 2 * np.abs(local), excess, 0)[sky]
    unsteady[ndimage.median_filter(unsteady, 3) > 1] = 1  # That is a star which jitters.
    unsteady[sky] = min(1 + (spread / noise) ** 2, MOST_VARIANCE)


def learn_pattern(images: Iterable[NDArray], shape: tuple[int, int]) -> NDArray:
    """The pattern, and the factor by which each pixel is noisier than the rest. Frames wait on the disk."""
    with tempfile.TemporaryFile() as file:
        frames: NDArray = np.memmap(file, np.float32, "w+", shape=(MOST_FRAMES, *shape))
        count = 0
        for count, image in enumerate(images, 1):
            frames[count - 1] = image
        frames, out = frames[:count], np.empty((2, *shape), np.float32)
        # The pattern grows with the temperature and the exposure time.
        sample = np.array(frames[:, :: max(1, shape[0] * shape[1] // 200_000)])
        middle = np.median(sample, axis=0)
        strengths = np.clip([_strength(part, middle) for part in sample], 0.1, 10).astype(np.float32)[:, None, None]
        noise = _spread(np.diff(sample / strengths, axis=0)) / np.sqrt(2)
        rows = max(4 * _HALO, _BAND_VALUES // (count * shape[1]))
        for top in range(0, shape[0], rows):
            start = max(top - _HALO, 0)
            band = np.array(_sky_free(frames[:, start : top + rows + _HALO] / strengths, noise))
            out[:, top : top + rows] = band[:, top - start :][:, :rows]
    _without_stars(out[0], out[1], noise)
    return out


@dataclass(frozen=True)
class PatternFile:
    """One detector's pattern, where every worker can read it."""

    path: Location

    def write(self, values: NDArray) -> str:
        np.save(content := io.BytesIO(), values)
        write_whole(self.path, content.getbuffer())
        return self.path.path

    def subtract(self, image: NDArray) -> NDArray:
        """Take the pattern out of an image. Returns the factor on each pixel's variance."""
        with reaching(self.path), self.path.open("rb") as file:
            pattern, unsteady = np.load(file)
        image -= np.float32(_strength(image, pattern)) * pattern
        return unsteady
