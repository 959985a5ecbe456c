"""The screen on a CPU: integer planes, summed along tracks in vector registers.

Exposures are first summed within each segment of the night, once for a whole cell of templates. Each
template then adds one shifted row from each segment. The signal A is summed at every start, in
saturating 8-bit lanes. The information B varies slowly, so it is summed at every second start, by the same code.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box, even_size
from xstack.engine.kernels.layout import MOST_SURVIVORS, PAD, RUN, Paths, Planes, Scales, Test, cell_spans, empty_planes
from xstack.simd import any_greater, convert, kernel, load, maximum, narrow, repeat_twice, splat, sqrt, store

_HALF_RUN = RUN // 2
_ROWS, _COLUMNS = 48, 4 * RUN  # starts in one pass, whose segment sums stay in cache


@kernel
def _fill_signal(packed: NDArray, unit: int, phases: int, limit: int, scale: float, out: NDArray, start: int) -> None:
    """Write one exposure's clipped, weighted S/N. Both sides of `packed` are multiples of the stride."""
    rows, columns = packed.shape[0] // (unit * phases), packed.shape[1] // (unit * phases)
    line, pitch = np.empty(packed.shape[1], np.int8), columns + PAD
    top, factor = np.float32(limit), np.float32(scale)
    for y in range(rows * phases):
        row = packed[y * unit]
        for x in range(len(row)):
            value = max(min(np.float32(np.int8(row[x])), top), -top) * np.float32(np.uint8(row[x] >> 8)) * factor
            line[x] = np.int32(np.rint(max(min(value, np.float32(127)), np.float32(-127))))
        for phase in range(phases):
            source = line[phase * unit :]
            target = out[start + ((y % phases * phases + phase) * rows + y // phases) * pitch :]
            if unit * phases == 2:  # A constant stride vectorises.
                for x in range(columns):
                    target[x] = source[2 * x]
            else:
                for x in range(columns):
                    target[x] = source[np.uintp(x * unit * phases)]


@kernel
def _fill_information(packed: NDArray, step: int, scale: float, dither: float, out: NDArray, start: int) -> None:
    """Write one exposure's information at every `step`-th pixel."""
    columns = packed.shape[1] // step
    for y in range(packed.shape[0] // step):
        row, target = packed[y * step + step // 4, step // 4 :], out[start + y * (columns + PAD) :]
        for x in range(columns):
            root = np.float32(row[np.uintp(x * step)] >> 8)
            target[x] = np.int32(min(root * root * np.float32(scale) + np.float32(dither), np.float32(32767)))


@kernel
def _sum_rows(
    planes: Planes,
    path: NDArray,
    first: int,
    y: int,
    x: int,
    rows: int,
    columns: int,
    out: NDArray,
    at: int,
    pitch: int,
) -> None:
    """Sum the exposures from `first` along `path`, for starts a whole stride apart from (x, y), in units."""
    values, layout, phases, bits = planes
    terms, live = np.empty((len(path), 5), np.int64), np.empty((len(path), 3), np.int64)
    for k in range(len(path)):
        start, top, height, left, width = layout[first + k]
        u, v = x + path[k, 0], y + path[k, 1]
        terms[k, 0] = start + (v % phases * phases + u % phases) * height * (width + PAD)
        terms[k, 1], terms[k, 2], terms[k, 3], terms[k, 4] = (v // phases - top, height, u // phases - left, width)
    for row in range(rows):
        count = 0
        for k in range(len(path)):
            if 0 <= terms[k, 1] + row < terms[k, 2]:
                live[count, 0] = terms[k, 0] + (terms[k, 1] + row) * (terms[k, 4] + PAD)
                live[count, 1], live[count, 2] = terms[k, 3], terms[k, 4]
                count += 1
        for column in range(0, columns, PAD):
            sums = splat(np.int16((1 << bits) // 2), PAD)
            for k in range(count):
                index = live[k, 0] + min(max(live[k, 1] + column, -PAD), live[k, 2])
                sums += convert(load(values, index, PAD), np.int16)
            store(out, at + row * pitch + column, narrow(sums, bits, out))


@kernel
def _sum_segments(
    planes: Planes, within: NDArray, between: NDArray, segments: NDArray, area: tuple, out: NDArray, pitch: int
) -> NDArray:
    """Sum each segment that has data near `area` (first row, rows, first column, columns, in starts).

    Returns the index in `out` at which each template finds the area's first start, for each such segment.
    """
    top, rows, left, columns = area
    phases, layout = planes.phases, planes.layout
    where, count, at = np.empty((len(between), len(segments) - 1), np.int64), 0, 0
    for s in range(len(segments) - 1):
        x0, y0 = between[:, s, 0].min() // phases, between[:, s, 1].min() // phases
        width = columns + between[:, s, 0].max() // phases - x0
        height = rows + between[:, s, 1].max() // phases - y0
        seen = False
        for i in range(segments[s], segments[s + 1]):
            x, y = (left + x0 + within[i, 0] // phases - layout[i, 3], top + y0 + within[i, 1] // phases - layout[i, 1])
            seen |= -width <= x < layout[i, 4] and -height <= y < layout[i, 2]
        if not seen:
            continue
        path, summed = within[segments[s] : segments[s + 1]], np.full((phases, phases), -1)
        for m in range(len(between)):
            x, y = between[m, s, 0], between[m, s, 1]
            if summed[y % phases, x % phases] < 0:
                summed[y % phases, x % phases] = at
                v, u = (top + y0) * phases + y % phases, (left + x0) * phases + x % phases
                _sum_rows(planes, path, segments[s], v, u, height, width, out, at, pitch)
                at += height * pitch
            where[m, count] = summed[y % phases, x % phases] + (y // phases - y0) * pitch + x // phases - x0
        count += 1
    return where[:, :count].copy()


@kernel
def _collect(run: NDArray, columns: int, y: int, x: int, template: int, found: NDArray, count: int) -> int:
    """Append the starts of a run (sums, then limits) that pass, and are peaks along the row."""
    for lane in range(min(columns, RUN)):
        value = run[lane]
        if value > run[RUN + lane] and value >= run[max(lane - 1, 0)] and value >= run[min(lane + 1, RUN - 1)]:
            if count < len(found):
                found[count, 0], found[count, 1], found[count, 2] = x + lane, y, template
                found[count, 3] = 1024 * np.int32(value) // max(run[RUN + lane], 1)
            count += 1
    return count


@kernel
def _screen_area(signal: Planes, information: Planes, test: Test, area: tuple, work: tuple, found: NDArray) -> int:
    """Returns the number of survivors, which may be more than `found` holds."""
    signal_paths, information_paths, segments, cells, factors, floor = test
    top, rows, left, columns = area
    a_sums, a_pitch, b_sums, b_pitch = work
    width, pairs, count = (columns + RUN - 1) // RUN * RUN, (rows + 1) // 2, 0
    run, least = np.empty(2 * RUN, np.int8), splat(np.int16(floor), _HALF_RUN)
    minus_one = splat(np.int8(-1), _HALF_RUN)  # Limits then stay under the value at which sums saturate.
    for cell in range(len(cells) - 1):
        first, last = cells[cell], cells[cell + 1]
        within, between = information_paths.within[cell], information_paths.between[first:last]
        coarse = (top // 2, pairs, left // 2, width // 2)
        b_at = _sum_segments(information, within, between, segments, coarse, b_sums, b_pitch)
        within, between = signal_paths.within[cell], signal_paths.between[first:last]
        a_at = _sum_segments(signal, within, between, segments, (top, 2 * pairs, left, width), a_sums, a_pitch)
        for pair in range(pairs if a_at.shape[1] else 0):
            for m in range(last - first):
                for x in range(0, width, RUN):
                    b, shift = splat(np.int16(0), _HALF_RUN), pair * b_pitch + x // 2
                    for s in range(b_at.shape[1]):
                        b += load(b_sums, b_at[m, s] + shift, _HALF_RUN)
                    root = sqrt(convert(maximum(b, least), np.float32))
                    scaled = convert(root * splat(factors[first + m], _HALF_RUN), np.int16)
                    limit = repeat_twice(narrow(scaled, 0, run) + minus_one)
                    upper, lower, shift = (splat(np.int8(0), RUN), splat(np.int8(0), RUN), 2 * pair * a_pitch + x)
                    for s in range(a_at.shape[1]):
                        upper += load(a_sums, a_at[m, s] + shift, RUN)
                        lower += load(a_sums, a_at[m, s] + shift + a_pitch, RUN)
                    if not any_greater(maximum(upper, lower), limit):
                        continue
                    store(run, RUN, limit)
                    for y in range(2 * pair, min(2 * pair + 2, rows)):
                        store(run, 0, lower if y % 2 else upper)
                        count = _collect(run, columns - x, top + y, left + x, first + m, found, count)
    return count


def fill_planes(values: NDArray, layout: NDArray, scales: Scales, buffers: Buffers) -> tuple[Planes, Planes]:
    """The signal and the information of packed cutouts."""
    signal, information = empty_planes(layout, scales, lambda size, kind: buffers.zeros(kind.__name__, (size,), kind))
    unit, phases, _, limit, a_scales, b_scales, dither = scales
    for i, (start, _, rows, _, columns) in enumerate(layout.tolist()):
        packed = values[start : start + rows * columns].reshape(rows, columns)
        _fill_signal(packed, unit, phases, limit, a_scales[i], signal.values, signal.layout[i, 0])
        _fill_information(
            packed, 2 * unit * phases, b_scales[i], dither[i], information.values, information.layout[i, 0]
        )
    return signal, information


def _workspace(paths: Paths, cells: NDArray, planes: Planes, rows: int, columns: int) -> tuple[NDArray, int]:
    """Room for one cell's segment sums, aligned to cache lines, and its row pitch."""
    low, high = cell_spans(paths, cells)
    extra_x, extra_y = ((high - low).max(axis=0) // planes.phases + 1).T
    pitch = (-(-(columns + int(extra_x.max())) // PAD) | 1) * PAD  # An odd multiple spreads over cache sets.
    sums = np.empty(planes.phases**2 * int((rows + extra_y).sum()) * pitch + 64, planes.values.dtype)
    return sums[-sums.ctypes.data % 64 // sums.itemsize :], pitch


def survivors(signal: Planes, information: Planes, test: Test, starts: Box) -> Iterator[NDArray]:
    """Rows of (x, y, template, 1024 times A over its limit). `starts` begins on an even row and column."""
    y0, y1, x0, x1 = starts
    rows = 2 * even_size(-(-(y1 - y0) // 2), _ROWS // 2)
    columns = RUN * even_size(-(-(x1 - x0) // RUN), _COLUMNS // RUN)
    work = (
        *_workspace(test.signal, test.cells, signal, rows, columns),
        *_workspace(test.information, test.cells, information, rows // 2, columns // 2),
    )
    found = np.empty((MOST_SURVIVORS, 4), np.int32)
    for y, x in product(range(y0, y1, rows), range(x0, x1, columns)):
        area = (y, min(rows, y1 - y), x, min(columns, x1 - x))
        yield found[: _screen_area(signal, information, test, area, work, found)].copy()
