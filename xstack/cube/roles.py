"""What an HDU or a file holds, going by its name, and which image it belongs to."""

import re
from collections.abc import Callable
from functools import lru_cache

from xstack.cube.hdus import Hdu

IMAGE, EXTRA = "image", "extra"
_WORDS = {  # The first role to match wins: VAR_POISSON is an extra, and SCI_ERR an error.
    EXTRA: "AREA BKG BKGD BACK BACKGROUND SKY ZODI CON CTX CONTEXT POISSON RNOISE FLAT PREVIEW THUMB THUMBNAIL MODEL "
    "TEMPLATE SAMP EXPMAP COV COVERAGE NEXP SEG SEGMAP WCSDVARR IMARR WAVELENGTH",
    "weight": "WEIGHT WEIGHTS WEIGHTMAP WHT WGT WT WTMAP IVAR INVVAR IVM INV INVERSE INVERSEVARIANCE",
    "variance": "VARIANCE VAR STAT",
    "error": "ERR ERROR ERRORS UNC BUNC UNCERT UNCERTAINTY SIGMA STDDEV RMS NOISE",
    "mask": "MASK MASKS MSK MSKIMG BIMSK MASKBITS DQ DQMASK FLAG FLAGS BPM BADPIX QUALITY",
    "psf": "PSF PSFIMAGE",
    IMAGE: "SCI IMAGE SCIENCE DIFF",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
PLANES = tuple(role for role in _WORDS if role not in (IMAGE, EXTRA))
_UNCERTAINTIES = {"VARIANCEUNCERTAINTY": "variance", "INVERSEVARIANCE": "weight"}  # as CCDData writes them
_DETECTOR_KEYS = (
    *(("LSST BUTLER DATAID DETECTOR",), ("RAFTBAY", "CCDSLOT"), ("RCID",), ("CAMERA", "CCD"), ("DETNAME",)),
    *(("CCDNAME",), ("DETPOS",), ("CCDNUM",), ("CCDCHIP",), ("CCDID",), ("CCD_ID",), ("DET-ID",), ("CHIPID",)),
    *(("CHIP",), ("CCD",), ("DETECTOR",)),
)


def role_of_word(word: str) -> str:
    return _ROLES.get(word.upper(), "")


@lru_cache(maxsize=4096)
def _parse(name: str) -> tuple[str, str]:
    """The role in a name such as CCD1.SCI, and the rest of the name."""
    words = re.findall(r"[A-Z]+|\d+", re.sub(r"COMPRESSED_IMAGE|PRIMARY|\bCAL$", "", name))
    found = set(map(role_of_word, words))
    return next((role for role in _WORDS if role in found), ""), "".join(w for w in words if w not in _ROLES)


def role(hdu: Hdu) -> str:
    """One of `PLANES`, `IMAGE` or `EXTRA`; empty if the HDU does not say."""
    named = _parse(hdu.text("EXTTYPE"))[0] or _parse(hdu.text("EXTNAME"))[0]
    return _UNCERTAINTIES.get(hdu.text("UTYPE"), named)


def tag(hdu: Hdu) -> str:
    return _parse(hdu.text("EXTNAME"))[1]


def detector(*hdus: Hdu) -> str:
    for hdu in hdus:
        for keys in _DETECTOR_KEYS:
            if all(key in hdu.cards for key in keys):
                return "_".join(map(hdu.text, keys))
    return ""


_LABELS: tuple[Callable[[Hdu], str], ...] = (tag, lambda hdu: hdu.text("EXTVER"), detector)


def chip_names(images: list[Hdu], primary: Hdu) -> list[str]:
    if len(images) == 1:
        return [tag(images[0]) or detector(images[0], primary)]
    for label in _LABELS:
        if len(set(names := list(map(label, images)))) == len(images):
            return [name or "1" for name in names] if "1" not in names else names
    return [str(place) for place in range(1, len(images) + 1)]


def pair(images: list[Hdu], planes: list[Hdu], *, shared: bool) -> dict[Hdu, Hdu]:
    """Each image's plane: by name, EXTVER or detector, else by order. If `shared`, a lone plane serves every image."""
    for label in _LABELS:
        ours, theirs = {label(image): image for image in images}, {label(plane): plane for plane in planes[::-1]}
        if len(ours) == len(images) and (common := ours.keys() & theirs.keys()) - {""}:
            return {ours[name]: theirs[name] for name in common}
    if len(planes) == len(images):
        return dict(zip(images, planes, strict=True))
    if shared and (len(planes) == 1 or len(images) == 1):
        return dict.fromkeys(images, planes[0])
    pairs: dict[Hdu, Hdu] = {}
    last, science = None, set(images)
    for hdu in sorted([*images, *planes], key=lambda hdu: hdu.number):
        if hdu in science:
            last = hdu
        elif last is not None:
            pairs.setdefault(last, hdu)
    return pairs
