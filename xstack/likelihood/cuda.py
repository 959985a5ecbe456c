"""The likelihood stage's primitives on a GPU. Each does what its namesake does on the CPU."""

from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from xstack import gpu
from xstack.cube.schema import WEIGHT_STEPS
from xstack.devices import on_host
from xstack.likelihood import codes, filters, static

KERNELS = gpu.Kernels(
    __file__,
    "likelihood.cu",
    WEIGHT_STEPS=WEIGHT_STEPS,
    LEAST_PHI=float(filters.LEAST_PHI),
    **{name: getattr(static, name) for name in ("MOST_TERMS", "OUTLIER", "BRIGHT_OUTLIER", "DARK_CONTRAST")},
    **{name: getattr(codes, name) for name in ("SNR_STEPS", "LINEAR_SNR", "FULL_ROOT", "KNEE", "KNEE_BITS")},
)


def smooth(values: NDArray, fwhm: float) -> NDArray:
    gaussian_filter = import_module("cupyx.scipy.ndimage").gaussian_filter
    return gaussian_filter(values, static.SMOOTHING * fwhm, mode="nearest", radius=static.smoothing_radius(fwhm))


def mean_sky(image: NDArray, weight: NDArray, gain: NDArray, response: NDArray) -> tuple:
    maps = tuple(gpu.empty(image.shape[1:], np.float32) for _ in range(3))
    KERNELS.launch("mean_sky", (1, 1, maps[0].size), image, weight, len(image), gain, response, *maps)
    return maps


def robust_sky(
    image: NDArray,
    weight: NDArray,
    gain: NDArray,
    design: NDArray,
    errors: NDArray,
    pixels: NDArray,
    light: NDArray,
    final: bool,
) -> NDArray:
    out, kept = gpu.empty((2, len(pixels)), np.float32), gpu.empty((len(image), len(pixels)), np.uint8)
    exposures, limits = (gain, design, design.shape[1], errors), (static.attempts(final), static.contrast(len(image)))
    KERNELS.launch(
        "robust_sky",
        (1, 1, len(pixels)),
        image,
        weight,
        *image.shape,
        *exposures,
        pixels,
        light,
        final,
        *limits,
        kept,
        out,
    )
    return out


def subtract(image: NDArray, template: NDArray, counts: NDArray) -> None:
    KERNELS.launch("subtract", (len(image), 1, len(template)), image, template, counts)


def correlate(
    image: NDArray,
    weight: NDArray,
    gain: NDArray,
    response: NDArray,
    inverse_precision: NDArray,
    taps: NDArray,
    _terms: NDArray,
) -> tuple[NDArray, NDArray]:
    inputs, maps = gpu.empty((*image.shape, 2), np.float32), gpu.empty((2, *image.shape[1:]), np.float32)
    KERNELS.launch("weigh", (len(image), 1, maps[0].size), image, weight, gain, response, inverse_precision, inputs)
    # Whole filters, not separable terms: a GPU has arithmetic to spare, and a second pass would cost memory.
    whole = np.einsum("ikty,iktx->iyxk", taps[:, :, :, 0], taps[:, :, :, 1])
    KERNELS.launch(
        "correlate", (1, *image.shape[1:]), inputs, len(image), whole, taps.shape[-1], response, image, weight, maps
    )
    return maps[0], maps[1]


def pack(
    snr: NDArray, root: NDArray, trust: NDArray, halo: int, slots: NDArray, top: int, left: int, out: NDArray
) -> None:
    count, rows, columns = shape = len(snr), snr.shape[1] - 2 * halo, snr.shape[2] - 2 * halo
    packed = gpu.empty((count, rows, columns), np.uint16)
    KERNELS.launch("pack", shape, snr, root, trust, halo, packed)
    out[slots, top : top + rows, left : left + columns] = on_host(packed)
