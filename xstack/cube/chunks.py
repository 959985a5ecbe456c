"""Windows of a chunked three-dimensional array.

The arrays that xstack writes are uncompressed Zarr, so each chunk file is mapped and only the wanted pixels
are touched. zarr-python reads whole chunks on one thread, which is ten times slower for tiles and a
thousand times slower for stamps.
"""

import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.errors import InputError
from xstack.simd import kernel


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


class Windows(ABC):
    dtype: str

    @abstractmethod
    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None: ...

    def read(self, layers: NDArray, corners: NDArray, shape: tuple[int, int]) -> NDArray:
        """Return an array (window, layer, y, x), given the (y, x) `corners` of each window in each layer.

        Pixels outside the array, or never written, are 0.
        """
        return self.read_into(np.zeros((len(corners), len(layers), *shape), self.dtype), layers, corners)

    def read_into(self, out: NDArray, layers: NDArray, corners: NDArray) -> NDArray:
        """Like `read`, but leaves `out` as it is where there are no pixels."""
        self._copy(out, layers, np.array(np.broadcast_to(corners, (*out.shape[:2], 2)), np.int64, order="C"))
        return out


@kernel
def _copy_overlaps(
    chunk: NDArray, top: int, left: int, planes: NDArray, slots: NDArray, corners: NDArray, out: NDArray
) -> None:
    for window in range(out.shape[0]):
        for k in range(len(slots)):
            y, x = corners[window, slots[k], 0] - top, corners[window, slots[k], 1] - left
            x0, x1 = max(x, 0), min(x + out.shape[3], chunk.shape[2])
            plane, slot = np.uintp(planes[k]), np.uintp(slots[k])
            for row in range(max(y, 0), min(y + out.shape[2], chunk.shape[1])):
                for n in range(x1 - x0):
                    out[window, slot, np.uintp(row - y), np.uintp(x0 - x + n)] = chunk[
                        plane, np.uintp(row), np.uintp(x0 + n)
                    ]


@dataclass(frozen=True)
class ChunkFiles(Windows):
    """The chunk files of an uncompressed little-endian Zarr v3 array on a local disk."""

    folder: Path
    chunks: tuple[int, int, int]
    dtype: str

    def _path(self, index: tuple[int, int, int]) -> str:
        return f"{self.folder}/c/{index[0]}/{index[1]}/{index[2]}"

    def write(self, index: tuple[int, int, int], block: NDArray) -> None:
        assert block.shape == self.chunks and block.dtype == self.dtype
        path = Path(self._path(index))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(np.ascontiguousarray(block).data)

    def _map(self, index: tuple[int, int, int]) -> NDArray | None:
        try:
            with open(self._path(index), "rb", buffering=0) as file:  # noqa: PTH123 (thousands of calls)
                buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(buffer, self.dtype).reshape(self.chunks)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise InputError(f"{self._path(index)} is damaged. Make the cube again.") from error

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        depth, height, width = self.chunks
        first, last = (np.maximum(corners, 0) // (height, width), (corners + out.shape[2:] - 1) // (height, width))
        most = (last - first).max(axis=(0, 1)) + 1
        cells = first[:, :, None] + np.indices(np.maximum(most, 0)).reshape(2, -1).T
        levels, planes = np.divmod(layers, depth)
        # Each chunk's three indices go in one integer, which is much quicker to make unique.
        wanted = np.unique(
            ((levels[:, None] << 42) + (cells[..., 0] << 21) + cells[..., 1])[(cells <= last[:, :, None]).all(axis=3)]
        )
        order = np.argsort(levels, kind="stable")
        ends = np.searchsorted(levels[order], [wanted >> 42, (wanted >> 42) + 1]).T.tolist()
        for key, (start, stop) in zip(wanted.tolist(), ends, strict=True):
            y, x, slots = key >> 21 & 2**21 - 1, key & 2**21 - 1, order[start:stop]
            if (chunk := self._map((key >> 42, y, x))) is not None:
                _copy_overlaps(chunk, y * height, x * width, planes[slots], slots, corners, out)


@dataclass(frozen=True)
class AnyArray(Windows):
    """Windows of an `xarray.Variable`: a cube that was changed, sliced or stored by other software."""

    variable: Any
    dtype: str
    steps: int | None = None  # If given, values are stored as whole multiples of 1 / steps.

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        low = np.maximum(corners.min(axis=(0, 1)), 0)
        high = np.maximum(corners.max(axis=(0, 1)) + out.shape[2:], low)
        area = max(1, int(np.prod(np.minimum(high, self.variable.shape[1:]) - low)))
        step = max(1, 2**23 // area)
        for start in range(0, len(layers), step):
            slots = np.arange(start, min(start + step, len(layers)))
            part = self.variable[layers[slots], low[0] : high[0], low[1] : high[1]]
            values = part.compute(scheduler="synchronous").values
            if self.steps is not None:
                values = np.rint(np.clip(np.nan_to_num(values) * self.steps, 0, np.iinfo(self.dtype).max))
            chunk = np.array(values, self.dtype, order="C")
            chunk.flags.writeable = False  # The kernel is then the one already compiled for mapped files.
            _copy_overlaps(chunk, int(low[0]), int(low[1]), slots - start, slots, corners, out)
