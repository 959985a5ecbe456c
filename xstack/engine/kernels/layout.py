"""The arrays that the screen's kernels take, on a CPU and on a GPU alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAD = 64  # zeros between the rows of a plane, which stand in for bounds checks
RUN = 128  # starts in one vector, within which only peaks along the row survive
MOST_SURVIVORS = 1_000_000


class Planes(NamedTuple):
    """Each exposure as phases x phases planes, so that strided starts are consecutive in memory."""

    values: NDArray  # flat
    layout: NDArray  # (exposure, 5): index of the first value, first row, rows, first column, columns
    phases: int
    bits: int  # dropped from the sum over a segment, to fit it in the values' own type


class Paths(NamedTuple):
    """Template m of cell c is at `within[c, i] + between[m, s]` in exposure i of segment s, as (x, y)."""

    within: NDArray
    between: NDArray


class Scales(NamedTuple):
    """How packed pixels become the planes' integers. The arrays have a value for each exposure."""

    unit: int
    phases: int
    bits: int
    limit: int  # of the S/N code
    signal: NDArray
    information: NDArray
    dither: NDArray  # unbiases the sum of rounded values


class Test(NamedTuple):
    """A track survives if `A >= int(factors[template] * sqrt(max(B, floor)))`."""

    signal: Paths
    information: Paths
    segments: NDArray  # first exposure of each, then the number of exposures
    cells: NDArray  # first template of each, then the number of templates
    factors: NDArray
    floor: int


def empty_planes(cutouts: NDArray, scales: Scales, zeros: Callable[[int, type], NDArray]) -> tuple[Planes, Planes]:
    """Room for the signal and the information, given the layout of the packed cutouts."""

    def planes(step: int, dtype: type, phases: int, bits: int) -> Planes:
        layout = cutouts // step
        sizes = phases**2 * layout[:, 2] * (layout[:, 4] + PAD)
        layout[:, 0] = PAD + np.cumsum(sizes) - sizes
        return Planes(zeros(PAD + int(sizes.sum()), dtype), layout, phases, bits)

    stride = scales.unit * scales.phases
    return planes(stride, np.int8, scales.phases, scales.bits), planes(2 * stride, np.int16, 1, 0)


def cell_spans(paths: Paths, cells: NDArray) -> tuple[NDArray, NDArray]:
    """The least and greatest shift (cell, segment, (x, y)) that a cell's templates give each segment."""
    return np.minimum.reduceat(paths.between, cells[:-1]), np.maximum.reduceat(paths.between, cells[:-1])
