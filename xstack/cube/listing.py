"""From the files that the user named to their exposures."""

import numpy as np

from xstack.cube.frame import Frame, from_json, to_json
from xstack.cube.header import read_header
from xstack.cube.table import apply_table
from xstack.paths import Location, locate
from xstack.settings import Reading
from xstack.tasks import Runner
from xstack.workspace import Arrays


def _header_task(reading: Reading, path: str) -> Arrays:
    return {"frames": to_json(read_header(path, reading))}


def read_frames(files: list[Location], reading: Reading, runner: Runner) -> list[Frame]:
    """Every exposure, in order of time."""
    runner.require_visible(list({file.parent: file for file in files}.values()))
    results = runner.map("Reading headers", _header_task, reading, list(map(str, files)))
    frames = [frame for result in results for frame in from_json(str(result["frames"]))]
    if reading.table is not None:
        apply_table(frames, locate(reading.table))
        runner.require_visible([locate(frame.psf_file) for frame in frames if frame.psf_file][:1])
    return sorted(frames, key=lambda frame: (frame.mjd_utc or np.inf, frame.name, frame.file))
