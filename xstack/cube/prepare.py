"""From a detector's pixels in a file to sky with no background, its weights and its stars."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.cube import pattern, selfcal
from xstack.cube.background import Background, remove_background
from xstack.cube.calibration import Calibration
from xstack.cube.frame import Chip, Frame
from xstack.cube.planes import Planes, read_planes
from xstack.cube.psf import psf_fwhm
from xstack.cube.resample import fill_holes
from xstack.cube.stars import Stars, find_stars
from xstack.errors import InputError
from xstack.paths import Location
from xstack.settings import Reading
from xstack.tasks import Runner
from xstack.workspace import Arrays

_SMALLEST_CELL = 64
_CELL_IN_FWHM = 24  # The background fit then takes under 0.5% of a point source's information.
Detector = tuple[str, tuple[int, int]]


class Prepared(NamedTuple):
    planes: Planes
    sky: Background
    stars: Stars | None
    notes: list[str]


@dataclass(frozen=True)
class Preparation:
    """What is done to every image before it is placed."""

    reading: Reading
    calibration: Calibration
    patterns: dict[Detector, pattern.PatternFile] = field(default_factory=dict)
    fwhm: float = 0.0  # once it is known

    def calibrated(self, frame: Frame, chip: Chip) -> tuple[Planes, list[str]]:
        planes = read_planes(frame, chip, differenced=self.reading.differenced)
        return planes, self.calibration.apply(frame, chip, planes)

    def __call__(self, frame: Frame, chip: Chip) -> Prepared:
        planes, notes = self.calibrated(frame, chip)
        fixed = self.patterns.get((chip.name, chip.shape))
        noisier = fixed.subtract(planes.image) if fixed else None
        stated = psf_fwhm(planes.psf) if planes.psf is not None else chip.fwhm or self.reading.fwhm
        cell = max(_SMALLEST_CELL, round(_CELL_IN_FWHM * (self.fwhm or stated or 0)))
        sky = remove_background(planes.image, planes.variance, cell)
        if noisier is not None:
            fill_holes(planes.image, sky.weight * (noisier <= pattern.MOST_VARIANCE))
            sky.weight[:] = np.ceil(sky.weight / noisier)
            notes = [*notes, "hot pixels and other fixed pattern learnt from the exposures, and subtracted"]
        stars = None if self.reading.differenced else find_stars(planes.image, sky.weight, sky.noise, self.fwhm)
        return Prepared(planes, sky, stars, notes)


@dataclass(frozen=True)
class _Sample:
    """Some exposures of one detector, from all through the night."""

    number: int
    images: list[tuple[Frame, Chip]] = field(repr=False)


def _readable(preparation: Preparation, images: list[tuple[Frame, Chip]]) -> Iterator[NDArray]:
    for frame, chip in images:
        with suppress(InputError):  # It will be set aside in its turn.
            image = preparation.calibrated(frame, chip)[0].image
            remove_background(pattern.middle_of(image), None, pattern.CELL)  # which refuses a frame with no sky
            yield image


def _pattern_task(shared: tuple[Preparation, Location], sample: _Sample) -> Arrays:
    (preparation, folder), images = shared, sample.images
    pair = list(islice(_readable(preparation, images[len(images) // 4 :: len(images) // 2] + images[:1]), 2))
    if len(pair) < 2 or not pattern.is_patterned(*pair):
        return {}
    del pair
    learnt = selfcal.learn_pattern(_readable(preparation, images), images[0][1].shape)
    return {"files": [pattern.PatternFile(folder / f"{sample.number}.npz").write(learnt)]}


def with_patterns(preparation: Preparation, frames: list[Frame], runner: Runner, folder: Location) -> Preparation:
    """Learn the pattern that calibration leaves on each detector, if it has one, and keep it in `folder`."""
    detectors: dict[Detector, list[tuple[Frame, Chip]]] = {}
    for frame in [] if preparation.reading.differenced else frames:
        for chip in frame.chips:
            detectors.setdefault((chip.name, chip.shape), []).append((frame, chip))
    samples = {
        detector: _Sample(
            number,
            [
                images[k]
                for k in np.unique(np.linspace(0, len(images) - 1, selfcal.frames_for(detector[1])).round().astype(int))
            ],
        )
        for number, (detector, images) in enumerate(detectors.items())
        if len(images) >= selfcal.LEAST_FRAMES
    }
    results = runner.map("Looking for hot pixels", _pattern_task, (preparation, folder), list(samples.values()), folder)
    patterns = {
        detector: pattern.PatternFile(folder / f"{sample.number}.npz")
        for (detector, sample), result in zip(samples.items(), results, strict=True)
        if len(result["files"])
    }
    return replace(preparation, patterns=patterns)
