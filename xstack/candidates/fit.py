"""Fit position, velocity and flux to the stamps of a track, with each exposure's trailed PSF.

Where the static sky was fitted from the same exposures, the model is projected in the same way, so that
the S/N is standard normal on blank sky and the flux is unbiased, however slow the track.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.hits import hits
from xstack.candidates.projection import sky_under, taken_by_sky
from xstack.candidates.stamps import Geometry, TrackPixels
from xstack.cube.psf import resized
from xstack.cube.resample import SLOPES, TAPS, interpolate, split_position
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import basis, positions, velocities
from xstack.motion.space import Freedom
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
    """Each exposure's PSF, trailed at its own velocity, and large enough to shift over a stamp."""
    stack, radius = model.stack, geometry.shape[1] // 2 + 2 * geometry.slack + 7
    trails = velocity * stack.exposure_h[:, None]
    if (longest := np.hypot(*trails.T).max()) < 0.1 * stack.fwhm:
        return resized(stack.psf, radius)
    nodes, shares = np.polynomial.legendre.leggauss(2 + int(2 * longest / stack.fwhm))
    shifts, border = trails[:, None] * nodes[:, None] / 2, int(longest / 2) + 14
    return _trail(resized(stack.psf, radius + border), shifts, (shares / 2).astype(np.float32), border, TAPS)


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


def render(psf: NDArray, where: NDArray, shape: tuple[int, int], images: int = 1) -> NDArray:
    out = np.empty((images, len(psf), *shape), np.float32)
    _render(psf, where, TAPS, -SLOPES, out)  # A source that moves right samples its PSF further left.
    return out


@dataclass(frozen=True)
class Solution:
    state: NDArray
    flux: float  # in the model's `flux_unit`
    snr: float
    merit: float  # the square of that, less the prior's chi-square
    information: NDArray  # on the flux, and the flux times each free value
    pull: NDArray  # the slope of the log likelihood, likewise
    step: NDArray  # of the state, toward the peak
    rise: float  # its squared length, in sigmas
    products: NDArray  # (exposure, 3, 4), before projection

    @property
    def curve(self) -> NDArray:
        """Each exposure's (A, B)."""
        return self.products[:, 0, [3, 0]].T


class TrackFit:
    """The likelihood of one track's stamps, cut with a source of `flux` at `state` kept out of the static sky."""

    def __init__(self, pixels: TrackPixels, state: NDArray, flux: float, freedom: Freedom) -> None:
        model, geometry, self._corners = pixels.model, pixels.geometry, pixels.layout.corners[:, ::-1]
        self._model, self._geometry, self._freedom = model, geometry, freedom
        self._middle = np.array(geometry.shape[::-1]) // 2
        # In sigmas, for one `flux_unit`.
        response = (model.response * freedom.brightness).astype(np.float32)[:, None, None]
        self._psf = trailed_psf(model, geometry, velocities(state, model.stack)) * response
        self._mover = np.float32(flux) * render(self._psf, self._where(state), geometry.shape)[0]
        self._slopes = basis(model.stack) @ freedom.tangent
        self._chain = np.zeros((len(response), 3, len(freedom.centre) + 1))  # from (source, dx, dy) to the values
        self._chain[:, 0, 0], self._chain[:, 1:, 1:] = 1, self._slopes
        self.stamps = pixels.stamps(self._mover)
        if self.stamps.inverse_precision is not None:
            self._sky = sky_under(self.stamps, model.design)

    def _off_middle(self, state: NDArray) -> NDArray:
        return positions(state, self._model.stack) - self._corners - self._middle

    def _where(self, state: NDArray) -> NDArray:
        """A track's (x, y) on each stamp. In exposures that do not count it may swing far, and is held back."""
        return self._middle + np.clip(self._off_middle(state), -(reach := 2 * self._geometry.slack + 1), reach)

    def within_stamps(self, state: NDArray, reach: float, counted: NDArray) -> bool:
        return bool(np.abs(self._off_middle(state)[counted]).max(initial=0) <= reach + 0.5)

    def hits(self, best: Solution) -> NDArray:
        """The exposures whose light at `best` is a cosmic ray's."""
        stamps, reach = self.stamps, 0.6 * self._model.stack.fwhm + 0.5
        return hits(
            stamps.data, stamps.weight, self._psf, self._where(best.state), np.ascontiguousarray(best.curve), reach
        )

    def evaluate(self, state: NDArray, used: NDArray) -> Solution:
        """The best flux at `state`, from the `used` exposures, and a Gauss-Newton step."""
        stamps, count, (tangent, prior, centre, *_) = self.stamps, len(used), self._freedom
        images = render(self._psf, self._where(state), self._geometry.shape, 3)
        products = _products(
            images.reshape(3, count, -1), stamps.data.reshape(count, -1), stamps.weight.reshape(count, -1)
        )
        chain = (self._chain * used[:, None, None]).reshape(3 * count, -1).T
        information = chain @ (products[..., :3] @ self._chain).reshape(3 * count, -1)
        score = chain @ products[..., 3].ravel()
        if stamps.inverse_precision is not None:
            design, slopes = self._model.design * used[:, None], self._slopes.astype(np.float32, order="C")
            taken = taken_by_sky(self._sky, images, self._mover, stamps.weight, design, slopes)
            information, score = information - taken[:-1, :-1], score - taken[-1, :-1]
        # A track that the template swallows whole has nothing left but rounding error.
        information[0, 0] = max(information[0, 0], 0.02 * products[used, 0, 0].sum(), 1e-30)
        flux, away = score[0] / information[0, 0], state[: len(centre)] - centre
        pull, scale = score - flux * information[0], max(flux, 1e-15)
        normal, held = information.copy(), pull.copy()
        normal[1:, 1:] += prior / scale**2
        held[1:] -= prior @ away / scale
        size = 1 / np.sqrt(np.abs(np.diag(normal)) + 1e-60)  # The values' units differ by many powers of ten.
        step = (np.linalg.lstsq(normal * size * size[:, None], held * size, rcond=1e-9)[0] * size)[1:] / scale
        snr, rise = flux * np.sqrt(information[0, 0]), scale**2 * step @ normal[1:, 1:] @ step
        return Solution(
            state, flux, snr, snr * abs(snr) - away @ prior @ away, information, pull, tangent @ step, rise, products
        )

    def maximise(self, best: Solution, used: NDArray) -> Solution:
        """Climb from `best` to the peak, or to the edge of the stamps."""
        damping, counted = 1.0, used & (best.curve[1] > 0)
        for _ in range(_MOST_STEPS):
            if best.flux <= 0 or damping**2 * best.rise < _CONVERGED:
                break
            state = self._freedom.settle(best.state + damping * best.step)
            inside = self.within_stamps(state, 2 * self._geometry.slack, counted)
            if inside and (trial := self.evaluate(state, used)).merit > best.merit:
                best = trial
            elif (damping := damping / 2) < 0.05:
                break
        return best
