"""The one reader of the tables that users hand to xstack."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.time import Time
from numpy.typing import NDArray

from xstack.errors import InputError, RunError
from xstack.paths import Location, Name, locate, reaching

MAX_BYTES = 10**9
_HEAD_LINES, _CELL_LINES, _LONGEST_HEADING, _BATCH = 1000, 50, 100_000, 4096
_SEPARATORS = ",;\t| "
_FORMATS = {".ecsv": "ECSV", ".parquet": "Parquet", ".pq": "Parquet", ".fits": "FITS", ".fit": "FITS", ".fts": "FITS"}
_TEXT = np.dtypes.StringDType()
_MISSING = frozenset(("", "-", "--", "na", "n/a", "#n/a", "nan", "none", "null"))
_EMPTY_LINE = re.compile(r'[\s,;|"`=+:-]*')
_WITH_UNIT = re.compile(r"([^\[(]*)[\[(](.*)[\])]")
_WORD_WITH_UNIT = re.compile(r'"[^"]*"|[^\s\[(]*\s*[\[(][^\])]*[\])]+|\S+')
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_UNIT_WORDS = {
    r"\b(px|pixels)\b": "pix",
    r"\b(hrs|hours)\b": "h",
    r"\b(days|mjd|utc)\b": "d",
    r"\b(degs|degrees)\b|°": "deg",
    r"\barcsec(ond)?s\b|\"|″|''": "arcsec",
    r"\b(counts|cts|adus?|dn)\b": "ct",
    r"\bmag\(ab\)|\b(ab ?mag|ab|mags|magnitudes?)\b": "mag",
}


@dataclass(frozen=True)
class Column:
    """A column that the caller knows. Names match whatever their case, spaces and punctuation."""

    name: str
    spellings: tuple[str, ...] = ()
    text: bool = False
    unit: str = ""
    limits: tuple[float, float] = (-np.inf, np.inf)
    required: bool = False


@dataclass(frozen=True)
class Rows:
    """A table. Each column is checked when it is asked for, so a fault in one that goes unused does no harm."""

    source: str
    columns: dict[str, Column]
    cells: dict[str, NDArray]
    units: dict[str, str]
    ignored: list[str]
    places: NDArray
    counted_in: str

    def __len__(self) -> int:
        return len(self.places)

    def __contains__(self, name: str) -> bool:
        return name in self.cells

    def __getitem__(self, name: str) -> NDArray:
        """Floats in the declared unit, or strings. What is missing, even a whole column, is NaN or ""."""
        column = self.columns[name]
        if name not in self:
            return np.full(len(self), "", _TEXT) if column.text else np.full(len(self), np.nan)
        cells = self.cells[name]
        if column.text:
            return cells
        scale = self._scale(column)
        values = (self._numbers(column, scale) if cells.dtype == _TEXT else cells) * scale
        low, high = column.limits
        for index in np.flatnonzero(np.isinf(values) | (values < low) | (values > high))[:1]:
            bounds = f"number from {low:g} to {high:g} {column.unit}" if np.isfinite(high - low) else "finite number"
            raise InputError(f"{self.where(index)}: {name} is {str(cells[index])!r}, not a {bounds.strip()}.")
        return values

    def where(self, index: int) -> str:
        """The file and the line of a row, to begin a message with."""
        return f"{self.source}, {self.counted_in} {self.places[index]}"

    def _scale(self, column: Column) -> float:
        stated = self.units[column.name]
        try:
            return _unit(stated).to(column.unit) if stated else 1.0
        except ValueError:
            wanted = f"Give it in {column.unit}" if column.unit else "Give it with no unit"
            raise InputError(
                f"{self.source}: {column.name} is in {stated!r}, which cannot be converted. {wanted}."
            ) from None

    def _numbers(self, column: Column, scale: float) -> NDArray:
        cells = self.cells[column.name].tolist()
        try:
            values = np.array(cells, float)
        except ValueError:
            numbers = list(map(_number, cells))
            if None in numbers:
                index = numbers.index(None)
                raise InputError(
                    f"{self.where(index)}: {column.name} is {cells[index][:40]!r}, not a plain decimal number."
                ) from None
            values = np.array(numbers, float)
        if doubtful := self._doubtful_marks:
            grouped = values * 1000 * scale
            for index in np.flatnonzero((grouped >= column.limits[0]) & (grouped <= column.limits[1])).tolist():
                if (cell := cells[index])[-4:-3] in doubtful and _THOUSANDS.fullmatch(cell):
                    raise InputError(
                        f"{self.where(index)}: {column.name} is {cell!r}, which may mean {values[index]:g} or "
                        f"{values[index] * 1000:g}. Write every number with a decimal point and no thousands separator."
                    )
        return values

    @cached_property
    def _doubtful_marks(self) -> tuple[str, ...]:
        """The marks that may separate thousands, going by all the numbers in the table."""
        numeric = [cells for name, cells in self.cells.items() if cells.dtype == _TEXT and not self.columns[name].text]

        def is_decimal(mark: str) -> bool:
            marked = chain.from_iterable(cells[np.strings.find(cells, mark) >= 0] for cells in numeric)
            return any(not _THOUSANDS.fullmatch(cell) and _number(cell) is not None for cell in marked)

        if is_decimal(","):
            return (",", ".") if is_decimal(".") else (".",)
        return (",",) if any((np.strings.find(cells, ",") >= 0).any() for cells in numeric) else ()


def read_rows(source: Name | Table, columns: Sequence[Column], *, max_rows: int = 10_000_000) -> Rows:
    """Read delimited text, an ECSV, Parquet or FITS file, or an astropy table.

    >>> rows = read_rows(Table({"VX": [48] * u.pix / u.day}), [Column("vx", unit="pix/h")])
    >>> rows["vx"]
    array([2.])
    """
    known = tuple(columns)
    if isinstance(source, Table):
        return _from_astropy("The table", source, known, max_rows)
    path = locate(source)
    content = content_of(path)
    # Under any name, ECSV must not be read as plain text: its units are in its comments.
    kind = "ECSV" if b"# %ECSV" in content[:16] else _FORMATS.get(path.suffix.lower())
    if kind in (None, "ECSV"):
        _require_utf8(path, content)
    if kind:
        return _from_astropy(str(path), _astropy_table(path, content, kind), known, max_rows)
    return _from_text(str(path), _lines(content), known, max_rows)


def content_of(path: Location) -> bytes:
    try:
        with reaching(path):
            if (size := path.stat().st_size or 0) > MAX_BYTES:
                raise InputError(f"{path} is {size / 1e9:.1f} GB, and a table may be {MAX_BYTES / 1e9:g} GB at most.")
            return path.read_bytes()
    except RunError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _require_utf8(path: Location, content: bytes) -> None:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise InputError(
            f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 text, or as .ecsv, .parquet or .fits."
        ) from error


def _lines(content: bytes) -> Iterator[str]:
    # Joined files have a byte-order mark at each joint.
    return (line.strip("\ufeff\n") for line in io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"))


def _too_long(source: str, max_rows: int) -> InputError:
    return InputError(f"{source} has more than {max_rows:,} rows. Split it.")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return np.nan if cell.strip().lower() in _MISSING else None


def _unit(text: str) -> u.UnitBase:
    text = text.lower().replace(" per ", "/")
    for pattern, word in _UNIT_WORDS.items():
        text = re.sub(pattern, word, text)
    return u.Unit(text)


def _plain(name: str) -> str:
    return re.sub(r"[\s_./*:'-]", "", name.lower())


@lru_cache
def _by_spelling(columns: tuple[Column, ...]) -> dict[str, Column]:
    return {_plain(spelling): column for column in columns for spelling in (column.name, *column.spellings)}


def _meaning(title: str, columns: tuple[Column, ...]) -> tuple[Column | None, str]:
    """The column that a title such as `vx [pix/d]` names, and the unit that it states."""
    name, unit = match.groups() if (match := _WITH_UNIT.fullmatch(title.strip())) else (title, "")
    return _by_spelling(columns).get(_plain(name)), unit.strip()


def _match(where: str, titles: Sequence[str], columns: tuple[Column, ...]) -> tuple[dict[str, int], list[str]]:
    """The position of each known column, and the titles of the rest."""
    found: dict[str, int] = {}
    ignored = []
    for position, title in enumerate(titles):
        column, _ = _meaning(title, columns)
        if column is None:
            ignored.append(title)
        elif (first := found.setdefault(column.name, position)) != position:
            raise InputError(f"{where}: {column.name} is named twice, as {titles[first]!r} and {title!r}. Keep one.")
    for column in columns:
        if column.required and column.name not in found:
            raise InputError(f"{where}: no column {column.name} among {', '.join(titles)[:300] or 'none'}.")
    return found, ignored


def _astropy_table(path: Location, content: bytes, kind: str) -> Table:
    try:
        if kind == "ECSV":
            return Table.read(list(_lines(content)), format="ascii.ecsv")
        if kind == "Parquet":
            return Table.read(io.BytesIO(content), format="parquet")
        with fits.open(io.BytesIO(content)) as hdus:
            tables = [hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)]
            if len(tables) != 1:
                raise ValueError(f"it holds {len(tables)} tables, not one")
            return Table.read(tables[0], astropy_native=True, unit_parse_strict="silent")
    except MemoryError:
        raise
    except Exception as error:  # What astropy raises for a damaged file has no common base.
        raise InputError(f"{path} cannot be read as {kind}: {' '.join(str(error).split())[:300]}") from error


def _from_astropy(source: str, table: Table, columns: tuple[Column, ...], max_rows: int) -> Rows:
    if len(table) > max_rows:
        raise _too_long(source, max_rows)
    known = {column.name: column for column in columns}
    found, ignored = _match(source, table.colnames, columns)
    cells, units = {}, {}
    for name, position in found.items():
        title = table.colnames[position]
        cells[name] = _array(f"{source}: column {title}", table[title], known[name])
        units[name] = str(getattr(table[title], "unit", None) or "") or _meaning(title, columns)[1]
    return Rows(source, known, cells, units, ignored, np.arange(1, len(table) + 1), "row")


def _array(where: str, data: Any, column: Column) -> NDArray:
    """An astropy column as floats or strings, with no mask."""
    if column.name == "mjd_utc" and isinstance(data, Time):
        data = data.utc.mjd
    if not isinstance(data, np.ndarray) or data.ndim != 1 or data.dtype.kind not in "fiuSUTO":
        raise InputError(f"{where} must hold one {'name' if column.text else 'number'} in each row.")
    if column.name == "mjd_utc" and data.dtype.kind == "f" and data.dtype.itemsize < 8:
        raise InputError(f"{where} is in single precision, which rounds an MJD by minutes. Write it as float64.")
    missing, values = np.asarray(getattr(data, "mask", False)), np.asarray(getattr(data, "unmasked", data))
    if values.dtype.kind in "fiu" and not column.text:
        return np.where(missing, np.nan, values.astype(float))
    if values.dtype.kind == "S":
        values = np.strings.decode(values, errors="replace")
    return np.where(missing, "", np.strings.strip(values.astype(str).astype(_TEXT)))


def _is_comment(line: str) -> bool:
    """A spreadsheet's error, such as #DIV/0!, is a cell."""
    return line.lstrip().startswith("#") and not re.match(r"#(N/A|[A-Z]+[?!]|DIV/0!)", line)


def _split(line: str, separator: str) -> list[str]:
    """A line's cells, not yet stripped. If a quote is left open, the last one ends in a line break."""
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    line = line.replace("\t", " ").strip(" ") if separator == " " else line
    try:
        return next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # The cell is over csv's size limit.
        return ["\n"]


def _titles(line: str, separator: str) -> list[str]:
    line = line.lstrip(" ").lstrip("#")
    cells = [word.strip('"') for word in _WORD_WITH_UNIT.findall(line)] if separator == " " else _split(line, separator)
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


@dataclass(frozen=True)
class _Heading:
    """A line that may name the columns."""

    line: int
    commented: bool
    separator: str
    titles: list[str]
    meanings: list[tuple[Column | None, str]]

    @classmethod
    def parse(cls, number: int, line: str, separator: str, columns: tuple[Column, ...]) -> "_Heading | None":
        titles = _titles(line, separator) if len(line) < _LONGEST_HEADING else []
        heading = cls(number, _is_comment(line), separator, titles, [_meaning(title, columns) for title in titles])
        return heading if heading.known >= min(2, len(columns)) else None

    @property
    def known(self) -> int:
        return len({column for column, _ in self.meanings if column})

    @cached_property
    def numeric(self) -> list[int]:
        return [position for position, (column, _) in enumerate(self.meanings) if column and not column.text]

    def spans(self, cells: list[str]) -> bool:
        return len(cells) >= len(self.titles) and not "".join(cells[len(self.titles) :]).strip()

    def fits(self, line: str) -> bool:
        """Whether a line looks like a row under this heading."""
        cells = _split(line, self.separator)
        return self.spans(cells) and (
            not self.numeric or any(cells[at].strip() and _number(cells[at]) is not None for at in self.numeric)
        )

    def units_in(self, line: str) -> list[str] | None:
        """The cells of a line that gives each column's unit, if it is one."""
        cells = _titles(line, self.separator)
        cells = [re.sub(r"^[\[(](.*)[\])]$", r"\1", cell) for cell in cells] + [""] * (len(self.titles) - len(cells))
        cells = ["" if cell.lower() in _MISSING else cell for cell in cells]
        stated = [cells[at] for at in self.numeric if cells[at]]
        if not stated or not self.spans(cells) or any(_number(cell) is not None for cell in stated):
            return None
        return cells if 2 * sum(map(_is_unit, stated)) > len(stated) else None


def _is_unit(text: str) -> bool:
    try:
        return bool(getattr(_unit(text), "bases", None))  # astropy reads "60,800" as a pair of units.
    except ValueError:
        return False


def _find_heading(source: str, head: list[str], columns: tuple[Column, ...]) -> _Heading:
    """Titles and comments may mention the columns too, so the heading is the line that the first row fits."""
    headings: list[_Heading] = []
    for number, line in enumerate(head, 1):
        if new := [heading for mark in _SEPARATORS if (heading := _Heading.parse(number, line, mark, columns))]:
            headings += new
        elif not _is_comment(line) and (fitting := [heading for heading in headings if heading.fits(line)]):
            headings = fitting
            break
    if not headings:
        names = ", ".join(column.name for column in columns)
        raise InputError(f"{source}: no line names the columns. Begin with a heading that has those needed of {names}.")
    best = max(headings, key=lambda heading: (not heading.commented, heading.known, heading.line))
    for number, line in enumerate(head[: best.line - 1], 1):
        if best.numeric and not _is_comment(line) and best.fits(line):
            raise InputError(f"{source}, line {number}: a row above the heading on line {best.line}. Move it below.")
    return best


def _check_comment(where: str, line: str, heading: _Heading, columns: tuple[Column, ...]) -> None:
    """Refuse a comment that may be a row, or that changes the meaning of the rows below it."""
    if 0 not in heading.numeric and re.match(rf"\s*#\d+[\t{heading.separator}]", line) and heading.fits(line):
        raise InputError(f"{where} may be a row or a comment. Quote its first value, or put a space after the #.")
    other = _Heading.parse(0, line, heading.separator, columns)
    if other and len(other.titles) == len(heading.titles) and other.known >= heading.known:
        raise InputError(f"{where}: a heading that differs from the one on line {heading.line}. Use one heading.")


def _close_quote(where: str, line: str, lines: Iterator[tuple[int, str]], heading: _Heading) -> list[str]:
    """The cells of a row with line breaks in a quoted cell. A stray quote must not swallow other rows."""
    for _, more in islice(lines, _CELL_LINES):
        if heading.fits(more):
            break
        line += " " + more
        if not (cells := _split(line, heading.separator))[-1].endswith("\n"):
            return cells
    raise InputError(f"{where}: a quote is not closed.")


def _body(
    source: str, lines: Iterator[tuple[int, str]], heading: _Heading, columns: tuple[Column, ...]
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row."""
    width, first = len(heading.titles), heading.titles[0].lower()
    for number, line in lines:
        if _EMPTY_LINE.fullmatch(line):
            continue
        if "#" in line and _is_comment(line):
            if not _repeats(line, heading, columns):
                _check_comment(f"{source}, line {number}", line, heading, columns)
            continue
        cells = _split(line, heading.separator)
        if cells[-1].endswith("\n"):
            cells = _close_quote(f"{source}, line {number}", line, lines, heading)
        start = cells[0].strip().lower()
        if (start == first or (start and first.startswith(start))) and _repeats(line, heading, columns):
            continue
        if len(cells) != width and not heading.spans(cells):
            raise InputError(f"{source}, line {number}: {len(cells)} values for {width} columns.")
        yield number, cells


def _repeats(line: str, heading: _Heading, columns: tuple[Column, ...]) -> bool:
    titles = _titles(line, heading.separator)
    return len(titles) == len(heading.titles) and all(
        _meaning(title, columns) == meaning for title, meaning in zip(titles, heading.meanings, strict=True)
    )


def _from_text(source: str, lines: Iterator[str], columns: tuple[Column, ...], max_rows: int) -> Rows:
    head = list(islice(lines, _HEAD_LINES))
    heading = _find_heading(source, head, columns)
    found, ignored = _match(f"{source}, line {heading.line}", heading.titles, columns)
    units, start = {name: heading.meanings[at][1] for name, at in found.items()}, heading.line
    if start < len(head) and (stated := heading.units_in(head[start])):
        units, start = {name: units[name] or stated[at] for name, at in found.items()}, start + 1
    body = _body(source, enumerate(chain(head[start:], lines), start + 1), heading, columns)
    places: list[int] = []
    parts: dict[str, list[NDArray]] = {name: [np.empty(0, _TEXT)] for name in found}
    while batch := list(islice(body, _BATCH)):
        places += [number for number, _ in batch]
        if len(places) > max_rows:
            raise _too_long(source, max_rows)
        for name, at in found.items():
            parts[name].append(np.array([row[at].strip() for _, row in batch], _TEXT))
    cells = {name: np.concatenate(parts.pop(name)) for name in found}
    return Rows(source, {column.name: column for column in columns}, cells, units, ignored, np.array(places), "line")
