"""The screen on a GPU. It adds the same integers as `cpu.py`, so the same tracks survive."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack import gpu
from xstack.cube.boxes import Box
from xstack.devices import on_host
from xstack.engine.kernels.layout import MOST_SURVIVORS, PAD, RUN, Paths, Planes, Scales, Test, cell_spans, empty_planes

_ROWS = 8  # summed by one thread, which works out each exposure's place once for all of them
KERNELS = gpu.Kernels(__file__, "screen.cu", PAD=PAD, RUN=RUN, ROWS=_ROWS)
_BATCH_BYTES = 2**25  # of segment sums, so that they stay in the L2 cache


def fill_planes(values: NDArray, layout: NDArray, scales: Scales, _buffers: Any) -> tuple[Planes, Planes]:
    signal, information = empty_planes(layout, scales, gpu.zeros)
    stride, most = scales.unit * scales.phases, layout[:, [2, 4]].max(axis=0)
    own = (signal.layout, scales.unit, scales.phases, scales.limit, scales.signal, signal.values)
    KERNELS.launch("fill_signal", (len(layout), *most // scales.unit), values, layout, *own)
    own = (information.layout, 2 * stride, scales.information, scales.dither, information.values)  # type: ignore[assignment]
    KERNELS.launch("fill_information", (len(layout), *most // (2 * stride)), values, layout, *own)
    return signal, information


class _Sums(NamedTuple):
    """Segment sums are an array (cell, segment, phase, row, column), of which a few cells exist at a time."""

    shape: tuple[int, int, int, int]  # of one cell's
    where: NDArray  # (template, segment): the index in all cells' sums of the template's first start
    planes: Planes
    tables: tuple[NDArray, ...]  # by cell: each exposure's place, each segment's corner, and the phases in use


def _lay_out(planes: Planes, paths: Paths, cells: NDArray, corner: NDArray, size: NDArray) -> _Sums:
    """`corner` and `size` are the (x, y) of the starts."""
    phases, (templates, segments, _) = planes.phases, paths.between.shape
    low, high = (shift // phases for shift in cell_spans(paths, cells))
    columns, rows = (size + (high - low).max(axis=(0, 1))).tolist()
    cell = np.searchsorted(cells, np.arange(templates), "right") - 1
    shift, phase = np.divmod(paths.between, phases)
    plane = (cell[:, None] * segments + np.arange(segments)) * phases**2 + phase[..., 1] * phases + phase[..., 0]
    used = np.zeros((len(low), segments * phases**2), np.uint8)
    used.ravel()[plane] = 1
    x, y = np.moveaxis(shift - low[cell], 2, 0)
    return _Sums(
        (segments, phases**2, rows, columns),
        gpu.upload((plane * rows + y) * columns + x, np.int64),
        planes._replace(layout=gpu.upload(planes.layout, np.int64)),
        (gpu.upload(paths.within, np.int32), gpu.upload(low + corner, np.int32), gpu.upload(used)),
    )


def _sum_cells(kernel: str, sums: _Sums, segments: NDArray, first: int, last: int) -> tuple[NDArray, NDArray, int, int]:
    """Returns the sums, `where`, the index of their first value, and their pitch."""
    planes, (count, phases, rows, columns) = sums.planes, sums.shape
    out = gpu.empty((last - first, *sums.shape), planes.values.dtype)
    threads, tables = (
        ((last - first) * count * phases, -(-rows // _ROWS), columns),
        (t[first:last] for t in sums.tables),
    )
    KERNELS.launch(kernel, threads, *planes, len(planes.layout), segments, count, *tables, rows, out)
    return out, sums.where, first * count * phases * rows * columns, columns


def survivors(signal: Planes, information: Planes, test: Test, starts: Box) -> Iterator[NDArray]:
    """Rows of (x, y, template, 1024 times A over its limit). `starts` begins on an even row and column."""
    (rows, columns), corner = starts.shape, np.array([starts.x0, starts.y0])
    pairs = -(-np.array([columns, rows]) // 2)
    a = _lay_out(signal, test.signal, test.cells, corner, 2 * pairs + [1, 0])  # A peak looks one start further.
    b = _lay_out(information, test.information, test.cells, corner // 2, pairs)
    segments, factors = gpu.upload(test.segments, np.int32), gpu.upload(test.factors, np.float32)
    batch, cells = max(1, _BATCH_BYTES // int(np.prod(a.shape) + 2 * np.prod(b.shape))), len(test.cells) - 1
    room = MOST_SURVIVORS
    while True:
        found, count = gpu.empty((room, 4), np.int32), gpu.zeros(1, np.int64)
        for first in range(0, cells, batch):
            last = min(first + batch, cells)
            sums = (
                *_sum_cells("sum_signal", a, segments, first, last),
                *_sum_cells("sum_information", b, segments, first, last),
            )
            threads, area = (
                (test.cells[last] - test.cells[first], pairs[1], pairs[0]),
                (starts.y0, rows, starts.x0, columns),
            )
            KERNELS.launch(
                "test_tracks",
                threads,
                *sums,
                a.shape[0],
                test.cells[first],
                factors,
                test.floor,
                *area,
                found,
                room,
                count,
            )
        if (total := int(on_host(count)[0])) <= room:
            break
        if (room := total) > 32 * MOST_SURVIVORS:
            raise MemoryError("too many survivors for one tile")
    rows_found = on_host(found[:total])
    yield rows_found[np.lexsort(rows_found.T[:3])]  # Threads finish in any order.
