"""Read an exposure's pixels, with its mask and variance."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from xstack.cube.frame import Chip, Frame
from xstack.cube.header import open_fits
from xstack.errors import InputError
from xstack.paths import is_local, locate, reaching

# Named mask bits (MP_* cards) that say the pixel is unusable. The rest, such as DETECTED, only describe it.
_BAD_BITS = ("BAD", "SAT", "CR", "NO_DATA", "EDGE", "INTRP", "UNMASKEDNAN", "STREAK", "CROSSTALK")


@dataclass
class Planes:
    image: NDArray  # float32, NaN where masked
    variance: NDArray | None
    psf: NDArray | None


def checksum(path: str) -> str:
    if not is_local(where := locate(path)):
        with reaching(where):
            return xxhash.xxh3_128_hexdigest(where.read_bytes())
    with where.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return xxhash.xxh3_128_hexdigest(content)


def _physical(hdu: Any) -> NDArray:
    scale, zero, blank = hdu.header.get("BSCALE", 1), hdu.header.get("BZERO", 0), hdu.header.get("BLANK")
    stored = hdu.data.reshape(hdu.shape[-2:])
    # Wide integers are offset in double precision: float32 cannot hold 2**31 plus a few counts.
    wide = stored.dtype.itemsize > 2 and zero != 0
    values: NDArray = np.array(stored, np.float64 if wide else np.float32, order="C")
    if scale != 1:
        values *= scale
    if zero != 0:
        values += zero
    if blank is not None and stored.dtype.kind in "iu":
        values[stored == blank] = np.nan
    return values.astype(np.float32, copy=False)


def _masked(hdu: Any) -> NDArray:
    bits = {key[3:]: value for key, value in hdu.header.items() if key.startswith("MP_")}
    if not bits:
        return _physical(hdu) != 0
    flags = hdu.data.reshape(hdu.shape[-2:]).astype(np.int64) + int(hdu.header.get("BZERO", 0))
    return flags & sum(1 << int(bits[name]) for name in _BAD_BITS if name in bits) != 0


def read_planes(frame: Frame, chip: Chip, *, differenced: bool) -> Planes:
    with open_fits(frame.file) as hdus, np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        hdu = {role: hdus[index] for role, (_, index) in chip.planes.items()}
        image = _physical(hdu["image"])
        ceiling = None if differenced else chip.saturation
        if ceiling is None and hdu["image"].data.dtype.kind in "iu" and not differenced:
            header = hdu["image"].header
            ceiling = np.iinfo(hdu["image"].data.dtype).max * header.get("BSCALE", 1) + header.get("BZERO", 0)
        if ceiling is not None:
            image[image >= ceiling] = np.nan
        if "mask" in hdu:
            image[_masked(hdu["mask"])] = np.nan
        variance = None
        for role, power in (("variance", 1), ("error", 2), ("weight", -1)):
            if role in hdu and variance is None:
                variance = _physical(hdu[role]) ** power
                image[~((variance > 0) & (variance < np.inf))] = np.nan
        psf = _physical(hdu["psf"]) if "psf" in hdu else None
    if frame.psf_file is not None:
        with open_fits(frame.psf_file) as hdus:
            psf = next((_physical(hdu) for hdu in hdus if hdu.is_image and len(hdu.shape) == 2), None)
        if psf is None:
            raise InputError(f"its PSF file, {frame.psf_file}, holds no image.")
    if psf is not None and not (np.isfinite(psf).all() and psf.sum() > 0):
        raise InputError("its PSF image has no light, or has values that are not numbers.")
    return Planes(image, variance, psf)
