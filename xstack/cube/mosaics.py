"""Join the files of a camera that writes one for each detector."""

from itertools import combinations

from xstack.cube.detectors import same_time
from xstack.cube.footprint import Footprint
from xstack.cube.frame import CALIBRATIONS, SCIENCE, Frame

_MOST_DETECTORS, _NEIGHBOURS_SIDES = 500, 1.5


def _simultaneous(frames: list[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: (frame.kind, frame.band or "", frame.mjd_utc, frame.file)):
        first = groups[-1][0] if groups else None
        alike = first is not None and (first.kind, first.band) == (frame.kind, frame.band)
        if first and alike and same_time(first.mjd_utc or 0, frame.mjd_utc or 0, first.exposure_s):
            groups[-1].append(frame)
        else:
            groups.append([frame])
    return [group for group in groups if 1 < len(group) <= _MOST_DETECTORS]


def _are_named(group: list[Frame]) -> bool:
    names = [chip.name for frame in group for chip in frame.chips]
    return len(set(names)) == len(names)


def _is_mosaic(group: list[Frame]) -> bool:
    """Whether the detectors see different sky, and either have different names or lie side by side."""
    if group[0].kind != SCIENCE:
        return _are_named(group)
    chips = [chip for frame in group for chip in frame.chips]
    places = [place for chip in chips if (place := Footprint.of(chip.wcs, chip.shape))]
    if len(places) < len(chips) or any(first.overlaps(second) for first, second in combinations(places, 2)):
        return False
    return _are_named(group) or all(
        any(place.sides_to(other) < _NEIGHBOURS_SIDES for other in places if other is not place) for place in places
    )


def join_detectors(frames: list[Frame]) -> list[Frame]:
    """Make one frame of the files that share a time. Where no frame has several detectors, they need no names."""
    usable = [f for f in frames if f.kind in (SCIENCE, *CALIBRATIONS) and f.mjd_utc is not None and not f.problem]
    joined: set[int] = set()
    for group in filter(_is_mosaic, _simultaneous(usable)):
        named, (first, *others) = _are_named(group), sorted(group, key=lambda frame: frame.file)
        first.chips += [chip for frame in others for chip in frame.chips]
        for place, chip in enumerate([] if named else first.chips, 1):
            chip.name = str(place)
        first.notes.append(f"its other detectors are in {', '.join(frame.name for frame in others)}")
        joined.update(map(id, others))
    if all(len(frame.chips) < 2 for frame in frames if frame.kind in (SCIENCE, *CALIBRATIONS)):
        for chip in (chip for frame in frames for chip in frame.chips):
            chip.name = ""
    return [frame for frame in frames if id(frame) not in joined]
