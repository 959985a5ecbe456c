"""Read an exposure's pixels, with its mask and variance."""

import mmap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from xstack.cube.fitsfile import as_image, open_fits
from xstack.cube.frame import Chip, Frame
from xstack.cube.hdus import list_hdus
from xstack.cube.masks import bad_pixels
from xstack.cube.rubin import stored_psf
from xstack.errors import InputError
from xstack.paths import is_local, locate, reaching

LARGEST_PSF = 1025


@dataclass
class Planes:
    image: NDArray  # float32, NaN where masked
    variance: NDArray | None
    psf: NDArray | None


def _stored(hdu: Any, layer: int | None) -> NDArray:
    """One plane, as the file holds it. An image with a single plane serves every layer."""
    outer = hdu.shape[:-2]
    if np.prod(outer) == 1:
        return hdu.data.reshape(hdu.shape[-2:])
    return hdu.section[tuple(map(int, np.unravel_index(layer or 0, outer)))].reshape(hdu.shape[-2:])


def _physical(stored: NDArray, header: Any) -> NDArray:
    scale, zero, blank = header.get("BSCALE", 1), header.get("BZERO", 0), header.get("BLANK")
    # Wide integers are offset in double precision: float32 cannot hold 2**31 plus a few counts.
    kind = np.float64 if stored.dtype.itemsize > 2 and zero != 0 else np.float32
    if scale != 1:
        values = np.multiply(stored, scale, dtype=kind, order="C")
        values += zero
    else:
        values = np.add(stored, zero, dtype=kind, order="C") if zero else np.array(stored, kind, order="C")
    if isinstance(blank, int) and stored.dtype.kind in "iu":
        values[stored == blank] = np.nan
    return values.astype(np.float32, copy=False)


def _values(hdu: Any, layer: int | None) -> NDArray:
    return _physical(_stored(hdu, layer), hdu.header)


def _flags(hdu: Any, layer: int | None) -> NDArray:
    stored = _stored(hdu, layer)
    if stored.dtype.kind == "f" or hdu.header.get("BSCALE", 1) != 1:
        values = np.nan_to_num(np.abs(_physical(stored, hdu.header)), nan=2**31, posinf=2**31)
        return np.ceil(np.minimum(values, 2**31)).astype(np.uint32)
    flags = stored.astype(f"u{stored.dtype.itemsize}")
    if zero := int(hdu.header.get("BZERO", 0)):
        flags += zero % 256**flags.itemsize  # It wraps round, as unsigned integers in FITS do.
    return flags


def _image(hdu: Any, chip: Chip, *, differenced: bool) -> NDArray:
    stored = _stored(hdu, chip.layer)
    image = _physical(stored, hdu.header)
    if not differenced and chip.saturation is not None:
        image[image >= chip.saturation] = np.nan
    if not differenced and stored.dtype.kind in "iu":
        image[stored == np.iinfo(stored.dtype).max] = np.nan
    return image


def _variance(values: NDArray, role: str, image: NDArray) -> NDArray | None:
    """Masks the image where the variance is unusable. None for a placeholder, which is so everywhere."""
    if role == "error":
        np.multiply(values, np.abs(values), out=values)
    elif role == "weight":
        np.reciprocal(values, out=values)
    if values.min() > 0 and values.max() < np.inf:
        return values
    usable = (values > 0) & (values < np.inf)
    if not usable.any():
        return None
    image[~usable] = np.nan
    return values


def _psf_of_file(path: str) -> NDArray:
    try:
        found = [hdu.number for hdu in list_hdus(path) if len(hdu.shape) == 2 and max(hdu.shape) <= LARGEST_PSF]
    except InputError as error:
        raise InputError(f"its PSF file, {path}: {error}") from error
    if not found:
        raise InputError(f"its PSF file, {path}, holds no image of up to {LARGEST_PSF} pixels a side.")
    with open_fits(path) as hdus:
        return _values(as_image(hdus[found[0]]), None)


@contextmanager
def _opened(chip: Chip) -> Iterator[dict[str, Any]]:
    """The HDUs of each role's file."""
    with ExitStack() as scope:
        paths = dict.fromkeys(file for file, _ in chip.planes.values())
        files = {path: scope.enter_context(open_fits(path)) for path in paths}
        yield {role: files[file] for role, (file, _) in chip.planes.items()}


def read_planes(frame: Frame, chip: Chip, *, differenced: bool) -> Planes:
    with _opened(chip) as files, np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        hdu = {role: as_image(files[role][number]) for role, (_, number) in chip.planes.items()}
        image, variance, psf = _image(hdu["image"], chip, differenced=differenced), None, None
        if "mask" in hdu:
            flags = _flags(hdu["mask"], chip.layer)
            image[bad_pixels(flags, hdu["mask"].header, files["mask"][0].header, image)] = np.nan
        for role in ("variance", "error", "weight"):
            if role in hdu and variance is None:
                variance = _variance(_values(hdu[role], chip.layer), role, image)
        if frame.psf_file is not None:
            psf = _psf_of_file(frame.psf_file)
        elif "psf" in hdu and hdu["psf"].is_image:
            psf = _values(hdu["psf"], chip.layer)
        elif "psf" in hdu:
            psf = stored_psf(files["psf"], chip.planes["psf"][1], chip.planes["image"][1])
    if psf is not None and not (np.isfinite(psf).all() and psf.sum() > 0):
        raise InputError("its PSF image has no light, or has values that are not numbers.")
    return Planes(image, variance, psf)


def _add_file(digest: Any, path: str) -> None:
    if not is_local(where := locate(path)):
        with reaching(where):
            digest.update(where.read_bytes())
        return
    with where.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        digest.update(content)


def checksum(frame: Frame) -> str:
    """XXH3-128 of an exposure's files, one after another; of its own planes, if it shares a file with others."""
    digest = xxhash.xxh3_128()
    paths = dict.fromkeys(file for chip in frame.chips for file, _ in chip.planes.values())
    if frame.file in paths:
        for path in paths:
            _add_file(digest, path)
        return digest.hexdigest()
    for chip in frame.chips:
        with _opened(chip) as files:
            for role, (_, number) in chip.planes.items():
                if (hdu := as_image(files[role][number])).is_image:
                    digest.update(np.ascontiguousarray(_stored(hdu, chip.layer)).data)
    return digest.hexdigest()
