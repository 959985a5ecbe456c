"""The task of ingest: everything that is done to one exposure."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube import psf as psfs
from xstack.cube.background import Background
from xstack.cube.boxes import Box, cells_under
from xstack.cube.chunks import ChunkFiles
from xstack.cube.frame import Chip, Frame
from xstack.cube.planes import checksum
from xstack.cube.prepare import Preparation, Prepared
from xstack.cube.register import WCS_ERROR, Placement, joined, register
from xstack.cube.resample import fill_holes, warp
from xstack.cube.stars import mask_sharp_pixels
from xstack.errors import InputError
from xstack.workspace import Arrays

BY_WCS = "registered by its WCS alone"


@dataclass(frozen=True)
class Job:
    """What every exposure's task shares."""

    prepare: Preparation
    canvas: Box
    anchor: NDArray | None  # stars on the grid, brightest first, against which exposures are registered
    files: dict[str, ChunkFiles] | None = None  # None to measure without writing


@dataclass(frozen=True)
class Slot:
    """An exposure and its place in the cube."""

    index: int
    frame: Frame
    placements: list[Placement] = field(repr=False)  # of each chip
    settled: str = ""  # how it was registered, if that is done
    moved: NDArray | None = None  # from where its WCS put it, if it was settled along a strip


class _Measured(NamedTuple):
    placement: Placement
    psf: NDArray | None  # on the grid
    stars: NDArray  # rows of (x, y, flux, S/N)
    notes: list[str]


class _Layer:
    """One exposure's chunks. Each is held only until the last chip that may touch it is in."""

    def __init__(self, job: Job, slot: Slot) -> None:
        self._job, self._index, self._held = job, slot.index, dict[tuple[int, int], tuple[NDArray, NDArray]]()
        self.written: list[str] = []

    def _cells(self, boxes: list[Box]) -> list[tuple[int, int]]:
        assert self._job.files is not None
        canvas = self._job.canvas
        inside = np.clip(np.reshape(boxes, (-1, 4)) - np.repeat(canvas[::2], 2), 0, np.repeat(canvas.shape, 2))
        return cells_under(inside.astype(int), self._job.files["image"].chunks[1:])

    def add(self, image: NDArray, weight: NDArray, placement: Placement, to_come: list[Placement]) -> None:
        if (files := self._job.files) is None:
            return
        (_, height, width), to_detector = files["image"].chunks, placement.to_detector()
        wanted = set(self._cells([other.footprint.grown(2 * WCS_ERROR) for other in to_come]))
        for row, column in self._cells([placement.footprint]):
            y, x = self._job.canvas.y0 + row * height, self._job.canvas.x0 + column * width
            pixels, weights = warp(image, weight, to_detector, Box(y, y + height, x, x + width))
            if (earlier := self._held.get((row, column))) is not None:
                better = earlier[1] > weights
                pixels[better], weights[better] = earlier[0][better], earlier[1][better]
            self._held[row, column] = pixels, weights
            if (row, column) not in wanted:
                self._write((row, column))
        self.flush(wanted)

    def _write(self, cell: tuple[int, int]) -> None:
        assert self._job.files is not None
        pixels, weights = self._held.pop(cell)
        if weights.any():
            self.written.append(self._job.files["image"].write((self._index, *cell), pixels[None]))
            self.written.append(self._job.files["weight"].write((self._index, *cell), weights[None]))

    def flush(self, keep: set[tuple[int, int]]) -> None:
        for cell in sorted(self._held.keys() - keep):
            self._write(cell)


def _register(job: Job, slot: Slot, guess: Placement, prepared: Prepared) -> tuple[Placement, str] | None:
    """None if the chip has no stars, or they do not match."""
    if not prepared.stars or job.anchor is None:
        return None
    if slot.settled:
        return guess, slot.settled
    if (found := register(guess, prepared.stars, job.anchor, WCS_ERROR)) is None:
        return None
    moved = found[0].reference - guess.reference
    if len(slot.placements) > 1 and np.abs(moved).max() > 2 * WCS_ERROR:
        return None
    return found[0], f"registered on {found[1]} stars, which moved it {np.hypot(*moved.mean(axis=0)):.2f} px"


def _unregistered(slot: Slot, guess: Placement, shifts: list[NDArray]) -> tuple[Placement, str]:
    if slot.settled or not shifts:
        return guess, slot.settled or BY_WCS
    return Placement(guess.detector, guess.reference + np.median(shifts, axis=0)), "moved with the other detectors"


def _stated_psf(job: Job, chip: Chip, prepared: Prepared) -> tuple[NDArray | None, str]:
    if prepared.planes.psf is not None:
        return prepared.planes.psf, "PSF from an image that came with it"
    if chip.fwhm is not None:
        return psfs.gaussian_psf(chip.fwhm), "Gaussian PSF, with the width from its header or the table"
    if job.prepare.reading.fwhm is not None:
        return psfs.gaussian_psf(job.prepare.reading.fwhm), "Gaussian PSF, with the width from --fwhm"
    return None, "no PSF"


def _measure(job: Job, chip: Chip, placement: Placement, registration: str, prepared: Prepared) -> _Measured:
    """Find a chip's PSF, and mask what is sharper than that."""
    planes, sky, stars, notes = prepared
    psf: NDArray | None
    if stars and (measured := psfs.measure_psf(planes.image, stars.xy, stars.isolated, stars.fwhm, sky.noise)):
        (psf, flux), psf_note = measured, f"PSF measured on {len(stars.xy)} stars"
        catalogue = np.column_stack([placement.to_reference(stars.xy), flux, stars.snr])[flux > 0]
    else:
        (psf, psf_note), catalogue = _stated_psf(job, chip, prepared), np.empty((0, 4))
    shoulder = psfs.psf_shoulder(psfs.gaussian_psf(0.7 * job.prepare.fwhm or 1) if psf is None else psf)
    mask_sharp_pixels(planes.image, sky.weight, sky.noise, shoulder)
    fill_holes(planes.image, sky.weight)
    notes = [*notes, registration, psf_note]
    notes.append("variance estimated from the sky" if planes.variance is None else "variance from the file")
    return _Measured(
        placement,
        None if psf is None else psfs.to_canvas(psf, placement.to_detector(3).linear_part()),
        catalogue,
        notes,
    )


def _gain_ratio(chip: Chip, sky: Background, first: Chip, first_sky: Background) -> float:
    """What puts a chip's counts on the scale of the mosaic's first."""
    if chip.zero_point is not None and first.zero_point is not None and chip.zero_point != first.zero_point:
        return float(10 ** (0.4 * (first.zero_point - chip.zero_point)))
    if min(sky.level / sky.noise, first_sky.level / first_sky.noise) < 3:
        return 1.0
    # Another gain changes the sky and its noise alike. A brighter sky or another bias level does not.
    level, noise = np.log(first_sky.level / sky.level), np.log(first_sky.noise / sky.noise)
    return float(np.exp(level)) if 0.02 < abs(level) < 0.7 and abs(noise - level) < 0.3 * abs(level) else 1.0


def _fill(job: Job, slot: Slot, layer: _Layer, lost: dict[str, str]) -> tuple[list[_Measured], Arrays]:
    """Put each chip in the layer. Also returns what the first good chip says for the whole exposure.

    A chip whose stars cannot place it waits for the others, which show how far to move it and whether it is dead.
    """
    waiting = deque((number, len(slot.placements) == 1 or job.anchor is None) for number in range(len(slot.placements)))
    parts, shifts, common = list[_Measured](), list[NDArray](), dict[str, Any]()
    while waiting:
        number, last_try = waiting.popleft()
        chip, guess = slot.frame.chips[number], slot.placements[number]
        try:
            prepared = job.prepare(slot.frame, chip)
        except InputError as error:
            lost[chip.name] = str(error)
            continue
        image, sky = prepared.planes.image, prepared.sky
        if found := _register(job, slot, guess, prepared):
            shifts.append((found[0].reference - guess.reference).mean(axis=0))
        elif not last_try:
            waiting.append((number, True))
            continue
        if not parts:
            first, first_sky = chip, sky
            sample = image.ravel()[:: image.size // 499 | 1][:400].copy()
            common = {"chip": number, "noise": sky.noise, "background": sky.level, "sample": sample}
        elif shifts and not prepared.stars and not 1 / 3 < sky.noise / first_sky.noise < 3:
            lost[chip.name] = "it shows no stars, and not the noise of the sky."
            continue
        part = _measure(job, chip, *(found or _unregistered(slot, guess, shifts)), prepared)
        if parts:
            image *= np.float32(ratio := _gain_ratio(chip, sky, first, first_sky))
            part.stars[:, 2] *= ratio
            steps = sky.weight * np.float32((first_sky.noise / (ratio * sky.noise)) ** 2)
            sky.weight[:] = np.minimum(np.ceil(steps), 65535)
        parts.append(part)
        if part.psf is not None or len(slot.placements) > 1:
            layer.add(image, sky.weight, part.placement, [slot.placements[other] for other, _ in waiting])
    layer.flush(set())
    return parts, common | {"moved": np.median(shifts, axis=0) if shifts else np.full(2, np.nan)}


def _ingest(job: Job, slot: Slot) -> Arrays:
    frame, layer, lost = slot.frame, _Layer(job, slot), dict[str, str]()
    parts, common = _fill(job, slot, layer, lost)
    if not parts:
        raise InputError(next(iter(lost.values())))
    known = [(part.psf, len(part.stars) + 1e-3) for part in parts if part.psf is not None]
    if not known:
        cause = "a difference image has no stars" if job.prepare.reading.differenced else "too few stars"
        raise InputError(f"no PSF: {cause}, and the file gives none. Give --fwhm or --table.")
    radius = max(len(psf) // 2 for psf, _ in known)
    psf = np.average([psfs.resized(psf, radius) for psf, _ in known], 0, [count for _, count in known]).astype(
        np.float32
    )
    placement, stars = joined([part.placement for part in parts]), np.concatenate([part.stars for part in parts])
    to_detector = placement.to_detector(3)
    return {
        **common,
        "problem": "",
        "files": layer.written,
        "notes": _notes(parts) + [f"detector {name} left out: {cause}" for name, cause in lost.items()],
        "noise": common["noise"] * np.sqrt(abs(np.linalg.det(to_detector.linear_part()))),
        "psf": psf,
        "fwhm": psfs.psf_fwhm(psf),
        "stars": stars[np.argsort(-stars[:, 3], kind="stable")],
        "footprint": placement.footprint,
        "to_detector": to_detector.coefficients,
        "checksum": checksum(frame),
    }


def _notes(parts: list[_Measured]) -> list[str]:
    """For a mosaic, each kind of note once, without its numbers."""
    if len(parts) == 1:
        return parts[0].notes
    kinds = Counter(re.sub(r" \d+ stars.*", " stars", note) for part in parts for note in part.notes)
    return [f"{note} ({count} of {len(parts)} detectors)" for note, count in kinds.items()]


def exposure_task(job: Job, slot: Slot) -> Arrays:
    """Measure one exposure and write its chunks. A ruined one comes back with only a `problem`."""
    try:
        return _ingest(job, slot)
    except InputError as error:
        return {"problem": str(error)}
