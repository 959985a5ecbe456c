"""Files that hold another file's weights, errors, mask or PSF."""

import re
from collections import defaultdict

from xstack.cube.frame import CALIBRATIONS, SCIENCE, Chip, Frame
from xstack.cube.planes import LARGEST_PSF
from xstack.cube.roles import EXTRA, PLANES, role_of_word

_UNSHARED = (
    *("fits", "fit", "fts", "fz", "gz", "bz2"),
    *("sci", "science", "image", "img", "sciimg", "scimrefdiffimg", "int", "bcd", "cbcd"),
)
Key = tuple[str, ...]


def _words(path: str) -> Key:
    """A file's folder, and the words of its name that a companion's would share."""
    folder, _, name = path.replace("\\", "/").rpartition("/")
    return folder, *(word for word in re.split(r"[-_. ]+", name.lower()) if word not in _UNSHARED)


def _parse(path: str) -> tuple[Key, str, bool]:
    """A companion's words less its role, that role, and whether the name ends with it."""
    words = _words(path)
    for at in range(len(words) - 1, 0, -1):
        if (role := role_of_word(words[at])) in PLANES:
            return words[:at] + words[at + 1 :], role, at == len(words) - 1
    return words, "", False


def roles_by_name(paths: list[str]) -> dict[str, str]:
    """The files whose names mark them as companions: x.weight.fits anywhere, or x-msk-1b.fits beside x-int-1b.fits."""
    images, parsed = set(map(_words, paths)), {path: _parse(path) for path in paths}
    found = {path: role for path, (key, role, last) in parsed.items() if role and (last or key in images)}
    for path in paths:
        if role_of_word((words := _words(path))[-1]) == EXTRA and words[:-1] in images:
            found[path] = EXTRA
    return found if len(found) < len(paths) else {}


def _path(frame: Frame) -> str:
    return frame.chips[0].planes["image"][0]


def _pairs(ours: list[Chip], theirs: list[Chip], *, by_name_only: bool) -> list[tuple[Chip, Chip]]:
    """Each image and its plane: by the detector's name, else by order, else by HDU number."""
    named = {chip.name: chip for chip in theirs}
    if by_name_only or (len(named) == len(theirs) and any(chip.name in named for chip in ours)):
        return [(chip, named[chip.name]) for chip in ours if chip.name in named]
    numbers = sorted({chip.planes["image"][1] for chip in ours})
    numbered = {chip.planes["image"][1]: chip for chip in theirs}
    if len(theirs) in (1, len(numbers)):
        numbered = {number: theirs[place % len(theirs)] for place, number in enumerate(numbers)}
    return [(chip, numbered[chip.planes["image"][1]]) for chip in ours if chip.planes["image"][1] in numbered]


def _attach(frames: list[Frame], companion: list[Frame], *, by_name_only: bool) -> bool:
    role, used = companion[0].kind, False
    ours, theirs = ([chip for frame in group for chip in frame.chips] for group in (frames, companion))
    for chip, plane in _pairs(ours, theirs, by_name_only=by_name_only):
        if max(plane.shape) <= LARGEST_PSF if role == "psf" else plane.shape == chip.shape:
            chip.planes.setdefault(role, plane.planes["image"])
            used = True
    for frame in frames if used else ():
        frame.notes.append(f"{role} from {companion[0].name}")
    return used


def attach_companions(frames: list[Frame]) -> None:
    """Give exposures the planes of their companions, which are found by name, or else by time."""
    companions: dict[str, list[Frame]] = defaultdict(list)
    for frame in frames:
        if frame.kind in PLANES and frame.chips:
            companions[_path(frame)].append(frame)
    by_name: dict[Key, dict[str, list[Frame]]] = defaultdict(lambda: defaultdict(list))
    by_time: dict[float | None, dict[str, list[Frame]]] = defaultdict(lambda: defaultdict(list))
    for frame in frames if companions else ():
        if frame.kind in (SCIENCE, *CALIBRATIONS) and frame.chips:
            by_name[_words(_path(frame))][_path(frame)].append(frame)
            by_time[frame.mjd_utc][_path(frame)].append(frame)
    by_time.pop(None, None)
    for path, companion in companions.items():
        named = by_name.get(_parse(path)[0])
        partners = named or by_time.get(companion[0].mjd_utc, {})
        strict = not named and (len(partners) > 1 or bool(companion[0].chips[0].name))
        used = [group[0].name for group in partners.values() if _attach(group, companion, by_name_only=strict)]
        for frame in companion:
            whose = used[0] if used else "no exposure here"
            frame.problem = f"holds the {frame.kind} of {whose}, and is not an exposure."
