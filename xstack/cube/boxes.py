"""Rectangles of pixels, and grids of them."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Box(NamedTuple):
    """A half-open rectangle of pixels."""

    y0: int
    y1: int
    x0: int
    x1: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.y1 - self.y0, self.x1 - self.x0

    def grown(self, margin: int) -> "Box":
        return Box(self.y0 - margin, self.y1 + margin, self.x0 - margin, self.x1 + margin)

    def halves(self, multiple: int) -> tuple["Box", "Box"]:
        """Cut across the longer side, a `multiple` of pixels from its start."""
        half = -(-max(self.shape) // (2 * multiple)) * multiple
        if self.shape[0] >= self.shape[1]:
            return self._replace(y1=self.y0 + half), self._replace(y0=self.y0 + half)
        return self._replace(x1=self.x0 + half), self._replace(x0=self.x0 + half)

    def meets(self, boxes: NDArray) -> NDArray:
        """Which rows of `boxes` overlap this one."""
        y0, y1, x0, x1 = boxes.T
        return (y0 < self.y1) & (y1 > self.y0) & (x0 < self.x1) & (x1 > self.x0)


def even_size(length: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that cover `length`."""
    return -(-length // -(-length // most))


def cells_under(boxes: NDArray, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The (row, column) of each cell of a grid that some box touches."""
    spans = np.unique((boxes - [0, 1, 0, 1]) // np.repeat(size, 2), axis=0).tolist()
    return sorted({cell for y0, y1, x0, x1 in spans for cell in product(range(y0, y1 + 1), range(x0, x1 + 1))})
