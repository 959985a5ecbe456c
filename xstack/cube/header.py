"""What a FITS file says about its exposures, without reading the pixels."""

from dataclasses import replace

import numpy as np

from xstack.cube import detectors, keywords, roles, rubin
from xstack.cube.amplifiers import amplifiers, applied
from xstack.cube.detectors import Image
from xstack.cube.fitsfile import open_fits
from xstack.cube.frame import CALIBRATIONS, SCIENCE, Chip, Frame
from xstack.cube.hdus import Hdu, list_hdus, require_sky
from xstack.cube.layers import layer_times
from xstack.cube.observer_cards import read_observer
from xstack.cube.planes import LARGEST_PSF
from xstack.cube.times import exposure_seconds
from xstack.errors import InputError
from xstack.settings import Reading

NAME_CARD = "XSTACKID"  # what to call an exposure whose file is temporary
NO_LENGTH = "no exposure time, so no allowance for trailing"


def _kind(image: Image, reading: Reading) -> str:
    """NOIRLab's companion files differ from the image only in PRODTYPE."""
    product = image.hdu.text("PRODTYPE") or image.primary.text("PRODTYPE")
    if (role := roles.role_of_word(product)) in (*roles.PLANES, roles.EXTRA) and product != "FLAT":
        return role
    if (role := roles.role(image.hdu)) in roles.PLANES and str(reading.hdu).upper() != image.hdu.text("EXTNAME"):
        return role
    return keywords.kind(image.header)


def _chip(path: str, image: Image, name: str, exposure_s: float | None) -> Chip:
    header, place = image.header, image.footprint
    chip = Chip(name, {"image": (path, image.hdu.number)}, (image.hdu.shape[-2], image.hdu.shape[-1]))
    if place is not None:
        chip.wcs, chip.arcsec_per_px = image.wcs, place.arcsec_per_px
    chip.fwhm, chip.zero_point = keywords.fwhm(header, chip.arcsec_per_px), keywords.zero_point(header, exposure_s)
    chip.saturation, chip.gain = keywords.saturation(header), keywords.gain(header)
    chip.amplifiers = amplifiers(header, chip.shape)
    return chip


def _frame(path: str, images: list[Image], names: dict[Hdu, str], kind: str) -> Frame:
    header, place = images[0].header, images[0].footprint
    frame = Frame(path, kind=kind, exposure_s=exposure_seconds(header), applied=applied(header))
    frame.band, frame.per_second = keywords.band(header), keywords.per_second(header)
    frame.chips = [_chip(path, image, names[image.hdu], frame.exposure_s) for image in images]
    if frame.exposure_s is None:
        frame.notes.append(NO_LENGTH)
    if place is None:
        frame.notes.append("no usable WCS")
    else:
        frame.ra, frame.dec = place.ra, place.dec
    if kind == roles.EXTRA:
        frame.problem = "holds a background, an exposure map or the like, and is not an exposure."
    if len(images) > 1:
        frame.notes.append(f"{len(images)} detectors")
    return frame


def _add_planes(path: str, chips: dict[Hdu, Chip], hdus: list[Hdu], *, mosaic: bool) -> None:
    others = [hdu for hdu in hdus if len(hdu.shape) > 1 and hdu not in chips]
    for role in roles.PLANES:
        planes = [hdu for hdu in others if roles.role(hdu) == role]
        for image, plane in roles.pair(list(chips), planes, shared=not mosaic).items() if planes else ():
            fitting = max(plane.shape[-2:]) <= LARGEST_PSF if role == "psf" else plane.shape[-2:] == image.shape[-2:]
            if fitting and plane.layers in (1, image.layers):
                chips[image].planes[role] = path, plane.number


def _add_archive(frame: Frame, index: int) -> None:
    """Take the zero point and the PSF of an exposure from Rubin's pipelines."""
    chip = frame.chips[0]
    path, image = chip.planes["image"]
    try:
        with open_fits(path) as hdus:
            chip.zero_point = rubin.stored_zero_point(hdus, index) or chip.zero_point
            rubin.stored_psf(hdus, index, image)
        chip.planes["psf"] = path, index
    except InputError as error:
        frame.notes.append(f"{str(error).rstrip('.')}, so the PSF must come from the stars or the header")


def _layers(frame: Frame, hdus: list[Hdu], images: list[Image], time_key: str | None) -> list[Frame]:
    """A frame for each plane of three-dimensional images."""
    image = images[0].hdu
    if sum(length > 1 for length in image.shape[:-2]) > 1 or len({other.hdu.layers for other in images}) > 1:
        raise InputError(f"its image is {' x '.join(map(str, image.shape[::-1]))}. Save it as x, y and time only.")
    try:
        mjd, lengths, note = layer_times(frame.file, hdus, image, time_key)
        frame.notes = [*(other for other in frame.notes if other != NO_LENGTH or np.isnan(lengths).any()), note]
    except InputError as error:
        mjd = lengths = np.full(image.layers, np.nan)
        frame.problem = str(error) if frame.kind == SCIENCE else ""
    frames = []
    for layer, (time, length) in enumerate(zip(mjd.tolist(), lengths.tolist(), strict=True)):
        chips = [replace(chip, layer=layer) for chip in frame.chips]
        frames.append(one := replace(frame, chips=chips, exposure_s=length if length >= 0 else frame.exposure_s))
        if np.isfinite(time):
            one.mjd_utc = time
        elif frame.kind == SCIENCE:
            one.problem = frame.problem or "the file's list of times has none for this plane."
    return frames


def _timed(frame: Frame, hdus: list[Hdu], images: list[Image], time_key: str | None) -> list[Frame]:
    if images[0].hdu.layers > 1 and frame.kind in (SCIENCE, *CALIBRATIONS):
        if "icrf_km" not in (observer := read_observer(images[0].header, frame)):
            frame.observer = observer
        else:
            frame.observer = {"problem": "its header gives one position of the spacecraft for all its planes"}
        return _layers(frame, hdus, images, time_key)
    frame.mjd_utc, account = images[0].time
    frame.observer = read_observer(images[0].header, frame)
    if frame.mjd_utc is not None:
        frame.notes.append(account)
    elif frame.kind == SCIENCE:
        frame.problem = account
    return [frame]


def _chosen(hdus: list[Hdu], reading: Reading, kind: str) -> tuple[list[list[Image]], str]:
    """The detectors of each exposure, and the file's kind."""
    pictures = [hdu for hdu in hdus if len(hdu.shape) > 1]
    images = [Image(hdu, hdus[0], reading.time_key) for hdu in detectors.candidates(pictures, None)]
    stated = _kind(images[0], reading)
    whole = stated not in roles.PLANES and any(roles.role(hdu) in roles.PLANES for hdu in pictures)
    # A weight map copies its image's header, so only its name, or a plane of its own, tells what it is.
    if kind in roles.PLANES:
        kind = stated if whole or stated in roles.PLANES else kind
    elif stated != SCIENCE:
        kind = stated
    groups = detectors.by_exposure(detectors.without_previews(images))
    return list(map(detectors.on_distinct_sky, groups)) if kind == SCIENCE else groups, kind


def _exposures(path: str, hdus: list[Hdu], reading: Reading, kind: str) -> list[Frame]:
    groups, kind = _chosen(hdus, reading, kind)
    if reading.hdu is not None and kind in (SCIENCE, *CALIBRATIONS):
        wanted = detectors.candidates([hdu for hdu in hdus if len(hdu.shape) > 1], reading.hdu)
        if not any(image.hdu in wanted for group in groups for image in group):
            groups = detectors.by_exposure([Image(hdu, hdus[0], reading.time_key) for hdu in wanted])
        picked = [[image for image in group if image.hdu in wanted][:1] for group in groups]
    else:
        picked = groups
    names: dict[Hdu, str] = {}
    for members in ([image.hdu for image in group] for group in groups):
        names.update(zip(members, roles.chip_names(members, hdus[0]), strict=True))
    exposures = [(_frame(path, images, names, kind), images) for images in picked if images]
    chips = {image.hdu: chip for frame, images in exposures for image, chip in zip(images, frame.chips, strict=True)}
    for hdu in chips if kind in (SCIENCE, *CALIBRATIONS) else ():
        require_sky(hdu)
    unpicked = Chip("", {}, (0, 0))  # Planes are paired with every detector, whichever is wanted.
    _add_planes(path, {hdu: chips.get(hdu, unpicked) for hdu in names}, hdus, mosaic=len(groups[0]) > 1)
    for index in [hdu.number for hdu in hdus if hdu.text("EXTTYPE") == rubin.INDEX][:1]:
        _add_archive(exposures[0][0], index)
    frames = []
    for frame, images in exposures:
        for one in _timed(frame, hdus, images, reading.time_key):
            places = [images[0].hdu.number if len(exposures) > 1 else None, one.chips[0].layer]
            one.file = str(hdus[0].get(NAME_CARD, path)) + "".join(f"[{n}]" for n in places if n is not None)
            frames.append(one)
    return frames


def read_header(path: str, reading: Reading, kind: str = SCIENCE) -> list[Frame]:
    """Describe one file's exposures. What is wrong with one goes in its `problem` and is not raised.

    `kind` is what the file's name or folder says that it is.
    """
    try:
        hdus = list_hdus(path)
        if any(len(hdu.shape) > 1 for hdu in hdus):
            return _exposures(path, hdus, reading, kind)
        if any(hdu.is_table or hdu.shape for hdu in hdus):
            return [Frame(path, kind="table", problem="holds a table or a list of numbers, and no image.")]
        raise InputError("no two-dimensional image: the file is truncated, or holds something else.")
    except InputError as error:
        return [Frame(path, kind=kind, problem=str(error))]
