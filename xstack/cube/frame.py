"""What the headers say about one exposure, and about each of its detectors."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SCIENCE, CALIBRATIONS = "science", ("bias", "dark", "flat")
_DAYTIME_D = 0.3
# A `source` with `earth_fixed_km`, or with `icrf_km` and `icrf_km_s`; or else a `problem`.
Observer = dict[str, Any]


@dataclass
class Chip:
    """One detector's image."""

    name: str  # the same in every exposure; "" if the file has only one
    planes: dict[str, tuple[str, int]]  # role: file and HDU number
    shape: tuple[int, int]
    layer: int | None = None  # its index in a three-dimensional image
    wcs: str = ""
    arcsec_per_px: float | None = None
    fwhm: float | None = None
    zero_point: float | None = None  # the magnitude of one count, as the pixels hold them
    saturation: float | None = None
    gain: float | None = None  # electrons per count
    amplifiers: list[list[list[int]]] = field(default_factory=list)  # each one's data and overscan, as boxes


@dataclass
class Frame:
    """One exposure. A `problem` keeps it out of the stack."""

    file: str  # followed by [N] if the file holds several exposures
    chips: list[Chip] = field(default_factory=list)
    kind: str = SCIENCE  # or one of CALIBRATIONS, or what else the file is, in a word or two
    mjd_utc: float | None = None
    exposure_s: float | None = None
    per_second: bool = False  # The pixels are rates, or calibrated fluxes, and do not grow with the exposure.
    band: str | None = None
    applied: list[str] = field(default_factory=list)  # of CALIBRATIONS, by the header's account
    ra: float | None = None  # the middle of the first chip
    dec: float | None = None
    psf_file: str | None = None
    observer: Observer = field(default_factory=lambda: {"problem": "its header gives no position"})
    problem: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Path(self.file).name

    @property
    def wcs(self) -> str:
        return self.chips[0].wcs if self.chips else ""


def night_numbers(frames: list[Frame]) -> NDArray:
    """For exposures in order of time, from 0. A long gap starts another night."""
    mjd = np.array([frame.mjd_utc for frame in frames], float)
    return np.cumsum(np.diff(mjd, prepend=mjd[:1]) > _DAYTIME_D)


def to_json(frames: list[Frame]) -> str:
    return json.dumps(list(map(asdict, frames)))


def from_json(text: str) -> list[Frame]:
    frames = [Frame(**{**row, "chips": [Chip(**chip) for chip in row["chips"]]}) for row in json.loads(text)]
    for chip in (chip for frame in frames for chip in frame.chips):
        chip.shape = chip.shape[0], chip.shape[1]
        chip.planes = {role: (file, number) for role, (file, number) in chip.planes.items()}
    return frames
