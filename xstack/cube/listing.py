"""From the files that the user named to their exposures."""

import numpy as np

from xstack.cube.companions import attach_companions, roles_by_name
from xstack.cube.frame import SCIENCE, Frame, from_json, to_json
from xstack.cube.header import read_header
from xstack.cube.inputs import calibration_in
from xstack.cube.mosaics import join_detectors
from xstack.cube.observer import settle_observers
from xstack.cube.table import apply_table
from xstack.paths import Location, locate
from xstack.settings import Reading
from xstack.tasks import Runner
from xstack.workspace import Arrays

_FEWEST_TASKS, _LARGEST_BATCH = 64, 50


def _header_task(reading: Reading, files: list[tuple[str, str]]) -> Arrays:
    frames = [frame for path, kind in files for frame in read_header(path, reading, kind)]
    return {"frames": np.frombuffer(to_json(frames).encode(), np.uint8)}  # a quarter the size of a NumPy string


def _kinds_by_name(files: list[Location]) -> list[tuple[str, str]]:
    """Each file, and what its name or its folder's says that it is."""
    roles, folders = roles_by_name(list(map(str, files))), [calibration_in(file.parent.name) for file in files]
    if all(folders):
        folders = [""] * len(files)
    return [(str(file), roles.get(str(file)) or folder or SCIENCE) for file, folder in zip(files, folders, strict=True)]


def read_frames(files: list[Location], reading: Reading, runner: Runner) -> list[Frame]:
    """Every exposure, in order of time, and a frame of another `kind` for each file that holds none."""
    runner.require_visible(list({file.parent: file for file in files}.values()))
    named, size = _kinds_by_name(files), min(len(files) // _FEWEST_TASKS + 1, _LARGEST_BATCH)
    batches = [named[start : start + size] for start in range(0, len(named), size)]
    results = runner.map("Reading headers", _header_task, reading, batches)
    frames = [frame for result in results for frame in from_json(result["frames"].tobytes().decode())]
    attach_companions(frames)
    if reading.table is not None:
        apply_table([frame for frame in frames if frame.kind == SCIENCE], locate(reading.table))
        runner.require_visible([locate(frame.psf_file) for frame in frames if frame.psf_file][:1])
    settle_observers([frame for frame in frames if frame.kind == SCIENCE], reading.site)
    return sorted(join_detectors(frames), key=lambda frame: (frame.mjd_utc or np.inf, frame.name, frame.file))
