"""Point-spread functions: measured on stars, taken from a file, or Gaussian."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import erf

from xstack.cube.resample import TAPS, centred_stamps
from xstack.cube.stars import FWHM_PER_SIGMA, adaptive_moments

_RADIUS_IN_FWHM = 3.5
_MOST_STACKED, _BRIGHTEST_WING = 100, 2e-3


def _radius(fwhm: float) -> int:
    return int(np.ceil(_RADIUS_IN_FWHM * fwhm))


def resized(psf: NDArray, radius: int) -> NDArray:
    """Crop or pad the last two axes about their centre."""
    extra = radius - psf.shape[-1] // 2
    if extra < 0:
        return np.ascontiguousarray(psf[..., -extra:extra, -extra:extra])
    padded = np.zeros((*psf.shape[:-2], 2 * radius + 1, 2 * radius + 1), psf.dtype)
    padded[..., extra : extra + psf.shape[-2], extra : extra + psf.shape[-1]] = psf
    return padded


def gaussian_psf(fwhm: float) -> NDArray:
    """A Gaussian whose width, pixel response included, is `fwhm`."""
    sigma = np.sqrt(max((fwhm / FWHM_PER_SIGMA) ** 2 - 1 / 12, 0.01))
    edges = np.arange(-_radius(fwhm), _radius(fwhm) + 2) - 0.5
    profile = np.diff(erf(edges / (sigma * np.sqrt(2)))) / 2
    return np.outer(profile, profile).astype(np.float32)


def psf_fwhm(psf: NDArray) -> float:
    """The width of the best-fitting round Gaussian."""
    padded = np.pad(psf, max(psf.shape)).astype(np.float32)
    guess = psf.sum() / np.sqrt(4 * np.pi * (psf**2).sum())
    y, x = (np.array(padded.shape) - 1) / 2
    sigma = adaptive_moments(padded, np.ones(padded.shape, np.uint16), x, y, float(guess), 0.0)[2]
    return FWHM_PER_SIGMA * float(sigma if np.isfinite(sigma) else guess)


def psf_elongation(psf: NDArray) -> float:
    """The ratio of the axes of its bright part."""
    light = np.maximum(psf - 0.2 * psf.max(), 0).ravel()
    low, high = np.linalg.eigvalsh(np.cov(np.indices(psf.shape).reshape(2, -1), aweights=light, ddof=0)) + 1 / 12
    return float(np.sqrt(high / low))


def psf_shoulder(psf: NDArray) -> float:
    """The mean of the two pixels beside the peak, over the peak, along the sharper axis."""
    padded = np.pad(psf, 1)
    y, x = np.unravel_index(padded.argmax(), padded.shape)
    return float(min(padded[y - 1, x] + padded[y + 1, x], padded[y, x - 1] + padded[y, x + 1]) / (2 * psf.max()))


def to_canvas(psf: NDArray, linear: NDArray) -> NDArray:
    """Turn a PSF in detector pixels to the canvas, given d(detector) / d(canvas)."""
    radius = int(np.ceil(min(max(psf.shape) / 2, 2 * _radius(psf_fwhm(psf))) / np.sqrt(abs(np.linalg.det(linear)))))
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    where = np.einsum("ab,byx->ayx", linear[::-1, ::-1], offsets) + (np.array(psf.shape)[:, None, None] - 1) / 2
    turned = ndimage.map_coordinates(psf.astype(float), where, order=5, mode="grid-constant")
    return (turned / turned.sum()).astype(np.float32)


def _fluxes(stamps: NDArray, psf: NDArray) -> NDArray:
    return np.einsum("kyx,yx->k", stamps, psf) / (psf**2).sum()


def measure_psf(
    image: NDArray, xy: NDArray, isolated: NDArray, fwhm: float, noise: float
) -> tuple[NDArray, NDArray] | None:
    """Stack the stars at `xy` into a PSF. Returns it and each star's flux (NaN if unmeasured), or None."""
    radius = _radius(fwhm)
    stamps = centred_stamps(image, xy, radius, TAPS)
    usable = np.flatnonzero(np.isfinite(stamps[:, 0, 0]))
    if isolated[usable].sum() >= max(3, min(10, len(usable) / 2)):
        usable = usable[isolated[usable]]
    if len(usable) < 2:
        return None
    distance = np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1])
    chosen = stamps[usable[:_MOST_STACKED]]
    flux = _fluxes(chosen, gaussian_psf(fwhm))[:, None, None]
    if not (flux > 0).all():
        return None
    shapes = chosen / flux
    # The bright half sets the shape against which neighbours and defects are cut from every star.
    rough = np.median(shapes[: max(3, len(shapes) // 2)], axis=0)
    variance = (noise / flux) ** 2 + (0.03 * rough) ** 2 + (2e-4 * rough.max()) ** 2
    rough_variance = 1.6 * np.median(variance[: max(3, len(shapes) // 2)], axis=0) / max(3, len(shapes) // 2)
    share = ((shapes - rough) ** 2 < 16 * (variance + rough_variance)) / variance
    precision = share.sum(axis=0) + 1e-30
    psf = (share * shapes).sum(axis=0) / precision
    # Where the stack is mostly noise, its mean around each ring is the better estimate.
    ring = np.rint(distance).astype(int).ravel()
    count = np.bincount(ring)
    radii, means = np.bincount(ring, distance.ravel()) / count, np.bincount(ring, psf.ravel()) / count
    smooth = np.interp(distance, radii, means)
    scatter = (np.bincount(ring, ((psf - smooth) ** 2 * precision).ravel()) / count)[ring].reshape(psf.shape)
    trust = np.where(distance < fwhm, 1, np.clip(1 - 1.5 / (scatter + 1e-30), 0, 1))
    psf = (smooth + trust * (psf - smooth)) * (distance <= radius + 0.5)
    # No wing is this bright so far out. In a crowd, the neighbours lift the whole stamp.
    psf -= max(means[radius - 1 : radius + 1].mean() - _BRIGHTEST_WING * psf.max(), 0) * (distance <= radius + 0.5)
    if not psf.sum() > 0.5:
        return None
    psf = (psf / psf.sum()).astype(np.float32)
    return psf, _fluxes(stamps, psf)
