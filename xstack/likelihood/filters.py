"""Correlate each exposure with its own PSF, as a sum of separable terms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.cube.psf import resized
from xstack.cube.schema import WEIGHT_STEPS
from xstack.devices import twin
from xstack.simd import aligned_zeros, kernel, load, splat, store

_LANES = 64
LEAST_PHI = np.float32(0.02)  # Less of the PSF than this on good pixels counts as no data.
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
def _correlate_row(
    rings: NDArray, oldest: int, taps: NDArray, terms: NDArray, i: int, lines: NDArray, out: NDArray
) -> None:
    """One row of psi and of phi, from rings of input rows. `lines` is scratch, with zeros at both ends."""
    _, size, pitch = rings.shape
    margin = (lines.shape[1] - pitch) // 2
    for term in range(max(terms[i, 0], terms[i, 1])):
        for kind in range(2):
            for x in range(0, pitch if term < terms[i, kind] else 0, _LANES):
                sums, row = splat(_ZERO, _LANES), oldest
                for k in range(size):
                    tap = splat(taps[i, kind, term, 0, k], _LANES)
                    sums += load(rings, (kind * size + row) * pitch + x, _LANES) * tap
                    row = row + 1 if row + 1 < size else 0
                store(lines, kind * lines.shape[1] + margin + x, sums)
        for kind in range(2):
            for x in range(0, pitch if term < terms[i, kind] else 0, _LANES):
                sums = load(out, kind * pitch + x, _LANES) if term else splat(_ZERO, _LANES)
                start = kind * lines.shape[1] + margin - size // 2 + x
                for k in range(size):
                    sums += load(lines, start + k, _LANES) * splat(taps[i, kind, term, 1, k], _LANES)
                store(out, kind * pitch + x, sums)


@twin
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
    rings, out = (aligned_zeros(2 * size * pitch).reshape(2, size, pitch), aligned_zeros(2 * pitch).reshape(2, pitch))
    lines = aligned_zeros(2 * (pitch + 2 * (size // 32 + 1) * 16)).reshape(2, -1)
    negative, seen = np.zeros((height, width), np.float32), np.zeros((height, width), np.float32)
    for i in range(count):
        g, square = gain[i], response[i] * response[i]
        rings.fill(0)
        for y in range(height + size // 2):
            slot, source, done = (np.uintp(y % size), np.uintp(min(y, height - 1)), np.uintp(max(y - size // 2, 0)))
            per_step = _ONE / _STEPS if y < height else _ZERO
            for x in range(width):
                value, w = image[i, source, x], np.float32(weight[i, source, x]) * per_step
                valid = (w > 0) & (abs(value) < np.inf)
                value, w = value if valid else _ZERO, w if valid else _ZERO
                rings[0, slot, x] = w * g * value
                # The template holds part of this pixel, and took that part of its signal and variance.
                rings[1, slot, x] = w * (_ONE - w * square * inverse_precision[source, x])
            if y < size // 2:
                continue
            _correlate_row(rings, (y + 1) % size, taps, terms, i, lines, out)
            for x in range(width):
                psi, phi = out[0, x], out[1, x]
                covered = _ONE if phi > LEAST_PHI else _ZERO
                inverse = covered / np.sqrt(phi if phi > LEAST_PHI else _ONE)
                snr = psi * inverse
                image[i, done, x], weight[i, done, x] = (snr, np.int32(phi * inverse * _STEPS + np.float32(0.5)))
                negative[done, x] += square * snr * (snr if snr < 0 else _ZERO)
                seen[done, x] += square * covered
    return negative, seen
