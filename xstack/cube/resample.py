"""Lanczos interpolation: exposures onto the canvas, and stamps by a fraction of a pixel.

OpenCV's Lanczos warp is several times slower than this one, and its cubic moves stars by up to 0.05 px.
"""

import numpy as np
from numpy.typing import NDArray

from xstack.cube.astrometry import PixelMap
from xstack.cube.boxes import Box
from xstack.simd import kernel, load, splat, store, total

PHASES = 512
_RUN = 16
_NODE_STEP = 2 * _RUN  # The map is evaluated this many pixels apart, and is linear in between.
_RAMP = np.linspace(0, 1, _RUN, dtype=np.float32)
_MOST_DRIFT = PHASES // 16  # along a run whose taps are interpolated, which is then good to 0.1%
_ONE = 1 << 32  # Positions are fixed-point, so that pixel and phase are a shift and a mask.


def _lanczos(phase: NDArray) -> NDArray:
    """Six taps for pixels -2 to 3, padded to eight, corrected to keep flux and centroid exactly."""
    distance = np.arange(-2, 4) - phase[:, None]
    taps = np.sinc(distance) * np.sinc(distance / 3)
    moments = np.stack([np.ones_like(distance), distance], axis=1)
    error = np.array([1.0, 0.0]) - np.einsum("pmk,pk->pm", moments, taps)
    taps += np.einsum("pkm,pm->pk", np.linalg.pinv(moments), error)
    return np.pad(taps, ((0, 0), (0, 2)))


_phases = np.arange(PHASES + 1) / PHASES
TAPS = _lanczos(_phases).astype(np.float32)
SLOPES = ((_lanczos(_phases + 1e-4) - _lanczos(_phases - 1e-4)) / 2e-4).astype(np.float32)


@kernel
def fill_holes(image: NDArray, weight: NDArray) -> None:
    """Give masked pixels the mean of their good neighbours, so that holes in stars do not ring."""
    height, width = image.shape
    for y in range(height):
        row, holes = weight[y], 0
        for x in range(width):
            holes += row[x] == 0
        for x in range(width if holes else 0):
            if row[x] == 0:
                light, count = 0.0, 0
                for j, i in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                    if 0 <= j < height and 0 <= i < width and weight[j, i] > 0:
                        light += image[j, i]
                        count += 1
                image[y, x] = light / max(count, 1)


@kernel
def _near_edge(image: NDArray, x: int, y: int, x_taps: NDArray, y_taps: NDArray) -> float:
    value = 0.0
    for j in range(6):
        row = min(max(y + j - 2, 0), image.shape[0] - 1)
        for i in range(6):
            value += y_taps[j] * x_taps[i] * image[row, min(max(x + i - 2, 0), image.shape[1] - 1)]
    return value


@kernel
def _pixel_and_phase(position: int) -> tuple[int, int]:
    return position >> 32, (position & (_ONE - 1)) * PHASES >> 32


@kernel
def _warp_row(
    image: NDArray, weight: NDArray, runs: NDArray, gain: float, taps: NDArray, out: NDArray, steps: NDArray
) -> None:
    """Resample a row, given the fixed-point source position (x, y) at the start of each run and the next."""
    height, width = image.shape
    ramp = load(_RAMP, 0, _RUN)
    for run in range((len(out) + _RUN - 1) // _RUN):
        start, u, v = run * _RUN, runs[run, 0], runs[run, 1]
        du, dv = (runs[run + 1, 0] - u) // _RUN, (runs[run + 1, 1] - v) // _RUN
        (column, x_first), (row, y_first) = _pixel_and_phase(u), _pixel_and_phase(v)
        end_column, x_last = _pixel_and_phase(u + (_RUN - 1) * du)
        end_row, y_last = _pixel_and_phase(v + (_RUN - 1) * dv)
        inner = min(column, end_column, row, end_row) >= 2
        inner &= max(column, end_column) < width - 5 and max(row, end_row) < height - 3
        level = end_row == row and end_column == column + _RUN - 1 and start + _RUN <= len(out)
        if inner and level and max(abs(x_last - x_first), abs(y_last - y_first)) <= _MOST_DRIFT:
            # The run is almost a pure shift, so the taps change linearly along it and it goes as one vector.
            sums = splat(np.float32(0), _RUN)
            for k in range(6):
                down = splat(np.float32(0), _RUN)
                for j in range(6):
                    tap = splat(taps[np.uintp(y_first), j], _RUN)
                    tap += ramp * splat(taps[np.uintp(y_last), j] - taps[np.uintp(y_first), j], _RUN)
                    down += tap * load(image, (row + j - 2) * width + column + k - 2, _RUN)
                tap = splat(taps[np.uintp(x_first), k], _RUN)
                tap += ramp * splat(taps[np.uintp(x_last), k] - taps[np.uintp(x_first), k], _RUN)
                sums += tap * down
            store(out, start, sums)
            nearest = (row + (y_first + y_last >= PHASES)) * width + column + (x_first + x_last >= PHASES)
            store(steps, start, load(weight, nearest, _RUN))
            continue
        for x in range(start, min(start + _RUN, len(out))):
            (column, x_phase), (row, y_phase) = _pixel_and_phase(u), _pixel_and_phase(v)
            near_x, near_y = column + (2 * x_phase >= PHASES), row + (2 * y_phase >= PHASES)
            u, v = u + du, v + dv
            if inner:
                part = splat(np.float32(0), 8)
                for j in range(6):
                    part += load(image, (row + j - 2) * width + column - 2, 8) * splat(taps[np.uintp(y_phase), j], 8)
                out[np.uintp(x)] = total(part * load(taps, 8 * x_phase, 8))
            elif 0 <= near_x < width and 0 <= near_y < height:
                out[x] = _near_edge(image, column, row, taps[x_phase], taps[y_phase])
            else:
                steps[x] = 0
                continue
            steps[np.uintp(x)] = weight[np.uintp(near_y), np.uintp(near_x)]
    for x in range(len(out)):
        out[x] = out[x] * np.float32(gain) if steps[x] else np.float32(np.nan)


@kernel
def _warp(
    image: NDArray, weight: NDArray, nodes: NDArray, gain: float, taps: NDArray, out: NDArray, steps: NDArray
) -> None:
    runs = np.empty((2 * nodes.shape[1] - 1, 2), np.int64)
    for y in range(len(out)):
        j, part = y // _NODE_STEP, y % _NODE_STEP / _NODE_STEP
        for i in range(nodes.shape[1]):
            for axis in range(2):
                position = nodes[j, i, axis] + part * (nodes[j + 1, i, axis] - nodes[j, i, axis])
                runs[2 * i, axis] = (position + 0.5 / PHASES) * _ONE
                if i:
                    runs[2 * i - 1, axis] = (runs[2 * i - 2, axis] + runs[2 * i, axis]) // 2
        _warp_row(image, weight, runs, gain, taps, out[y], steps[y])


def warp(image: NDArray, weight: NDArray, to_detector: PixelMap, box: Box) -> tuple[NDArray, NDArray]:
    """Resample one box of the reference grid, keeping flux. Each pixel takes its nearest source's weight."""
    y, x = (start + _NODE_STEP * np.arange(n // _NODE_STEP + 2) for start, n in zip(box[::2], box.shape, strict=True))
    points = np.stack(np.meshgrid(x, y), axis=-1)
    # A polynomial runs wild far from where it was fitted, so far nodes are held just off the detector.
    reach = to_detector.box.grown(2 * _NODE_STEP)
    held = np.clip(points.reshape(-1, 2), (reach.x0, reach.y0), (reach.x1, reach.y1))
    nodes = to_detector(held).reshape(points.shape)
    out, out_weight = np.empty(box.shape, np.float32), np.empty(box.shape, np.uint16)
    _warp(image, weight, nodes, abs(np.linalg.det(to_detector.linear_part())), TAPS, out, out_weight)
    return out, out_weight


@kernel
def split_position(position: float) -> tuple[int, int]:
    """A position as the pixel at or below it, and a row of `TAPS`."""
    pixel = int(np.floor(position))
    return pixel, int((position - pixel) * PHASES + 0.5)


@kernel
def interpolate(source: NDArray, row: int, column: int, y_taps: NDArray, x_taps: NDArray, out: NDArray) -> None:
    """Fill `out` from `source`, taking `out[0, 0]` between pixel (row, column) and the next.

    `out` is a multiple of 8 wide, and `source` reaches 2 pixels before and 6 after the part that is read.
    """
    pitch = source.shape[1]
    assert 2 <= row <= source.shape[0] - out.shape[0] - 3 and 2 <= column <= pitch - out.shape[1] - 6
    lines = np.empty((out.shape[0] + 5, out.shape[1]), np.float32)
    for y in range(len(lines)):
        for x in range(0, out.shape[1], 8):
            sums = splat(np.float32(0), 8)
            for k in range(6):
                sums += load(source, (row + y - 2) * pitch + column + x + k - 2, 8) * splat(x_taps[k], 8)
            store(lines, y * out.shape[1] + x, sums)
    for index in range(0, out.size, 8):
        sums = splat(np.float32(0), 8)
        for k in range(6):
            sums += load(lines, index + k * out.shape[1], 8) * splat(y_taps[k], 8)
        store(out, index, sums)


@kernel
def centred_stamps(image: NDArray, xy: NDArray, radius: int, taps: NDArray) -> NDArray:
    """Square stamps centred on each (x, y). NaN for those too near the edge."""
    side = 2 * radius + 1
    stamps = np.full((len(xy), side, side), np.nan, np.float32)
    wide = np.empty((side, (side + 7) // 8 * 8), np.float32)
    for k in range(len(xy)):
        column, x_phase = split_position(xy[k, 0] - radius)
        row, y_phase = split_position(xy[k, 1] - radius)
        if 2 <= row <= image.shape[0] - side - 3 and 2 <= column <= image.shape[1] - wide.shape[1] - 6:
            interpolate(image, row, column, taps[y_phase], taps[x_phase], wide)
            for y in range(side):
                for x in range(side):
                    stamps[k, y, x] = wide[y, x]
    return stamps
