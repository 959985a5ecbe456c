"""Fit position, velocity and flux to the stamps of a track, with each exposure's trailed PSF.

Where the static sky was fitted from the same exposures, the model is projected in the same way, so that
the S/N is standard normal on blank sky and the flux is unbiased, however slow the track.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.hits import hits
from xstack.candidates.peel import positions
from xstack.candidates.projection import sky_under, taken_by_sky
from xstack.candidates.stamps import Geometry, TrackPixels
from xstack.cube.psf import resized
from xstack.cube.resample import SLOPES, TAPS, interpolate, split_position
from xstack.likelihood.window import NoiseModel
from xstack.simd import kernel

_MOST_STEPS = 25
_CONVERGED = 2e-3  # the squared length of a step, in sigmas


@kernel
def _trail(psf: NDArray, shifts: NDArray, shares: NDArray, border: int, taps: NDArray) -> NDArray:
    """Average each PSF over `shifts` (exposure, point, (x, y)), dropping a `border`."""
    side = psf.shape[1] - 2 * border
    out, part = (np.zeros((len(psf), side, side), np.float32), np.empty((side, (side + 7) // 8 * 8), np.float32))
    for i in range(len(psf)):
        for k in range(len(shares)):
            column, x_phase = split_position(border - shifts[i, k, 0])
            row, y_phase = split_position(border - shifts[i, k, 1])
            interpolate(psf[i], row, column, taps[y_phase], taps[x_phase], part)
            for y in range(side):
                for x in range(side):
                    out[i, y, x] += shares[k] * part[y, x]
    return out


def trailed_psf(model: NoiseModel, geometry: Geometry, velocity: NDArray) -> NDArray:
    """Each exposure's image of one `flux_unit`, in sigmas, large enough to shift over a stamp."""
    stack, radius = model.stack, geometry.shape[1] // 2 + 2 * geometry.slack + 7
    longest = np.hypot(*velocity) * stack.exposure_h.max()
    if longest < 0.1 * stack.fwhm:
        return resized(stack.psf, radius) * model.response[:, None, None]
    nodes, shares = np.polynomial.legendre.leggauss(2 + int(2 * longest / stack.fwhm))
    shifts, border = stack.exposure_h[:, None, None] * nodes[:, None] / 2 * velocity, int(longest / 2) + 14
    psf = _trail(resized(stack.psf, radius + border), shifts, (shares / 2).astype(np.float32), border, TAPS)
    return psf * model.response[:, None, None]


@kernel
def _render(psf: NDArray, where: NDArray, taps: NDArray, slopes: NDArray, out: NDArray) -> None:
    """Fill `out` (3, exposure, y, x) with a source at `where` on each stamp, and its change with x and y."""
    middle = psf.shape[1] // 2
    for i in range(len(psf)):
        (column, x_phase), (row, y_phase) = (split_position(middle - where[i, 0]), split_position(middle - where[i, 1]))
        interpolate(psf[i], row, column, taps[y_phase], taps[x_phase], out[0, i])
        if len(out) > 1:
            interpolate(psf[i], row, column, taps[y_phase], slopes[x_phase], out[1, i])
            interpolate(psf[i], row, column, slopes[y_phase], taps[x_phase], out[2, i])


@kernel
def _products(basis: NDArray, data: NDArray, weight: NDArray) -> NDArray:
    """For each exposure, the weighted products of the three basis images with each other and the data."""
    out = np.empty((len(data), 3, 4))
    for i in range(len(data)):
        for j in range(3):
            for k in range(j, 4):
                first, second, weights, total = (
                    basis[j, i],
                    data[i] if k == 3 else basis[k, i],
                    weight[i],
                    np.float32(0),
                )
                for p in range(len(weights)):
                    total += weights[p] * first[p] * second[p]
                out[i, j, k] = total
                if k < 3:
                    out[i, k, j] = total
    return out


def offsets_in(corners: NDArray, state: NDArray, hours: NDArray) -> NDArray:
    """A track's (x, y) on each stamp."""
    return positions(state, hours) - corners[:, ::-1]


def render(psf: NDArray, where: NDArray, shape: tuple[int, int], images: int = 1) -> NDArray:
    out = np.empty((images, len(psf), *shape), np.float32)
    _render(psf, where, TAPS, -SLOPES, out)  # A source that moves right samples its PSF further left.
    return out


@dataclass(frozen=True)
class Solution:
    state: NDArray
    flux: float  # in the model's `flux_unit`
    snr: float
    information: NDArray  # 5 x 5, on (flux, and flux times x, y, vx, vy)
    step: NDArray  # toward the peak
    products: NDArray  # (exposure, 3, 4), before projection

    @property
    def curve(self) -> NDArray:
        """Each exposure's (A, B)."""
        return self.products[:, 0, [3, 0]].T


class TrackFit:
    """The likelihood of one track's stamps, cut with a source of `flux` at `state` kept out of the static sky.

    The first `free` of (x, y, vx, vy) are fitted.
    """

    def __init__(self, pixels: TrackPixels, state: NDArray, flux: float, free: int = 4) -> None:
        model, geometry = pixels.model, pixels.geometry
        self._model, self._geometry, self._hours, self._free = model, geometry, model.stack.hours, free
        self._psf = trailed_psf(model, geometry, state[2:])
        where = offsets_in(pixels.layout.corners, state, self._hours)
        self._mover = np.float32(flux) * render(self._psf, where, geometry.shape)[0]
        self.stamps = pixels.stamps(self._mover)
        if self.stamps.inverse_precision is not None:
            self._sky = sky_under(self.stamps, model.design)

    def within_stamps(self, state: NDArray, reach: float) -> bool:
        middle = np.array(self._geometry.shape[::-1]) // 2
        return bool(np.abs(offsets_in(self.stamps.corners, state, self._hours) - middle).max() <= reach + 0.5)

    def hits(self, best: Solution) -> NDArray:
        """The exposures whose light at `best` is a cosmic ray's."""
        stamps, reach = self.stamps, 0.6 * self._model.stack.fwhm + 0.5
        where = offsets_in(stamps.corners, best.state, self._hours)
        return hits(stamps.data, stamps.weight, self._psf, where, np.ascontiguousarray(best.curve), reach)

    def evaluate(self, state: NDArray, used: NDArray) -> Solution:
        """The best flux at `state`, from the `used` exposures, and a Gauss-Newton step."""
        stamps, hours, count = self.stamps, self._hours, len(self._hours)
        where = offsets_in(stamps.corners, state, hours)
        images = render(self._psf, where, self._geometry.shape, 3)
        products = _products(
            images.reshape(3, count, -1), stamps.data.reshape(count, -1), stamps.weight.reshape(count, -1)
        )
        order, factor = [0, 1, 2, 1, 2], np.column_stack([used, used, used, used * hours, used * hours])
        information = np.einsum("ijk,ij,ik->jk", products[:, order][:, :, order], factor, factor)
        score = (products[:, order, 3] * factor).sum(axis=0)
        if stamps.inverse_precision is not None:
            taken = taken_by_sky(
                self._sky, images, self._mover, stamps.weight, self._model.design * used[:, None], hours
            )
            information, score = information - taken[:5, :5], score - taken[5, :5]
        # A track that the template swallows whole has nothing left but rounding error.
        information[0, 0] = max(information[0, 0], 0.02 * products[used, 0, 0].sum(), 1e-30)
        flux = score[0] / information[0, 0]
        step, free = np.zeros(5), slice(self._free + 1)
        step[free] = np.linalg.lstsq(information[free, free], (score - flux * information[0])[free], rcond=1e-12)[0]
        step = step[1:] / max(flux, 1e-30)
        return Solution(state, flux, flux * np.sqrt(information[0, 0]), information, step, products)

    def maximise(self, best: Solution, used: NDArray) -> Solution:
        """Climb from `best` to the peak, or to the edge of the stamps."""
        damping = 1.0
        for _ in range(_MOST_STEPS):
            step = damping * best.step
            if best.flux <= 0 or best.flux**2 * step @ best.information[1:, 1:] @ step < _CONVERGED:
                break
            state = best.state + step
            inside = self.within_stamps(state, 2 * self._geometry.slack)
            if inside and (trial := self.evaluate(state, used)).snr > best.snr:
                best = trial
            elif (damping := damping / 2) < 0.05:
                break
        return best
