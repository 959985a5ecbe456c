"""The Minor Planet Center's fixed-width orbits."""

import gzip
import io
import re
import string
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import islice

import erfa
import numpy as np
from numpy.typing import NDArray

from xstack.errors import InputError
from xstack.tables import Column, Rows

MAX_ROWS, _HEAD_BYTES, _WIDTH = 10_000_000, 100_000, 104
_NUMBERS = {
    "H": (8, 13),
    "G": (14, 19),
    "ma": (26, 35),
    "argPeri": (37, 46),
    "node": (48, 57),
    "inc": (59, 68),
    "e": (70, 79),
    "a": (92, 103),
}
_GAPS = [7, 19, 25, 35, 46, 57, 68, 79, 91]
_ROW = re.compile(rb"(?m)^[^#\n].{6} .{11} [I-L]\d\d\w\w [ \d]{3}\.\d+ +\d+\.")
_PREAMBLE = re.compile(rb"(?ms).*^(-{20}|Des'n)")
_DIGITS = string.digits + string.ascii_uppercase + string.ascii_lowercase
_PROVISIONAL = re.compile(r"[I-L]\d\d[A-Y][0-9A-Za-z]\d[A-Z]")
_TEXT = np.dtypes.StringDType()


def _base62(digits: str) -> int:
    return sum(_DIGITS.index(digit) * 62**power for power, digit in enumerate(digits[::-1]))


def unpack(name: str) -> str:
    """A packed designation as people write it. Any other name is kept.

    >>> [unpack(name) for name in ("00433", "K2930", "~AZaz", "K07Tf8A", "J95X00A", "PLS2040", "_OA004S", "mine")]
    ['433', '202930', '3140113', '2007 TA418', '1995 XA', '2040 P-L', '2024 AB631', 'mine']
    """
    if _PROVISIONAL.fullmatch(name):
        cycle = _DIGITS.index(name[4]) * 10 + int(name[5])
        return f"{_DIGITS.index(name[0])}{name[1:3]} {name[3]}{name[6]}{cycle or ''}"
    if len(name) == 5 and name[1:].isdigit() and name[0] in _DIGITS:
        return str(_DIGITS.index(name[0]) * 10_000 + int(name[1:]))
    if re.fullmatch(r"~[0-9A-Za-z]{4}", name):
        return str(620_000 + _base62(name[1:]))
    if re.fullmatch(r"(PL|T[123])S\d{4}", name):
        return f"{name[3:]} {name[0]}-{name[1]}"
    if re.fullmatch(r"_[A-Z]{2}[0-9A-Za-z]{4}", name):
        cycle, letter = divmod(15_500 + _base62(name[3:]), 25)
        return f"{2000 + _base62(name[1])} {name[2]}{string.ascii_uppercase.replace('I', '')[letter]}{cycle}"
    return name


@cache
def _epoch(packed: bytes) -> float:
    """MJD TT, which is within 2 ms of TDB. NaN if it is not a date."""
    if not re.fullmatch(rb"[I-L]\d\d[1-9A-C][1-9A-V]", packed):
        return np.nan
    century, month, day = (_base62(chr(packed[at])) for at in (0, 3, 4))
    _, mjd, fault = erfa.ufunc.cal2jd(100 * century + int(packed[1:3]), month, day)
    return np.nan if fault else mjd


def _lines(content: bytes) -> NDArray | None:
    """The start of every line, those of the preamble blank. None for any other kind of file."""
    stream = gzip.GzipFile(fileobj=io.BytesIO(content)) if content.startswith(b"\x1f\x8b") else io.BytesIO(content)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
    if not (row := _ROW.search(head := text.read(_HEAD_BYTES).encode())):
        return None
    text.seek(0)
    lines = np.fromiter(map(str.encode, islice(text, MAX_ROWS + 1)), f"S{_WIDTH}")
    if preamble := _PREAMBLE.match(head[: row.start()]):
        lines[: preamble[0].count(b"\n") + 1] = b""
    return lines


def _numbers(cells: NDArray) -> NDArray:
    """Floats if they all are. If not, text, in which `Rows` finds the fault."""
    try:
        return np.where(np.strings.isspace(cells), b"nan", cells).astype(float)
    except ValueError:
        return np.strings.decode(cells, "latin-1").astype(_TEXT)


def read_mpcorb(source: str, content: bytes, columns: Sequence[Column]) -> Rows | None:
    """The rows that a table in Sorcha's KEP format would have, or None if this is not MPCORB."""
    try:
        if (lines := _lines(content)) is None:
            return None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source} cannot be unzipped: {error}. Fetch it again.") from error
    if len(lines) > MAX_ROWS:
        raise InputError(f"{source} has more than {MAX_ROWS:,} lines. Split it.")
    used = np.flatnonzero((lines != b"") & ~np.strings.isspace(lines) & ~np.strings.startswith(lines, b"#"))
    grid = lines[used].view(np.uint8).reshape(-1, _WIDTH)
    fits = (grid[:, _GAPS] == ord(" ")).all(1) & (grid[:, -2] >= ord(" ")) & (grid[:, -1] <= ord(" "))
    for index in used[~fits][:1]:
        raise InputError(f"{source}, line {index + 1}: cut short, or not in MPCORB's fixed columns.")

    def field(first: int, end: int) -> NDArray:
        return grid[:, first:end].copy().view(f"S{end - first}")[:, 0]

    cells = {name: _numbers(field(*span)) for name, span in _NUMBERS.items()}
    cells["ObjID"] = np.array([unpack(name.decode("latin-1").strip()) for name in field(0, 7).tolist()], _TEXT)
    cells["FORMAT"] = np.full(len(grid), "KEP", _TEXT)
    cells["epochMJD_TDB"] = np.array(list(map(_epoch, field(20, 25).tolist())))
    for index in used[np.isnan(cells["epochMJD_TDB"])][:1]:
        raise InputError(f"{source}, line {index + 1}: the epoch is not a packed date, such as K2555.")
    known = {column.name: column for column in columns}
    return Rows(source, known, cells, dict.fromkeys(cells, ""), [], used + 1, "line")
