"""Which of a file's images are detectors, and which exposure each belongs to."""

from dataclasses import dataclass
from functools import cached_property

from astropy.io.fits import Header

from xstack.cube import roles
from xstack.cube.footprint import Footprint
from xstack.cube.hdus import Hdu
from xstack.cube.times import exposure_seconds, mid_exposure
from xstack.cube.wcs_cards import wcs_text
from xstack.errors import InputError

_PREVIEW_SHARE = 0.3  # of the largest image's pixels


@dataclass(eq=False)
class Image:
    """An HDU that may be a detector. What is slow to read is read when it is wanted."""

    hdu: Hdu
    primary: Hdu
    time_key: str | None

    @cached_property
    def header(self) -> Header:
        return self.hdu.header(self.primary)

    @cached_property
    def wcs(self) -> str:
        return wcs_text(self.header)

    @cached_property
    def footprint(self) -> Footprint | None:
        return Footprint.of(self.wcs, self.hdu.shape)

    @cached_property
    def time(self) -> tuple[float | None, str]:
        """MJD UTC and how it was read, or None and why not."""
        try:
            return mid_exposure(self.header, self.time_key, self.primary.header() if self.hdu.number else None)
        except InputError as error:
            return None, str(error)


def candidates(images: list[Hdu], wanted: str | int | None) -> list[Hdu]:
    """Those that `--hdu` names; else those called science, else the unnamed, else any of one kind."""
    if wanted is not None:
        name = str(wanted).strip().upper()
        if chosen := [hdu for hdu in images if name in (str(hdu.number), hdu.text("EXTNAME") or _unnamed(hdu))]:
            return chosen
        raise InputError(f"no two-dimensional image in HDU {wanted}. Choose another with --hdu.")
    by_role: dict[str, list[Hdu]] = {}
    for hdu in images:
        by_role.setdefault(roles.role(hdu), []).append(hdu)
    return next(by_role[role] for role in (roles.IMAGE, "", roles.EXTRA, *roles.PLANES) if role in by_role)


def _unnamed(hdu: Hdu) -> str:
    return "" if hdu.number else "PRIMARY"


def same_time(first: float, second: float, exposure_s: float | None) -> bool:
    """Detectors that share a shutter may each have a clock of their own."""
    return abs(first - second) * 86400 < (exposure_s or 1) / 2


def by_exposure(images: list[Image]) -> list[list[Image]]:
    """A new exposure begins with each image that has another time."""
    groups = [[images[0]]]
    for image in images[1:]:
        first = groups[-1][0]
        before, now = first.time[0], image.time[0]
        if before is None or now is None or same_time(before, now, exposure_seconds(first.header)):
            groups[-1].append(image)
        else:
            groups.append([image])
    return groups


def without_previews(images: list[Image]) -> list[Image]:
    """Leave out a small image, unless its WCS puts it beside the large ones, at their scale."""
    if len(images) == 1:
        return images
    largest = max(images, key=lambda image: image.hdu.pixels)

    def is_beside(image: Image) -> bool:
        ours, theirs = image.footprint, largest.footprint
        return bool(ours and theirs and not ours.overlaps(theirs) and ours.arcsec_per_px < 1.5 * theirs.arcsec_per_px)

    return [image for image in images if image.hdu.pixels >= _PREVIEW_SHARE * largest.hdu.pixels or is_beside(image)]


def on_distinct_sky(images: list[Image]) -> list[Image]:
    """Those with a WCS of their own, less any that repeats an earlier one's sky; all, if none has a WCS."""
    kept: list[Image] = []
    taken: list[Footprint] = []
    for image in images:
        own = "CRPIX1" in image.hdu.cards or "CRVAL1" in image.hdu.cards
        if own and (place := image.footprint) and not any(map(place.overlaps, taken)):
            kept.append(image)
            taken.append(place)
    return kept or images
