"""Turn what the user named into a list of FITS files."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from xstack.errors import InputError

Inputs = str | os.PathLike | Iterable[str | os.PathLike]
_FITS_NAME = re.compile(r"[^.].*\.(fits?|fts|fz)(\.(fz|gz|bz2))?", re.IGNORECASE)


def as_names(inputs: Inputs) -> list[str]:
    return [os.fspath(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def find_files(inputs: Inputs) -> list[Path]:
    """Expand files, folders and globs. Each file counts once, and the order given does not matter."""
    found: set[Path] = set()
    for name in as_names(inputs):
        path = Path(name).expanduser()
        if path.is_file():
            matches = [path]
        else:
            listed = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
            matches = [match for match in listed if _FITS_NAME.fullmatch(match.name) and match.is_file()]
        if not matches:
            cause = "no FITS files in this folder" if path.is_dir() else "no such FITS file"
            raise InputError(f"{name}: {cause}. Give FITS files, a folder of them, a quoted glob, or a cube.")
        found.update(match.absolute() for match in matches)
    if not found:
        raise InputError("No input. Give FITS files, a folder of them, a quoted glob, or a cube.")
    return sorted({path.resolve(): path for path in sorted(found)}.values())


def fingerprint(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Enough to tell, without reading them, that files are the ones an earlier run saw."""
    return [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
