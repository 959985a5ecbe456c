"""Views of a search's data in which nothing real moves as the bank asks. They store nothing."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.follow import Night, erase
from xstack.cube.chunks import Windows
from xstack.engine.cutouts import Cutouts
from xstack.likelihood.codes import KNEE
from xstack.likelihood.filters import Filters
from xstack.likelihood.packed import Images
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import positions, velocities
from xstack.simd import kernel


@kernel
def _erase_all(out: NDArray, corners: NDArray, night: Night, states: NDArray, radii: NDArray, boxes: NDArray) -> None:
    _, count, height, width = out.shape
    layout = np.empty((count, 5), np.int64)
    for window in range(len(out)):
        for i in range(count):
            layout[i] = i * height * width, corners[window, i, 0], height, corners[window, i, 1], width
        y0, y1, x0, x1 = layout[:, 1].min(), layout[:, 1].max() + height, layout[:, 3].min(), layout[:, 3].max() + width
        for k in range(len(states)):
            if boxes[k, 0] < y1 and boxes[k, 1] > y0 and boxes[k, 2] < x1 and boxes[k, 3] > x0:
                erase(Cutouts(out[window].reshape(-1), layout), night, states[k], radii[k])


@dataclass(frozen=True)
class _Masked(Windows):
    weight: Windows
    dtype: str
    exposure_of_layer: NDArray
    night: Night
    movers: tuple[NDArray, NDArray, NDArray]  # states, radii, and (y0, y1, x0, x1) around each

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        self.weight.read_into(out, layers, corners)
        if len(exposures := self.exposure_of_layer[layers]):
            night = self.night._replace(
                **{name: getattr(self.night, name)[exposures] for name in ("hours", "exposure_h", "bends")}
            )
            _erase_all(out, corners, night, *self.movers)


def without(model: NoiseModel, night: Night, movers: NDArray) -> NoiseModel:
    """With each mover masked where it is in each exposure, so that it leaves no mark on the static sky either."""
    stack, states, radii = model.stack, movers["state"].copy(), movers["radius"].copy()
    reach = radii + np.hypot(*velocities(states, night).T).max(axis=0) * stack.exposure_h.max() / 2 + 1
    paths = positions(states, night)[..., ::-1]
    boxes = (np.stack([paths.min(axis=1), paths.max(axis=1)], axis=2) + reach[:, None, None] * [-1, 1]).reshape(-1, 4)
    weight = _Masked(stack.weight, stack.weight.dtype, stack.exposure_of_layer, night, (states, radii, boxes))
    return replace(model, stack=replace(stack, weight=weight))


@dataclass(frozen=True)
class _Reordered(Windows):
    pixels: Windows
    dtype: str
    order: NDArray

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        self.pixels.read_into(out, self.order[layers], corners)


def retimed(images: Images, mjd_utc: NDArray) -> tuple[Images, NDArray]:
    """The same exposures, said to be taken at other times, and the order that they are then in.

    The static sky and the likelihood images know nothing of time, so they hold as they are.
    """
    model, order = images.model, np.argsort(mjd_utc, kind="stable")
    filters = Filters(model.filters.taps[order], model.filters.terms[order])
    observer = model.stack.observer[np.searchsorted(model.stack.mjd_utc, mjd_utc - 1e-9)]  # It goes with the time.
    stack = replace(model.stack, mjd_utc=mjd_utc, observer=observer).take(order)
    model = replace(model, stack=stack, sigma=model.sigma[order], filters=filters)
    return Images(model, _Reordered(images.pixels, images.pixels.dtype, order), images.trust), order


@kernel
def _negate_codes(packed: NDArray) -> None:
    for p in range(len(packed)):
        packed[p] = packed[p] & 0xFF00 | -min(int(np.int8(packed[p] & 255)), KNEE) & 255


@dataclass(frozen=True)
class _Negated(Windows):
    pixels: Windows
    dtype: str

    def _copy(self, out: NDArray, layers: NDArray, corners: NDArray) -> None:
        self.pixels.read_into(out, layers, corners)
        if out.dtype.kind == "f":
            np.negative(out, out=out)
        else:
            _negate_codes(out.reshape(-1))


def inverted(images: Images) -> Images:
    """With every pixel's sign changed, in the cube and in the likelihood images."""
    stack = images.model.stack
    model = replace(images.model, stack=replace(stack, image=_Negated(stack.image, stack.image.dtype)))
    return Images(model, _Negated(images.pixels, images.pixels.dtype), images.trust)
