"""How large each workload's reference search is. This needs only NumPy."""

from typing import NamedTuple

import numpy as np

THRESHOLD = 8.0
LATTICE_DRIFT_PX = 2.0  # between neighbouring velocities of the reference search, over the whole night


class Size(NamedTuple):
    shape: tuple[int, int]
    exposures: int
    span_h: float
    longest_px: float

    @property
    def fastest(self):
        return self.longest_px / self.span_h

    def reference_velocities(self):
        reach = int(self.longest_px / LATTICE_DRIFT_PX)
        grid = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
        return grid[np.hypot(*grid.T) <= reach] * LATTICE_DRIFT_PX / self.span_h

    @property
    def reference_samples(self):
        return len(self.reference_velocities()) * self.exposures * float(np.prod(self.shape))


SIZES = {"wide": Size((1024, 1024), 200, 6.0, 400), "night": Size((2048, 4096), 100, 4.0, 60)}
