"""What the fit of the static sky takes from a track's signal and information."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.stamps import Stamps
from xstack.likelihood.static import term_variances
from xstack.simd import kernel, load, splat, store

_LANES = 8  # Stamps are a multiple of this wide.


class SkyPixels(NamedTuple):
    """The pixels of sky under a track's stamps, numbered row by row."""

    starts: NDArray  # (exposure, y): the number of the first pixel in each row of each stamp
    terms: NDArray  # (exposure, y): how many of the sky's terms are fitted anywhere in that row
    variance: NDArray  # (term, pixel): 0 where the term is not fitted


@kernel
def _number_rows(corners: NDArray, height: int, width: int) -> tuple[NDArray, int]:
    rows = corners[:, 0] - corners[:, 0].min()
    left, right = np.full(rows.max() + height, 2**40), np.full(rows.max() + height, -(2**40))
    for i in range(len(rows)):
        for y in range(rows[i], rows[i] + height):
            left[y], right[y] = min(left[y], corners[i, 1]), max(right[y], corners[i, 1] + width)
    ends, starts = np.cumsum(np.maximum(right - left, 0)), np.empty((len(rows), height), np.int64)
    for i in range(len(rows)):
        for y in range(height):
            starts[i, y] = ends[rows[i] + y] - right[rows[i] + y] + corners[i, 1]
    return starts, ends[-1]


@kernel
def _least(values: NDArray, weight: NDArray, starts: NDArray, size: int) -> NDArray:
    """Two patches may disagree on a pixel. The smaller variance cannot take more than there is."""
    out = np.full(size, np.inf, np.float32)
    for i in range(len(values)):
        for y in range(values.shape[1]):
            for x in range(values.shape[2]):
                if weight[i, y, x] > 0:
                    into = np.uintp(starts[i, y] + x)
                    out[into] = min(out[into], values[i, y, x])
    return np.where(out < np.inf, out, 0.0)


def sky_under(stamps: Stamps, design: NDArray) -> SkyPixels:
    assert stamps.inverse_precision is not None
    starts, size = _number_rows(stamps.corners, *stamps.weight.shape[1:])
    sky = (_least(values, stamps.weight, starts, size) for values in (stamps.inverse_precision, stamps.starlight))
    variance = np.ascontiguousarray(term_variances(design, *sky).T)
    on_stars = np.append(0, np.cumsum(variance[-1] > 0))
    return SkyPixels(
        starts, np.where(on_stars[starts + stamps.weight.shape[2]] > on_stars[starts], len(variance), 1), variance
    )


@kernel
def _add(sums: NDArray, at: int, values: NDArray) -> None:
    store(sums, at, load(sums, at, _LANES) + values)


@kernel
def taken_by_sky(
    sky: SkyPixels, basis: NDArray, mover: NDArray, weight: NDArray, design: NDArray, hours: NDArray
) -> NDArray:
    """The products of the five derivatives, and the mover, that the static sky's terms account for.

    `basis` is the source and its change with x and y, each like `mover` and `weight`: (exposure, y, x).
    """
    (starts, terms, variance), (count, height, width) = sky, weight.shape
    size = variance.shape[1]
    sums, whole = np.zeros((terms.max(), 6, size), np.float32), np.zeros(size, np.float32)
    for i in range(count):
        hour = splat(np.float32(hours[i]), _LANES)
        for y in range(height if design[i, 0] else 0):
            for x in range(0, width, _LANES):
                p, into = (i * height + y) * width + x, starts[i, y] + x
                light, w = load(basis, p, _LANES), load(weight, p, _LANES)
                _add(whole, into, w * light * light)
                for k in range(terms[i, y]):
                    share, at = w * splat(design[i, k], _LANES), 6 * k * size + into
                    _add(sums, at, share * light)
                    _add(sums, at + 5 * size, share * load(mover, p, _LANES))
                    for axis in range(1, 3):
                        slope = share * load(basis, axis * weight.size + p, _LANES)
                        _add(sums, at + axis * size, slope)
                        _add(sums, at + (axis + 2) * size, slope * hour)
    taken, out = np.full(size, 1e-30), np.zeros((6, 6))
    for k in range(len(sums)):
        for p in range(size):
            taken[p] += variance[k, p] * sums[k, 0, p] ** 2
    limit = np.minimum(1.0, whole / taken)  # The terms overlap a little, so their shares can add to over 1.
    for k in range(len(sums)):
        for row in range(6):
            for column in range(row + 1):
                total = out[row, column]
                for p in range(size):
                    total += limit[p] * variance[k, p] * sums[k, row, p] * sums[k, column, p]
                out[row, column] = out[column, row] = total
    return out
