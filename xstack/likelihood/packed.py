"""Likelihood images in two bytes a pixel: written once by tile, then read along tracks.

The low byte is the S/N, signed: linear out to 6 sigma, then four steps to a doubling. The high byte is
sqrt(phi), `FULL_ROOT` at full weight. A pixel with no data is 0. Refinement goes back to the cube's pixels.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.chunks import ChunkFiles
from xstack.cube.schema import WEIGHT_STEPS
from xstack.likelihood.tiles import tile_box
from xstack.likelihood.window import NoiseModel, likelihood_window
from xstack.simd import kernel
from xstack.tasks import Arrays

SNR_STEPS, LINEAR_SNR, FULL_ROOT = 16, 6, 128
GROUP = 8  # exposures in a chunk
_KNEE, _KNEE_BITS = SNR_STEPS * LINEAR_SNR, np.float32(LINEAR_SNR).view(np.int32)

_codes = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.int32)
_above = (_KNEE_BITS + ((_codes - _KNEE) << 21) + (1 << 20)).view(np.float32)
SNR_OF_CODE = np.where(_codes > _KNEE, _above, _codes / SNR_STEPS)


@dataclass(frozen=True)
class PackedImages:
    model: NoiseModel
    pixels: ChunkFiles  # Its layers are the stack's exposures.
    trust: ChunkFiles

    @classmethod
    def under(cls, folder: Path, model: NoiseModel, tile: tuple[int, int]) -> "PackedImages":
        folder = folder / "likelihood-{}x{}".format(*tile)
        pixels = ChunkFiles(folder / "pixels", (GROUP, *tile), "uint16")
        return cls(model, pixels, ChunkFiles(folder / "trust", (1, *tile), "float32"))


@dataclass(frozen=True)
class Tile:
    cell: tuple[int, int]
    shape: tuple[int, int]


@kernel
def pack(snr: NDArray, root: NDArray, trust: NDArray, halo: int, out: NDArray) -> None:
    """Pack one exposure, less its halo."""
    for y in range(out.shape[0]):
        values, roots, scales, row = (snr[y + halo, halo:], root[y + halo, halo:], trust[y + halo, halo:], out[y])
        for x in range(len(row)):
            value = np.float32(values[x] * scales[x])
            linear = np.int32(np.rint(max(value, np.float32(-LINEAR_SNR)) * np.float32(SNR_STEPS)))
            above = np.int32(_KNEE + ((value.view(np.int32) - _KNEE_BITS) >> 21))
            code = np.int32(min(above, np.int32(127)) if value > LINEAR_SNR else linear)
            level = np.float32(roots[x]) * scales[x] * np.float32(FULL_ROOT / WEIGHT_STEPS) + np.float32(0.5)
            row[x] = np.int32(min(level, np.float32(255))) << 8 | code & 255


def pack_task(shared: tuple[PackedImages, Buffers], tile: Tile) -> Arrays:
    """Compute one tile's likelihood images and write them."""
    images, buffers = shared
    window, halo = (likelihood_window(images.model, tile_box(tile.cell, tile.shape), buffers), images.model.halo)
    if window is None:
        return {}
    block = np.empty(images.pixels.chunks, np.uint16)
    for group in np.unique(window.exposures // GROUP):
        members = np.flatnonzero(window.exposures // GROUP == group)
        if len(members) < GROUP:
            block.fill(0)
        for k in members:
            pack(window.snr[k], window.root[k], window.trust, halo, block[window.exposures[k] % GROUP])
        images.pixels.write((group, *tile.cell), block)
    images.trust.write((0, *tile.cell), window.trust[None, halo:-halo, halo:-halo])
    return {}
