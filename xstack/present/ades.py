"""A search's positions in the Minor Planet Center's format, ADES. It writes a file and sends nothing."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import astropy.units as u
import numpy as np
from astropy.table import QTable
from astropy.time import Time

from xstack.candidates.table import described
from xstack.cube.observer import is_mobile
from xstack.dynamics.observers import site_codes
from xstack.errors import InputError
from xstack.evidence.bundle import sha256
from xstack.evidence.stored import Run, open_run
from xstack.evidence.verdicts import VERDICTS, reviewed
from xstack.paths import Location, Name, is_file, is_local, locate, remove, write_whole
from xstack.present.ades_header import (
    BANDS,
    CATALOGUES,
    CONTEXT,
    OLD_BANDS,
    POSITION,
    ROVING,
    Header,
    read_header,
    site_code,
)
from xstack.version import __version__

ADES_VERSION = "2022"
ASTROMETRIC_ERROR = 0.2  # arcsec, where the header gives none
LEAST_POSITIONS = 2  # The Minor Planet Center as a rule returns a whole batch that holds a single position.
# In the schema's order, each with its unit (`str` for text) and its meaning.
FIELDS: dict[str, tuple[Any, str]] = {
    "trkSub": (str, "a temporary designation, from the hash of the candidate's bundle"),
    "mode": (str, "the kind of detector"),
    "stn": (str, "the observatory code"),
    "sys": (str, "WGS84 for a roving observer, or ICRF_KM for a spacecraft"),
    "ctr": (str, "399, the Earth, for either of those"),
    "pos1": (u.deg, "a roving observer's east longitude, or a spacecraft's geocentric x in km"),
    "pos2": (u.deg, "a roving observer's latitude, or a spacecraft's y"),
    "pos3": (u.m, "a roving observer's altitude, or a spacecraft's z"),
    "obsTime": (str, "the UTC at which the position holds, to a millisecond"),
    "ra": (u.deg, "ICRS right ascension"),
    "dec": (u.deg, "ICRS declination"),
    "rmsRA": (u.arcsec, "error of RA cos(dec): the pixel noise and the astrometric error, in quadrature"),
    "rmsDec": (u.arcsec, "error of the declination, likewise"),
    "rmsCorr": (None, "correlation of those two errors"),
    "astCat": (str, "the catalogue of the astrometric solution"),
    "mag": (None, "magnitude in the sub-stack"),
    "rmsMag": (None, "its error from the pixel noise, at least 0.01"),
    "band": (str, "the band of the zero point"),
    "photCat": (str, "the catalogue of the zero point"),
    "logSNR": (None, "log10 of the sub-stack's S/N"),
    "seeing": (u.arcsec, "FWHM of the PSF"),
    "exp": (u.s, "total exposure of the sub-stack"),
    "notes": (str, "K, for a stack of more than one exposure"),
    "remarks": (str, "the number of exposures stacked, and the candidate's id"),
}
_OUR_COLUMNS = {"id": (None, "the candidate's id"), "nStack": (None, "exposures stacked; ADES has no such field")}
_SITE = "observatory.mpcCode"
_PLACE = ("pos1", "pos2", "pos3")
Cells = dict[str, str]
About = dict[str, Any]


def _decimal(value: float | None, decimals: int, width: int = 6, low: float = 1e-4, high: float = 99_999) -> str:
    """With as many of the decimals as the schema's width allows. Empty if ADES cannot hold the value.

    >>> _decimal(1234.5678, 4), _decimal(99998.7, 4), _decimal(2e5, 4)
    ('1234.6', '99999', '')
    """
    if value is None or not low <= value <= high:
        return ""
    return next(text for n in range(decimals, -1, -1) if len((text := f"{value:z.{n}f}").lstrip("-")) <= width)


def _brief(value: float | None) -> str:
    text = _decimal(value, 4)
    return text.rstrip("0").rstrip(".") if "." in text else text


def _designations(run: Run) -> list[str]:
    """For every row, so that none depends on the verdicts.

    The Minor Planet Center asks for seven characters at most, unlike its own designations: none begins with x.
    """
    names: dict[str, None] = {}
    for index in range(len(run.candidates)):
        digest = run.digest(index) or sha256(str(index).encode())
        while (name := "x" + np.base_repr(int(digest, 16) % 36**6, 36).zfill(6).lower()) in names:
            digest = sha256(digest.encode())
        names[name] = None
    return list(names)


def _astrometry(position: About, header: Header) -> Cells:
    cells = {
        "obsTime": Time(position["mjd_utc"], format="mjd", scale="utc", precision=3).isot + "Z",
        "ra": f"{round(position['ra'], 7) % 360:.7f}",
        "dec": f"{position['dec']:z.7f}",
        "astCat": header.get("astCat", "UNK"),
    }
    if None in (noise := (position["ra_err"], position["dec_err"])):
        return cells
    rms_ra, rms_dec = np.hypot(noise, header.get("astrometricError", ASTROMETRIC_ERROR))
    # The solution's error is round, so it adds to the variances and not to the covariance.
    correlation = (position["corr"] or 0) * math.prod(noise) / (rms_ra * rms_dec)
    return cells | {
        "rmsRA": _decimal(rms_ra, 3, 7),
        "rmsDec": _decimal(rms_dec, 3, 7),
        "rmsCorr": f"{np.clip(correlation, -0.999, 0.999):z.3f}",
    }


def _band(about: About, header: Header) -> str:
    """A filter named G or W is seldom Gaia's or the one that ADES calls W, so those need the header's word."""
    named = about["bands"][0] if len(set(about["bands"])) == 1 else ""
    return header.get("band") or (named if named in {*BANDS.split(), *OLD_BANDS.split()} - {"G", "W"} else "")


def _photometry(position: About, band: str, header: Header) -> Cells:
    if not band or not (mag := _decimal(position["mag"], 2, low=-5, high=35)):
        return {}
    error = None if position["mag_err"] is None else max(position["mag_err"], 0.01)
    return {"mag": mag, "rmsMag": _decimal(error, 2), "band": band, "photCat": header.get("photCat", "")}


def _in_space(code: str) -> bool:
    return is_mobile(code) and code not in ROVING


def _observer(position: About, header: Header) -> Cells:
    mode = header.get("mode") or ("CMO" if "CMOS" in header["telescope.detector"].upper() else "CCD")
    cells = {"mode": mode, "stn": header[_SITE]}
    if _in_space(header[_SITE]):
        xyz = (_decimal(km, 3, 12, -1e11, 1e11) for km in position["observer_km"])
        return cells | {"sys": "ICRF_KM", "ctr": "399", **dict(zip(_PLACE, xyz, strict=True))}
    if header[_SITE] not in ROVING:
        return cells
    longitude, latitude, altitude = (header[name] for name in POSITION)
    where = {"pos1": f"{round(longitude, 6) % 360:.6f}", "pos2": f"{latitude:z.6f}", "pos3": f"{altitude:z.1f}"}
    return cells | {"sys": "WGS84", "ctr": "399", **where}


def _observations(number: int, designation: str, about: About, header: Header) -> Iterator[Cells]:
    for position in about["positions"]:
        count, snr = position["n"], position["snr"] or 0
        yield {
            "id": str(number),
            "nStack": str(count),
            "trkSub": designation,
            **_observer(position, header),
            **_astrometry(position, header),
            **_photometry(position, _band(about, header), header),
            "logSNR": _decimal(math.log10(snr), 2, 5, low=-99) if snr > 0 else "",
            "seeing": _decimal(position["fwhm_arcsec"], 2, low=0.01),
            "exp": _brief(position["exposure_s"]),
            "notes": "K" * (count > 1),
            "remarks": f"{f'Stack of {count} exposures' if count > 1 else 'One exposure'}; candidate {number}",
        }


def _context(header: Header) -> dict[str, list[tuple[str, str]]]:
    """The parts of each of obsContext's elements. One that holds only text has one part, with no name."""
    ours = {f"software.{step}": f"xstack {__version__}" for step in ("astrometry", "photometry", "objectDetection")}
    values = ours | header
    context: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in filter(values.__contains__, CONTEXT):
        (element, _, part), value = name.partition("."), values[name]
        texts = value if isinstance(value, list) else [value if isinstance(value, str) else _brief(value)]
        context[element] += [(part, text) for text in texts]
    return context


def _xml(header: Header, rows: list[Cells]) -> bytes:
    add, root = ElementTree.SubElement, ElementTree.Element("ades", version=ADES_VERSION)
    context, data = add(block := add(root, "obsBlock"), "obsContext"), add(block, "obsData")
    for name, parts in _context(header).items():
        element = add(context, name)
        for part, text in parts:
            (add(element, part) if part else element).text = text
    for row in rows:
        optical = add(data, "optical")
        for name in filter(row.get, FIELDS):
            add(optical, name).text = row[name]
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True) + b"\n"


def _psv(header: Header, rows: list[Cells]) -> bytes:
    lines = [f"# version={ADES_VERSION}"]
    for name, parts in _context(header).items():
        lines += (
            [f"# {name}", *(f"! {part} {text}" for part, text in parts)] if parts[0][0] else [f"# {name} {parts[0][1]}"]
        )
    widths = {name: width for name in FIELDS if (width := max(len(row.get(name, "")) for row in rows))}
    for row in [{name: name for name in widths}, *rows]:
        lines.append(
            "|".join(row.get(name, "").ljust(max(width, len(name))) for name, width in widths.items()).rstrip()
        )
    return "".join(f"{line}\n" for line in lines).encode()


_WRITERS = {".xml": _xml, ".psv": _psv}


def _table(rows: list[Cells]) -> QTable:
    """The values as they were written. What was left out is NaN, or empty text."""
    values = {name: np.array([row[name] for row in rows], int) for name in _OUR_COLUMNS}
    for name, (unit, _) in FIELDS.items():
        cells = np.array([row.get(name) or ("" if unit is str else "nan") for row in rows], str)
        values[name] = cells if unit is str else cells.astype(float)
    fields = {name: (None if unit is str else unit, meaning) for name, (unit, meaning) in FIELDS.items()}
    if any(row.get("sys") == "ICRF_KM" for row in rows):
        fields |= {name: (u.km, FIELDS[name][1]) for name in _PLACE}
    return described(values, _OUR_COLUMNS | fields)


def _require_writable(output: Location, overwrite: bool) -> None:
    if output.suffix.lower() not in _WRITERS:
        raise InputError(f"{output}: the name must end in .xml or .psv, which picks the format.")
    if is_local(output) and output.is_dir():
        raise InputError(f"{output} is a folder. Name a file.")
    if is_file(output) and not overwrite:
        raise InputError(f"{output} exists. Give --overwrite to replace it.")


def _require_positions(run: Run) -> None:
    for search in run.fields.values() or [run]:
        if len(search.candidates) and not search.hashes:
            raise InputError(
                f"{search.folder} has no evidence bundles, which hold the positions. Search again with --overwrite."
            )
    if len(run.candidates) and np.isnan(run.candidates["ra"]).all():
        raise InputError(
            f"{run.folder} has no positions on the sky, as its exposures had no WCS. Solve them, and search again."
        )


def _site_notes(path: Location, header: Header, ingested: set[str], abouts: list[About]) -> list[str]:
    code = header[_SITE]
    if others := ingested - {code}:
        raise InputError(
            f"{path}: the observatory code is {code}, but exposures were read with --site {min(others)}. "
            "A file holds one site's observations: correct the one that is wrong, or give each site's run its own."
        )
    if code in ROVING:
        return []
    notes = [f"The header's position is not used, as {code} is not a roving observer."] * (POSITION[0] in header)
    if (site := site_codes().get(code)) is None:
        return [*notes, f"{code} is not in the installed list of observatory codes. Check it."]
    if code == "500":
        return [*notes, "Code 500 is the Earth's centre, and the positions are not corrected to it. Check it."]
    if _in_space(code) and any(each.get("observer_km") is None for about in abouts for each in about["positions"]):
        raise InputError(
            f"{path}: {code} ({site['Name']}) is not fixed on the Earth, so ADES needs the observer's position at "
            "each time, which this search lacks. Search again with a --table that has obs_x_km, obs_y_km and obs_z_km."
        )
    return notes


def _listed(numbers: Any) -> str:
    """
    >>> _listed([3]), _listed([3, 5])
    ('candidate 3', 'candidates 3, 5')
    """
    return f"candidate{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _verdict_notes(run: Run, table: QTable) -> Iterator[str]:
    if files := table.meta["verdicts"]:
        yield f"Verdicts were read from {', '.join(files)}."
    elif table["accepted"].any():
        yield f"No verdicts were read, as there is no {run.folder / VERDICTS}. Review before you submit."
    for verdict, accepted in (("false", True), ("unsure", True), ("real", False)):
        if len(numbers := table["id"][(table["verdict"] == verdict) & (table["accepted"] == accepted)]):
            yield f"{'Left out' if accepted else 'Added'} by a verdict of {verdict}: {_listed(numbers)}."


def _count_notes(counts: dict[int, int], least: int) -> Iterator[str]:
    for count, had in enumerate(("No position on the sky", "Only one position", "Only two positions")):
        if numbers := [number for number, each in counts.items() if each == count]:
            yield f"{had} could be measured for {_listed(numbers)}{', left out' * (count < least)}."
    if least == 1 and 1 in counts.values():
        yield "The Minor Planet Center as a rule returns a whole batch that holds a single position."


def _value_notes(header: Header, abouts: list[About], rows: list[Cells]) -> Iterator[str]:
    if "astrometricError" not in header:
        yield (
            f"The errors include {ASTROMETRIC_ERROR} arcsec for the astrometric solution, by default. "
            "Give your own as astrometricError in the header."
        )
    if "astCat" not in header:
        yield "The astrometric catalogue is written as UNK. Name it as astCat in the header."
    if any(not _band(about, header) and each["mag"] is not None for about in abouts for each in about["positions"]):
        yield "Magnitudes are left out where the ADES band is not known. Give the zero point's as band in the header."
    for name, current in (("astCat", CATALOGUES), ("photCat", CATALOGUES), ("band", BANDS)):
        for value in sorted({row.get(name, "") for row in rows} - {"", "UNK", *current.split()}):
            yield (
                f"{name} {value} is not among the values that the Minor Planet Center asks for in new submissions "
                f"({current.replace(' ', ', ')}). Check it, and set {name} in the header."
            )


def _about(run: Run, index: int) -> About:
    """With only the positions that are on the sky: one of a recipe's fields may lack a WCS."""
    about = {"positions": [], "site": None} if (bundle := run.bundle(index)) is None else bundle.about
    return about | {"positions": [position for position in about["positions"] if position["ra"] is not None]}


def ades(run: Name, header: Name, output: Name, *, verdicts: Name | None = None, overwrite: bool = False) -> QTable:
    """Write the accepted candidates, as reviewers' verdicts amend them, to a `.xml` or `.psv` file.

    Returns the observations written, with sentences for the user in `meta["notes"]`. With none, no file is left.
    """
    _require_writable(path := locate(output), overwrite)
    _require_positions(search := open_run(run))
    table = reviewed(search, verdicts)
    chosen = np.flatnonzero((table["verdict"] == "real") | (table["accepted"] & (table["verdict"] == "")))
    abouts = {index: _about(search, index) for index in chosen.tolist()}
    # A longitude and a latitude name no observatory.
    sites = {site_code(site) for about in abouts.values() if (site := about["site"]) and "," not in str(site)}
    # With no bundle to give the site, a header that leaves it to them is not at fault.
    values = read_header(locate(header), min(sites, default=None) if abouts else "XXX")
    notes = _site_notes(locate(header), values, sites, list(abouts.values())) if abouts else []
    notes += _verdict_notes(search, table)
    least, designations = values.get("minPositions", LEAST_POSITIONS), _designations(search)
    notes += _count_notes({table["id"][index]: len(about["positions"]) for index, about in abouts.items()}, least)
    kept = {index: about for index, about in abouts.items() if len(about["positions"]) >= least}
    rows = [
        row
        for index, about in kept.items()
        for row in _observations(table["id"][index], designations[index], about, values)
    ]
    if rows:
        write_whole(path, _WRITERS[path.suffix.lower()](values, rows))
        notes += _value_notes(values, list(kept.values()), rows)
    else:
        notes.append("There is nothing to submit, so no file was written.")
        if is_file(path):
            remove(path)
            notes.append(f"The earlier {path} was removed.")
    observations = _table(rows)
    observations.meta["notes"] = notes
    return observations
