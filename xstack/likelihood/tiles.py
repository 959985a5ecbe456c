"""Divide the canvas into tiles that each hold every exposure of their pixels."""

import numpy as np

from xstack.cube.boxes import Box, even_size
from xstack.cube.stack import Stack

BYTES_PER_VOXEL = 9  # pixel, weight, packed result, and slack for the maps
_MOST_VOXELS = 24e6  # Larger tiles are no faster.


def depth(stack: Stack) -> int:
    """About the most exposures that share a place."""
    sample = stack.footprints[:: max(1, len(stack) // 64)]
    return max(int(Box(*box).meets(stack.footprints).sum()) for box in sample)


def tile_shape(stack: Stack, halo: int, memory_bytes: int) -> tuple[int, int]:
    voxels = min(_MOST_VOXELS, memory_bytes / BYTES_PER_VOXEL)
    side = max(int(np.sqrt(voxels / depth(stack))) - 2 * halo, 2 * halo)
    return even_size(stack.shape[0], min(side, 1024)), even_size(stack.shape[1], min(side, 1024))


def tile_box(cell: tuple[int, int], shape: tuple[int, int]) -> Box:
    y, x = cell[0] * shape[0], cell[1] * shape[1]
    return Box(y, y + shape[0], x, x + shape[1])
