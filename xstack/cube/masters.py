"""The tasks that make a master from calibration frames, raw or already combined."""

import json
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube.combine import combine, denoise, neighbours
from xstack.cube.detector import Detector, Master, correct, load, save
from xstack.cube.frame import Chip, Frame
from xstack.cube.overscan import borne_out, data_area, overscan_level, subtract_overscan, subtract_own_level
from xstack.cube.planes import read_planes
from xstack.cube.robust import is_whole, level, pixel_noise, sample, spread
from xstack.errors import InputError
from xstack.paths import Location
from xstack.tasks import Runner
from xstack.workspace import Arrays

_MOST_TOGETHER = 16  # Larger sets are combined in parts, so that neither memory nor the cost of a frame grows.
_FULL_SCALE = 65535
_LEAST_FLAT_SNR = 10
_LEAST_RESPONSE, _DEAD = 0.25, 0.5  # of the median pixel; of its neighbours
_TOO_HOT = 50  # times the sky noise: a change of 2% in such a pixel would show


class Taken(NamedTuple):
    """What one frame was like."""

    file: str
    level: float
    whole: bool
    holds_bias: bool
    weight: float  # a flat's signal
    gain: float


@dataclass(frozen=True)
class Order:
    """Frames of one detector that make one master."""

    kind: str
    label: Any  # the exposure time or filter that they share
    detector: Detector
    frames: list[Frame]
    parts: list[tuple[str, float]] = field(default_factory=list)  # each one's file and weight
    taken: list[Taken] = field(default_factory=list)


def chip_for(frame: Frame, detector: Detector) -> Chip | None:
    """The frame's image of this detector, whole or trimmed."""
    spans = [{n for data, _ in detector.amplifiers for n in range(*data[i : i + 2])} for i in (0, 2)]
    named = frame.chips if len(frame.chips) == 1 and not detector.name else []
    named = named or [chip for chip in frame.chips if chip.name == detector.name]
    return next((chip for chip in named if chip.shape in (detector.shape, tuple(map(len, spans)))), None)


def _untrimmed(image: NDArray, detector: Detector) -> NDArray:
    if image.shape == detector.shape:
        return image
    inside, full = data_area(detector.shape, detector.amplifiers), np.full(detector.shape, np.nan, np.float32)
    full[np.ix_(inside.any(axis=1), inside.any(axis=0))] = image
    return full


def _reduce_unlit(image: NDArray, frame: Frame, detector: Detector, trimmed: bool) -> bool:
    """Take the overscan from a bias, and the bias too from a dark. Returns whether the bias is still in it."""
    raw = level(image) > detector.pedestal / 2
    if detector.amplifiers and not trimmed:
        subtract_overscan(image, detector.amplifiers)
    elif detector.amplifiers and raw:
        subtract_own_level(image, detector.amplifiers)
    if frame.kind == "bias":
        return True
    if detector.bias is None or "bias" in frame.applied:
        return not detector.amplifiers and "bias" not in frame.applied
    # With its level gone, a dark may have lost the bias's pattern too, or only the overscan.
    if raw or spread(image - load(detector.bias.file)) < spread(image):
        correct(image, [(detector.bias, 1)])
    return False


def _require_unsaturated(image: NDArray, detector: Detector) -> None:
    inside = data_area(detector.shape, detector.amplifiers) if detector.amplifiers else np.ones(detector.shape, bool)
    values = sample(pixels := image[inside])
    top = float(values.max(initial=0))
    clipped = top > 4000 and np.log2(top) % 1 > 0.99 and np.mean(values == top) > 0.05  # as by a 14-bit converter
    if clipped or np.isnan(pixels).mean() > 0.3:
        raise InputError("saturated.")


def _signal(flat: NDArray) -> float:
    """The median of the pixels that are lit."""
    values = sample(flat)
    signal = level(values[values > _LEAST_RESPONSE * np.quantile(values, 0.9)]) if len(values) else 0.0
    if not signal > _LEAST_FLAT_SNR * pixel_noise(flat):
        raise InputError("too faint.")
    return signal


def _reduce_flat(image: NDArray, frame: Frame, detector: Detector, trimmed: bool) -> None:
    _require_unsaturated(image, detector)
    raw = not ({"bias", "dark"} & {*frame.applied} or trimmed or level(image) < 10)
    if detector.amplifiers and borne_out(image, detector.amplifiers, expected=raw):
        raw = raw and overscan_level(image, detector.amplifiers) > detector.overscan / 2
        subtract_overscan(image, detector.amplifiers)
    elif detector.amplifiers:
        raw = False
        image[~data_area(detector.shape, detector.amplifiers)] = np.nan
    elif detector.whole and not is_whole(image):
        raw = False
    if raw:
        dark = detector.dark_for(frame.exposure_s)
        correct(image, [*([(detector.bias, 1.0)] if detector.bias else []), *([dark] if dark else [])])
        if not (detector.amplifiers or detector.bias or (dark and dark[0].holds_bias)):
            image -= detector.pedestal


def _reduce(frame: Frame, detector: Detector) -> tuple[NDArray, Taken]:
    chip = chip_for(frame, detector)
    assert chip is not None
    image = _untrimmed(read_planes(frame, chip, differenced=False).image, detector)
    if not len(values := sample(image)):
        raise InputError("saturated, or masked all over.")
    whole, trimmed, holds_bias, weight = is_whole(image), chip.shape != detector.shape, False, 1.0
    if frame.kind != "flat" and detector.whole and not whole and values.min() >= 0 and np.nanmax(image) <= 1:
        image *= 1 if frame.per_second else _FULL_SCALE  # Some programs save masters on a scale of 0 to 1.
    before = level(image)
    if frame.kind == "flat":
        _reduce_flat(image, frame, detector, trimmed)
        image /= (weight := _signal(image))
    else:
        holds_bias = _reduce_unlit(image, frame, detector, trimmed)
    return image, Taken(frame.file, before, whole, holds_bias, weight, chip.gain or 1.0)


def _part_task(folder: Location, order: Order) -> Arrays:
    taken: list[Taken] = []
    dropped = {}
    with tempfile.TemporaryFile() as staged:
        for frame in order.frames:
            try:
                image, account = _reduce(frame, order.detector)
            except InputError as error:
                dropped[frame.file] = str(error)
                continue
            staged.write(np.ascontiguousarray(image).data)
            taken.append(account)
        result: Arrays = {"taken": json.dumps(taken), "dropped": json.dumps(dropped)}
        if not taken:
            return result
        staged.flush()
        frames = np.memmap(staged, np.float32, "r", shape=(len(taken), *order.detector.shape))
        path = save(folder, combine(frames, np.array([account.weight for account in taken]), order.kind))
    return {**result, "files": [path.path], "file": str(path)}


def _from_one_raw_frame(image: NDArray, kind: str, taken: Taken) -> NDArray:
    noise = pixel_noise(image)
    # One frame cannot tell a hot pixel from a cosmic ray, nor its own noise from a pattern.
    image[image - neighbours(image) > 6 * noise] = np.nan
    if kind == "flat":
        noise = min(noise, (taken.weight * taken.gain) ** -0.5)
    return denoise(image, np.float32(noise) * np.random.default_rng(0).standard_normal(image.shape, np.float32))


def _master_task(folder: Location, order: Order) -> Arrays:
    total = sum(weight for _, weight in order.parts)
    mean, error = both = np.zeros((2, *order.detector.shape), np.float32)
    for file, weight in order.parts:
        both += np.float32(weight / total) * load(file)
    if len(order.taken) > 1:
        mean = denoise(mean, error)
    elif order.taken[0].whole:
        mean = _from_one_raw_frame(mean, order.kind, order.taken[0])
    if order.kind == "dark" and order.detector.noise:
        mean[mean - neighbours(mean) > _TOO_HOT * order.detector.noise] = np.nan
    if order.kind == "flat":
        mean[mean < np.maximum(_LEAST_RESPONSE, _DEAD * neighbours(mean))] = np.nan
        mean **= -1
    path = save(folder, mean)
    return {"files": [path.path], "file": str(path)}


def _relative_gains(orders: list[Order]) -> list[float]:
    """Each detector's response against the mosaic's mean, from the flats that all of them could use."""
    signals = [{taken.file: taken.weight for taken in order.taken} for order in orders]
    gains = []
    for order, own in zip(orders, signals, strict=True):
        peers = [other for peer, other in zip(orders, signals, strict=True) if peer.label == order.label]
        peers = [other for other in peers if other.keys() & own.keys()]
        shared = [file for file in own if all(file in other for other in peers)]
        if not order.detector.name or not shared:
            gains.append(1.0)
        else:
            gains.append(float(np.median([own[file] / np.mean([other[file] for other in peers]) for file in shared])))
    return gains


def _combine_parts(orders: list[Order], runner: Runner, folder: Location) -> tuple[list[Order], dict[str, str]]:
    owners, parts = [], []
    for index, order in enumerate(orders):
        count = -(-len(order.frames) // _MOST_TOGETHER)
        owners += [index] * count
        # Interleaved, as neighbouring sky flats share their stars.
        parts += [replace(order, frames=order.frames[first::count]) for first in range(count)]
    combined, dropped = [replace(order, frames=[], parts=[], taken=[]) for order in orders], {}
    for index, result in zip(owners, runner.map("Combining", _part_task, folder, parts, folder), strict=True):
        dropped.update(json.loads(str(result["dropped"])))
        if taken := [Taken(*row) for row in json.loads(str(result["taken"]))]:
            combined[index].taken.extend(taken)
            combined[index].parts.append((str(result["file"]), sum(account.weight for account in taken)))
    return [order for order in combined if order.taken], dropped


def make_masters(
    orders: list[Order], runner: Runner, folder: Location
) -> tuple[list[tuple[Order, Master]], dict[str, str]]:
    """Also returns why each frame that was left out is so. An order with no usable frame has no master."""
    orders, dropped = _combine_parts(orders, runner, folder)
    results = runner.map("Making masters", _master_task, folder, orders, folder)
    scales = _relative_gains(orders) if orders and orders[0].kind == "flat" else [1.0] * len(orders)
    masters = []
    for order, result, scale in zip(orders, results, scales, strict=True):
        _, levels, whole, holds_bias, *_ = zip(*order.taken, strict=True)
        master = Master(str(result["file"]), len(levels), float(np.median(levels)), all(whole), any(holds_bias), scale)
        masters.append((order, master))
    return masters, dropped
