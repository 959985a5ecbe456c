"""Follow-up on a GPU: every survivor climbs at once, and only those that reach a peak go on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack import gpu
from xstack.devices import on_host

KERNELS = gpu.Kernels(__file__, "follow.cu")
_SLACK = 0.05  # in S/N, so that rounding drops no seed that the CPU would keep


def promising(values: NDArray, layout: NDArray, night: Any, seeds: NDArray, keep: float) -> NDArray:
    if seeds.shape[1] > 5:  # Tracks that bend are left to the CPU.
        return seeds
    passed = gpu.empty(len(seeds), np.uint8)
    exposures = (values, layout, len(layout), night.hours, night.exposure_h, night.response, night.snr_of_code)
    metric = (night.sigma, night.speeds, night.kept, len(night.kept))
    KERNELS.launch("climb", (1, 1, len(seeds)), *exposures, *metric, seeds, keep, _SLACK, passed)
    return seeds[on_host(passed) > 0]
