"""Windows of a chunked three-dimensional array.

The arrays that xstack writes are uncompressed Zarr, so each chunk file is mapped and only the wanted pixels
are touched, or from an object store only the wanted rows are fetched. zarr-python reads whole chunks on one
thread, which is ten times slower for tiles and a thousand times slower for stamps.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.errors import RunError
from xstack.paths import Location, is_local, is_missing, reaching, store_failure, write_whole
from xstack.simd import kernel

_GAP_BYTES, _BATCH_BYTES = 2**17, 2**25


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


class _Piece(NamedTuple):
    """One chunk's part in a read."""

    cell: tuple[int, int, int]
    planes: NDArray  # within the chunk
    slots: NDArray  # the same, among the layers asked for


def _key(level: NDArray, row: NDArray, column: NDArray) -> NDArray:
    """A chunk's three indices in one integer, which is much quicker to make unique."""
    return (level << 42) + (row << 21) + column


@dataclass(frozen=True)
class ChunkFiles(Windows):
    """The chunk files of an uncompressed little-endian Zarr v3 array, on a disk or in an object store."""

    folder: Location
    chunks: tuple[int, int, int]
    dtype: str
    # The keys of the chunks that exist, in order. Any other has no data, and one of these that is gone is an error.
    written: NDArray = field(default_factory=lambda: np.empty(0, np.int64), repr=False)
    remedy: str = "Copy the cube whole, or make it again."

    def holding(self, names: Iterable[str]) -> "ChunkFiles":
        """The same array, once those of the named files that are its own have been written."""
        start = f"{self._root}/c/"
        cells = np.array([name.removeprefix(start).split("/") for name in names if name.startswith(start)], np.int64)
        return replace(self, written=np.unique(_key(*cells.reshape(-1, 3).T)))

    @cached_property
    def _root(self) -> str:
        return self.folder.path

    def _path(self, index: tuple[int, int, int]) -> str:
        return f"{self._root}/c/{index[0]}/{index[1]}/{index[2]}"

    def write(self, index: tuple[int, int, int], block: NDArray) -> str:
        """Returns the file's name."""
        assert block.shape == self.chunks and block.dtype == self.dtype
        write_whole(self.folder.joinpath("c", *map(str, index)), np.ascontiguousarray(block).data)
        return self._path(index)

    def _damaged(self, piece: _Piece) -> RunError:
        return RunError(f"{self._path(piece.cell)} is missing or damaged. {self.remedy}")

    def _mapped(self, pieces: list[_Piece]) -> Iterator[tuple[_Piece, NDArray]]:
        for piece in pieces:
            try:
                with open(self._path(piece.cell), "rb", buffering=0) as file:  # noqa: PTH123 (thousands of calls)
                    buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                chunk = np.frombuffer(buffer, self.dtype).reshape(self.chunks)
            except (FileNotFoundError, ValueError) as error:
                raise self._damaged(piece) from error
            yield piece, chunk

    def _row_ranges(self, piece: _Piece, corners: NDArray, shape: tuple[int, ...]) -> NDArray:
        """The (start, stop) bytes of a chunk's rows that the windows cross. A short gap is cheaper to read."""
        _, height, width = self.chunks
        y, x = np.moveaxis(corners[:, piece.slots] - np.multiply(piece.cell[1:], (height, width)), 2, 0)
        crossed = (y < height) & (y + shape[0] > 0) & (x < width) & (x + shape[1] > 0)
        rows = (np.clip([y, y + shape[0]], 0, height) + piece.planes * height)[:, crossed]
        starts, stops = np.sort(rows, axis=1) * width * np.dtype(self.dtype).itemsize
        apart = starts[1:] > stops[:-1] + _GAP_BYTES
        return np.column_stack([starts[np.append(True, apart)], stops[np.append(apart, True)]])

    def _fetched(
        self, pieces: list[_Piece], corners: NDArray, shape: tuple[int, ...]
    ) -> Iterator[tuple[_Piece, NDArray]]:
        """Chunks in which only the wanted rows are filled in, by many requests at once."""
        ranges = [self._row_ranges(piece, corners, shape) for piece in pieces]
        batches = np.cumsum([np.diff(spans).sum() for spans in ranges]) // _BATCH_BYTES
        chunk = np.empty(self.chunks, self.dtype)
        raw, view = chunk.reshape(-1).view(np.uint8), chunk.view()
        view.flags.writeable = False  # The kernel is then the one already compiled for mapped files.
        for batch in np.unique(batches):
            members = np.flatnonzero(batches == batch)
            paths = [self._path(pieces[k].cell) for k in members for _ in ranges[k]]
            starts, stops = np.concatenate([ranges[k] for k in members]).T.tolist()
            replies = iter(self.folder.fs.cat_ranges(paths, starts, stops, on_error="return"))
            for k in members:
                for (start, stop), reply in zip(ranges[k], replies, strict=False):
                    if isinstance(reply, BaseException) and not is_missing(reply):
                        raise store_failure(self.folder, reply) from reply
                    if is_missing(reply) or len(reply) != stop - start:
                        raise self._damaged(pieces[k])
                    raw[start:stop] = np.frombuffer(reply, np.uint8)
                yield pieces[k], view

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        depth, height, width = self.chunks
        first, last = (np.maximum(corners, 0) // (height, width), (corners + out.shape[2:] - 1) // (height, width))
        most = (last - first).max(axis=(0, 1)) + 1
        cells = first[:, :, None] + np.indices(np.maximum(most, 0)).reshape(2, -1).T
        levels, planes = np.divmod(layers, depth)
        wanted = np.unique(_key(levels[:, None], cells[..., 0], cells[..., 1])[(cells <= last[:, :, None]).all(axis=3)])
        wanted = wanted[np.searchsorted(self.written, wanted, "right") > np.searchsorted(self.written, wanted)]
        order = np.argsort(levels, kind="stable")
        ends = np.searchsorted(levels[order], [wanted >> 42, (wanted >> 42) + 1]).T.tolist()
        pieces = [
            _Piece((key >> 42, key >> 21 & 2**21 - 1, key & 2**21 - 1), planes[order[start:stop]], order[start:stop])
            for key, (start, stop) in zip(wanted.tolist(), ends, strict=True)
        ]
        chunks = self._mapped(pieces) if is_local(self.folder) else self._fetched(pieces, corners, out.shape[2:])
        for piece, chunk in chunks:
            _copy_overlaps(chunk, piece.cell[1] * height, piece.cell[2] * width, *piece[1:], corners, out)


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
            with reaching("The cube"):
                values = part.compute(scheduler="synchronous").values
            if self.steps is not None:
                values = np.rint(np.clip(np.nan_to_num(values) * self.steps, 0, np.iinfo(self.dtype).max))
            chunk = np.array(values, self.dtype, order="C")
            chunk.flags.writeable = False  # The kernel is then the one already compiled for mapped files.
            _copy_overlaps(chunk, int(low[0]), int(low[1]), slots - start, slots, corners, out)
