"""The peaks of the stack about a predicted path, from which fits start."""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import irfft2, rfft2
from scipy.ndimage import maximum_filter

from xstack.candidates.fit import render, trailed_psf
from xstack.candidates.stamps import TrackPixels, read_tracks
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import positions, velocities

_CELL_FWHM, _WINGS_FWHM = 4.0, 1.3  # A wide disc is read in cells, which bounds the memory.
_PEAKS = 3  # The highest may be one exposure's cosmic ray, which only the fit leaves out.


def _snr_map(pixels: TrackPixels, state: NDArray, light: NDArray, half: int) -> NDArray:
    """At whole pixels from a track, out to `half`. It is rough: the static sky's share is not allowed for."""
    model, shape = pixels.model, pixels.geometry.shape
    psf = trailed_psf(model, pixels.geometry, velocities(state, model.stack))
    (source,) = render(psf, positions(state, model.stack) - pixels.layout.corners[:, ::-1], shape)
    source *= (model.response * light)[:, None, None]
    stamps = pixels.stamps(np.zeros_like(source))
    a, b = (
        np.roll(irfft2((rfft2(image) * rfft2(kernel).conj()).sum(axis=0), shape), half, (0, 1))
        for image, kernel in ((stamps.data * stamps.weight, source), (stamps.weight, source**2))
    )
    return (a / np.sqrt(np.maximum(b, 1e-3 * b.max()) + 1e-30))[: 2 * half + 1, : 2 * half + 1]


def peaks(model: NoiseModel, state: NDArray, light: NDArray, radius_px: float, voxels: float) -> NDArray:
    """Offsets (peak, (x, y)) of the highest few within about `radius_px`."""
    fwhm, reach = model.stack.fwhm, radius_px + 0.5
    half = int(min(reach, _CELL_FWHM * fwhm))
    side = 2 * half + 1
    rings = int(np.ceil((int(reach) - half) / side))
    cells = np.indices((2 * rings + 1,) * 2).reshape(2, -1).T - rings
    cells = cells[np.hypot(*np.maximum(np.abs(cells) * side - half, 0).T) <= reach]
    states = state + np.pad(cells * side, ((0, 0), (0, len(state) - 2)))
    snr = np.full(((2 * rings + 1) * side,) * 2, -np.inf)
    read = read_tracks(model, None, states, voxels, _WINGS_FWHM + half / fwhm)
    for (left, top), own, pixels in zip((cells + rings) * side, states, read, strict=True):
        snr[top : top + side, left : left + side] = _snr_map(pixels, own, light, half)
    offsets = np.moveaxis(np.indices(snr.shape)[::-1] - len(snr) // 2, 0, -1)
    snr[np.linalg.norm(offsets, axis=-1) > reach] = -np.inf
    highest = (snr == maximum_filter(snr, 3)) & np.isfinite(snr)
    return offsets[highest][np.argsort(-snr[highest], kind="stable")[:_PEAKS]]
