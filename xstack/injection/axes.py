"""The dimensions of a completeness grid, and their cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Axis:
    """One dimension. Planted fakes may lie beyond the range that was asked for, and get a cell on either side."""

    name: str
    unit: str
    edges: NDArray

    def cells(self, values: NDArray) -> NDArray:
        """From -1, below the range, to the number of cells, above it."""
        slack, last = 1e-9 * np.abs(self.edges).max() + 1e-300, len(self.edges) - 1
        inner = np.clip(np.searchsorted(self.edges, values, "right") - 1, 0, last - 1)
        return np.select([values < self.edges[0] - slack, values > self.edges[-1] + slack], [-1, last], inner)

    def holds(self, values: NDArray) -> NDArray:
        return np.isin(self.cells(values), (-1, len(self.edges) - 1), invert=True)

    def coordinates(self, values: NDArray) -> tuple[slice, dict[str, Any]]:
        """Which of `cells` (counted from -1) are needed, and their coordinates."""
        cells, last, edges = self.cells(values), len(self.edges) - 1, np.r_[values.min(), self.edges, values.max()]
        kept, low, high = slice(int(cells.min() >= 0), last + 1 + int(cells.max() == last)), edges[:-1], edges[1:]
        middle = np.sqrt(low * high) if self.name == "flux" else (low + high) / 2
        named = {"": middle, "_low": low, "_high": high}
        # Rounded, so that the same cell of two grids has the same label.
        coordinates = {
            self.name + end: (self.name, np.array([float(f"{v:.10g}") for v in part[kept]]), {"unit": self.unit})
            for end, part in named.items()
        }
        return kept, {**coordinates, f"{self.name}_in_range": (self.name, np.r_[False, [True] * last, False][kept])}


def even_axis(name: str, unit: str, low: float, high: float, count: int) -> Axis:
    return Axis(name, unit, np.linspace(low, high, (count if high > low else 1) + 1))
