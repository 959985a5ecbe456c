"""Paths on a disk and fsspec URLs, as one type."""

import os
import shutil
import stat
import traceback
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from upath import UPath

from xstack.errors import InputError, RunError

Location = UPath
Name = str | os.PathLike | UPath
DRAFT = ".draft-"
_DELETERS = 4
_STORE_MODULES = ("fsspec.asyn", "s3fs", "gcsfs", "adlfs")


def locate(name: Name) -> Location:
    """An absolute path, or a URL whose listings are never cached: other processes write there."""
    text = str(name if isinstance(name, UPath) else os.fspath(name)).removeprefix("file://")
    if "://" not in text:
        return UPath(Path(text).expanduser().absolute())
    try:
        if urlsplit(text).password:
            raise InputError("A URL may not hold a password, as results record it. Put it in fsspec's configuration.")
        path = UPath(text, use_listings_cache=False)
        path.fs  # noqa: B018 (imports the library for this protocol)
    except InputError:
        raise
    except (ImportError, ValueError) as error:
        raise InputError(f"{text} cannot be opened: {error}") from error
    return path


def is_local(path: Location) -> bool:
    return path.protocol == ""


def resolve(name: Name) -> Location:
    """Like `locate`, following links."""
    path = locate(name)
    return path.resolve() if is_local(path) else path


def is_missing(error: object) -> bool:
    """Whether a store said that one file is not there. s3fs raises the same error for a whole bucket."""
    return isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error.__cause__)


def store_failure(where: object, error: BaseException) -> RunError:
    """Never an `InputError`, which would set a good exposure aside, or discard finished work."""
    if isinstance(error, FileNotFoundError):
        advice = "Check the URL. xstack makes no buckets"
    elif isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        advice = "Check the credentials, here and on every worker"
    else:
        advice = "Check the server and the network, and run the same command again"
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return RunError(f"{where} cannot be reached ({cause}). {advice}.")


@contextmanager
def reaching(where: object) -> Iterator[None]:
    """Within this, an object store's failure is a `RunError`. A missing file stays a `FileNotFoundError`."""
    try:
        yield
    except Exception as error:
        # The stores' errors share no base class, so they are known by where they were raised.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if (
            is_missing(error)
            or isinstance(error, MemoryError)
            or not any(m.startswith(_STORE_MODULES) for m in modules)
        ):
            raise
        raise store_failure(where, error) from error


def is_file(path: Location) -> bool:
    """fsspec's own answer is also False when the store does not answer."""
    if is_local(path):
        return path.is_file()
    with suppress(FileNotFoundError), reaching(path):
        return stat.S_ISREG(path.stat().st_mode)
    return False


def write_whole(path: Location, content: bytes | memoryview) -> None:
    """Write a file that is never seen in part, making its folder. An object store does both by itself."""
    if not is_local(path):
        with reaching(path):
            if not path.fs.async_impl:
                path.parent.mkdir(parents=True, exist_ok=True)
            path.fs.pipe_file(path.path, bytes(content))
        return
    folder = Path(path.path).parent
    draft = folder / f"{DRAFT}{uuid.uuid4().hex}"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        draft.replace(path.path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def files_under(folder: Location) -> list[str]:
    """Every file below a folder, as its file system names it."""
    with reaching(folder):
        found = folder.fs.find(folder.path, detail=True)
    # Some S3 servers keep empty folders, and s3fs then finds the folder itself.
    return [name for name, entry in found.items() if entry["type"] != "directory" and not name.endswith("/")]


def remove(path: Location) -> None:
    """Delete a file or a folder, if it is there."""
    with suppress(FileNotFoundError), reaching(path):
        if not is_local(path):
            path.fs.rm(path.path, recursive=True)
        elif path.is_file() or path.is_symlink():
            path.unlink()
        else:
            names = [Path(folder, name) for folder, _, names in os.walk(path.path) for name in names]
            with ThreadPoolExecutor(_DELETERS) as pool:  # Freeing a gigabyte takes half a second of one core.
                for first in range(_DELETERS):
                    pool.submit(list, map(Path.unlink, names[first::_DELETERS]))
            shutil.rmtree(path.path)  # This meets, and reports, whatever stopped a thread.
