"""Exposures that are in memory, written as temporary FITS files so that they are read like any others."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import astropy.units as u
import numpy as np
import xarray as xr
import xxhash
from astropy.io import fits
from astropy.nddata import NDData
from astropy.time import Time
from astropy.wcs import WCS
from numpy.typing import NDArray

from xstack.cube.header import NAME_CARD
from xstack.errors import InputError
from xstack.paths import Location, is_local, remove, write_whole
from xstack.settings import Reading

_TIME_KEY = "MJD-AVG"
_STORAGE = re.compile(r"BSCALE|BZERO|BLANK|EXT(NAME|TYPE|VER)|PRODTYPE|CHECKSUM|DATASUM|COMMENT|HISTORY|")
_WCS = re.compile(r"(C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA)\d|(CD|PC|PV)\d_\d+|[AB]P?_\w+|RADEC?SYS|EQUINOX|L(ON|AT)POLE)")
_UNCERTAINTIES = {"var": "VARIANCE", "std": "ERR", "ivar": "WEIGHT"}
_NAMES = {
    "image": ("image", "images", "science", "sci", "data", "flux"),
    "variance": ("variance", "var"),
    "mask": ("mask", "dq", "flags"),
    "mjd_utc": ("mjd_utc", "mjd", "time", "times", "jd"),
    "exposure_s": ("exposure_s", "exptime", "exposure_time"),
    "wcs": ("wcs",),
}


@dataclass(frozen=True, kw_only=True)
class Given:
    """What comes with arrays: one value for them all, or one for each."""

    mjd_utc: Any = None
    exposure_s: Any = None
    wcs: Any = None
    variance: Any = None
    mask: Any = None


def holds_pixels(source: Any) -> bool:
    """Whether the input is images in memory, and not names of files or a cube."""
    if isinstance(source, xr.Dataset):
        return "xstack_format" not in source.attrs
    if isinstance(source, list | tuple):
        return any(map(holds_pixels, source[:1]))
    return isinstance(source, NDData) or getattr(getattr(source, "dtype", None), "kind", "O") in "fiubc"


def _named(source: xr.Dataset, meaning: str) -> Any:
    known = {str(name).lower(): source[name] for name in source.variables}
    return next((known[name] for name in _NAMES[meaning] if name in known), source.attrs.get(meaning))


def _from_xarray(source: xr.Dataset | xr.DataArray, given: Given) -> tuple[xr.DataArray, Given]:
    dataset = source.to_dataset(name="image").assign_attrs(source.attrs) if isinstance(source, xr.DataArray) else source
    found = {name: _named(dataset, name) for name in _NAMES}
    planes = [getattr(found[name], "name", None) for name in ("variance", "mask")]
    cubes = [array for name, array in dataset.data_vars.items() if array.ndim == 3 and name not in planes]
    if (image := found.pop("image")) is None and len(cubes) != 1:
        raise InputError("The Dataset needs one variable of (exposure, y, x), or one that is called image.")
    image, times = cubes[0] if image is None else image, found["mjd_utc"]
    order = (*getattr(times, "dims", ())[:1], ..., *(("y", "x") if {"y", "x"} <= set(image.dims) else ()))
    for name, value in found.items():
        if isinstance(value, xr.DataArray):
            found[name] = value.transpose(*order, missing_dims="ignore") if value.ndim > 1 else value.values[()]
    missing = {name: value for name, value in found.items() if getattr(given, name) is None}
    return image.transpose(*order, missing_dims="ignore"), replace(given, **missing)


def _mjd(times: Any) -> NDArray:
    try:
        if not isinstance(times, Time) and np.asarray(times).dtype.kind in "fiu":
            days = u.Quantity(times, u.day, float).value
            if np.asarray(times).dtype == np.float32:
                raise ValueError("single precision rounds an MJD by minutes")
            mjd = np.where(days > 2400000, days - 2400000.5, days)
        else:
            mjd = Time(times).utc.mjd
        if not np.all((mjd > 10000) & (mjd < 100000)):
            raise ValueError(f"they run from {np.min(mjd):g} to {np.max(mjd):g}")
    except (TypeError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".:")
        raise InputError(f"mjd_utc must be MJDs, an astropy Time or datetime64 values ({cause}).") from error
    return np.atleast_1d(mjd)


def _seconds(lengths: Any) -> NDArray:
    with suppress(TypeError, ValueError):
        lengths = lengths / np.timedelta64(1, "s") if np.asarray(lengths).dtype.kind == "m" else lengths
        if np.all(np.isfinite(seconds := u.Quantity(lengths, u.s, float).value) & (seconds >= 0)):
            return seconds
    raise InputError("exposure_s must be a number of seconds, or one for each exposure.")


def _each(name: str, value: Any, count: int) -> Any:
    """A sequence with a value for each exposure."""
    if name in ("variance", "mask"):
        single = value is None or np.ndim(value[0] if isinstance(value, list | tuple) and value else 0) != 2
        single = single and np.ndim(value) < 3
    else:
        single = not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0
    if not single and len(value) != count:
        raise InputError(f"{name} has {len(value)} entries for {count} exposures.")
    return [value] * count if single else value


def _wcs_cards(wcs: Any) -> fits.Header:
    if isinstance(wcs, str):
        wcs = fits.Header.fromstring(wcs, sep="\n" if "\n" in wcs else "")
    if isinstance(wcs, WCS):
        wcs = wcs.celestial.to_header(relax=True) if wcs.has_celestial else {}
    if not isinstance(wcs, fits.Header | Mapping):
        raise InputError(f"wcs must be an astropy WCS or a FITS header, not {type(wcs).__name__}.")
    return fits.Header({key: wcs[key] for key in wcs if _WCS.fullmatch(key)})


def _header(meta: Any, given: Given, wcs: Any) -> fits.Header:
    header = fits.Header()
    for key in meta:
        name = str(key).upper()
        if not _STORAGE.fullmatch(name) and not (wcs is not None and _WCS.fullmatch(name)):
            with suppress(ValueError, fits.VerifyError):  # Metadata may hold anything.
                comment = meta.comments[key] if isinstance(meta, fits.Header) else ""
                header[name if len(name) <= 8 else f"HIERARCH {name}"] = meta[key], comment
    if wcs is not None:
        header.update(_wcs_cards(wcs))
    if given.exposure_s is not None:
        header["EXPTIME"] = float(given.exposure_s), "[s]"
    if given.mjd_utc is not None:
        header[_TIME_KEY], header["TIMESYS"] = (float(given.mjd_utc), "middle, UTC"), "UTC"
        header.remove("TIMEREF", ignore_missing=True)
    return header.copy(strip=True)


def _plane(name: str, values: Any, shape: tuple[int, ...]) -> NDArray:
    array = np.asarray(values)
    if array.shape not in (shape, ()) or array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be numbers in the image's shape, {shape}, not {array.dtype} in {array.shape}.")
    return np.broadcast_to(array, shape)


def _hdus(index: int, item: Any, given: Given) -> fits.HDUList:
    name, carried = f"array[{index}]", item if isinstance(item, NDData) else NDData(np.empty(0))
    data = item.data if isinstance(item, NDData) else item
    pixels = np.asarray(data)
    if pixels.ndim != 2 or not pixels.size or pixels.dtype.kind not in "fiu":
        raise InputError(f"{name} is {pixels.dtype} in the shape {pixels.shape}. Give 2-D images of real numbers.")
    if pixels.dtype.kind == "f" or pixels.itemsize not in (2, 4):  # Integers are kept, for their saturation level.
        pixels = pixels.astype(np.float32)
    masks = [_plane("mask", mask, pixels.shape) for mask in (carried.mask, given.mask) if mask is not None]
    hidden = [mask for mask in masks if mask.dtype.kind == "b"]
    hidden += [np.ma.getmaskarray(data)] if np.ma.is_masked(data) else []
    if hidden:
        pixels = np.where(np.any(hidden, axis=0), np.float32(np.nan), pixels)
    flags = [mask for mask in masks if mask.dtype.kind != "b"]
    planes = {"MASK": flags[-1]} if flags else {}
    if given.variance is not None:
        planes["VARIANCE"] = _plane("variance", given.variance, pixels.shape).astype(np.float32)
    elif (kind := getattr(carried.uncertainty, "uncertainty_type", None)) in _UNCERTAINTIES:
        planes[_UNCERTAINTIES[kind]] = _plane("uncertainty", carried.uncertainty.array, pixels.shape).astype(np.float32)
    if carried.psf is not None:
        planes["PSF"] = np.asarray(carried.psf, np.float32)
    header = _header(carried.meta, given, carried.wcs if given.wcs is None else given.wcs)
    header[NAME_CARD] = name
    if unit := getattr(item, "unit", None):
        header.setdefault("BUNIT", str(unit))
    return fits.HDUList([fits.PrimaryHDU(pixels, header), *(fits.ImageHDU(v, name=k) for k, v in planes.items())])


def _write(path: Location, hdus: fits.HDUList) -> Location:
    hdus.writeto(content := io.BytesIO(), output_verify="ignore")
    write_whole(path, content.getbuffer())
    if is_local(path):  # A file is known by its size and time, and the same arrays must resume an interrupted run.
        os.utime(path.path, (stamp := xxhash.xxh3_64_intdigest(content.getbuffer()) % 2**31, stamp))
    return path


def _unpack(source: Any, given: Given) -> tuple[Any, Given]:
    """The images as a sequence, and a sequence for each thing that comes with them."""
    if isinstance(source, xr.Dataset | xr.DataArray):
        source, given = _from_xarray(source, given)
    if isinstance(source, NDData) or getattr(source, "ndim", 3) != 3:
        raise InputError("Give an array of (exposure, y, x), or a list of 2-D arrays or of CCDData.")
    if given.mjd_utc is not None:
        given = replace(given, mjd_utc=_mjd(given.mjd_utc))
    if given.exposure_s is not None:
        given = replace(given, exposure_s=_seconds(given.exposure_s))
    return source, Given(**{f.name: _each(f.name, getattr(given, f.name), len(source)) for f in fields(Given)})


@contextmanager
def as_files(source: Any, given: Given, reading: Reading, beside: Location) -> Iterator[tuple[list[Location], Reading]]:
    """The files, written one at a time and deleted afterwards, and how to read them."""
    images, given = _unpack(source, given)
    if len(images) < 2:
        raise InputError(f"There are {len(images)} exposures. Finding motion takes at least two.")
    if given.mjd_utc[0] is not None:
        reading = replace(reading, time_key=_TIME_KEY)  # It overrules the times in their own headers.
    elif reading.table is None and not getattr(images[0], "meta", None):
        raise InputError("The images have no times. Give mjd_utc, the middle of each exposure.")
    folder = beside.parent / f".{beside.name}.arrays"
    try:
        files = []
        for index in range(len(images)):
            own = Given(**{field.name: getattr(given, field.name)[index] for field in fields(Given)})
            files.append(_write(folder / f"{index:06d}.fits", _hdus(index, images[index], own)))
        yield files, reading
    finally:
        remove(folder)
