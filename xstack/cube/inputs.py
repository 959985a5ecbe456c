"""Turn what the user named into a list of FITS files."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from fsspec.utils import glob_translate

from xstack.errors import InputError
from xstack.paths import Location, Name, files_under, is_file, is_local, locate, reaching, resolve

Inputs = Name | Iterable[Name]
_FITS_NAME = re.compile(r"[^.].*\.(fits?|fts|fz)(\.(fz|gz|bz2))?", re.IGNORECASE)
_SKIPPED_FOLDER = re.compile(r"\..*|.*\.zarr(\.unfinished)?", re.IGNORECASE)
_CALIBRATION_FOLDER = re.compile(
    r"(?:master|sky|dome|twi|twilight)?[-_ ]?(bias|zero|dark|flat)(?:e?s|[-_ ]?(?:frame|field)s?)?"
    r"(?:[-_ ](?:\w\w?|\d+s?))?"
)


def as_paths(inputs: Inputs) -> list[Location]:
    return [locate(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike | Location) else inputs)]


def _stored(pattern: Location) -> list[Location]:
    """The files that match a glob at a URL. fsspec's own glob passes over a folder that it fails to list."""
    root = next((folder for folder in pattern.parents if not glob.has_magic(folder.path)), pattern.parent)
    names = []
    if root != pattern.parent or "**" in pattern.name:
        names = files_under(root)
    else:
        with suppress(FileNotFoundError):
            names = [entry["name"] for entry in root.fs.ls(root.path, detail=True) if entry["type"] == "file"]
    matches = re.compile(glob_translate(pattern.path)).match
    return [locate(root.fs.unstrip_protocol(name)) for name in names if matches(name)]


def _entries(folder: Location) -> tuple[list[Location], list[Location]]:
    """A folder's files and its subfolders, less the hidden ones."""
    if is_local(folder):
        with os.scandir(folder.path) as found:
            kinds = [(entry.name, entry.is_dir()) for entry in found if entry.is_dir() or entry.is_file()]
    else:
        kinds = []
        with suppress(FileNotFoundError), reaching(folder):
            listed = {entry["name"].rstrip("/"): entry["type"] for entry in folder.fs.ls(folder.path, detail=True)}
            listed.pop(folder.path.rstrip("/"), None)
            kinds = [(name.rpartition("/")[2], kind == "directory") for name, kind in listed.items()]
    shown = sorted(entry for entry in kinds if not entry[0].startswith("."))
    return [folder / name for name, inner in shown if not inner], [folder / name for name, inner in shown if inner]


def _fits_among(files: list[Location]) -> list[Location]:
    return [file for file in files if _FITS_NAME.fullmatch(file.name)]


def calibration_in(folder_name: str) -> str:
    """The kind of calibration frame that a folder is named for; empty if none."""
    match = _CALIBRATION_FOLDER.fullmatch(folder_name.lower())
    return match[1].replace("zero", "bias") if match else ""


def _in_folder(folder: Location) -> tuple[list[Location], list[Location]]:
    """The FITS files to take from a folder, and what is passed over."""
    files, folders = _entries(folder)
    own, left = _fits_among(files), []
    for inner in folders:
        wanted = not _SKIPPED_FOLDER.fullmatch(inner.name) and (not own or calibration_in(inner.name))
        if wanted and _fits_among(found := _entries(inner)[0]):
            files += found
        else:
            left.append(inner)
    return _fits_among(files), [file for file in files if not _FITS_NAME.fullmatch(file.name)] + left


def _matching(pattern: Location) -> list[Location]:
    if is_local(pattern):
        matches = [locate(name) for name in glob.glob(str(pattern), recursive=True) if os.path.isfile(name)]  # noqa: PTH113, PTH207
    else:
        with reaching(pattern):
            matches = _stored(pattern)
    named = next(at for at, part in enumerate((*pattern.parts, "*")) if glob.has_magic(part))
    return [match for match in matches if not any(map(_SKIPPED_FOLDER.fullmatch, match.parts[named:-1]))]


def _is_folder(path: Location) -> bool:
    return path.is_dir() if is_local(path) else not glob.has_magic(path.path) and not is_file(path)


def _listed(path: Location) -> list[Location]:
    """The FITS files in a folder, or that match a glob."""
    return _in_folder(path)[0] if _is_folder(path) else _fits_among(_matching(path))


def passed_over(paths: list[Location]) -> list[str]:
    """The files and subfolders, in the folders among `paths`, that `find_files` does not take."""
    left = {str(entry) for path in filter(_is_folder, paths) for entry in _in_folder(path)[1]}
    return sorted(left - set(map(str, paths)))


def find_files(paths: list[Location]) -> list[Location]:
    """Expand files, folders and globs. Each file counts once, and the order given does not matter."""
    found: set[Location] = set()
    for path in paths:
        matches = [path] if is_file(path) else _listed(path)
        if not matches:
            cause = "no FITS files in this folder" if path.is_dir() else "no such FITS file"
            raise InputError(f"{path}: {cause}. Give FITS files, a folder of them, a quoted glob, or a cube.")
        found.update(matches)
    if not found:
        raise InputError("No input. Give FITS files, a folder of them, a quoted glob, or a cube.")
    return sorted({resolve(path): path for path in sorted(found, key=str)}.values(), key=str)


def fingerprint(files: Iterable[Location]) -> list[tuple[str, int, float]]:
    """Enough to tell, without reading them, that files are the ones an earlier run saw."""
    with reaching("The input"):
        return [(str(path), (stat := path.stat()).st_size, stat.st_mtime) for path in files]
