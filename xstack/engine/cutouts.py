"""The packed likelihood pixels that one task needs: each exposure where the task's tracks cross it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.chunks import Windows
from xstack.likelihood.packed import GROUP


class Cutouts(NamedTuple):
    values: NDArray  # flat
    layout: NDArray  # (exposure, 5): index of the first value, first row, rows, first column, columns


def cutout_boxes(tile: Box, reach: NDArray, footprints: NDArray, multiple: int) -> NDArray:
    """Each exposure's box, given how far the tracks `reach` from their starts, as (y0, y1, x0, x1).

    Exposures in one chunk get one box, whose sides are on a `multiple`. It is empty where they have no data.
    """
    wanted = np.array(tile) + reach
    low, high = np.maximum(wanted, footprints)[:, ::2], np.minimum(wanted, footprints)[:, 1::2]
    empty = (low >= high).any(axis=1, keepdims=True)
    groups = np.arange(0, len(reach), GROUP)
    low = np.minimum.reduceat(np.where(empty, 2**40, low), groups) // multiple * multiple
    high = -(-np.maximum.reduceat(np.where(empty, 0, high), groups) // multiple) * multiple
    boxes = np.stack([np.minimum(low, high), high], axis=2).reshape(-1, 4)
    return np.repeat(boxes, GROUP, axis=0)[: len(reach)]


def read_cutouts(pixels: Windows, boxes: NDArray, buffers: Buffers) -> Cutouts:
    rows, columns = boxes[:, 1] - boxes[:, 0], boxes[:, 3] - boxes[:, 2]
    ends = np.cumsum(rows * columns)
    layout = np.column_stack([ends - rows * columns, boxes[:, 0], rows, boxes[:, 2], columns])
    values = buffers.zeros("cutouts", (ends[-1],), np.uint16)
    for first in range(0, len(boxes), GROUP):
        layers = np.arange(first, min(first + GROUP, len(boxes)))
        if rows[first] * columns[first]:
            out = values[layout[first, 0] : ends[layers[-1]]].reshape(1, len(layers), rows[first], columns[first])
            pixels.read_into(out, layers, boxes[first, ::2])
    return Cutouts(values, layout)
