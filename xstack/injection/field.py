"""Where the exposures have sky, and the part of it over which completeness is measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from xstack.cube.stack import Stack

_SAMPLES, _MOST_EXPOSURES = 200, 128  # along each side of the map of depth; and in it
_HALF = 0.499


def on_detector(stack: Stack, index: int, xy: NDArray) -> NDArray:
    """Whether points (..., (x, y)) lie on one exposure, masked or not."""
    (y0, y1, x0, x1), (x, y) = stack.footprints[index] - 0.5, np.moveaxis(xy, -1, 0)
    inside = (x >= x0) & (x < x1) & (y >= y0) & (y < y1)
    # A turned detector leaves the corners of its box empty. The middle of the box is its own middle.
    (y0, y1, x0, x1), (middle, along_x, along_y) = stack.detector_boxes[index] - 0.5, stack.to_detector[index, :3]
    u, v = (2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0)
    for axis in range(2):
        inside &= np.abs(u * along_x[axis] + v * along_y[axis]) <= middle[axis] + 1.5
    return inside


@dataclass(frozen=True)
class Field:
    """The places that hold at least half as much information as the typical pixel of an exposure does."""

    stack: Stack

    @property
    def corner(self) -> NDArray:
        """(x, y) of the outer corner of the box around the data."""
        return np.array([self.stack.bounds.x0, self.stack.bounds.y0]) - 0.5

    @property
    def size(self) -> NDArray:
        return np.array(self.stack.bounds.shape[::-1], float)

    def _depth(self, xy: NDArray) -> NDArray:
        stack, depth = self.stack, np.zeros(len(xy))
        # Exposures with one footprint count together, and of very many footprints a few speak for the rest.
        _, first, group = np.unique(stack.footprints // 4, axis=0, return_index=True, return_inverse=True)
        share = np.bincount(group, stack.share)
        step = -(-len(first) // _MOST_EXPOSURES) if len(first) > 8 * _MOST_EXPOSURES else 1
        for index, part in zip(first[::step], share[::step], strict=True):
            depth += part * on_detector(stack, index, xy)
        return depth

    @cached_property
    def _map(self) -> tuple[NDArray, float]:
        """The middles of the cells of a grid that lie in the field, and the least depth there."""
        xy = self.corner + (np.indices((_SAMPLES, _SAMPLES)).reshape(2, -1).T + 0.5) / _SAMPLES * self.size
        depth = self._depth(xy)
        least = _HALF * float(np.quantile(depth, 0.5, weights=depth, method="inverted_cdf"))
        return xy[depth >= least], least

    @property
    def depth(self) -> float:
        """The share of the information that a typical pixel holds. It is low where the pointing moves."""
        return self._map[1] / _HALF

    def holds(self, xy: NDArray) -> NDArray:
        return self._depth(xy) >= self._map[1]

    @property
    def area(self) -> float:
        """In square pixels."""
        return float(len(self._map[0]) * self.size.prod() / _SAMPLES**2)

    def outline(self) -> tuple[NDArray, float]:
        """The corners of a convex polygon around the field, and the share of it that the field fills."""
        steps = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * self.size / _SAMPLES / 2
        hull = ConvexHull((self._map[0][:, None] + steps).reshape(-1, 2))
        return hull.points[hull.vertices], min(self.area / hull.volume, 1.0)
