"""Follow the screen's survivors uphill, off the lattice, and take each track's light out as it is found."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.devices import twin
from xstack.engine.cutouts import Cutouts
from xstack.likelihood.codes import FULL_ROOT, SNR_OF_CODE
from xstack.likelihood.window import NoiseModel
from xstack.motion.metric import Metric
from xstack.motion.paths import Course, state_size
from xstack.simd import inlined, kernel

_MOST_STEPS = 40
_WIDEST_IN_SIGMA = 40
_GRID_STEP, _MOST_GRID_STEPS = 1.8, 5  # sigmas, and to each side


class Night(NamedTuple):
    """What the kernels know of the exposures."""

    hours: NDArray
    exposure_h: NDArray
    response: NDArray  # S/N of unit flux, for each step of the packed sqrt(phi)
    snr_of_code: NDArray
    sigma: float
    speeds: NDArray
    kept: NDArray
    bends: NDArray
    turns: NDArray  # (turn, state): the ways in which a track may change its bend, each as far as is likely


def night_of(model: NoiseModel, metric: Metric, clip: float) -> Night:
    # Compressed above the clip, not flat: one exposure cannot carry a track, yet bright peaks keep a slope.
    size = np.abs(SNR_OF_CODE)
    soft = np.sign(SNR_OF_CODE) * np.minimum(size, clip + np.log(np.maximum(size, clip) / clip))
    stack, response = model.stack, model.point_response / FULL_ROOT
    bends, turns = np.ascontiguousarray(stack.bends), np.zeros((0, state_size(stack)))
    return Night(stack.hours, stack.exposure_h, response, soft, metric.sigma, metric.speeds, metric.kept, bends, turns)


@inlined
def _bent(bends: NDArray, i: int, kind: int, track: NDArray, x: float, y: float) -> tuple[float, float]:
    """Add a track's bends in one exposure to a place (`kind` 0) or a velocity."""
    for k in range(bends.shape[3]):
        x, y = x + bends[i, kind, 0, k] * track[4 + k], y + bends[i, kind, 1, k] * track[4 + k]
    return x, y


@inlined
def _place(hours: NDArray, bends: NDArray, i: int, track: NDArray) -> tuple[float, float]:
    return _bent(bends, i, 0, track, track[0] + track[2] * hours[i], track[1] + track[3] * hours[i])


@kernel
def _cubic(part: float) -> tuple:
    """Catmull-Rom weights of four pixels, and their derivatives."""
    square = part * part
    return (
        (-0.5 * part + square - 0.5 * square * part, 1 - 2.5 * square + 1.5 * square * part)  # noqa: RUF005
        + (0.5 * part + 2 * square - 1.5 * square * part, -0.5 * square + 0.5 * square * part),
        (-0.5 + 2 * part - 1.5 * square, -5 * part + 4.5 * square, 0.5 + 4 * part - 4.5 * square, 1.5 * square - part),
    )


@kernel
def _nearest_pair(cutouts: Cutouts, night: Night, track: NDArray, dx: float, dy: float) -> tuple[float, float]:
    """The signed pair (A, B) of a track moved by (dx, dy), from the nearest pixels."""
    values, layout = cutouts
    a = b = 0.0
    for i in range(len(layout)):
        if layout[i, 2] == 0:
            continue
        u, v = _place(night.hours, night.bends, i, track)
        x, y = int(np.floor(u + dx + 0.5)) - layout[i, 3], int(np.floor(v + dy + 0.5)) - layout[i, 1]
        if 0 <= x < layout[i, 4] and 0 <= y < layout[i, 2]:
            packed = values[np.uintp(layout[i, 0] + y * layout[i, 4] + x)]
            root = (packed >> 8) * night.response[i]
            a, b = a + root * night.snr_of_code[np.uintp(packed & 255)], b + root * root
    return a, b + 1e-30


@kernel
def _measure(cutouts: Cutouts, night: Night, track: NDArray, curve: NDArray, step: NDArray) -> tuple[float, float]:
    """Interpolate along a track and its trails. Fills in each exposure's (A, B) and a Newton step.

    Returns the S/N, and what that step should add to it.
    """
    values, layout = cutouts
    speed = np.hypot(track[2], track[3])
    a = b = bt = btt = gx = gy = gxt = gyt = 0.0
    turns = night.turns
    sums = np.zeros((len(turns), 6)) if len(turns) else turns  # For each: slope, square, and sums with 1 and time.
    for i in range(len(layout)):
        u, v = _place(night.hours, night.bends, i, track)
        vx, vy = _bent(night.bends, i, 1, track, track[2], track[3])
        trail = np.sqrt(vx * vx + vy * vy) * night.exposure_h[i] / night.sigma
        parts, pitch = int(trail / 1.5) + 1, layout[i, 4]
        light = along_x = along_y = weight = 0.0
        for part in range(parts):
            hour = ((part + 0.5) / parts - 0.5) * night.exposure_h[i]
            x, y = u + vx * hour - layout[i, 3], v + vy * hour - layout[i, 1]
            if not (1 <= x < pitch - 2 and 1 <= y < layout[i, 2] - 2):
                continue
            root = (values[np.uintp(layout[i, 0] + int(y + 0.5) * pitch + int(x + 0.5))] >> 8) * night.response[i]
            (across, x_slope), (down, y_slope) = _cubic(x - int(x)), _cubic(y - int(y))
            corner = layout[i, 0] + (int(y) - 1) * pitch + int(x) - 1
            for j in range(4):
                level = slope = 0.0
                for k in range(4):
                    value = night.snr_of_code[np.uintp(values[np.uintp(corner + j * pitch + k)] & 255)]
                    level, slope = level + across[k] * value, slope + x_slope[k] * value
                light += root * down[j] * level
                along_x, along_y = along_x + root * down[j] * slope, along_y + root * y_slope[j] * level
            weight += root * root
        if parts > 1:  # The mean of correlated samples along a trail has less variance than any one.
            light, along_x, along_y = light / parts, along_x / parts, along_y / parts
            weight /= parts * np.sqrt(1 + trail**2 * (1 - 1 / parts**2) / 12)
        hour = night.hours[i]
        curve[0, i], curve[1, i] = light, weight
        a, b, bt, btt = a + light, b + weight, bt + weight * hour, btt + weight * hour * hour
        gx, gy, gxt, gyt = gx + along_x, gy + along_y, gxt + along_x * hour, gyt + along_y * hour
        for k in range(len(turns) if weight else 0):
            x, y = _bent(night.bends, i, 0, turns[k], 0.0, 0.0)
            sums[k, 0] += along_x * x + along_y * y
            for n, value in enumerate((x * x + y * y, x, y, x * hour, y * hour)):
                sums[k, 1 + n] += weight * value
    if not (a > 0 and b > 0):
        return 0.0, 0.0
    mean, scale = bt / b, 2 * night.sigma**2 / a
    variance = btt / b - mean * mean + 1e-6 * night.hours[0] ** 2
    step[2], step[3] = scale * (gxt - mean * gx) / variance, scale * (gyt - mean * gy) / variance
    step[0], step[1] = scale * gx - mean * step[2], scale * gy - mean * step[3]
    root, rise = np.sqrt(b * kept_at(night, speed)), gx * step[0] + gy * step[1] + gxt * step[2] + gyt * step[3]
    step[4:] = 0
    for k in range(len(turns)):  # Each is taken less its own best line, which is not 0 on part of the exposures.
        slope, square, x, y, xt, yt = sums[k]
        vx, vy = (xt - mean * x) / b / variance, (yt - mean * y) / b / variance
        line = x / b - mean * vx, y / b - mean * vy, vx, vy
        slope -= gx * line[0] + gy * line[1] + gxt * vx + gyt * vy
        square -= x * line[0] + y * line[1] + xt * vx + yt * vy
        size = scale * slope / (max(square, 0.0) / b + 2 * night.sigma**2 * b / a**2)
        rise += size * slope
        for n in range(len(step)):
            step[n] += size * (turns[k, n] if n >= 4 else -line[n])
    return a / root, rise / (2 * root)


@kernel
def kept_at(night: Night, speed: float) -> float:
    """`Metric.kept_at`, for speeds that are evenly spaced in the logarithm."""
    place = np.log(max(speed / night.speeds[0], 1.0)) / np.log(night.speeds[1] / night.speeds[0])
    index = min(int(place), len(night.kept) - 2)
    return night.kept[index] + min(place - index, 1.0) * (night.kept[index + 1] - night.kept[index])


@kernel
def _climb(cutouts: Cutouts, night: Night, track: NDArray, keep: float, curve: NDArray) -> float:
    """Move `track` to the nearest peak and return its S/N. Gives up on one that will not reach `keep`."""
    step, next_step, trial = np.zeros(len(track)), np.zeros(len(track)), np.empty(len(track))
    snr, gain = _measure(cutouts, night, track, curve, step)
    boost, longest = 1.0, max(-night.hours[0], night.hours[-1])
    for _ in range(_MOST_STEPS):
        if snr + 4 * gain + 0.3 < keep or gain < 2e-3 or boost < 0.1:
            break
        length = np.hypot(step[0], step[1]) + longest * np.hypot(step[2], step[3]) + np.abs(step[4:]).sum()
        for k in range(len(track)):
            trial[k] = track[k] + min(boost, 4 * night.sigma / length) * step[k]
        reached, next_gain = _measure(cutouts, night, trial, curve, next_step)
        if reached > snr:
            # The step assumes a faint Gaussian peak. A bright, clipped one is far flatter.
            boost = 2 * boost if reached - snr > 1.4 * boost * gain else max(boost / 2, min(boost, 1.0))
            snr, gain = reached, next_gain
            for k in range(len(track)):
                track[k], step[k] = trial[k], next_step[k]
        else:
            boost /= 3
    return snr


@kernel
def _extent(cutouts: Cutouts, night: Night, track: NDArray) -> float:
    """The radius beyond which a track's own light no longer makes tracks."""
    radius = 2.5 * night.sigma
    while radius < _WIDEST_IN_SIGMA * night.sigma:
        a = b = 0.0
        for k in range(8):
            ring = _nearest_pair(cutouts, night, track, radius * np.cos(k * np.pi / 4), radius * np.sin(k * np.pi / 4))
            a, b = a + ring[0] / 8, b + ring[1] / 8
        if a < 2 * np.sqrt(b):
            break
        radius *= 1.15
    return radius


@kernel
def erase(cutouts: Cutouts, night: Night, track: NDArray, radius: float) -> None:
    """Set to 0 whatever is within `radius` of a track's trail in each exposure."""
    values, layout = cutouts
    for i in range(len(layout)):
        x, y = _place(night.hours, night.bends, i, track)
        vx, vy = _bent(night.bends, i, 1, track, track[2], track[3])
        x, y, speed = x - layout[i, 3], y - layout[i, 1], np.hypot(vx, vy) + 1e-9
        half = speed * night.exposure_h[i] / 2
        reach = radius + half
        for row in range(max(int(y - reach), 0), min(int(y + reach) + 1, layout[i, 2])):
            for column in range(max(int(x - reach), 0), min(int(x + reach) + 1, layout[i, 4])):
                along = ((column - x) * vx + (row - y) * vy) / speed
                beyond = max(abs(along) - half, 0.0)
                if (column - x) ** 2 + (row - y) ** 2 - along**2 + beyond**2 < radius**2:
                    values[layout[i, 0] + row * layout[i, 4] + column] = 0


@kernel
def _next_track(
    cutouts: Cutouts, night: Night, seeds: NDArray, start: int, keep: float, track: NDArray, curve: NDArray
) -> tuple[int, float, float]:
    """Follow seeds from `start` until one makes a track. Returns the next seed, the S/N and the extent."""
    for index in range(start, len(seeds)):
        for k in range(len(track)):
            track[k] = seeds[index, k]
        a, b = _nearest_pair(cutouts, night, track, 0.0, 0.0)
        if a < seeds[index, -1] * np.sqrt(b) or _climb(cutouts, night, track, keep, curve) < keep:
            continue
        snr, _ = _measure(cutouts, night, track, curve, np.empty(len(track)))
        return index + 1, snr, _extent(cutouts, night, track)
    return len(seeds), 0.0, 0.0


@kernel
def nearest_pairs(cutouts: Cutouts, night: Night, tracks: NDArray) -> NDArray:
    pairs = np.empty((2, len(tracks)))
    for index in range(len(tracks)):
        pairs[0, index], pairs[1, index] = _nearest_pair(cutouts, night, tracks[index], 0.0, 0.0)
    return pairs


@kernel
def _sharpen(cutouts: Cutouts, night: Night, track: NDArray, first: float, last: float, steps: int) -> None:
    """Move a track to the best of a grid of offsets across it, at the `first` and `last` hours that hold it."""
    curve, step, trial = np.empty((2, len(night.hours))), np.empty(len(track)), track.copy()
    across = np.array([-track[3], track[2]]) * _GRID_STEP * night.sigma / np.hypot(track[2], track[3])
    start, best = track.copy(), 0.0
    for early in range(-steps, steps + 1):
        for late in range(-steps, steps + 1):
            turn = (late - early) / (last - first + 1e-9)
            trial[:2], trial[2:4] = start[:2] + across * (early - turn * first), start[2:4] + across * turn
            snr, _ = _measure(cutouts, night, trial, curve, step)
            if snr > best:
                best, track[:] = snr, trial


def sharpened(cutouts: Cutouts, night: Night, rough: NDArray, blur: int) -> NDArray:
    """Seeds for `follow`, from tracks that it found in cutouts `blur` times less sharp."""
    seeds = np.column_stack([rough["state"], np.full(len(rough), -np.inf)])
    for seed, (_, information) in zip(seeds, rough["curve"], strict=True):
        first, last = night.hours[np.flatnonzero(information)[[0, -1]]]
        _sharpen(cutouts, night, seed[:-1], first, last, min(blur // 2, _MOST_GRID_STEPS))
    return seeds


@twin
def promising(values: NDArray, layout: NDArray, night: Night, seeds: NDArray, keep: float) -> NDArray:
    """The seeds that `follow` must try: all, unless a GPU holds the cutouts and can try them side by side."""
    return seeds


def track_dtype(course: Course) -> np.dtype:
    """`curve` is each exposure's (A, B)."""
    curve = ("curve", "f4", (2, len(course.hours)))
    return np.dtype([("state", "f8", (state_size(course),)), ("snr", "f8"), ("radius", "f8"), curve])


def climb(cutouts: Cutouts, night: Night, state: NDArray) -> tuple:
    """The peak nearest to a track, however low, as a row of `track_dtype`."""
    track, curve = state.copy(), np.empty((2, len(night.hours)))
    _climb(cutouts, night, track, 0.0, curve)
    return track, _measure(cutouts, night, track, curve, np.empty(len(track)))[0], _extent(cutouts, night, track), curve


def follow(cutouts: Cutouts, night: Night, seeds: NDArray, keep: float, strong: float = 0.0) -> NDArray:
    """The tracks above `keep` that `seeds` lead to: rows of a state and a least S/N.

    The strongest go first, and each above `strong` is erased from `cutouts`: otherwise one bright mover would become
    every track that crosses it.
    """
    a, b = nearest_pairs(cutouts, night, seeds)
    rows, start, scores = [], 0, a / np.sqrt(b)
    order = np.argsort(-scores, kind="stable")
    seeds = seeds[order[scores[order] >= seeds[order, -1]]]
    while start < len(seeds):
        track, curve = np.empty(state_size(night)), np.empty((2, len(night.hours)))
        start, snr, radius = _next_track(cutouts, night, seeds, start, keep, track, curve)
        if snr > strong:
            erase(cutouts, night, track, radius)
        if snr > 0:
            rows.append((track, snr, radius, curve))
    return np.array(rows, track_dtype(night))
