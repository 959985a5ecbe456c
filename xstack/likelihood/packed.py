"""Packed likelihood images: written once by tile, then read along tracks. Refinement goes back to the cube."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.chunks import ChunkFiles, Windows
from xstack.cube.schema import WEIGHT_STEPS
from xstack.devices import Place, in_pieces, on_host, twin
from xstack.likelihood.codes import FULL_ROOT, KNEE, KNEE_BITS, LINEAR_SNR, SNR_STEPS
from xstack.likelihood.tiles import tile_box
from xstack.likelihood.window import NoiseModel, compute_window, read_window
from xstack.paths import Location
from xstack.simd import kernel
from xstack.workspace import Arrays

GROUP = 8  # exposures in a chunk


@dataclass(frozen=True)
class Images:
    """What a search reads."""

    model: NoiseModel
    pixels: Windows  # Its layers are the stack's exposures.
    trust: Windows


@dataclass(frozen=True)
class PackedImages(Images):
    pixels: ChunkFiles
    trust: ChunkFiles

    @classmethod
    def under(cls, folder: Location, model: NoiseModel, tile: tuple[int, int]) -> "PackedImages":
        folder = folder / "{}x{}".format(*tile)
        pixels = ChunkFiles(folder / "pixels", (GROUP, *tile), "uint16", remedy="Run the same command again.")
        return cls(model, pixels, replace(pixels, folder=folder / "trust", chunks=(1, *tile), dtype="float32"))

    def holding(self, results: list[Arrays]) -> "PackedImages":
        """Ready to read, given what every `pack_task` returned."""
        names = [str(name) for result in results for name in result["files"]]
        return replace(self, pixels=self.pixels.holding(names), trust=self.trust.holding(names))


@dataclass(frozen=True)
class Tile:
    cell: tuple[int, int]
    shape: tuple[int, int]


@twin
@kernel
def pack(
    snr: NDArray, root: NDArray, trust: NDArray, halo: int, slots: NDArray, top: int, left: int, out: NDArray
) -> None:
    """Pack each exposure, less its halo, at (top, left) in its slot of `out`, which is on the host."""
    for i in range(len(snr)):
        for y in range(halo, snr.shape[1] - halo):
            values, roots, scales = snr[i, y, halo:], root[i, y, halo:], trust[y, halo:]
            row = out[slots[i], top + y - halo, left:]
            for x in range(len(values) - halo):
                value = np.float32(values[x] * scales[x])
                linear = np.int32(np.rint(max(value, np.float32(-LINEAR_SNR)) * np.float32(SNR_STEPS)))
                above = np.int32(KNEE + ((value.view(np.int32) - KNEE_BITS) >> 21))
                code = np.int32(min(above, np.int32(127)) if value > LINEAR_SNR else linear)
                level = np.float32(roots[x]) * scales[x] * np.float32(FULL_ROOT / WEIGHT_STEPS) + np.float32(0.5)
                row[x] = np.int32(min(level, np.float32(255))) << 8 | code & 255


def pack_task(shared: tuple[PackedImages, str, Buffers], tile: Tile) -> Arrays:
    """Compute one tile's likelihood images and write them."""
    images, device, buffers = shared
    model, halo, whole = images.model, images.model.halo, tile_box(tile.cell, tile.shape)
    groups = np.unique(model.exposures_near(whole) // GROUP)
    pixels = buffers.zeros("packed", (len(groups) * GROUP, *tile.shape), np.uint16)
    trust = np.ones((1, *tile.shape), np.float32)

    def fill(box: Box, place: Place) -> None:
        exposures, top, left = model.exposures_near(box), box.y0 - whole.y0, box.x0 - whole.x0
        if len(exposures) == 0:
            return
        slots = np.searchsorted(groups, exposures // GROUP) * GROUP + exposures % GROUP
        with place(*read_window(model, exposures, box, buffers)) as (image, weight):
            window = compute_window(model, exposures, image, weight)
            pack(window.snr, window.root, window.trust, halo, slots, top, left, pixels)
            inner = on_host(window.trust)[halo:-halo, halo:-halo]
        trust[0, top : top + box.shape[0], left : left + box.shape[1]] = inner

    in_pieces(device, fill, whole)
    blocks = zip(groups.tolist(), pixels.reshape(-1, *images.pixels.chunks), strict=True)
    files = [images.pixels.write((group, *tile.cell), block) for group, block in blocks]
    return {"files": [*files, images.trust.write((0, *tile.cell), trust)]}
