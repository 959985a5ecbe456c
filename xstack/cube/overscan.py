"""Check an overscan against the pixels, and subtract it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from xstack.cube.boxes import Box
from xstack.cube.robust import level, medians, pixel_noise, shrunk, spread

Amplifiers = list[list[list[int]]]
_SMOOTHING_ROWS = 65
_NARROWEST_FOR_ROWS = 4  # In a narrower strip, a cosmic ray would pass for a row's offset.
_EDGE = 8


def _cut(image: NDArray, box: Box) -> NDArray:
    return image[box.y0 : box.y1, box.x0 : box.x1]


def _upright(image: NDArray, amplifiers: Amplifiers) -> Iterator[tuple[NDArray, Box, Box]]:
    """A view for each amplifier in which its overscan lies to the left or right of its data."""
    for data, strip in ((Box(*data), Box(*strip)) for data, strip in amplifiers):
        if strip.x0 >= data.x1 or strip.x1 <= data.x0:
            yield image, data, strip
        else:
            yield image.T, Box(*data[2:], *data[:2]), Box(*strip[2:], *strip[:2])


def _step(image: NDArray, data: Box, strip: Box) -> int | None:
    """1 if the data's edge is above the strip, 0 if level with it, and None if the strip can be no overscan."""
    pixels = _cut(image, strip)
    rows, noise = medians(pixels, 1), pixel_noise(pixels.T)
    x0, x1 = (max(data.x0, data.x1 - _EDGE), data.x1) if strip.x0 >= data.x1 else (data.x0, data.x0 + _EDGE)
    edge = _cut(image, data._replace(x0=x0, x1=min(x1, data.x1)))
    columns = medians(pixels - rows, 0)[0]
    if not np.isfinite(columns).any():
        return None
    half = len(columns) // 2
    slope = abs(level(columns[-half:] - columns[:half])) / half if half else 0.0
    # A vignetted sky also falls towards its border, but it goes on falling within the strip.
    doubt = noise * (0.25 + 6 / np.sqrt(min(pixels.size, edge.size))) + slope * abs(x0 + x1 - strip.x0 - strip.x1)
    step, sky = level(edge) - level(rows), level(_cut(image, data)) - level(rows)
    if sky < -doubt - 2 * noise or level(np.abs(columns)) > noise + 0.02 * abs(sky):
        return None
    # Nor does an overscan follow the sky from row to row, as a strip of vignetted sky would.
    return int(step > doubt and spread(rows) < 3 * noise + max(step, 0.02 * abs(level(rows))))


def borne_out(image: NDArray, amplifiers: Amplifiers, *, expected: bool = False) -> bool:
    """Whether the strips are flat and below the sky. Where they are `expected`, it is enough not to be above it."""
    steps = [_step(*view) for view in _upright(image, amplifiers)]
    return bool(steps) and None not in steps and (expected or any(steps))


def overscan_level(image: NDArray, amplifiers: Amplifiers) -> float:
    return float(np.mean([level(_cut(image, Box(*strip))) for _, strip in amplifiers]))


def _profile(strip: NDArray) -> NDArray:
    """The level of each row: smooth, but for what stands out from its own noise."""
    rows = medians(strip, 1)
    if not (known := np.isfinite(rows[:, 0])).any():
        return np.zeros(len(strip))
    rest, noise = (strip - rows)[known], pixel_noise(strip.T)
    # The first columns trail the sky, and the last may be anything.
    offsets = np.nan_to_num(np.abs(medians(rest, 0)[0]), nan=np.inf)
    rest = rest[:, offsets <= max(noise, np.median(offsets))]
    means = rows[known, 0] + np.nan_to_num(rest).clip(-3 * noise, 3 * noise).mean(axis=1)
    smooth = ndimage.median_filter(means, _SMOOTHING_ROWS, mode="reflect")
    smooth = ndimage.uniform_filter1d(smooth, _SMOOTHING_ROWS // 2 | 1, mode="nearest")
    if rest.shape[1] >= _NARROWEST_FOR_ROWS:
        smooth += shrunk(means - smooth, spread(np.diff(rest, axis=1)) / np.sqrt(2 * rest.shape[1]))
    return np.interp(np.arange(len(strip)), np.flatnonzero(known), smooth)


def data_area(shape: tuple[int, ...], amplifiers: Amplifiers) -> NDArray:
    inside = np.zeros(shape, bool)
    for data, _ in amplifiers:
        _cut(inside, Box(*data))[:] = True
    return inside


def subtract_overscan(image: NDArray, amplifiers: Amplifiers) -> None:
    """Subtract each amplifier's level in place, and mask all that is not data."""
    for view, data, strip in _upright(image, amplifiers):
        levels = np.interp(np.arange(data.y0, data.y1), np.arange(strip.y0, strip.y1), _profile(_cut(view, strip)))
        _cut(view, data)[:] -= levels.astype(np.float32)[:, None]
    np.copyto(image, np.nan, where=~data_area(image.shape, amplifiers))


def subtract_own_level(image: NDArray, amplifiers: Amplifiers) -> None:
    """For a bias or a dark whose overscan was cut off unused: its data stand in for it."""
    for view, data, _ in _upright(image, amplifiers):
        _cut(view, data)[:] -= _profile(_cut(view, data)).astype(np.float32)[:, None]
