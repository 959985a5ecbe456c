"""Likelihood images in two bytes a pixel.

The low byte is the S/N, signed: linear out to 6 sigma, then four steps to a doubling. The high byte is
sqrt(phi), `FULL_ROOT` at full weight. A pixel with no data is 0.
"""

import numpy as np

SNR_STEPS, LINEAR_SNR, FULL_ROOT = 16, 6, 128
KNEE, KNEE_BITS = SNR_STEPS * LINEAR_SNR, np.float32(LINEAR_SNR).view(np.int32)

_codes = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.int32)
_above = (KNEE_BITS + ((_codes - KNEE) << 21) + (1 << 20)).view(np.float32)
SNR_OF_CODE = np.where(_codes > KNEE, _above, _codes / SNR_STEPS)
