"""Which pixels a mask plane says are unusable. A bit that only describes a pixel must not hide a mover."""

import re

import numpy as np
from astropy.io.fits import Header
from numpy.typing import NDArray

_FAULT = re.compile(
    r"BAD|\bSAT|\bCR\b|COSMIC|CRAY|NO[N ]? ?DATA|EDGE|INTRP|INTERP|NAN\b|STREAK|TRACK|TRAIL|CROSSTALK|HOT\b|HOTPIX|COLD"
    r"|DEAD|NOISY|RESPONSIV|SPIKE|GHOST|HALO|BLEED|BLOOM|NONFUNC|MISSING|PERSIST|DEFECT|DO NOT USE|\bDIP\b|INVALID"
)
_NO_FAULT = re.compile(r"DETECTED|SENSOR EDGE")
# HST's and JWST's pipelines name no bits. HST's 4096 and 8192 mark whatever differs between exposures.
_IGNORED_BY_TELESCOPE = {"HST": 64 | 4096 | 8192, "JWST": ~(1 | 512), "ROMAN": ~(1 | 512)}
_NOIRLAB_TRANSIENT, _NOIRLAB_LAST_CODE = 7, 8
_USUAL_SHARE, _SAMPLE_SIDE = 0.75, 256


def _named_bits(header: Header) -> dict[int, str]:
    names = {}
    for key in header:
        if key.startswith("MP_") and isinstance(header[key], int):
            names[header[key]] = key[3:]
        elif match := re.fullmatch(r"(MSKN|BIT)_?(\d+)", key):
            value, place = header[key], int(match[2])
            if match[1] == "MSKN" and isinstance(flag := header.get(f"MSKM{match[2]}"), int):
                place = flag.bit_length() - 1
            names[place] = value if isinstance(value, str) else header.comments[key]
    return {bit: re.sub(r"[_-]", " ", name.upper()) for bit, name in names.items() if 0 <= bit < 64}


def _any_but(flags: NDArray, ignored: int) -> NDArray:
    return flags & flags.dtype.type(~ignored & np.iinfo(flags.dtype).max) != 0


def _usual_bits(flags: NDArray, image: NDArray) -> int:
    """The bits that are set on most of the pixels that hold data, and so cannot mean a fault."""
    sample = tuple(slice(None, None, length // _SAMPLE_SIDE | 1) for length in flags.shape)
    live = flags[sample][np.abs(image[sample]) > 0]
    present = int(np.bitwise_or.reduce(live))
    bits = (1 << place for place in range(present.bit_length()) if present >> place & 1)
    return sum(bit for bit in bits if np.count_nonzero(live & bit) > _USUAL_SHARE * live.size)


def bad_pixels(flags: NDArray, header: Header, primary: Header, image: NDArray) -> NDArray:
    """`flags` are unsigned integers, and `header` is theirs."""
    if names := _named_bits(header) or _named_bits(primary):
        return _any_but(flags, sum(1 << b for b, n in names.items() if _NO_FAULT.search(n) or not _FAULT.search(n)))
    if (telescope := str(primary.get("TELESCOP")).strip().upper()) in _IGNORED_BY_TELESCOPE:
        return _any_but(flags, _IGNORED_BY_TELESCOPE[telescope])
    if usual := _usual_bits(flags, image):
        others = _any_but(flags, usual)
        return others if others.any() else flags == 0  # 1 is good
    if primary.get("PRODTYPE") == "dqmask" and flags.max() <= _NOIRLAB_LAST_CODE:  # codes, not bits
        return (flags != 0) & (flags != _NOIRLAB_TRANSIENT)
    return flags != 0
