"""The tasks of ingest: everything that is done to one exposure."""

from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import NDArray

from xstack.cube import psf as psfs
from xstack.cube.background import Background, remove_background
from xstack.cube.boxes import Box, cells_under
from xstack.cube.chunks import ChunkFiles
from xstack.cube.frame import Frame
from xstack.cube.planes import Planes, checksum, read_planes
from xstack.cube.register import WCS_ERROR, Placement, place_by_wcs, refine_on_stars
from xstack.cube.resample import fill_holes, warp
from xstack.cube.stars import Stars, find_stars, mask_sharp_pixels
from xstack.errors import InputError
from xstack.settings import Reading
from xstack.workspace import Arrays

_SMALLEST_CELL = 64
_CELL_IN_FWHM = 24  # The background fit then takes under 0.5% of a point source's information.


@dataclass(frozen=True)
class Anchor:
    """The stars, on the reference grid, of the exposure against which the others are registered."""

    file: str = ""
    xy: NDArray | None = None
    fwhm: float = 0.0


@dataclass(frozen=True)
class Job:
    """What every exposure's task shares."""

    reading: Reading
    reference: Frame
    anchor: Anchor = field(default_factory=Anchor)
    canvas: Box = Box(0, 0, 0, 0)  # noqa: RUF009 (a tuple)
    files: dict[str, ChunkFiles] | None = None  # None to measure without writing


@dataclass(frozen=True)
class Slot:
    """An exposure and its place in the cube."""

    index: int
    frame: Frame
    placement: Placement = field(repr=False)


def placement_task(reference: Frame, frame: Frame) -> Arrays:
    try:
        return {"problem": "", **asdict(place_by_wcs(frame, reference))}
    except InputError as error:
        return {"problem": str(error)}


def _prepare(job: Job, frame: Frame) -> tuple[Planes, Background, Stars | None]:
    planes = read_planes(frame, frame.chips[0], differenced=job.reading.differenced)
    stated = psfs.psf_fwhm(planes.psf) if planes.psf is not None else frame.chips[0].fwhm or job.reading.fwhm
    cell = max(_SMALLEST_CELL, round(_CELL_IN_FWHM * (job.anchor.fwhm or stated or 0)))
    sky = remove_background(planes.image, planes.variance, cell)
    return planes, sky, None if job.reading.differenced else find_stars(planes.image, sky.weight, sky.noise)


def anchor_task(job: Job, slot: Slot) -> Arrays:
    """An exposure's stars on the reference grid: none, if it cannot be read."""
    try:
        stars = _prepare(job, slot.frame)[2]
    except InputError:
        stars = None
    if stars is None:
        return {"xy": np.empty((0, 2)), "fwhm": 0.0}
    return {"xy": slot.placement.to_reference()(stars.xy), "fwhm": stars.fwhm}


def _register(job: Job, slot: Slot, stars: Stars | None) -> tuple[Placement, str]:
    frame, has_wcs = slot.frame, bool(slot.frame.wcs and job.reference.wcs)
    if frame.file == job.anchor.file:
        return slot.placement, "the other exposures are registered on its stars"
    if stars is not None and job.anchor.xy is not None:
        reach = WCS_ERROR if has_wcs else max(frame.chips[0].shape) / 2
        if refined := refine_on_stars(slot.placement, stars, job.anchor.xy, reach):
            return refined
    if has_wcs:
        return slot.placement, "registered by its WCS alone"
    if job.anchor.xy is None and frame.chips[0].shape == job.reference.chips[0].shape and not job.reference.wcs:
        return slot.placement, "no WCS and no stars, so taken to be aligned already"
    raise InputError("no WCS, and no stars that match the reference exposure's after a shift.")


def _stated_psf(job: Job, frame: Frame, planes: Planes) -> tuple[NDArray, str]:
    if planes.psf is not None:
        return planes.psf, "PSF from an image that came with it"
    if frame.chips[0].fwhm is not None:
        return psfs.gaussian_psf(frame.chips[0].fwhm), "Gaussian PSF, with the width from its header or the table"
    if job.reading.fwhm is not None:
        return psfs.gaussian_psf(job.reading.fwhm), "Gaussian PSF, with the width from --fwhm"
    cause = "a difference image has no stars" if job.reading.differenced else "too few stars"
    raise InputError(f"no PSF: {cause}, and the file gives none. Give --fwhm or --table.")


def _write(job: Job, index: int, image: NDArray, weight: NDArray, placement: Placement) -> list[str]:
    if job.files is None:
        return []
    written = []
    _, height, width = job.files["image"].chunks
    to_detector, corner = placement.to_detector(), np.repeat(job.canvas[::2], 2)
    inside = np.clip(np.array(placement.footprint) - corner, 0, np.repeat(job.canvas.shape, 2))
    for row, column in cells_under(inside[None], (height, width)):
        y, x = job.canvas.y0 + row * height, job.canvas.x0 + column * width
        pixels, weights = warp(image, weight, to_detector, Box(y, y + height, x, x + width))
        if weights.any():
            written.append(job.files["image"].write((index, row, column), pixels[None]))
            written.append(job.files["weight"].write((index, row, column), weights[None]))
    return written


def _ingest(job: Job, slot: Slot) -> Arrays:
    planes, sky, stars = _prepare(job, slot.frame)
    placement, registration = _register(job, slot, stars)
    measured = stars and psfs.measure_psf(planes.image, stars.xy, stars.isolated, stars.fwhm, sky.noise)
    if stars and measured:
        (psf, flux), psf_note = measured, f"PSF measured on {len(stars.xy)} stars"
        catalogue = np.column_stack([placement.to_reference()(stars.xy), flux, stars.snr])[flux > 0]
    else:
        (psf, psf_note), catalogue = _stated_psf(job, slot.frame, planes), np.empty((0, 4))
    mask_sharp_pixels(planes.image, sky.weight, sky.noise, psfs.psf_shoulder(psf))
    fill_holes(planes.image, sky.weight)
    written = _write(job, slot.index, planes.image, sky.weight, placement)
    to_detector = placement.to_detector(3)
    psf = psfs.to_canvas(psf, to_detector.linear_part())
    variance_note = "variance estimated from the sky" if planes.variance is None else "variance from the file"
    return {
        "problem": "",
        "files": written,
        "notes": [registration, psf_note, variance_note],
        "noise": sky.noise * np.sqrt(abs(np.linalg.det(to_detector.linear_part()))),
        "background": sky.level,
        "psf": psf,
        "fwhm": psfs.psf_fwhm(psf),
        "stars": catalogue,
        "footprint": placement.footprint,
        "to_detector": to_detector.coefficients,
        "checksum": checksum(slot.frame),
    }


def exposure_task(job: Job, slot: Slot) -> Arrays:
    """Measure one exposure and write its chunks. A ruined one comes back with only a `problem`."""
    try:
        return _ingest(job, slot)
    except InputError as error:
        return {"problem": str(error)}
