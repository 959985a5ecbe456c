"""From the pixels of a window to its likelihood images. Every later stage goes through here."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.stack import Stack
from xstack.likelihood.filters import Filters, correlate
from xstack.likelihood.static import StaticSky, seeing_design, smooth, smoothing_radius, star_errors, subtract_static

_SCATTER_SIGNIFICANCE = 3.0
_WORST_STAR_ERROR = 0.3


@dataclass(frozen=True)
class NoiseModel:
    """A stack, the noise that its PSF-filtered blank sky really has, and the filters to use."""

    stack: Stack
    sigma: NDArray  # counts per pixel, of the white noise that would give the same
    filters: Filters
    lasting: NDArray | None = None  # rows of speeds, and of the factor on the variance of a stack at each

    def widening(self, speed: float) -> float:
        """How many times noisier a stack is than its exposures say."""
        return 1.0 if self.lasting is None else float(np.sqrt(np.interp(speed, *self.lasting)))

    @cached_property
    def flux_unit(self) -> float:
        """Counts on the reference scale. Kernels work in this unit, so that float32 suits any image."""
        return float(np.median(self.sigma / self.stack.flux_scale))

    @cached_property
    def gain(self) -> NDArray:
        return (1 / self.sigma).astype(np.float32)

    @cached_property
    def response(self) -> NDArray:
        """Sigmas in each exposure for one `flux_unit` in one pixel."""
        return (self.stack.flux_scale * self.flux_unit / self.sigma).astype(np.float32)

    @cached_property
    def point_response(self) -> NDArray:
        """S/N in each exposure, at full weight, of a point source of one `flux_unit`."""
        return self.response * self.stack.psf_norm

    @cached_property
    def design(self) -> NDArray:
        return seeing_design(self.stack.psf, self.stack.band, self.response.astype(float))

    @cached_property
    def star_errors(self) -> NDArray:
        return star_errors(self.stack.psf, self.stack.band, self.response)

    @property
    def halo(self) -> int:
        """Nearer than this to a window's edge, results depend on the window."""
        return self.filters.radius + smoothing_radius(self.stack.fwhm) * (1 if self.stack.differenced else 2)

    def along(self, bends: NDArray) -> "NoiseModel":
        """For tracks that bend so."""
        return self if bends is self.stack.bends else replace(self, stack=replace(self.stack, bends=bends))

    def exposures_near(self, box: Box) -> NDArray:
        return np.flatnonzero(box.grown(self.halo).meets(self.stack.footprints))


@dataclass(frozen=True)
class Window:
    """Likelihood images (exposure, y, x), before `trust` multiplies both."""

    exposures: NDArray
    snr: NDArray  # psi / sqrt(phi)
    root: NDArray  # sqrt(phi), WEIGHT_STEPS at full weight
    trust: NDArray  # (y, x): under 1 where the residuals scatter more than noise does
    starlight: NDArray


def remove_static(model: NoiseModel, exposures: NDArray, image: NDArray, weight: NDArray) -> StaticSky:
    if model.stack.differenced:
        return StaticSky(*np.zeros((2, *image.shape[1:]), np.float32))
    return subtract_static(
        image, weight, model.gain[exposures], model.design[exposures], model.star_errors[exposures], model.stack.fwhm
    )


def filter_window(model: NoiseModel, exposures: NDArray, image: NDArray, weight: NDArray, sky: StaticSky) -> Window:
    """Turn residuals into likelihood images, in place."""
    response, filters, fwhm = model.response[exposures], model.filters, model.stack.fwhm
    negative, seen = correlate(
        image,
        weight,
        model.gain[exposures],
        response,
        sky.inverse_precision,
        filters.taps[exposures],
        filters.terms[exposures],
    )
    # Scatter is judged on the negative side only, which movers cannot widen.
    seen = smooth(seen, fwhm) + np.float32(1e-20)
    variance = 2 * smooth(negative, fwhm) / seen
    count = seen * float((response**2).sum() / (response**4).sum())
    excess = variance - _SCATTER_SIGNIFICANCE * np.sqrt(2.5 / np.maximum(count, 1))
    if not model.stack.differenced:
        # A slow bright mover digs a trough in the template, which would pass for scatter and hide it.
        star_snr = sky.starlight * float(np.median(response / model.stack.psf_norm[exposures]) / 2)
        most = 1.4 if len(model.stack) == 3 else 4  # Among three, so does any mover that is too faint to clip.
        excess = np.minimum(excess, most + (_WORST_STAR_ERROR * star_snr) ** 2)
    return Window(exposures, image, weight, 1 / np.sqrt(np.maximum(excess, 1)), sky.starlight)


def read_window(model: NoiseModel, exposures: NDArray, box: Box, buffers: Buffers) -> tuple[NDArray, NDArray]:
    """The pixels and weights of `box`, grown by the model's halo."""
    padded = box.grown(model.halo)
    (image,), (weight,) = model.stack.read(exposures, np.array([[padded[::2]]]), padded.shape, buffers)
    return image, weight


def compute_window(model: NoiseModel, exposures: NDArray, image: NDArray, weight: NDArray) -> Window:
    """Turn pixels into likelihood images, in place, on whichever device holds them."""
    return filter_window(model, exposures, image, weight, remove_static(model, exposures, image, weight))


def likelihood_window(model: NoiseModel, box: Box, buffers: Buffers) -> Window | None:
    """The likelihood images of `box` grown by the model's halo, or None where no exposure has data."""
    exposures = model.exposures_near(box)
    return compute_window(model, exposures, *read_window(model, exposures, box, buffers)) if len(exposures) else None
