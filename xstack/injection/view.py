"""A view of a stack with fakes in it. They are drawn into each window as it is read, and nothing is stored."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from xstack.cube.chunks import Windows
from xstack.cube.resample import TAPS, interpolate, split_position
from xstack.cube.stack import Stack
from xstack.motion.space import Space
from xstack.simd import kernel

_NORMALS = 2**18
_BORDER = 4  # of zeros around a PSF, for the interpolation to read


class _Scene(NamedTuple):
    """What the kernels know. Fakes are in order of the top of the box around their tracks."""

    fakes: NDArray  # without their states, so that one compiled kernel serves states of any size
    states: NDArray
    brightness: NDArray  # (fake, exposure), or one column if it is steady
    boxes: NDArray  # (fake, (y0, y1, x0, x1))
    tallest: float
    step: float  # px along a trail
    hours: NDArray
    exposure_h: NDArray
    flux_scale: NDArray
    variance_per_count: NDArray
    psf: NDArray
    bends: NDArray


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
def _motion(scene: _Scene, state: NDArray, i: int) -> tuple[float, float, float, float]:
    """A track's (x, y, vx, vy) in exposure i."""
    x, y, vx, vy = state[0] + state[2] * scene.hours[i], state[1] + state[3] * scene.hours[i], state[2], state[3]
    for k in range(len(state) - 4):
        x, y = x + state[4 + k] * scene.bends[i, 0, 0, k], y + state[4 + k] * scene.bends[i, 0, 1, k]
        vx, vy = vx + state[4 + k] * scene.bends[i, 1, 0, k], vy + state[4 + k] * scene.bends[i, 1, 1, k]
    return x, y, vx, vy


@kernel
def _draw(scene: _Scene, k: int, i: int, corner: tuple, work: tuple, out: NDArray) -> None:
    """Add fake k to a window of exposure i, whose first pixel is at `corner` (y, x)."""
    fake, radius, (padded, stamp, taps, normals) = scene.fakes[k], scene.psf.shape[1] // 2, work
    (x, y, vx, vy), side, half = _motion(scene, scene.states[k], i), len(stamp), scene.exposure_h[i] / 2
    counts = fake.flux * scene.flux_scale[i] * scene.brightness[k, i % scene.brightness.shape[1]]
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
        flux = np.float32(counts * 10 ** (-0.4 * mag) / parts)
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


def sway(states: NDArray, stack: Stack) -> NDArray:
    """px: no less than the most by which each track, with its trail, leaves its line."""
    sizes = np.linalg.norm(stack.bends, axis=2)
    return np.abs(states[:, 4:]) @ (sizes[:, 0] + sizes[:, 1] * stack.exposure_h[:, None] / 2).max(axis=0)


def with_fakes(stack: Stack, fakes: NDArray, variance_per_count: NDArray, space: Space | None = None) -> Stack:
    """The stack with `fakes` (of `fake_dtype`), each drawn with each exposure's PSF, flux scale and photon noise.

    Their brightness changes as that of a track in `space` does.
    """
    hours = np.array([(stack.hours - stack.exposure_h).min(), (stack.hours + stack.exposure_h).max()])
    ends = np.sort(fakes["state"][:, 1::-1, None] + fakes["state"][:, 3:1:-1, None] * hours, axis=2)
    margin = stack.psf.shape[1] // 2 + 2 + sway(fakes["state"], stack)
    boxes = (ends + np.array([-1, 1]) * margin[:, None, None]).reshape(-1, 4)
    order = np.argsort(boxes[:, 0], kind="stable")
    states, light = fakes["state"][order], repack_fields(fakes[order][["flux", "amplitude", "period", "phase", "key"]])
    brightness = np.array(
        [np.ravel(space.brightness(state) if space else 1.0) for state in states], np.float32, ndmin=2
    )
    each = stack.hours, stack.exposure_h, stack.flux_scale, variance_per_count, stack.psf, stack.bends
    tallest, exposures = float((boxes[:, 1] - boxes[:, 0]).max(initial=0)), (np.array(a, order="C") for a in each)
    scene = _Scene(light, states, brightness, boxes[order], tallest, 0.1 * stack.fwhm, *exposures)
    return replace(stack, image=_WithFakes(stack.image, stack.image.dtype, stack.exposure_of_layer, scene))
