"""The user's table of PSFs and zero points (`--table`)."""

import math
import re

from xstack.cube.frame import Frame
from xstack.errors import InputError
from xstack.paths import Location, locate
from xstack.tables import Column, read_rows

_COLUMNS = (
    Column("file", ("filename",), text=True, required=True),
    Column("fwhm", ("fwhm_px", "fwhm_pix"), unit="pix", limits=(0.5, 50)),
    Column("psf", ("psf_file",), text=True),
    Column("zero_point", ("zero_point_mag", "zp", "magzp"), unit="mag", limits=(-50, 100)),
)


def read_table(path: Location) -> dict[str, dict[str, float | str]]:
    """Each row's values, by the lower-case name of its file."""
    table = read_rows(path, _COLUMNS)
    for title in table.ignored:
        if re.search("fwhm|zero", title.lower()):
            raise InputError(f"{path}: column {title!r} must be fwhm (in pixels) or zero_point.")
    values = {name: table[name].tolist() for name in ("fwhm", "psf", "zero_point") if name in table}
    if not values:
        raise InputError(f"{path} has no column fwhm, psf or zero_point.")
    rows: dict[str, dict[str, float | str]] = {}
    for index, file in enumerate(table["file"]):
        row = {name: column[index] for name, column in values.items() if _is_given(column[index])}
        key = re.split(r"[/\\]", file)[-1].lower()
        if not key or rows.setdefault(key, row) != row:
            cause = f"a second, different row for {key}" if key else "no file name"
            raise InputError(f"{table.where(index)}: {cause}.")
    return rows


def _is_given(value: float | str) -> bool:
    return bool(value) if isinstance(value, str) else not math.isnan(value)


def _psf_file(path: Location, name: float | str) -> Location:
    return locate(str(name) if "://" in str(name) else path.parent / str(name))


def psf_files(path: Location) -> list[Location]:
    """The PSF images that a table names."""
    return [_psf_file(path, row["psf"]) for row in read_table(path).values() if "psf" in row]


def apply_table(frames: list[Frame], path: Location) -> None:
    """Put the table's values in place of the headers'."""
    rows = read_table(path)
    if len({frame.name.lower() for frame in frames}) < len(frames):
        raise InputError(f"{path} lists files by name, and two inputs share a name. Rename one.")
    for frame in frames:
        row = rows.get(frame.name.lower())
        if row is None:
            if frame.problem:
                continue
            raise InputError(f"{path} has no row for {frame.name}.")
        for chip in frame.chips:
            if "zero_point" in row:
                chip.zero_point = float(row["zero_point"])
            if "fwhm" in row:
                chip.fwhm = float(row["fwhm"])
                chip.planes.pop("psf", None)
        if "psf" in row:
            frame.psf_file = str(_psf_file(path, row["psf"]))
            if not locate(frame.psf_file).is_file():
                raise InputError(f"{path} names a PSF file that does not exist: {frame.psf_file}.")
