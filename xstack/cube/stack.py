"""The usable exposures of a cube, as small arrays and pixel readers that any worker can hold."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.chunks import Windows
from xstack.cube.schema import validate
from xstack.cube.store import windows_of
from xstack.errors import InputError

_GAP = 8
_EACH: tuple[str, ...] = ("layers", "mjd_utc", "exposure_h", "noise", "flux_scale", "psf", "band")
_EACH += ("footprints", "detector_boxes", "to_detector", "observer", "bends")


@dataclass(frozen=True)
class Stack:
    """Exposures in order of time. Positions are array indices: add `origin` for reference pixels."""

    image: Windows
    weight: Windows
    layers: NDArray  # index of each exposure in the cube
    shape: tuple[int, int]
    origin: NDArray  # (x, y)
    mjd_utc: NDArray
    exposure_h: NDArray
    noise: NDArray
    flux_scale: NDArray
    psf: NDArray
    band: NDArray  # a number for each filter
    fwhm: float
    footprints: NDArray
    detector_boxes: NDArray  # the footprints before any cropping, in which `to_detector` is scaled
    to_detector: NDArray
    observer: NDArray  # geocentric km and km/s; no columns unless a search needs them
    bends: NDArray  # See `motion.paths`.
    differenced: bool
    least_exposures: int  # Fewer do not make a track.

    def __len__(self) -> int:
        return len(self.layers)

    @cached_property
    def bounds(self) -> Box:
        low, high = self.footprints.min(axis=0).tolist(), self.footprints.max(axis=0).tolist()
        return Box(low[0], high[1], low[2], high[3])

    @cached_property
    def usual_area(self) -> float:
        """Of an exposure, in square pixels."""
        return float(np.median((self.footprints[:, 1::2] - self.footprints[:, ::2]).prod(axis=1)))

    @property
    def middle(self) -> NDArray:
        """(x, y) of the middle of the data."""
        return np.reshape(self.bounds, (2, 2)).mean(axis=1)[::-1] - 0.5

    @cached_property
    def exposure_of_layer(self) -> NDArray:
        """The inverse of `layers`."""
        exposures = np.zeros(self.layers.max() + 1, np.int64)
        exposures[self.layers] = np.arange(len(self))
        return exposures

    @cached_property
    def psf_norm(self) -> NDArray:
        return np.sqrt((self.psf.astype(float) ** 2).sum(axis=(1, 2)))

    @cached_property
    def share(self) -> NDArray:
        """Each exposure's share of the information on a point source."""
        information = (self.flux_scale * self.psf_norm / self.noise) ** 2
        return information / information.sum()

    @cached_property
    def epoch_mjd_utc(self) -> float:
        """The mean time, weighted by information, at which position and velocity are uncorrelated."""
        return round(float(self.mjd_utc[0] + self.share @ (self.mjd_utc - self.mjd_utc[0])), 6)

    @cached_property
    def visits(self) -> NDArray:
        """For each exposure, the number of the run that it is in. Runs are parted by gaps far longer than is usual."""
        steps = np.diff(self.mjd_utc, prepend=self.mjd_utc[0])
        return np.cumsum(steps > _GAP * np.quantile(steps[steps > 0], 0.4) if steps.any() else steps > 0)

    @cached_property
    def hours(self) -> NDArray:
        return (self.mjd_utc - self.epoch_mjd_utc) * 24

    def take(self, exposures: NDArray) -> "Stack":
        return replace(self, **{name: getattr(self, name)[exposures] for name in _EACH})

    def within(self, box: Box) -> "Stack":
        """The part in a box. Positions keep their meaning, and pixels are read as quickly as from the whole."""
        part = self.take(box.meets(self.footprints))
        return replace(part, footprints=np.clip(part.footprints, np.repeat(box[::2], 2), np.repeat(box[1::2], 2)))

    def read(
        self, exposures: NDArray, corners: NDArray, shape: tuple[int, int], buffers: Buffers
    ) -> tuple[NDArray, NDArray]:
        """Pixels and weights, each (window, exposure, y, x). Pixels of weight 0 may hold anything."""
        layers, size = self.layers[exposures], (len(corners), len(exposures), *shape)
        return (
            self.image.read_into(buffers.empty("image", size, self.image.dtype), layers, corners),
            self.weight.read_into(buffers.zeros("weight", size, self.weight.dtype), layers, corners),
        )


def stack_of(cube: xr.Dataset, *, differenced: bool = False) -> Stack:
    validate(cube)
    origin = np.array([cube.x.values[0], cube.y.values[0]])
    shape = cube.sizes["y"], cube.sizes["x"]
    small = cube.drop_vars(["image", "weight"]).compute(scheduler="synchronous")
    boxes = small.footprint.values - np.repeat(origin[::-1], 2)
    layers = np.flatnonzero(small.usable.values & Box(0, shape[0], 0, shape[1]).meets(boxes))
    layers = layers[np.argsort(small.mjd_utc.values[layers], kind="stable")]
    small = small.isel(exposure=layers)
    if len(np.unique(small.mjd_utc.values)) < 2:
        raise InputError("Finding motion takes at least two usable exposures at different times.")
    for name in ("mjd_utc", "noise", "flux_scale", "fwhm"):
        if not (np.isfinite(small[name].values) & (small[name].values > 0)).all():
            raise InputError(f"The cube's {name!r} must be a positive number for every usable exposure.")
    bands = {row["file"]: row.get("band") for row in cube.attrs.get("exposures", [])}
    return Stack(
        image=windows_of(cube, "image"),
        weight=windows_of(cube, "weight"),
        layers=layers,
        shape=shape,
        origin=origin,
        mjd_utc=small.mjd_utc.values,
        exposure_h=np.nan_to_num(small.exposure_s.values) / 3600,
        noise=small.noise.values,
        flux_scale=small.flux_scale.values,
        psf=small.psf.values.astype(np.float32),
        band=np.unique([bands.get(str(file)) or "" for file in small.file.values], return_inverse=True)[1],
        fwhm=float(np.median(small.fwhm.values)),
        footprints=np.clip(boxes[layers], 0, np.repeat(shape, 2)),
        detector_boxes=boxes[layers],
        to_detector=small.to_detector.values,
        observer=np.zeros((len(layers), 0)),
        bends=np.zeros((len(layers), 2, 2, 0)),
        differenced=differenced or bool(cube.attrs.get("differenced")),
        least_exposures=int(np.clip(len(layers) // 2, min(len(layers), 3), 5)),
    )
