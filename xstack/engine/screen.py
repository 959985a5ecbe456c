"""Run a block of the bank over a tile, and return the few tracks that deserve a closer look."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.chunks import Box, even_size
from xstack.engine.cutouts import Cutouts
from xstack.engine.kernels.cpu import PAD, RUN, Paths, Planes, fill_information, fill_signal, screen_area
from xstack.engine.lattice import Lattice
from xstack.likelihood.packed import FULL_ROOT, SNR_STEPS

MOST_SURVIVORS = 1_000_000
_ROWS, _COLUMNS = 48, 4 * RUN  # starts in one pass, whose segment sums stay in cache
_INFORMATION_TOTAL = 14000  # of the int16 range, leaving room for weights above the typical
_LEAST_COVERAGE = 0.02
_GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Templates:
    """A block of the bank, as the kernels take it."""

    signal: Paths
    information: Paths
    cells: NDArray  # first template of each, then the number of templates
    thresholds: NDArray


def _split_paths(offsets: NDArray, segments: NDArray, share: NDArray, unit: int) -> tuple[NDArray, NDArray]:
    """One cell's offset table as a path within the segments, and each template's shift of each segment."""
    within = np.rint(offsets.mean(axis=0) / unit)
    left = np.add.reduceat((offsets / unit - within) * share[:, None], segments[:-1], axis=1)
    return within, np.rint(left / np.add.reduceat(share, segments[:-1])[:, None])


def prepare_templates(
    offsets: Callable[[slice], NDArray], cells: NDArray, thresholds: NDArray, share: NDArray, lattice: Lattice
) -> Templates:
    """`offsets` gives the table (template, exposure, (x, y)) of a range of templates, in pixels."""
    cells, units = np.append(cells, len(thresholds)), (lattice.unit, 2 * lattice.stride)
    tables = (offsets(slice(*ends)) for ends in pairwise(cells))
    split = [[_split_paths(table, lattice.segments, share, unit) for unit in units] for table in tables]
    signal, information = (
        Paths(
            np.array([cell[kind][0] for cell in split], np.int32),
            np.concatenate([cell[kind][1] for cell in split]).astype(np.int32),
        )
        for kind in range(2)
    )
    return Templates(signal, information, cells, thresholds)


def _empty_planes(cutouts: Cutouts, stride: int, phases: int, dtype: type, buffers: Buffers) -> tuple[NDArray, NDArray]:
    layout = cutouts.layout // stride
    sizes = phases**2 * layout[:, 2] * (layout[:, 4] + PAD)
    layout[:, 0] = PAD + np.cumsum(sizes) - sizes
    return buffers.zeros(dtype.__name__, (PAD + sizes.sum(),), dtype), layout


def _workspace(paths: Paths, cells: NDArray, planes: Planes, rows: int, columns: int) -> tuple[NDArray, int]:
    """Room for one cell's segment sums, aligned to cache lines, and its row pitch."""
    spans = np.maximum.reduceat(paths.between, cells[:-1]) - np.minimum.reduceat(paths.between, cells[:-1])
    extra_x, extra_y = (spans.max(axis=0) // planes.phases + 1).T
    pitch = (-(-(columns + int(extra_x.max())) // PAD) | 1) * PAD  # An odd multiple spreads over cache sets.
    sums = np.empty(planes.phases**2 * int((rows + extra_y).sum()) * pitch + 64, planes.values.dtype)
    return sums[-sums.ctypes.data % 64 // sums.itemsize :], pitch


def screen(
    cutouts: Cutouts, response: NDArray, templates: Templates, lattice: Lattice, tile: Box, buffers: Buffers
) -> tuple[NDArray, bool]:
    """Return survivors as rows of (x, y, template), and whether they are all there are.

    `response` is each exposure's S/N for unit flux at full weight. The tile's corner is on an even start.
    """
    stride, present = lattice.stride, np.flatnonzero(cutouts.layout[:, 2] * cutouts.layout[:, 4])
    if len(present) == 0:
        return np.empty((0, 3), np.int32), True
    total = float((response[present] ** 2).sum())
    # A whole track's noise spans about 20 steps of its 8 bits, and one exposure's 10 to 25 of its own.
    sum_scale, most = (
        127 / (lattice.threshold + 1.8) / np.sqrt(total),
        127 / (1.3 * lattice.clip * response[present].max()),
    )
    bits = int(np.clip(np.log2(most / sum_scale), 0, 7))
    a_scale, b_scale = min(sum_scale * 2**bits, most), _INFORMATION_TOTAL / total
    signal = Planes(*_empty_planes(cutouts, stride, lattice.phases, np.int8, buffers), lattice.phases, bits)
    information = Planes(*_empty_planes(cutouts, 2 * stride, 1, np.int16, buffers), 1, 0)
    for i in present.tolist():
        packed, limit, root = cutouts.exposure(i), int(lattice.clip * SNR_STEPS), response[i] / FULL_ROOT
        scale = a_scale * root / SNR_STEPS
        fill_signal(packed, lattice.unit, lattice.phases, limit, scale, signal.values, signal.layout[i, 0])
        scale, dither = b_scale * root**2, (0.5 + i * _GOLDEN) % 1
        fill_information(packed, 2 * stride, scale, dither, information.values, information.layout[i, 0])
    factors = (templates.thresholds * a_scale / 2**bits / np.sqrt(b_scale)).astype(np.float32)
    floor = int(_INFORMATION_TOTAL * min(0.5, max(_LEAST_COVERAGE, 2 / len(present))))
    y0, y1, x0, x1 = (-(-edge // stride) for edge in tile)
    rows, columns = (
        2 * even_size(-(-(y1 - y0) // 2), _ROWS // 2),
        RUN * even_size(-(-(x1 - x0) // RUN), _COLUMNS // RUN),
    )
    work = (
        *_workspace(templates.signal, templates.cells, signal, rows, columns),
        *_workspace(templates.information, templates.cells, information, rows // 2, columns // 2),
    )
    shared = (signal, information, templates.signal, templates.information, lattice.segments, templates.cells)
    buffer = np.empty((MOST_SURVIVORS, 4), np.int32)
    found, complete = buffer[:0].copy(), True
    for y, x in product(range(y0, y1, rows), range(x0, x1, columns)):
        area = (y, min(rows, y1 - y), x, min(columns, x1 - x))
        count = screen_area(*shared, factors, floor, area, work, buffer)
        found = np.concatenate([found, buffer[:count]])
        if len(found) >= MOST_SURVIVORS:
            found, complete = found[np.argsort(-found[:, 3], kind="stable")[: MOST_SURVIVORS // 2]], False
    return found[:, :3] * np.array([stride, stride, 1], np.int32), complete
