"""What a FITS file says about its exposure, without reading the pixels."""

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from xstack.cube.astrometry import Sky, wcs_text
from xstack.cube.times import exposure_seconds, mid_exposure, number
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
_ZERO_POINTS = ("MAGZP", "MAGZERO", "MAGZPT", "ZEROPT", "ZEROPNT", "ZP", "PHOTZP", "ZPMAG", "MAGZEROP")
_WIDTHS = ("FWHM", "PSF_FWHM", "PSFFWHM", "PSF-FWHM", "FWHM_PX", "FWHMPIX", "SEEING")
MOST_PIXELS = 2**30


@dataclass
class Frame:
    """One exposure's file. A `problem` keeps it out of the stack."""

    file: str
    planes: dict[str, int] = field(default_factory=dict)  # role: HDU number
    shape: tuple[int, int] = (0, 0)
    mjd_utc: float | None = None
    exposure_s: float | None = None
    wcs: str = ""
    ra: float | None = None
    dec: float | None = None
    arcsec_per_px: float | None = None
    fwhm: float | None = None
    psf_file: str | None = None
    zero_point: float | None = None
    saturation: float | None = None
    gain: float | None = None  # electrons per count
    problem: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Path(self.file).name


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


def _zero_point(header: fits.Header, exposure_s: float | None) -> float | None:
    for key in _ZERO_POINTS:
        if (value := number(header.get(key))) is not None and 0 < value < 50:  # 0 and 99 are placeholders.
            per_second = r"/ ?s(ec)?\b|per sec|\b(1|one) ?s(ec|\b)"
            rate_image = re.search(per_second + "|s-1", str(header.get("BUNIT", "")).lower())
            if exposure_s and re.search(per_second, header.comments[key].lower()) and not rate_image:
                return value + 2.5 * float(np.log10(exposure_s))
            return value
    return None


def _fwhm(header: fits.Header, arcsec_per_px: float | None) -> float | None:
    for key in _WIDTHS:
        if (value := number(header.get(key))) is not None:
            comment = header.comments[key].lower()
            if not re.search("pix|px", comment) and (re.search('arcsec|"', comment) or key == "SEEING"):
                value = value / arcsec_per_px if arcsec_per_px else 0
            if 0.5 <= value <= 50:
                return value
    return None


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


def read_header(path: str, reading: Reading) -> Frame:
    """Describe one file. What is wrong with it goes in `problem` and is not raised."""
    frame = Frame(str(path))
    try:
        with open_fits(frame.file) as hdus:
            frame.planes = _find_planes(hdus, reading.hdu)
            science = hdus[frame.planes["image"]]
            header = _readable_cards(science.header, hdus[0].header)
            frame.shape = science.shape[-2:]
            others = [hdu for hdu in hdus if hdu.is_image and hdu.shape == science.shape]
            if reading.hdu is None and sum(_role(hdu) in ("image", None) for hdu in others) > 1:
                frame.notes.append(f"several images: only HDU {frame.planes['image']} is used (see --hdu)")
        if frame.shape[0] * frame.shape[1] > MOST_PIXELS:
            raise InputError(f"claims {frame.shape[1]} x {frame.shape[0]} pixels; the limit is {MOST_PIXELS:,}.")
        frame.exposure_s = exposure_seconds(header)
        if frame.exposure_s is None:
            frame.notes.append("no exposure time, so no allowance for trailing")
        frame.wcs, scale = wcs_text(header), None
        if frame.wcs:
            sky, middle = Sky(frame.wcs), (np.array([frame.shape[::-1]]) - 1) / 2
            points = sky.to_sky(middle + np.array([[0, 0], [1, 0], [0, 1]]))
            scale = float(points[0].separation(points[1:]).arcsec.mean())
            frame.ra, frame.dec = float(points.ra.deg[0]), float(points.dec.deg[0])
        if scale is None or not scale > 0:
            frame.wcs, frame.ra, frame.dec = "", None, None
            frame.notes.append("no usable WCS")
        else:
            frame.arcsec_per_px = scale
        frame.fwhm, frame.zero_point = (_fwhm(header, frame.arcsec_per_px), _zero_point(header, frame.exposure_s))
        levels = (number(header.get(key)) for key in ("SATURATE", "SATLEVEL", "SATURAT"))
        frame.saturation = next((level for level in levels if level and level > 0), None)
        gains = (number(header.get(key)) for key in ("EGAIN", "GAIN", "CCDGAIN"))  # GAIN may be a camera's setting.
        frame.gain = next((gain for gain in gains if gain and gain > 0), None)
        frame.mjd_utc, note = mid_exposure(header, reading.time_key)
        frame.notes.append(note)
    except InputError as error:
        frame.problem = str(error)
    return frame
