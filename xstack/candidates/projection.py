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
    """Stamps that overlap share numbers. The sky between those of separate nights takes none."""
    rows, starts = corners[:, 0] - corners[:, 0].min(), np.empty((len(corners), height), np.int64)
    right, counts = np.full(rows.max() + height, -(2**40)), np.zeros(rows.max() + height, np.int64)
    for i in np.argsort(corners[:, 1]):
        for y in range(height):
            row = rows[i] + y
            starts[i, y] = counts[row] - max(right[row] - corners[i, 1], 0)
            right[row], counts[row] = corners[i, 1] + width, starts[i, y] + width
    ends = np.cumsum(counts)
    for i in range(len(rows)):
        for y in range(height):
            starts[i, y] += ends[rows[i] + y] - counts[rows[i] + y]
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
    sky: SkyPixels, basis: NDArray, mover: NDArray, weight: NDArray, design: NDArray, slopes: NDArray
) -> NDArray:
    """The products of the source, its derivatives and then the mover, that the static sky's terms account for.

    `basis` is the source and its change with x and y, each like `mover` and `weight`: (exposure, y, x).
    `slopes` (exposure, (x, y), value) is how it moves with each fitted value.
    """
    (starts, terms, variance), (count, height, width) = sky, weight.shape
    size, planes = variance.shape[1], slopes.shape[2] + 2
    sums, whole = np.zeros((terms.max(), planes, size), np.float32), np.zeros(size, np.float32)
    for i in range(count):
        for y in range(height if design[i, 0] else 0):
            for x in range(0, width, _LANES):
                p, into = (i * height + y) * width + x, starts[i, y] + x
                light, w = load(basis, p, _LANES), load(weight, p, _LANES)
                _add(whole, into, w * light * light)
                for k in range(terms[i, y]):
                    share, at = w * splat(design[i, k], _LANES), planes * k * size + into
                    _add(sums, at, share * light)
                    _add(sums, at + (planes - 1) * size, share * load(mover, p, _LANES))
                    dx, dy = (
                        share * load(basis, weight.size + p, _LANES),
                        share * load(basis, 2 * weight.size + p, _LANES),
                    )
                    for n in range(planes - 2):
                        _add(
                            sums,
                            at + (n + 1) * size,
                            dx * splat(slopes[i, 0, n], _LANES) + dy * splat(slopes[i, 1, n], _LANES),
                        )
    taken, out = np.full(size, 1e-30), np.zeros((planes, planes))
    for k in range(len(sums)):
        for p in range(size):
            taken[p] += variance[k, p] * sums[k, 0, p] ** 2
    limit = np.minimum(1.0, whole / taken)  # The terms overlap a little, so their shares can add to over 1.
    for k in range(len(sums)):
        for row in range(planes):
            for column in range(row + 1):
                total = out[row, column]
                for p in range(size):
                    total += limit[p] * variance[k, p] * sums[k, row, p] * sums[k, column, p]
                out[row, column] = out[column, row] = total
    return out
