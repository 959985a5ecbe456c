"""The user's table of times, PSFs, zero points and observer's positions (`--table`)."""

import math
import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from astropy.table import Table

from xstack.cube.frame import Frame
from xstack.cube.header import NO_LENGTH
from xstack.cube.observer import TABLE
from xstack.cube.observer_cards import in_space
from xstack.errors import InputError
from xstack.paths import Location, is_file, locate, reaching
from xstack.tables import Column, Rows, read_rows

Row = dict[str, float | str]
_TIMES = (  # in order of trust
    Column("mjd_utc", ("mjd", "mjd_mid", "mid_mjd", "mjd_avg", "time", "times", "time_mid", "mid_time"), text=True),
    Column("jd", ("jd_utc", "jd_mid", "mid_jd", "julian_date"), text=True),
    Column("date", ("utc", "date_utc", "time_utc", "date_avg", "date_mid", "datetime", "timestamp", "isot"), text=True),
    Column("mjd_start", ("mjd_obs", "mjd_beg", "start_mjd", "jd_start", "start", "start_time"), text=True),
    Column("date_obs", ("date_beg", "date_start"), text=True),
)
_STARTS = ("mjd_start", "date_obs")
_VALUES = (
    Column("exposure_s", ("exptime", "exptime_s", "exposure", "exposure_time"), unit="s", limits=(0, 1e6)),
    Column("fwhm", ("fwhm_px", "fwhm_pix"), unit="pix", limits=(0.5, 50)),
    Column("psf", ("psf_file",), text=True),
    Column("zero_point", ("zero_point_mag", "zp", "magzp"), unit="mag", limits=(-50, 100)),
)
_STATE = (
    *(Column(f"obs_{axis}_km", (f"obs_{axis}", f"observer_{axis}_km"), unit="km") for axis in "xyz"),
    *(Column(f"obs_v{axis}_km_s", (f"obs_v{axis}", f"observer_v{axis}_km_s"), unit="km/s") for axis in "xyz"),
)
_COLUMNS = (
    Column("file", ("filename",), text=True),
    Column("plane", ("frame", "layer", "index"), text=True),
    *_TIMES,
    *_VALUES,
    *_STATE,
)
_MJD_ZERO, _LONGEST_LIST_BYTES = datetime(1858, 11, 17, tzinfo=UTC), 10**7
_DATED = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d.*")


def _mjd(cell: str) -> float | None:
    """An MJD, a JD or an ISO date with its time of day."""
    with suppress(ValueError):
        if _DATED.fullmatch(cell):
            moment = datetime.fromisoformat(cell.replace("/", "-").removesuffix("UTC").strip())
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _MJD_ZERO).total_seconds() / 86400
        days = float(cell.replace(",", "."))
        days -= 2400000.5 if days > 2400000 else 0
        return days if 10000 < days < 100000 else None
    return None


def _bare_times(path: Location) -> Table | None:
    """A list of times with no heading."""
    with reaching(path):
        if not is_file(path) or path.stat().st_size > _LONGEST_LIST_BYTES:
            return None
        lines = path.read_bytes().decode("utf-8-sig", "replace").splitlines()
    cells = [cell for line in lines if (cell := line.split("#")[0].strip(' \t,;"'))]
    return Table({"mjd_utc": cells}) if cells and all(map(_mjd, cells)) else None


def _read(path: Location) -> Rows:
    if (times := _bare_times(path)) is not None:
        return read_rows(times, _COLUMNS)
    try:
        return read_rows(path, _COLUMNS)
    except InputError as error:
        for column in _TIMES if "no line names the columns" in str(error) else ():  # A heading needs two names.
            with suppress(InputError):
                return read_rows(path, [column])
        raise


def _times(table: Rows) -> dict[str, list[float]]:
    """The best column of times, as "mjd_utc" or "mjd_start"."""
    name = next((column.name for column in _TIMES if column.name in table), None)
    if name is None:
        return {}
    if set(re.findall(r"[a-z]+", table.units[name].lower())) - {"d", "day", "days", "utc", "ut", "mjd", "jd", "iso"}:
        raise InputError(f"{table.source}: the times are in {table.units[name]!r}. Give MJD, JD or dates, in UTC.")
    cells, times = table[name].tolist(), []
    dates = table["date"].tolist() if "date" in table else [""] * len(cells)
    for index, (cell, date) in enumerate(zip(cells, dates, strict=True)):
        if (time := _mjd(cell) or _mjd(f"{date}T{cell}")) is None and cell.lower() not in ("", "nan", "n/a", "-"):
            raise InputError(
                f"{table.where(index)}: the time is {cell[:40]!r}, not an MJD, a JD or a date like 2024-03-01T04:05:06."
            )
        if time and name.startswith("date") and re.fullmatch(r"\d{5}([.,]\d*)?", cell):
            raise InputError(f"{table.where(index)}: {cell} may be a spreadsheet's date. If an MJD, head it mjd_utc.")
        times.append(time or math.nan)
    return {"mjd_start" if name in _STARTS else "mjd_utc": times}


def _states(table: Rows) -> dict[str, list]:
    """The observer's columns, or what is wrong with them: only a search along orbits needs them."""
    try:
        return {column.name: table[column.name].tolist() for column in _STATE if column.name in table}
    except InputError as error:
        return {"observer_problem": [str(error).rstrip(".")] * len(table)}


def _keys(table: Rows, *, timed: bool) -> list[str]:
    """Each row's file, followed by [N] for a plane. Planes are in the order of the rows, unless they are numbered."""
    files = [re.split(r"[/\\]", file)[-1].lower() for file in table["file"]] if "file" in table else [""] * len(table)
    numbers = table["plane"].tolist() if "plane" in table else [""]
    places = list(map(int, numbers)) if all(map(str.isdecimal, numbers)) else list(range(len(files)))
    keys, counts, seen = files.copy(), Counter(files), Counter[str]()
    for index in sorted(range(len(files)), key=places.__getitem__):
        if not (file := files[index]) and "file" in table:
            raise InputError(f"{table.where(index)}: no file name.")
        if not file or (timed and counts[file] > 1):
            keys[index] = f"{file}[{seen[file]}]"
            seen[file] += 1
    return keys


def read_table(path: Location) -> dict[str, Row]:
    """Each row's values, by the lower-case name of its file."""
    table = _read(path)
    times = _times(table)
    for title in table.ignored:
        if re.search("fwhm|zero", title.lower()):
            raise InputError(f"{path}: column {title!r} must be fwhm (in pixels) or zero_point.")
        if not times and re.search("jd|^date", title.lower()):
            raise InputError(f"{path}: column {title!r} must be mjd_utc, the middle of each exposure in UTC.")
    values = {**times, **{column.name: table[column.name].tolist() for column in _VALUES if column.name in table}}
    values |= _states(table)
    if not values:
        raise InputError(f"{path} has no column mjd_utc, exposure_s, fwhm, psf, zero_point or obs_x_km.")
    if not len(table):
        raise InputError(f"{path} has a heading and no rows.")
    rows: dict[str, Row] = {}
    for index, key in enumerate(_keys(table, timed=bool(times))):
        row = {name: column[index] for name, column in values.items() if _is_given(column[index])}
        if rows.setdefault(key, row) != row:
            raise InputError(f"{table.where(index)}: a second, different row for {key}.")
    return rows


def _is_given(value: float | str) -> bool:
    return bool(value) if isinstance(value, str) else not math.isnan(value)


def _psf_file(path: Location, name: float | str) -> Location:
    return locate(str(name) if "://" in str(name) else path.parent / str(name))


def psf_files(path: Location) -> list[Location]:
    """The PSF images that a table names."""
    return [_psf_file(path, row["psf"]) for row in read_table(path).values() if "psf" in row]


def _whole_file(frame: Frame) -> str:
    return re.sub(r"(\[\d+\])+$", "", frame.name.lower())


def _rows_in_order(frames: list[Frame], rows: dict[str, Row], path: Location) -> dict[str, Row]:
    """The rows of a table that names no files, by the names of the one cube's planes."""
    planes = [frame for frame in frames if frame.chips]
    if len(set(map(_whole_file, planes))) > 1:
        raise InputError(f"{path} has no column file, which is needed unless the input is one 3-D image.")
    if planes and len(planes) != len(rows):
        raise InputError(f"{path} has {len(rows)} rows, and {_whole_file(planes[0])} has {len(planes)} planes.")
    return {frame.name.lower(): row for frame, row in zip(planes, rows.values(), strict=False)}


def _set_time(frame: Frame, row: Row) -> None:
    if "exposure_s" in row:
        frame.exposure_s, frame.notes = float(row["exposure_s"]), [note for note in frame.notes if note != NO_LENGTH]
    if frame.chips and ("mjd_utc" in row or "mjd_start" in row):  # With its chips, it can have lacked only a time.
        part = "middle" if "mjd_utc" in row else "start"
        frame.mjd_utc = float(row.get("mjd_utc") or float(row["mjd_start"]) + (frame.exposure_s or 0) / 2 / 86400)
        frame.problem, frame.notes = "", [note for note in frame.notes if not note.startswith("time from")]
        frame.notes.append(f"time from the table (UTC, {part} of the exposure)")


def _set_observer(frame: Frame, row: Row) -> None:
    if "observer_problem" in row:
        frame.observer = {"source": TABLE, "problem": row["observer_problem"]}
    elif any(column.name in row for column in _STATE):
        frame.observer = {"source": TABLE} | in_space(TABLE, (float(row.get(each.name, "nan")) for each in _STATE))


def apply_table(frames: list[Frame], path: Location) -> None:
    """Put the table's values in place of the headers'."""
    rows = read_table(path)
    if len({frame.name.lower() for frame in frames}) < len(frames):
        raise InputError(f"{path} lists files by name, and two inputs share a name. Rename one.")
    if "[0]" in rows:
        rows = _rows_in_order(frames, {f"[{place}]": rows[f"[{place}]"] for place in range(len(rows))}, path)
    for frame in frames:
        name, whole = frame.name.lower(), _whole_file(frame)
        row = rows.get(name, rows.get(whole))
        if name == whole and row is None and f"{name}[0]" in rows:
            raise InputError(f"{path} has several rows for {frame.name}, which holds one exposure.")
        if row is None:
            if frame.problem:
                continue
            raise InputError(f"{path} has no row for {frame.name}.")
        _set_time(frame, row)
        _set_observer(frame, row)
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
