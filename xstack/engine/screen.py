"""Run a block of the bank over a tile, and return the few tracks that deserve a closer look."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.engine.kernels.layout import MOST_SURVIVORS, Paths, Scales, Test
from xstack.likelihood.codes import FULL_ROOT, SNR_STEPS

if TYPE_CHECKING:  # On a GPU, the screen needs only NumPy and CuPy.
    from xstack.engine.cutouts import Cutouts
    from xstack.engine.lattice import Lattice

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


def prepare_templates(
    states: NDArray, basis: NDArray, cells: NDArray, thresholds: NDArray, share: NDArray, lattice: Lattice
) -> Templates:
    """Template m is at `basis[i] @ states[m]` in exposure i, in pixels. That table is never made whole.

    Each cell takes its mean path within the segments, and each template shifts each segment by its mean miss.
    """
    cells, starts = np.append(cells, len(states)), lattice.segments[:-1]
    counts, weights = np.diff(cells), share / np.repeat(np.add.reduceat(share, starts), np.diff(lattice.segments))
    middles = np.tensordot(np.add.reduceat(states, cells[:-1]) / counts[:, None], basis, (1, 2))
    means = np.tensordot(states, np.add.reduceat(basis * weights[:, None, None], starts), (1, 2))

    def paths(unit: int) -> Paths:
        within = np.rint(middles / unit)
        shared = np.repeat(np.add.reduceat(within * weights[:, None], starts, axis=1), counts, axis=0)
        return Paths(within.astype(np.int32), np.rint(means / unit - shared).astype(np.int32))

    return Templates(paths(lattice.unit), paths(2 * lattice.stride), cells, thresholds)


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
    root, limit, dither = (
        response / FULL_ROOT,
        int(lattice.clip * SNR_STEPS),
        (0.5 + np.arange(len(response)) * _GOLDEN) % 1,
    )
    scales = Scales(lattice.unit, lattice.phases, bits, limit, a_scale * root / SNR_STEPS, b_scale * root**2, dither)
    factors = (templates.thresholds * a_scale / 2**bits / np.sqrt(b_scale)).astype(np.float32)
    floor = int(_INFORMATION_TOTAL * min(0.5, max(_LEAST_COVERAGE, 2 / len(present))))
    test = Test(templates.signal, templates.information, lattice.segments, templates.cells, factors, floor)
    kernels = import_module("xstack.engine.kernels." + ("cpu" if isinstance(cutouts.values, np.ndarray) else "cuda"))
    planes = kernels.fill_planes(*cutouts, scales, buffers)
    found, complete = np.empty((0, 4), np.int32), True
    for more in kernels.survivors(*planes, test, Box(*(-(-edge // stride) for edge in tile))):
        found = np.concatenate([found, more])
        if len(found) >= MOST_SURVIVORS:
            found, complete = found[np.argsort(-found[:, 3], kind="stable")[: MOST_SURVIVORS // 2]], False
    return found[:, :3] * np.array([stride, stride, 1], np.int32), complete
