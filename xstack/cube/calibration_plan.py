"""Find the calibration frames, and have those masters made that the exposures need."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from xstack.cube.calibration import Calibration, done_by_header
from xstack.cube.detector import Detector, Key, Master, key_of, nearest_length, same_length
from xstack.cube.frame import CALIBRATIONS, SCIENCE, Chip, Frame
from xstack.cube.inputs import find_files
from xstack.cube.listing import read_frames
from xstack.cube.masters import Order, chip_for, make_masters
from xstack.cube.overscan import borne_out, overscan_level
from xstack.cube.planes import read_planes
from xstack.cube.robust import is_whole, pixel_noise
from xstack.errors import InputError
from xstack.paths import Location, locate
from xstack.settings import Reading
from xstack.tasks import Runner
from xstack.workspace import Arrays

log = logging.getLogger("xstack")
Views = list[tuple[Frame, Chip]]


def _files(reading: Reading, kind: str) -> list[Location]:
    if (name := getattr(reading, kind)) is None:
        return []
    try:
        return find_files([locate(name)])
    except InputError as error:
        raise InputError(f"--{kind} {name}: no FITS file is there. Give a file, a folder or a quoted glob.") from error


def calibration_files(reading: Reading) -> list[Location]:
    """The files that --bias, --dark and --flat name."""
    return [file for kind in CALIBRATIONS for file in _files(reading, kind)]


def _named_frames(kind: str, reading: Reading, runner: Runner) -> list[Frame]:
    files = _files(reading, kind)
    frames = read_frames(files, Reading(hdu=reading.hdu), runner)
    if reading.hdu is not None and not any(frame.chips for frame in frames):
        frames = read_frames(files, Reading(), runner)  # A master is seldom laid out as its frames were.
    if not (images := [frame for frame in frames if frame.chips]):
        raise InputError(f"--{kind} {frames[0].name}: {frames[0].problem or 'it holds no image.'}")
    labelled, kinds = [frame for frame in images if frame.kind == kind], sorted({frame.kind for frame in images})
    if not labelled and len(kinds) > 1:
        raise InputError(f"--{kind} names {' and '.join(kinds)} frames, but no {kind}. Name only the {kind} frames.")
    return [replace(frame, kind=kind) for frame in labelled or images]


def _calibration_frames(frames: list[Frame], reading: Reading, runner: Runner) -> dict[str, list[Frame]]:
    named = {kind: _named_frames(kind, reading, runner) for kind in CALIBRATIONS if getattr(reading, kind) is not None}
    kinds = {frame.file: kind for kind, group in named.items() for frame in group}
    for frame in frames:
        frame.kind = kinds.get(frame.file, frame.kind)
    found = {kind: [frame for frame in frames if frame.kind == kind and frame.chips] for kind in CALIBRATIONS}
    if not found["bias"]:
        found["bias"] = [replace(frame, kind="bias") for frame in found["dark"] if frame.exposure_s == 0]
    found["dark"] = [frame for frame in found["dark"] if frame.exposure_s != 0]
    return {kind: group for kind, group in (found | named).items() if group}


def _probe_task(_: None, views: Views) -> Arrays:
    """What a detector's exposures are like. Under a dark sky, not every one shows its overscan."""
    result: Arrays = {"amplifiers": [], "overscan": 0.0, "noise": 0.0, "whole": False}
    for frame, chip in views:
        try:
            image = read_planes(frame, chip, differenced=False).image
        except InputError:
            continue
        result.update(noise=pixel_noise(image), whole=is_whole(image))
        if borne_out(image, chip.amplifiers):
            return {**result, "amplifiers": chip.amplifiers, "overscan": overscan_level(image, chip.amplifiers)}
        if not chip.amplifiers:
            break
    return result


def _detectors(science: dict[Key, Views], runner: Runner) -> dict[Key, Detector]:
    few = [[views[i] for i in np.unique(np.linspace(0, len(views) - 1, 3).astype(int))] for views in science.values()]
    results = runner.map("Checking overscan", _probe_task, None, few)
    return {
        key: Detector(
            *key, *(np.asarray(result[name]).tolist() for name in ("amplifiers", "overscan", "noise", "whole"))
        )
        for key, result in zip(science, results, strict=True)
    }


def _darks_by_length(darks: list[Frame], users: list[Frame]) -> dict[Hashable, list[Frame]]:
    groups: dict[float | None, list[Frame]] = {}
    for dark in darks:
        own = 1.0 if dark.per_second else dark.exposure_s
        length = next((length for length in groups if length and own and same_length(length, own)), own)
        groups.setdefault(length, []).append(dark)
    return {length: groups[length] for user in users for length in nearest_length(groups, user.exposure_s)}


def _flats_by_band(flats: list[Frame], users: list[Frame], asked: bool) -> dict[Hashable, list[Frame]]:
    groups = defaultdict(list)
    for flat in flats:
        groups[flat.band and flat.band.casefold()].append(flat)
    bands = list(dict.fromkeys(user.band for user in users))
    chosen: dict[Hashable, list[Frame]] = {}
    for band in bands:
        unnamed = groups.get(None) if asked or len(bands) == 1 else None
        only = flats if len(groups) == 1 and (asked or band is None) else None
        if group := groups.get(band and band.casefold()) or unnamed or only:
            chosen[band] = group
    return chosen


def _orders(
    kind: str, offered: dict[str, list[Frame]], detector: Detector, views: Views, asked: bool
) -> Iterator[Order]:
    frames, flats = ([one for one in offered.get(name, ()) if chip_for(one, detector)] for name in (kind, "flat"))
    users = [frame for frame, _ in views]
    if kind == "dark":
        groups = _darks_by_length(frames, users + flats)
    else:
        groups = _flats_by_band(frames, users, asked) if kind == "flat" else {None: frames}
    return (Order(kind, label, detector, group) for label, group in groups.items() if group)


def _with_master(detector: Detector, order: Order, master: Master) -> Detector:
    if order.kind == "bias":
        return replace(detector, bias=master)
    if order.kind == "dark":
        return replace(detector, darks={**detector.darks, order.label: master})
    return replace(detector, flats={**detector.flats, order.label: master})


def _report(frames: list[Frame], dropped: dict[str, str]) -> None:
    for frame in frames:
        if cause := dropped.get(frame.file):
            frame.notes.append(f"left out of the master: {cause}")
            log.warning("Left %s out of the master %s: %s", frame.name, frame.kind, cause)


def _require_use(calibration: Calibration, views: Views, offered: dict[str, list[Frame]]) -> None:
    """An option that serves no exposure is a mistake, to be told of before any is read."""
    missing = [calibration.steps(frame, chip, done_by_header(frame)).missing for frame, chip in views]
    for kind in calibration.asked:
        if missing and all(kind in causes for causes in missing):
            example = offered[kind][0]
            height, width = example.chips[0].shape
            facts = ", ".join(filter(None, [f"{width} x {height} pixels", example.band if kind == "flat" else None]))
            raise InputError(
                f"{views[0][0].name}: {missing[0][kind]}. Give another --{kind} than {example.name} ({facts})."
            )


def prepare_calibration(frames: list[Frame], reading: Reading, runner: Runner, folder: Location) -> Calibration:
    """Make masters in `folder`. Any of `frames` that an option also names takes that option's kind."""
    asked = tuple(kind for kind in CALIBRATIONS if getattr(reading, kind) is not None)
    if reading.differenced:
        if asked:
            raise InputError(f"--{asked[0]} is for raw frames, and --differenced is not. Leave one of them out.")
        return Calibration(differenced=True)
    if not (offered := _calibration_frames(frames, reading, runner)):
        return Calibration()
    science: dict[Key, Views] = defaultdict(list)
    for frame in frames:
        if frame.kind == SCIENCE and not frame.problem and offered.keys() - done_by_header(frame):
            for chip in frame.chips:
                science[key_of(frame, chip)].append((frame, chip))
    detectors = _detectors(science, runner)
    for kind in offered:
        orders = [one for key in science for one in _orders(kind, offered, detectors[key], science[key], kind in asked)]
        masters, dropped = make_masters(orders, runner, folder) if orders else ([], {})
        if kind in asked and dropped and not masters:
            file, cause = min(dropped.items())
            raise InputError(f"No {kind} frame can be used; {locate(file).name}: {cause} Give another --{kind}.")
        _report(offered[kind], dropped)
        for order, master in masters:
            key = order.detector.name, order.detector.shape
            detectors[key] = _with_master(detectors[key], order, master)
    calibration = Calibration(detectors, tuple(offered), asked)
    _require_use(calibration, [view for views in science.values() for view in views], offered)
    return calibration
