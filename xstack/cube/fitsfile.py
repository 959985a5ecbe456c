"""Open a FITS file on a disk or in an object store, and say whose fault a failure is."""

import bz2
import errno
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from astropy.io import fits

from xstack.errors import InputError, RunError
from xstack.paths import Location, locate, store_failure

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


class Stream(NamedTuple):
    file: Any  # unpacked as it is read
    size: int  # as stored
    packed: bool


class _RemoteFile(io.RawIOBase):
    """Keeps a store's failure, which astropy may swallow or report as a damaged file."""

    mode = "rb"

    def __init__(self, file: Any) -> None:
        self._file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self.failure = error
            raise

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    readable = seekable


@contextmanager
def _open_remote(path: Location) -> Iterator[_RemoteFile]:
    try:
        opened = path.open("rb", cache_type="readahead", block_size=2**18)
    except Exception as error:
        raise store_failure(path, error) from error
    with opened:
        file = _RemoteFile(opened)
        try:
            yield file
        finally:
            if file.failure is not None:
                raise store_failure(path, file.failure) from file.failure


def damaged(cause: str) -> InputError:
    return InputError(f"truncated, or not FITS ({cause}).")


@contextmanager
def open_stream(path: str) -> Iterator[Stream]:
    """Open a file. What is wrong with it becomes an `InputError`, and a store's failure a `RunError`."""
    try:
        with ExitStack() as scope:
            file: Any = scope.enter_context(_open_remote(locate(path)) if "://" in path else Path(path).open("rb"))  # noqa: SIM115
            unpack, size = _UNPACKERS.get(file.read(2)), file.seek(0, io.SEEK_END)
            file.seek(0)
            yield Stream(scope.enter_context(unpack(file)) if unpack else file, size, bool(unpack))
    except (InputError, RunError, MemoryError, ConnectionError, TimeoutError):
        raise
    except Exception as error:  # A damaged file fails anywhere in astropy, or in its decompressors.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise RunError(f"{path} cannot be read ({error.strerror}). Mend that, and run again.") from error
        raise damaged(str(error).split(". ")[0].rstrip(".")) from error


@contextmanager
def open_fits(path: str) -> Iterator[fits.HDUList]:
    """The HDUs as they are stored: not scaled, and tile-compressed images as tables. See `as_image`."""
    with (
        open_stream(path) as stream,
        fits.open(stream.file, do_not_scale_image_data=True, disable_image_compression=True) as hdus,
    ):
        yield hdus


def as_image(hdu: Any) -> Any:
    """A tile-compressed image as an image. astropy would take milliseconds to do so for each HDU that it passes."""
    if isinstance(hdu, fits.BinTableHDU) and hdu.header.get("ZIMAGE"):
        return fits.CompImageHDU(bintable=hdu, do_not_scale_image_data=True)
    return hdu
