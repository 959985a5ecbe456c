"""What a job with orbits needs, checked before the work."""

from pathlib import Path

from xstack.cube.frame import SCIENCE
from xstack.cube.ingest import without_fits_warnings
from xstack.cube.listing import read_frames
from xstack.cube.observer import WAY_OUT
from xstack.errors import InputError
from xstack.paths import Location
from xstack.settings import Reading
from xstack.tasks import Runner


def require_wcs(present: bool) -> None:
    if not present:
        raise InputError("The exposures have no WCS, so orbits cannot be placed on them. Solve them first.")


def require_headers(files: list[Location], reading: Reading, runner: Runner) -> None:
    """Refuse files that cannot serve, before they are ingested. If only some fall short, the cube settles it."""
    with without_fits_warnings():
        frames = [each for each in read_frames(files, reading, runner) if each.kind == SCIENCE and not each.problem]
    require_wcs(not frames or any(frame.wcs for frame in frames))
    if frames and all("problem" in frame.observer for frame in frames):
        name, cause = Path(frames[0].file).name, frames[0].observer["problem"]
        raise InputError(f"{name}: the observer's position is unknown: {cause}. {WAY_OUT}")
