"""Every variable of a cube, declared once. Validation comes from here, and a test holds `docs/formats.md` to it."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from xstack.errors import InputError

FORMAT_VERSION = 1
# `weight` is stored in 16 bits, as this many steps per unit. xarray undoes the scaling on reading.
WEIGHT_STEPS = 4096
LARGEST_CHUNK = 1024  # pixels a side


class Variable(NamedTuple):
    dims: tuple[str, ...]
    dtype: str
    unit: str
    meaning: str


_EACH, _PIXELS = ("exposure",), ("exposure", "y", "x")
VARIABLES = {
    "image": Variable(_PIXELS, "float32", "count", "background-subtracted pixels; NaN where there are none"),
    "weight": Variable(_PIXELS, "uint16", "", "`noise**2` over the pixel's variance; 0 where masked"),
    "x": Variable(("x",), "int64", "pix", "column in the reference exposure"),
    "y": Variable(("y",), "int64", "pix", "row in the reference exposure"),
    "mjd_utc": Variable(_EACH, "float64", "d", "middle of the exposure"),
    "exposure_s": Variable(_EACH, "float64", "s", "length of the exposure; NaN if unknown"),
    "noise": Variable(_EACH, "float64", "count", "typical sky noise in one pixel"),
    "background": Variable(_EACH, "float64", "count", "typical level of the background that was removed"),
    "flux_scale": Variable(_EACH, "float64", "", "counts here for one count in the reference exposure"),
    "fwhm": Variable(_EACH, "float64", "pix", "width of the PSF"),
    "psf": Variable(("exposure", "psf_y", "psf_x"), "float32", "", "centred PSF, summing to 1"),
    "footprint": Variable(
        ("exposure", "side"), "int64", "pix", "box around the data: y start, y stop, x start, x stop"
    ),
    "to_detector": Variable(
        ("exposure", "term", "axis"),
        "float64",
        "pix",
        "cubic from (x, y), with the footprint scaled to run from -1 to 1, to the file's own (x, y)",
    ),
    "usable": Variable(_EACH, "bool", "", "false for an exposure that was set aside"),
    "file": Variable(_EACH, "str", "", "the file that was read"),
    "checksum": Variable(_EACH, "str", "", "XXH3-128 of the files or planes that were read"),
}


def describe(name: str) -> dict[str, str]:
    """The attributes of one variable."""
    variable = VARIABLES[name]
    # "unit", not CF's "units", which would make xarray decode seconds and days as time spans.
    return {"long_name": variable.meaning, "unit": variable.unit}


def validate(cube: xr.Dataset, name: str = "The dataset") -> None:
    """Refuse anything but a whole cube of a known format."""
    version = cube.attrs.get("xstack_format")
    if version is None:
        raise InputError(f"{name} is not a finished xstack cube. Make one with `xstack ingest`.")
    if version > FORMAT_VERSION:
        raise InputError(f"{name} has cube format {version}, newer than this xstack reads. Upgrade xstack.")
    for key, variable in VARIABLES.items():
        if key not in cube.variables or cube[key].dims != variable.dims:
            raise InputError(f"{name} needs a variable {key!r} with dimensions {variable.dims}.")
    for axis in "yx":
        if cube.sizes[axis] == 0 or np.any(np.diff(cube[axis].values) != 1):
            raise InputError(f"{name} must keep consecutive pixels along {axis}: crop it with a plain slice.")
