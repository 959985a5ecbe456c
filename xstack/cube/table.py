"""The user's table of PSFs and zero points (`--table`)."""

import csv
import re

from xstack.cube.header import Frame
from xstack.cube.times import number
from xstack.errors import InputError
from xstack.paths import Location, locate

_COLUMNS = {
    **dict.fromkeys(("file", "filename"), "file"),
    **dict.fromkeys(("fwhm", "fwhmpx", "fwhmpix"), "fwhm"),
    **dict.fromkeys(("psf", "psffile"), "psf"),
    **dict.fromkeys(("zeropoint", "zeropointmag", "zp", "magzp"), "zero_point"),
}
_RANGES = {"fwhm": (0.5, 50), "zero_point": (-50, 100)}


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_heading(path: Location, lines: list[str]) -> tuple[int, str, list[str]]:
    """The line number of the column names, their separator, and what each column means."""
    for index, line in enumerate(lines):
        for separator in ",;\t| ":
            cells = _cells(line.lstrip("#"), separator)
            names = [_COLUMNS.get(re.sub("[^a-z]", "", cell.lower()), "") for cell in cells]
            if "file" in names and len(known := [name for name in names if name]) > 1:
                if len(set(known)) < len(known):
                    raise InputError(f"{path}, line {index + 1}: a column is named twice.")
                for cell, name in zip(cells, names, strict=True):
                    if not name and re.search("fwhm|zero", cell.lower()):
                        raise InputError(f"{path}: column {cell!r} must be fwhm (in pixels) or zero_point.")
                return index, separator, names
    raise InputError(f"{path}: no line names the columns. They are file, and fwhm, psf or zero_point.")


def read_table(path: Location) -> dict[str, dict[str, float | str]]:
    """Each row's values, by the lower-case name of its file."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error
    start, separator, names = _find_heading(path, lines)
    rows: dict[str, dict[str, float | str]] = {}
    for index, line in enumerate(lines[start + 1 :], start + 2):
        cells = _cells(line, separator)
        if not any(cells) or line.lstrip().startswith("#") or line == lines[start]:
            continue
        where = f"{path}, line {index}"
        if any(cells[len(names) :]) or len(cells) < len(names):
            raise InputError(f"{where}: {len(cells)} values for {len(names)} columns.")
        row: dict[str, float | str] = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
        for name in _RANGES.keys() & row.keys():
            # No value in range has a thousands separator, so a comma is a decimal mark.
            value, (low, high) = number(str(row[name]).replace(",", ".")), _RANGES[name]
            if value is None or not low <= value <= high:
                raise InputError(f"{where}: {name} is {row[name]!r}, not a number from {low} to {high}.")
            row[name] = value
        key = re.split(r"[/\\]", str(row.pop("file", "")))[-1].lower()
        if not key or rows.setdefault(key, row) != row:
            raise InputError(f"{where}: " + (f"a second, different row for {key}." if key else "no file name."))
    return rows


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
        if "zero_point" in row:
            frame.zero_point = float(row["zero_point"])
        if "fwhm" in row:
            frame.fwhm = float(row["fwhm"])
            frame.planes.pop("psf", None)
        if "psf" in row:
            frame.psf_file = str(_psf_file(path, row["psf"]))
            if not locate(frame.psf_file).is_file():
                raise InputError(f"{path} names a PSF file that does not exist: {frame.psf_file}.")
