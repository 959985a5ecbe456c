"""How much noise a fake's own light brings."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xstack.cube.stack import Stack

_LEAST_SKY = 3  # times the noise. A lower background has been subtracted, or does not set the noise.


def variance_per_count(cube: xr.Dataset, stack: Stack, gain: float | None) -> NDArray:
    """For each exposure, one over its electrons per count; 0 where that is not known.

    The header's gain ignores any later scaling, and the sky's ratio of variance to level includes read noise.
    Both err mostly toward too much noise, so the smaller is used.
    """
    if gain is not None:
        return np.full(len(stack), 1 / gain)
    listed = cube[["file", "background"]].isel(exposure=stack.layers).compute(scheduler="synchronous")
    gains = {row["file"]: row.get("gain") for row in cube.attrs.get("exposures", [])}
    stated = 1 / np.array([gains.get(str(file)) for file in listed.file.values], float)
    stated[stated > stack.noise] = np.nan  # Less than one electron of noise: the pixels are in other units.
    sides = np.diff(stack.detector_boxes.reshape(-1, 2, 2))[..., 0]
    pixel_area = np.abs(np.linalg.det(stack.to_detector[:, 1:3])) * 4 / sides.prod(axis=1)
    level = listed.background.values * pixel_area
    from_sky = stack.noise**2 / np.where((level > _LEAST_SKY * stack.noise) & (not stack.differenced), level, np.nan)
    return np.nan_to_num(np.fmin(stated, from_sky))
