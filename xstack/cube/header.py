"""What a FITS file says about its exposure, without reading the pixels."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from astropy.io import fits

from xstack.cube import keywords
from xstack.cube.amplifiers import amplifiers, applied
from xstack.cube.astrometry import Sky
from xstack.cube.frame import Chip, Frame
from xstack.cube.times import exposure_seconds, mid_exposure
from xstack.cube.wcs_cards import wcs_text
from xstack.errors import InputError, RunError
from xstack.paths import Location, is_local, locate, store_failure
from xstack.settings import Reading

_ROLES = {
    "image": ("SCI", "IMAGE", "SCIENCE", "DIFF"),
    "variance": ("VARIANCE", "VAR"),
    "weight": ("WEIGHT", "WHT", "IVAR", "INVVAR"),
    "error": ("ERR", "ERROR", "UNCERT", "SIGMA"),
    "mask": ("MASK", "DQ", "FLAGS", "BPM"),
    "psf": ("PSF",),
}
MOST_PIXELS = 2**30


class _RemoteFile(io.RawIOBase):
    """Keeps a store's failure, which astropy may swallow or report as a damaged file."""

    mode = "rb"

    def __init__(self, file: Any) -> None:
        self._file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self.failure = error
            raise

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    readable = seekable


@contextmanager
def _open_remote(path: Location) -> Iterator[_RemoteFile]:
    try:
        opened = path.open("rb", cache_type="readahead", block_size=2**18)
    except Exception as error:
        raise store_failure(path, error) from error
    with opened:
        file = _RemoteFile(opened)
        try:
            yield file
        finally:
            if file.failure is not None:
                raise store_failure(path, file.failure) from file.failure


@contextmanager
def open_fits(path: str) -> Iterator[fits.HDUList]:
    """Open a file. What is wrong with it becomes an `InputError`, and a store's failure a `RunError`."""
    where = locate(path)
    try:
        with (
            nullcontext(path) if is_local(where) else _open_remote(where) as file,
            fits.open(file, do_not_scale_image_data=True) as hdus,
        ):
            yield hdus
    except (InputError, RunError, MemoryError, ConnectionError, TimeoutError):
        raise
    except Exception as error:  # A damaged file fails anywhere in astropy, or in its decompressors.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise RunError(f"{path} cannot be read ({error.strerror}). Mend that, and run again.") from error
        raise InputError(f"truncated, or not FITS ({str(error).split('. ')[0].rstrip('.')}).") from error


def _role(hdu: Any) -> str | None:
    name = str(hdu.header.get("EXTTYPE") or hdu.name).strip().upper()
    return next((role for role, names in _ROLES.items() if name in names), None)


def _find_planes(hdus: fits.HDUList, wanted: str | int | None) -> dict[str, int]:
    images = {
        index: hdu
        for index, hdu in enumerate(hdus)
        if hdu.is_image and len(hdu.shape) >= 2 and np.prod(hdu.shape[:-2]) == 1 and min(hdu.shape) > 0
    }
    if wanted is not None:
        name = str(wanted).strip().upper()
        chosen = [index for index, hdu in images.items() if name in (str(index), hdu.name.upper())]
        if not chosen:
            raise InputError(f"no two-dimensional image in HDU {wanted}. Choose another with --hdu.")
    else:
        named = [index for index, hdu in images.items() if _role(hdu) == "image"]
        chosen = named or [index for index, hdu in images.items() if _role(hdu) is None]
        if not chosen:
            raise InputError("no two-dimensional image: the file is truncated, or holds something else.")
    planes, science = {"image": chosen[0]}, images[chosen[0]]
    for index, hdu in sorted(images.items(), key=lambda item: item[1].ver != science.ver):
        if (role := _role(hdu)) and (role == "psf" or hdu.shape == science.shape):
            planes.setdefault(role, index)
    return planes


def _readable_cards(*headers: fits.Header) -> fits.Header:
    """The cards of several headers, the first to name a keyword winning, less those that do not parse."""
    merged = fits.Header()
    for header in headers:
        for card in header.cards:
            if card.keyword not in ("", "COMMENT", "HISTORY") and card.keyword not in merged:
                try:
                    card.value  # noqa: B018 (parses the card)
                except fits.VerifyError:
                    continue
                merged.append(card, end=True)
    return merged


def read_header(path: str, reading: Reading) -> list[Frame]:
    """Describe one file's exposures. What is wrong with one goes in its `problem` and is not raised."""
    frame = Frame(str(path))
    try:
        with open_fits(frame.file) as hdus:
            planes = _find_planes(hdus, reading.hdu)
            science = hdus[planes["image"]]
            header = _readable_cards(science.header, hdus[0].header)
            chip = Chip("", {role: (frame.file, index) for role, index in planes.items()}, science.shape[-2:])
        if chip.shape[0] * chip.shape[1] > MOST_PIXELS:
            raise InputError(f"claims {chip.shape[1]} x {chip.shape[0]} pixels; the limit is {MOST_PIXELS:,}.")
        frame.chips, frame.exposure_s = [chip], exposure_seconds(header)
        if frame.exposure_s is None:
            frame.notes.append("no exposure time, so no allowance for trailing")
        chip.wcs, scale = wcs_text(header), None
        if chip.wcs:
            sky, middle = Sky(chip.wcs), (np.array([chip.shape[::-1]]) - 1) / 2
            points = sky.to_sky(middle + np.array([[0, 0], [1, 0], [0, 1]]))
            scale = float(points[0].separation(points[1:]).arcsec.mean())
            frame.ra, frame.dec = float(points.ra.deg[0]), float(points.dec.deg[0])
        if scale is None or not scale > 0:
            chip.wcs, frame.ra, frame.dec = "", None, None
            frame.notes.append("no usable WCS")
        else:
            chip.arcsec_per_px = scale
        chip.fwhm, chip.zero_point = keywords.fwhm(header, scale), keywords.zero_point(header, frame.exposure_s)
        chip.saturation, chip.gain = keywords.saturation(header), keywords.gain(header)
        chip.amplifiers, frame.applied = amplifiers(header, chip.shape), applied(header)
        frame.kind, frame.band, frame.per_second = (
            keywords.kind(header),
            keywords.band(header),
            keywords.per_second(header),
        )
        frame.mjd_utc, note = mid_exposure(header, reading.time_key)
        frame.notes.append(note)
    except InputError as error:
        frame.problem = str(error)
    return [frame]
