"""The PSF and the zero point that Rubin's pipelines store in tables after an exposure's pixels."""

from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from numpy.typing import NDArray
from scipy import ndimage

from xstack.cube.fitsfile import as_image
from xstack.errors import InputError

INDEX = "ARCHIVE_INDEX"
_NANOJANSKY_MAG = 31.4
_MOST_DEGREE, _MOST_STEP = 20, 4


class Archive:
    """Stored objects. An index gives, for each one's id, its class and its rows in the tables that follow."""

    def __init__(self, hdus: Any, index: int) -> None:
        self._hdus, self._first, self._index = hdus, index, hdus[index].data

    def component(self, name: str) -> int:
        """The id of one of the exposure's parts; 0 if it has none."""
        primary = self._hdus[0].header
        return int(primary.get(f"ARCHIVE_ID_{name}") or primary.get(f"{name}_ID") or 0)

    def load(self, identity: int) -> tuple[str, dict[str, Any]]:
        """An object's class, and the fields of its first row in each of its tables."""
        name, fields = "", {}
        for entry in (self._index[row] for row in np.flatnonzero(self._index["id"] == identity)):
            name = str(entry["name"]).strip()
            if entry["nrows"] > 0 and name in _READABLE:
                table = self._hdus[self._first + int(entry["cat.archive"])].data
                fields.update({column: table[column][entry["row0"]] for column in table.names})
        return name, fields


def _unreadable(name: str) -> InputError:
    return InputError(f"its stored PSF ({name or 'none'}) is of a kind that only Rubin's software reads")


def _function(archive: Archive, identity: int, xy: NDArray) -> float:
    """A polynomial whose terms run 1, x, y, x², xy, y², ..."""
    name, fields = archive.load(identity)
    if name == "Chebyshev1Function2D":
        low, high = (np.array([fields[f"{end}_x"], fields[f"{end}_y"]]) for end in ("min", "max"))
        x, y = chebyshev.chebvander((2 * xy - low - high) / (high - low), _MOST_DEGREE)
    elif name == "PolynomialFunction2D":
        x, y = polynomial.polyvander(xy, _MOST_DEGREE)
    else:
        raise _unreadable(name)
    coefficients = np.ravel(fields["coefficients"])
    terms = [x[n - k] * y[k] for n in range(_MOST_DEGREE + 1) for k in range(n + 1)]
    return float(coefficients @ terms[: len(coefficients)])


def _fixed_kernel(archive: Archive, identity: int) -> NDArray:
    name, fields = archive.load(identity)
    if name != "FixedKernel":
        raise _unreadable(name)
    return np.reshape(fields["image"], (fields["dimensions_y"], fields["dimensions_x"]))


def _kernel(archive: Archive, identity: int, xy: NDArray) -> NDArray:
    name, fields = archive.load(identity)
    if name != "LinearCombinationKernel" or "spatialfunctions" not in fields:
        return _fixed_kernel(archive, identity)
    parts = zip(np.ravel(fields["spatialfunctions"]), np.ravel(fields["components"]), strict=True)
    return np.sum([_function(archive, weight, xy) * _fixed_kernel(archive, part) for weight, part in parts], axis=0)


def _psfex(fields: dict[str, Any], xy: NDArray) -> NDArray:
    """PSFEx's terms run 1, x, x², y, xy, y², and its images are sampled every `_pixstep` pixels."""
    (width, height), step = fields["_size"][:2], float(fields["_pixstep"])
    degrees = np.ravel(fields["degree"])
    if len(degrees) != 1 or degrees[0] > _MOST_DEGREE or not 0 < step < _MOST_STEP:
        raise _unreadable("PsfexPsf")
    x, y = (xy - fields["_context_first"]) / fields["_context_second"]
    terms = [x**i * y**j for j in range(degrees[0] + 1) for i in range(degrees[0] + 1 - j)]
    fine = np.tensordot(terms, np.reshape(fields["_comp"], (-1, height, width)), 1)
    radius = int((min(width, height) - 1) // 2 * step)
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1] / step
    return ndimage.map_coordinates(fine, [offsets[0] + height // 2, offsets[1] + width // 2], order=5, mode="nearest")


_READABLE = (
    *("PcaPsf", "KernelPsf", "PsfexPsf", "LinearCombinationKernel", "FixedKernel"),
    *("Chebyshev1Function2D", "PolynomialFunction2D", "PhotoCalib"),
)


def stored_psf(hdus: Any, index: int, image: int) -> NDArray:
    """The PSF at the middle of HDU `image`, which may be cut from a larger one."""
    archive, header = Archive(hdus, index), as_image(hdus[image]).header
    corner = [header.get(f"CRVAL{axis}A", -header.get(f"LTV{axis}", 0)) for axis in (1, 2)]
    xy = corner + (np.array([header["NAXIS1"], header["NAXIS2"]]) - 1) / 2
    name, fields = archive.load(archive.component("PSF"))
    if name not in ("PcaPsf", "KernelPsf", "PsfexPsf"):
        raise _unreadable(name)
    try:
        psf = _psfex(fields, xy) if name == "PsfexPsf" else _kernel(archive, fields["kernel"], xy)
    except InputError:
        raise
    except (KeyError, IndexError, ValueError) as error:
        raise _unreadable(name) from error
    if not 0 < psf.sum() < np.inf:
        raise InputError("its stored PSF has no light")
    return (psf / psf.sum()).astype(np.float32)


def stored_zero_point(hdus: Any, index: int) -> float | None:
    archive = Archive(hdus, index)
    nanojansky = float(archive.load(archive.component("PHOTOCALIB"))[1].get("calibrationMean", 0))
    return _NANOJANSKY_MAG - 2.5 * float(np.log10(nanojansky)) if 0 < nanojansky < np.inf else None
