"""Correlate each exposure with its own PSF, as a sum of separable terms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.cube.psf import resized
from xstack.cube.schema import WEIGHT_STEPS
from xstack.simd import kernel, load, splat, store

_LANES = 64
_LEAST_PHI = np.float32(0.02)  # Less of the PSF than this on good pixels counts as no data.
_ZERO, _ONE, _STEPS = np.float32(0), np.float32(1), np.float32(WEIGHT_STEPS)


@dataclass(frozen=True)
class Filters:
    """For each exposure, its PSF scaled to unit norm (kind 0) and the square of that (kind 1)."""

    taps: NDArray  # (exposure, kind, term, y or x, tap)
    terms: NDArray  # (exposure, kind)

    @property
    def radius(self) -> int:
        return self.taps.shape[-1] // 2


def enclosing_radius(psf: NDArray, share: NDArray, loss: float) -> int:
    """The half-width of the smallest square that keeps all but `loss` of the information."""
    power = np.einsum("i,iyx->yx", share / (psf**2).sum(axis=(1, 2)), psf**2)
    radii = range(1, psf.shape[-1] // 2)
    return next((r for r in radii if resized(power, r).sum() >= 1 - loss), psf.shape[-1] // 2)


def _separate(kernels: NDArray, loss: float) -> tuple[NDArray, NDArray]:
    down, strength, across = np.linalg.svd(kernels)
    power = np.cumsum(strength**2, axis=1) / (strength**2).sum(axis=1, keepdims=True)
    terms = np.minimum((power < 1 - loss).sum(axis=1) + 1, strength.shape[1])
    strength = strength * (np.arange(strength.shape[1]) < terms[:, None])
    return np.stack([down.transpose(0, 2, 1) * strength[..., None], across], axis=2), terms


def make_filters(psf: NDArray, share: NDArray, loss: float) -> Filters:
    """The cheapest filters that give up no more than about `loss` of the S/N."""
    psi, psi_terms = _separate(resized(psf, enclosing_radius(psf, share, loss / 2)).astype(float), 1.5 * loss)
    square = np.einsum("ity,itx->iyx", psi[:, :, 0], psi[:, :, 1]) ** 2
    norm = square.sum(axis=(1, 2))
    phi, phi_terms = _separate(square, loss / 10)
    psi[:, :, 0] /= np.sqrt(norm)[:, None, None]
    phi[:, :, 0] /= phi.sum(axis=3).prod(axis=2).sum(axis=1)[:, None, None]
    terms = np.column_stack([psi_terms, phi_terms])
    return Filters(np.stack([psi, phi], axis=1)[:, :, : terms.max()].astype(np.float32, order="C"), terms)


@kernel
def _correlate_row(ring: NDArray, oldest: int, taps: NDArray, terms: int, line: NDArray, out: NDArray) -> None:
    """One row of output from a ring of input rows. `line` is scratch, with zeros at both ends."""
    size, pitch = ring.shape
    for term in range(terms):
        for x in range(0, pitch, _LANES):
            sums, row = splat(_ZERO, _LANES), oldest
            for k in range(size):
                sums += load(ring, row * pitch + x, _LANES) * splat(taps[term, 0, k], _LANES)
                row = row + 1 if row + 1 < size else 0
            store(line, size // 2 + x, sums)
        for x in range(0, pitch, _LANES):
            sums = load(out, x, _LANES) if term else splat(_ZERO, _LANES)
            for k in range(size):
                sums += load(line, x + k, _LANES) * splat(taps[term, 1, k], _LANES)
            store(out, x, sums)


@kernel
def correlate(
    image: NDArray,
    weight: NDArray,
    gain: NDArray,
    response: NDArray,
    inverse_precision: NDArray,
    taps: NDArray,
    terms: NDArray,
) -> tuple[NDArray, NDArray]:
    """Replace `image` by psi / sqrt(phi), and `weight` by sqrt(phi) relative to full weight.

    This is correlation, not convolution: PSFs are not symmetric. Returns, for each pixel, the information-
    weighted sum of squared negative S/N over the exposures, and the sum of those weights.
    """
    count, height, width = image.shape
    size, pitch = taps.shape[-1], (width + _LANES - 1) // _LANES * _LANES
    rings, out = np.zeros((2, size, pitch), np.float32), np.empty((2, pitch), np.float32)
    line, psi, phi = np.zeros(pitch + size, np.float32), out[0], out[1]
    negative, seen = np.zeros((height, width), np.float32), np.zeros((height, width), np.float32)
    for i in range(count):
        g, square = gain[i], response[i] * response[i]
        rings.fill(0)
        for y in range(height + size // 2):
            light, share = rings[0, y % size], rings[1, y % size]
            if y < height:
                row, steps, leverage = image[i, y], weight[i, y], inverse_precision[y]
                for x in range(width):
                    valid = (steps[x] > 0) & (abs(row[x]) < np.inf)
                    w = np.float32(steps[x]) / _STEPS if valid else _ZERO
                    light[x] = w * g * row[x] if valid else _ZERO
                    # The template holds part of this pixel, and took that part of its signal and variance.
                    share[x] = w * (_ONE - w * square * leverage[x])
            else:
                light.fill(0)
                share.fill(0)
            done = y - size // 2
            if done < 0:
                continue
            for kind in range(2):
                _correlate_row(rings[kind], (y + 1) % size, taps[i, kind], terms[i, kind], line, out[kind])
            row, steps, below, counted = image[i, done], weight[i, done], negative[done], seen[done]
            for x in range(width):
                valid = phi[x] > _LEAST_PHI
                root = np.sqrt(phi[x] if valid else _ONE)
                snr = psi[x] / root if valid else _ZERO
                row[x] = snr
                steps[x] = np.int32(root * _STEPS + np.float32(0.5) if valid else _ZERO)
                below[x] += square * snr * snr if snr < 0 else _ZERO
                counted[x] += square if valid else _ZERO
    return negative, seen
