"""A view of a stack with fakes in it. They are drawn into each window as it is read, and nothing is stored."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube.chunks import Windows
from xstack.cube.resample import TAPS, interpolate, split_position
from xstack.cube.stack import Stack
from xstack.simd import kernel

_NORMALS = 2**18
_BORDER = 4  # of zeros around a PSF, for the interpolation to read


class _Scene(NamedTuple):
    """What the kernels know. Fakes are in order of the top of the box around their tracks."""

    fakes: NDArray
    boxes: NDArray  # (fake, (y0, y1, x0, x1))
    tallest: float
    step: float  # px along a trail
    hours: NDArray
    exposure_h: NDArray
    flux_scale: NDArray
    variance_per_count: NDArray
    psf: NDArray


@cache
def _normals() -> NDArray:
    """A fake's noise in an exposure is one stretch of these, so every window that shows it agrees."""
    return np.random.default_rng(0).standard_normal(_NORMALS, np.float32)


@kernel
def _stretch(key: int, exposure: int) -> int:
    """The finaliser of SplitMix64."""
    mixed = np.uint64(key) + np.uint64(exposure) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return int((mixed ^ mixed >> np.uint64(31)) % np.uint64(_NORMALS))


@kernel
def _draw(scene: _Scene, k: int, i: int, corner: tuple, work: tuple, out: NDArray) -> None:
    """Add fake k to a window of exposure i, whose first pixel is at `corner` (y, x)."""
    fake, radius, (padded, stamp, taps, normals) = scene.fakes[k], scene.psf.shape[1] // 2, work
    vx, vy, side = fake.state[2], fake.state[3], len(stamp)
    x, y, half = fake.state[0] + vx * scene.hours[i], fake.state[1] + vy * scene.hours[i], scene.exposure_h[i] / 2
    left, top = int(np.floor(x - abs(vx) * half)) - radius, int(np.floor(y - abs(vy) * half)) - radius
    width, height = (
        int(np.floor(x + abs(vx) * half)) - radius + side - left,
        int(np.floor(y + abs(vy) * half)) - radius + side - top,
    )
    x0, x1 = max(left, corner[1]), min(left + width, corner[1] + out.shape[1])
    y0, y1 = max(top, corner[0]), min(top + height, corner[0] + out.shape[0])
    if x0 >= x1 or y0 >= y1:
        return
    for row in range(2 * radius + 1):
        for column in range(2 * radius + 1):
            padded[_BORDER + row, _BORDER + column] = scene.psf[i, row, column]
    light, parts = np.zeros((y1 - y0, x1 - x0), np.float32), int(2 * half * np.hypot(vx, vy) / scene.step) + 1
    for part in range(parts):
        hour = ((part + 0.5) / parts - 0.5) * 2 * half
        mag = fake.amplitude / 2 * np.sin(2 * np.pi * ((scene.hours[i] + hour) / fake.period + fake.phase))
        flux = np.float32(fake.flux * scene.flux_scale[i] * 10 ** (-0.4 * mag) / parts)
        u, v = x + vx * hour - radius, y + vy * hour - radius
        first_x, first_y = int(np.floor(u)), int(np.floor(v))
        if first_x < x1 and first_x + side > x0 and first_y < y1 and first_y + side > y0:
            (column, x_phase), (row, y_phase) = (
                split_position(_BORDER + first_x - u),
                split_position(_BORDER + first_y - v),
            )
            interpolate(padded, row, column, taps[y_phase], taps[x_phase], stamp)
            for row in range(max(first_y, y0), min(first_y + side, y1)):
                for column in range(max(first_x, x0), min(first_x + side, x1)):
                    light[np.uintp(row - y0), np.uintp(column - x0)] += (
                        flux * stamp[np.uintp(row - first_y), np.uintp(column - first_x)]
                    )
    start, variance = _stretch(fake.key, i) - top * width - left, np.float32(scene.variance_per_count[i])
    for row in range(y0, y1):
        for column in range(x0, x1):
            value = light[np.uintp(row - y0), np.uintp(column - x0)]
            noise = (
                np.sqrt(max(value, np.float32(0)) * variance) * normals[(start + row * width + column) & (_NORMALS - 1)]
            )
            out[np.uintp(row - corner[0]), np.uintp(column - corner[1])] += value + noise


@kernel
def _draw_all(
    scene: _Scene, exposures: NDArray, corners: NDArray, taps: NDArray, normals: NDArray, out: NDArray
) -> None:
    side = scene.psf.shape[1] + 1
    stamp = np.empty((side, (side + 7) // 8 * 8), np.float32)
    padded = np.zeros((side + 2 * _BORDER, stamp.shape[1] + _BORDER + 8), np.float32)
    for window in range(len(out)):
        y0, y1 = corners[window, :, 0].min(), corners[window, :, 0].max() + out.shape[2]
        x0, x1 = corners[window, :, 1].min(), corners[window, :, 1].max() + out.shape[3]
        for k in range(np.searchsorted(scene.boxes[:, 0], y0 - scene.tallest), np.searchsorted(scene.boxes[:, 0], y1)):
            if scene.boxes[k, 1] > y0 and scene.boxes[k, 2] < x1 and scene.boxes[k, 3] > x0:
                for slot in range(len(exposures)):
                    corner = corners[window, slot, 0], corners[window, slot, 1]
                    _draw(scene, k, exposures[slot], corner, (padded, stamp, taps, normals), out[window, slot])


@dataclass(frozen=True)
class _WithFakes(Windows):
    pixels: Windows
    dtype: str
    exposure_of_layer: NDArray
    scene: _Scene

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        self.pixels.read_into(out, layers, corners)
        if len(layers):
            _draw_all(self.scene, self.exposure_of_layer[layers], corners, TAPS, _normals(), out)


def with_fakes(stack: Stack, fakes: NDArray, variance_per_count: NDArray) -> Stack:
    """The stack with `fakes` (of `proposal.FAKE`), each drawn with each exposure's PSF, flux scale and photon noise."""
    hours = np.array([(stack.hours - stack.exposure_h).min(), (stack.hours + stack.exposure_h).max()])
    ends = np.sort(fakes["state"][:, 1::-1, None] + fakes["state"][:, :1:-1, None] * hours, axis=2)
    boxes = (ends + np.array([-1, 1]) * (stack.psf.shape[1] // 2 + 2)).reshape(-1, 4)
    order = np.argsort(boxes[:, 0], kind="stable")
    exposures = (
        np.array(a, order="C") for a in (stack.hours, stack.exposure_h, stack.flux_scale, variance_per_count, stack.psf)
    )
    tallest = float((boxes[:, 1] - boxes[:, 0]).max(initial=0))
    scene = _Scene(fakes[order], boxes[order], tallest, 0.1 * stack.fwhm, *exposures)
    return replace(stack, image=_WithFakes(stack.image, stack.image.dtype, stack.exposure_of_layer, scene))
