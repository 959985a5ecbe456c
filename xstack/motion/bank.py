"""A hexagonal lattice of velocities, in cells that share partial sums and blocks that make tasks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.cube.boxes import Box
from xstack.motion.space import Region

ROW_SPACING = np.sqrt(3) / 2
COVERING_RADIUS = 1 / np.sqrt(3)


@dataclass(frozen=True)
class Bank:
    """Template (row, column) has velocity `step * (column + row % 2 / 2, row * ROW_SPACING)` px/h."""

    velocities: Region
    step: float
    cell: int  # rows and columns of templates in a cell

    def _velocity(self, row: NDArray, column: NDArray) -> NDArray:
        return self.step * np.column_stack([column + row % 2 / 2, row * ROW_SPACING])

    def templates(self, block: Box) -> tuple[NDArray, NDArray]:
        """The velocities in a block of cells, cell by cell, and the index at which each cell starts."""
        cells = np.mgrid[block.y0 : block.y1, block.x0 : block.x1]
        cells[1, 1::2] = cells[1, 1::2, ::-1]  # Neighbours follow each other, and find their pixels in cache.
        within = np.mgrid[: self.cell, : self.cell].reshape(2, 1, -1) - self.cell // 2
        velocity = self._velocity(*(cells.reshape(2, -1, 1) * self.cell + within).reshape(2, -1))
        wanted = np.flatnonzero(self.velocities.distance(velocity) <= COVERING_RADIUS * self.step)
        return velocity[wanted], np.flatnonzero(np.diff(wanted // self.cell**2, prepend=-1))

    def blocks(self, most_cells: int) -> list[Box]:
        """Blocks, of at most `most_cells` on a side, that between them hold every template."""
        reach = int(np.ceil((self.velocities.fastest / self.step + 1) / ROW_SPACING / self.cell + 0.5))
        whole = Box(-reach, reach + 1, -reach, reach + 1)
        if 2 * reach + 1 > most_cells and (near := self._cut(whole, 1 + reach // 32)):
            # Each block reads all the pixels again, so velocities that lie to one side are not cut about 0.
            low, high = np.min(near, axis=0).tolist(), np.max(near, axis=0).tolist()
            whole = Box(low[0], high[1], low[2], high[3])
        return self._cut(whole, most_cells)

    def _cut(self, whole: Box, most_cells: int) -> list[Box]:
        found, waiting = [], [whole]
        while waiting:
            block = waiting.pop()
            rows, columns = block.shape
            middle = self._velocity(*(np.reshape(block, (2, 2)).mean(axis=1, keepdims=True) - 0.5) * self.cell)
            radius = (np.hypot(rows, columns) * self.cell / 2 + 3) * self.step
            if self.velocities.distance(middle)[0] > 1.2 * radius:
                continue
            if max(rows, columns) > most_cells:
                y, x = block.y0 + rows // 2, block.x0 + columns // 2
                halves = (dict(y1=y), dict(y0=y)) if rows >= columns else (dict(x1=x), dict(x0=x))  # noqa: C408
                waiting.extend(block._replace(**half) for half in halves)
            else:
                found.append(block)
        return sorted(found)
